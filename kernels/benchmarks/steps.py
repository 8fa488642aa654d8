"""Run rmkit's real commands beside the peers: the same card, data, shapes and work a step.

python steps.py DIR [--jobs online rm ...] [--peers trl trl-liger unsloth ...]     DIR comes from workload.py

Times are the median step after the first; `score` is the whole file. The floor is the matrix FLOPs of the tokens that
rmkit computes, at --tflops.
"""

import argparse
import csv
import json
import os
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Job:
    command: str
    kind: str
    data: str
    batch: int
    micro: dict[str, int]  # each peer's fastest micro-batch
    passes: tuple[int, int]  # forward equivalents through the layers, and through the LM head
    flags: list[str] = field(default_factory=list)


ONLINE = ["--max-new-tokens", "53", "--temperature", "0.7", "--no-preflight"]
TRL = {"trl": 32, "trl-rmkit": 32}
JOBS = {
    "online": Job(
        "online-dpo",
        "online",
        "prompts",
        256,
        {"trl-liger": 64, "trl-static": 64, "unsloth": 128, "trl": 64, "trl-rmkit": 64},
        (5, 4),
        ONLINE,
    ),
    "rm": Job("train-rm", "rm", "pairs", 64, TRL, (2, 0)),
    "dpo": Job("dpo", "dpo", "pairs", 64, TRL | {"trl-liger": 32, "unsloth": 32}, (3, 3)),
    "online-4bit": Job(
        "online-dpo",
        "online",
        "prompts",
        32,
        {"unsloth": 32},
        (5, 4),
        [*ONLINE, "--load-in-4bit", "--gradient-checkpointing", "--max-batch-tokens", "8192"],
    ),
    "score": Job("score", "score", "pairs", 2048, {"transformers": 64}, (1, 0)),
}


def execute(words: list[str], timeout: float) -> str:
    with tempfile.TemporaryDirectory() as cache:  # so that start-up includes reading and tokenising the data
        env = os.environ | {"RMKIT_CACHE": cache}
        done = subprocess.run(words, capture_output=True, text=True, timeout=timeout, env=env, check=False)
    if done.returncode:
        raise RuntimeError(f"{shlex.join(words)} failed:\n{done.stdout[-500:]}{done.stderr[-1800:]}")
    return done.stdout


def places(job: Job, given: argparse.Namespace, out: str) -> list[str]:
    model = given.model or given.folder / ("reward" if job.kind in ("rm", "score") else "policy")
    return ["--model", str(model), "--data", str(given.data or given.folder / f"{job.data}.jsonl"), "--out", out]


def run_rmkit(job: Job, given: argparse.Namespace, out: str) -> dict[str, float]:
    words = [
        sys.executable,
        "-m",
        "rmkit",
        job.command,
        *places(job, given, out),
        *job.flags,
        *shlex.split(given.flags),
    ]
    if job.kind == "score":
        execute(words, given.timeout)
        return {"seconds": json.loads(Path(out, "summary.json").read_text())["metrics"]["seconds_scoring"], "gib": 0}
    words += [
        "--batch-size",
        str(given.batch or job.batch),
        "--max-steps",
        str(given.steps),
        "--eval-share",
        "0",
        "--learning-rate",
        "3e-6",
    ]
    words += ["--reward-model", str(given.folder / "reward")] if job.kind == "online" else []
    started = time.time()
    execute(words, given.timeout)
    with Path(out, "metrics.csv").open() as file:
        rows = list(csv.DictReader(file))
    found = {
        name: statistics.median(float(row[name]) for row in rows[1:]) for name in rows[0] if name.startswith("seconds")
    }
    first = Path(out, "config.yaml").stat().st_mtime - started + float(rows[0]["seconds"])  # written as training begins
    steady = [float(row["seconds"]) for row in rows[1:]]
    return found | {
        "fastest": min(steady),
        "slowest": max(steady),
        "gib": json.loads(Path(out, "summary.json").read_text())["metrics"].get("peak_memory_gib", 0),
        "first step": first,
    }


def run_peer(peer: str, job: Job, given: argparse.Namespace, out: str) -> dict[str, float]:
    python = shlex.split(given.unsloth_python) if peer == "unsloth" else [sys.executable]
    batch = given.batch or job.batch
    words = [*python, str(Path(__file__).with_name("peer.py")), peer, job.kind, *places(job, given, out)]
    words += [
        "--batch",
        str(batch),
        "--micro",
        str(min(given.micro or job.micro[peer], batch)),
        "--reward",
        str(given.folder / "reward"),
    ]
    words += ["--steps", str(4 if job.kind == "online" else given.steps)] + ["--4bit"] * ("--load-in-4bit" in job.flags)
    return json.loads(execute(words, given.timeout).splitlines()[-1])


def floor(job: Job, given: argparse.Namespace) -> float:
    config = json.loads((given.folder / "policy" / "config.json").read_text())
    width, kv = config["hidden_size"], config["num_key_value_heads"] * config["head_dim"]
    body = config["num_hidden_layers"] * width * (2 * width + 2 * kv + 3 * config["intermediate_size"])
    with (given.folder / f"{job.data}.jsonl").open() as file:
        rows = [json.loads(line) for line in file]
    prompt = statistics.mean(len(row["prompt"].split()) for row in rows)
    answers = (
        106
        if job.kind == "online"
        else statistics.mean(len((row["chosen"] + row["rejected"]).split()) + 2 for row in rows)
    )
    products = job.passes[0] * body * (prompt + answers) + job.passes[1] * width * config["vocab_size"] * answers
    return 2 * (given.batch or job.batch) * products / (given.tflops * 1e12)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--peers", nargs="*", default=["trl-liger", "trl", "transformers"])
    parser.add_argument("--unsloth-python", default=sys.executable, help="Unsloth needs an environment of its own.")
    parser.add_argument("--flags", default="", help="Further flags for rmkit.")
    parser.add_argument("--model", help="A real model, in place of the workload's.")
    parser.add_argument("--data", help="Real data, likewise.")
    for name, default in (("--batch", None), ("--micro", None), ("--steps", 7), ("--tflops", 790), ("--timeout", 600)):
        parser.add_argument(name, type=int, default=default)
    given = parser.parse_args()
    for name in given.jobs:
        job, ours = JOBS[name], float("nan")
        for who in ["rmkit", *(peer for peer in given.peers if peer in job.micro)]:
            try:
                with tempfile.TemporaryDirectory() as out:
                    result = run_rmkit(job, given, out) if who == "rmkit" else run_peer(who, job, given, out)
            except (RuntimeError, subprocess.TimeoutExpired) as error:
                print(f"{name:12} {who:12} {error}", flush=True)
                continue
            seconds, gib = result.pop("seconds"), result.pop("gib")
            ours = seconds if who == "rmkit" else ours
            note = (
                f"rmkit is {seconds / ours:.2f}x as fast"
                if who != "rmkit"
                else ""
                if given.model
                else f"{seconds / floor(job, given):.2f}x the floor"
            )
            print(
                f"{name:12} {who:12} {seconds:8.3f} s {gib:6.1f} GiB  {note}",
                *(f" {k} {v:.3f}" for k, v in result.items()),
                flush=True,
            )


if __name__ == "__main__":
    main()
