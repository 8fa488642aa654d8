"""The speed table: rmkit's real commands beside each peer, taking turns on one card with the same rows in every step.

python steps.py DIR [--unsloth-path PACKAGES] [--jobs JOB...] [--contestants NAME...]

Models and data are written to DIR, as is each contestant's log. rmkit's time is its median step after the first. A
peer's is its fastest step at the best of at least three micro-batch sizes. Contestants that wait for their turn keep
some memory, so a size that runs out might fit on an empty card. Liger has no kernels for encoders, and refuses a
Qwen3.5 classifier. workload.py has the data's lengths, and generation.py the floor of the jobs with long answers.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from jobs import JOBS, READY, RESULT, TABLE, TINY_BATCH
from workload import write_data

HERE = Path(__file__).resolve().parent
Figures = dict[str, float | str]


def is_rmkit(contestant: str) -> bool:
    return contestant.startswith(("rmkit", "baseline"))


class Contestant:
    """A process that loads its models and compiles its kernels at once, and then waits for its turn."""

    def __init__(self, name: str, job: str, arguments: argparse.Namespace) -> None:
        self.name = name
        self.job = job
        self._timeout = arguments.timeout
        self._deadline = time.monotonic() + arguments.timeout
        self.log = arguments.folder / "logs" / f"{job}.{name}.log"
        script = "time_rmkit.py" if is_rmkit(name) else "time_peer.py"
        scripts = HERE
        own_packages = arguments.unsloth_path if name == "unsloth" else None
        if name == "baseline":  # its own script knows its own modules
            checkout = Path(arguments.baseline_path).resolve()
            scripts = checkout / "kernels/benchmarks"
            own_packages = os.pathsep.join([str(checkout), str(checkout / "kernels")])
        rows = rows_of(job, arguments)
        command = [sys.executable, str(scripts / script), name, job, str(arguments.folder), str(rows)]
        if arguments.profile:
            command.append("--profile")
        python_path = os.pathsep.join(filter(None, [own_packages, os.environ.get("PYTHONPATH")]))
        with self.log.open("w") as log:
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=subprocess.STDOUT,
                cwd=arguments.folder,
                env=os.environ | {"PYTHONPATH": python_path},
            )

    def wait_until_ready(self) -> None:
        """Or until it has failed, or taken too long."""
        while self._process.poll() is None and READY not in self.log.read_text(errors="replace"):
            if time.monotonic() > self._deadline:
                self._process.kill()
            time.sleep(0.2)

    def run(self) -> Figures | None:
        """Let it run. None if it fails or takes too long."""
        with suppress(subprocess.TimeoutExpired):
            self._process.communicate(b"\n", self._timeout)
        self._process.kill()
        self._process.wait()
        for line in self.log.read_text(errors="replace").splitlines():
            if line.startswith(RESULT):
                return json.loads(line.removeprefix(RESULT))
        return None


def rows_of(job: str, arguments: argparse.Namespace) -> int:
    return TINY_BATCH if arguments.tiny else JOBS[job].batch


def entries(arguments: argparse.Namespace) -> list[tuple[str, str]]:
    """(contestant, job), in running order. A job may name its own contestants, as in `llama-dpo:rmkit,baseline`."""
    found = []
    for word in arguments.jobs:
        job, _, named = word.partition(":")
        names = named.split(",") if named else arguments.contestants or ["rmkit", *JOBS[job].variants, *JOBS[job].peers]
        found += [(name, job) for name in names]
    return found


def write_workload(arguments: argparse.Namespace) -> None:
    jobs = {job for _, job in entries(arguments)}
    for job in jobs:
        write_data(arguments.folder, JOBS[job].data, rows_of(job, arguments), arguments.tiny)
    models = {model for job in jobs for model in JOBS[job].models}
    missing = [model for model in sorted(models) if not (arguments.folder / model / "tokenizer.json").exists()]
    command = [sys.executable, str(HERE / "workload.py"), str(arguments.folder)]
    if arguments.tiny:
        command.append("--tiny")
    with ThreadPoolExecutor(arguments.workers) as pool:
        list(pool.map(lambda model: subprocess.run([*command, model], check=True, capture_output=True), missing))


def table(results: dict[str, dict[str, Figures]]) -> str:
    lines = [
        "| Job | rmkit | Generating (floor) | With --fp8 | Peers (micro-batch) | Speed-up over the fastest |",
        "|---|---|---|---|---|---|",
    ]
    for job, by_name in results.items():
        if "rmkit" not in by_name:
            continue
        ours = by_name["rmkit"]
        peers = {name: figures for name, figures in by_name.items() if not is_rmkit(name)}
        cells = [f"{name} {figures['seconds']:.2f} s ({figures['micro_batch']})" for name, figures in peers.items()]
        speed_up = ""
        if peers:
            speed_up = f"{min(figures['seconds'] for figures in peers.values()) / ours['seconds']:.1f}x"
        in_fp8 = f"{by_name['rmkit-fp8']['seconds']:.2f} s" if "rmkit-fp8" in by_name else ""
        generating = f"{ours['seconds/generate']:.2f} s ({ours['floor']:.2f})" if "floor" in ours else ""
        row = [JOBS[job].title, f"{ours['seconds']:.2f} s", generating, in_fp8, ", ".join(cells), speed_up]
        lines.append(f"| {' | '.join(row)} |")
    return "\n".join(lines)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=lambda path: Path(path).resolve())
    parser.add_argument("--jobs", nargs="+", default=list(TABLE), help=f"Any of: {', '.join(JOBS)}.")
    parser.add_argument(
        "--contestants",
        nargs="+",
        help="Instead of rmkit and each job's peers: rmkit, rmkit-fp8, rmkit-packed, rmkit-stock, rmkit-shard, "
        "baseline, trl, trl-static, trl-liger, trl-rmkit (TRL with speed_up), unsloth or transformers.",
    )
    parser.add_argument("--unsloth-path", help="A PYTHONPATH for Unsloth, which needs an older TRL.")
    parser.add_argument("--baseline-path", help="A checkout of another version of rmkit, to run as `baseline`.")
    parser.add_argument("--profile", action="store_true", help="Write a profile of one step into rmkit's logs.")
    parser.add_argument("--tiny", action="store_true", help="Tiny models and data, to try the command out.")
    parser.add_argument("--workers", type=int, default=4, help="Contestants that load at once, and share memory.")
    parser.add_argument("--timeout", type=float, default=600, help="Seconds for each contestant.")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    (arguments.folder / "logs").mkdir(parents=True, exist_ok=True)
    write_workload(arguments)
    results: dict[str, dict[str, Figures]] = {}
    waiting = entries(arguments)
    for first in range(0, len(waiting), arguments.workers):
        contestants = [Contestant(name, job, arguments) for name, job in waiting[first : first + arguments.workers]]
        for contestant in contestants:
            contestant.wait_until_ready()  # so that nothing competes with a timed step
        for contestant in contestants:
            figures = contestant.run()
            if figures:
                results.setdefault(contestant.job, {})[contestant.name] = figures
            print(contestant.job, contestant.name, figures or f"failed: see {contestant.log}", flush=True)
    print(table(results))


if __name__ == "__main__":
    main()
