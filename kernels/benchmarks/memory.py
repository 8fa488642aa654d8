"""The memory estimate beside the measured peak of three real steps, with torch held to the memory of a smaller card.

python memory.py DIR SET...     run the cases of these sets (varied, table), as many at once as fit the GPU
python memory.py DIR --table    the figures of docs/scaling.md, with the peaks that earlier runs left in DIR

The weights are random, and go through transformers' loader from one small buffer, so that no disk is needed. Without a
GPU, only --tiny and --table run. A case on several GPUs runs as the first of its processes, on torch's fake process
group: it allocates all that the real one would, and sends nothing.
"""

import argparse
import json
import logging
import math
import os
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import psutil
from workload import DATA, write_data, write_model

GIB = 2**30
CARDS = {"RTX 4060": 7, "T4": 14.5, "L4": 22, "L40S": 44, "H100": 79}  # GiB that a process can allocate
CONTEXT_GIB = 1  # what CUDA itself takes in each process
MARGIN = 1.2  # a case may take this many times its estimate of a GPU that it shares with other cases
STEPS = 3
WEIGHT_STD = 0.002  # at the usual 0.02, 80 random layers blow rounding up until no engine agrees with stock
ESTIMATE = r"(?:about|up to) ([\d.]+) GiB"
NF4 = {"load_in_4bit": True}
FULL = {"lora": False}
RECOMPUTE = {"gradient_checkpointing": True}
CHECKSUM = {"reward_model": f"{Path(__file__).with_name('workload.py')}:checksum", "preflight": False}
GRPO = CHECKSUM | {"max_new_tokens": 128, "batch_size": 4}
SAMPLE = {"reward_model": CHECKSUM["reward_model"], "max_new_tokens": 256}
LONG_GRPO = GRPO | {"max_new_tokens": 512}


class Case(NamedTuple):
    """One command on one card. A model among the options is named as in `workload.SHAPES`."""

    card: str
    command: str
    model: str
    data: str
    options: dict[str, Any] = {}  # noqa: RUF012
    gpus: int = 1

    @property
    def label(self) -> str:
        options = " ".join(f"{name}={value}" for name, value in self.options.items() if CHECKSUM.get(name) != value)
        cards = f"{self.gpus}x" * (self.gpus > 1) + self.card
        return f"{cards} {self.command} {self.model} {self.data} {options}".strip()

    def keywords(self, folder: Path, tiny: bool) -> dict[str, Any]:
        options = {
            "model": self.model,
            "data": write_data(Path(tempfile.mkdtemp()), self.data, 16 if tiny else 128, tiny),
        }
        if self.command not in ("score", "sample"):
            options |= {"eval_share": 0, "batch_size": 4 * self.gpus, "max_steps": STEPS + 1}
        options |= self.options | ({"shard": True} if self.gpus > 1 else {})
        if self.card == "T4" and not tiny:
            options["dtype"] = "fp16"
        if not tiny:
            options["device"] = "cuda"  # never main memory
        elif "max_new_tokens" in options:
            options["max_new_tokens"] = 2
        for name in ("model", "reward_model", "ref_model"):
            if name in options and ":" not in options[name]:
                options[name] = str(write_model(Path(tempfile.mkdtemp(dir=folder)), options[name], tiny, weights=False))
        return options


SETS = {
    "varied": [
        Case("T4", "grpo", "qwen3-0.6b", "chat-prompts", GRPO | {"batch_size": 16}),
        Case("T4", "train_rm", "qwen3.5-2b", "chat", {"batch_size": 16}),
        Case("RTX 4060", "train_rm", "llama-1b", "chat", {"batch_size": 32}),
        Case("T4", "dpo", "qwen3-moe", "chat", {"batch_size": 16}),
        Case("L4", "dpo", "qwen3-0.6b", "chat", FULL | {"batch_size": 32}),
        Case("T4", "dpo", "llama-1b", "chat", {"engine": "packed", "batch_size": 16}),
        Case("T4", "dpo", "llama-1b", "chat", {"engine": "stock", "batch_size": 16}),
        Case("T4", "score", "qwen3-4b-reward", "2k"),
        Case("RTX 4060", "train_sft", "gemma3-1b", "chat", {"batch_size": 32}),
        Case("RTX 4060", "sample", "llama-1b", "chat-prompts", SAMPLE),
        Case("RTX 4060", "train_rm", "modernbert-reward", "chat", FULL | {"optim": "adamw_8bit", "batch_size": 16}),
        Case("RTX 4060", "train_rm", "llama-1b", "chat", RECOMPUTE | {"engine": "packed", "batch_size": 32}),
        Case("L4", "sample", "qwen3-0.6b", "chat-prompts", SAMPLE),
        Case("L4", "train_sft", "qwen3-4b", "chat", FULL, gpus=8),
        Case("T4", "train_rm", "llama-8b", "chat", gpus=4),
        Case("L40S", "train_rm", "llama-3b", "2k", FULL, gpus=2),
        Case("L4", "dpo", "qwen3-32b", "chat", RECOMPUTE, gpus=8),
        Case("L40S", "dpo", "gemma2-2b", "chat", FULL, gpus=4),
        Case("L4", "train_sft", "llama-8b", "2k", gpus=2),
        Case("T4", "sample", "qwen3-4b", "tldr-prompts", SAMPLE),
        Case("L40S", "train_sft", "phi3-mini", "2k", FULL, gpus=4),
        Case("L4", "dpo", "gemma3-1b", "tldr", FULL, gpus=2),
        Case("L4", "dpo", "llama-3b", "4k", FULL | RECOMPUTE, gpus=8),
    ],
    "table": [
        Case("RTX 4060", "train_rm", "qwen3-4b", "2k", NF4),
        Case("T4", "dpo", "llama-1b", "16k", {"batch_size": 1, "max_length": 16384}),
        Case("T4", "online_dpo", "llama-1b", "chat-prompts", GRPO | {"reward_model": "llama-1b-reward"}),
        Case("T4", "dpo", "llama-8b", "2k", NF4 | RECOMPUTE),
        Case("L4", "grpo", "qwen3-0.6b", "chat-prompts", GRPO | FULL),
        Case("L4", "dpo", "qwen3-4b", "chat", {"batch_size": 16}),
        Case("L4", "train_rm", "llama-8b", "2k"),
        Case("L40S", "train_rm", "llama-1b", "2k", FULL),
        Case("L40S", "grpo", "llama-8b", "chat-prompts", LONG_GRPO),
        Case("L40S", "dpo", "qwen3-32b", "2k", NF4 | {"batch_size": 2}),
        Case("H100", "train_rm", "llama-70b", "2k", NF4 | {"batch_size": 2}),
        Case("H100", "dpo", "llama-8b", "2k", FULL, gpus=8),
        Case("H100", "dpo", "llama-70b", "2k", gpus=8),
        Case("H100", "dpo", "llama-70b", "2k", FULL, gpus=8),
    ],
}


def random_weights(real: Any) -> Any:
    """`from_pretrained`, in which each matrix is a stretch of one random buffer."""
    import torch

    def from_pretrained(kind: Any, path: str, *, config: Any, **arguments: Any) -> Any:
        if getattr(kind.config_class, "model_type", "") != config.model_type:
            config = config.get_text_config()
        with torch.device("meta"):
            shapes = {name: weight.shape for name, weight in kind(config).named_parameters()}
        on_gpu = torch.cuda.is_available()
        buffer = torch.empty(
            max(shape.numel() for shape in shapes.values()) + 2**16, dtype=torch.bfloat16, pin_memory=on_gpu
        )
        for part in buffer.split(2**26):
            part.copy_(torch.randn(len(part), device="cuda" if on_gpu else "cpu") * WEIGHT_STD)
        state = {}
        for number, (name, shape) in enumerate(shapes.items()):
            values = buffer[64 * number :][: shape.numel()].view(shape)
            state[name] = values if len(shape) > 1 else torch.full(shape, float("norm" in name))
        model = real(kind, None, config=config, state_dict=state, **arguments)
        model[0].name_or_path = path
        return model

    return classmethod(from_pretrained)


@contextmanager
def as_first_of(size: int) -> Iterator[None]:
    """Every other process seems to hold and to say the same as this one."""
    if size == 1:
        yield
        return
    import torch.distributed as dist
    from torch.testing._internal.distributed.fake_pg import FakeStore

    from rmkit.distributed.processes import World

    def broadcast(rows: Any, source: int) -> None:
        if source:
            rows.copy_(first[0][: len(rows)])
        else:
            first[:] = [rows]

    def reduce_scatter(output: Any, input: Any, **_: Any) -> None:
        output.copy_(input.chunk(size)[0])

    first: list[Any] = []
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=size)
    with (
        mock.patch.object(World, "join", return_value=World(0, size)),
        mock.patch.object(World, "_lowest", lambda _, request: request),
        mock.patch.object(World, "_exchange", lambda _, value: [value] * size),
        mock.patch.object(dist, "broadcast", broadcast),
        mock.patch.object(dist, "reduce_scatter_tensor", reduce_scatter),  # some versions leave its output unwritten
    ):
        yield


def holders(trace: list[dict[str, Any]]) -> str:
    """The GiB that each line of rmkit had allocated at the peak of a stretch of torch's memory history."""
    live: dict[int, dict[str, Any]] = {}
    at_peak = []
    total = most = 0
    for event in trace:
        if event["action"] == "alloc":
            live[event["addr"]] = event
            total += event["size"]
        elif event["action"] == "free_requested":
            if total > most:
                most, at_peak = total, list(live.values())
            live.pop(event["addr"], None)
            total -= event["size"]
    sizes: Counter[str] = Counter()
    for event in at_peak:
        frame = next((frame for frame in event["frames"] if re.search("/rmkit(_kernels)?/", frame["filename"])), None)
        sizes[f"{Path(frame['filename']).stem}:{frame['line']}" if frame else "autograd"] += event["size"]
    return ", ".join(f"{place} {size / GIB:.2f}" for place, size in sizes.most_common(12))


def measure(case: Case, folder: Path, tiny: bool, explains: bool) -> None:
    """In a process of its own. It says how much of the GPU it asks for, and waits for a line before it takes any."""
    import torch
    from transformers import PreTrainedModel

    import rmkit
    from rmkit.hardware import Hardware
    from rmkit.training.loop import Loop

    keywords = case.keywords(folder, tiny)
    limit = CARDS[case.card] * GIB
    estimate = estimated(case, keywords)
    share = min(limit, MARGIN * estimate.peak + GIB)
    print(f"asks for {share / GIB} GiB", flush=True)
    sys.stdin.readline()
    started = time.monotonic()
    if not tiny:
        torch.cuda.set_per_process_memory_fraction(share / torch.cuda.get_device_properties(0).total_memory)
    lines: list[str] = []
    listener = logging.Handler()
    listener.emit = lambda record: lines.append(record.getMessage())
    logging.getLogger("rmkit").addHandler(listener)
    take_step = Loop._step
    peaks = []

    def note_peak() -> None:
        peaks.append(round(torch.cuda.max_memory_allocated() / GIB, 2))
        if not tiny:
            torch.cuda.reset_peak_memory_stats()

    def record() -> None:
        if explains and not tiny:
            torch.cuda.memory._record_memory_history(context="alloc", stacks="python", max_entries=200_000)

    def report() -> None:
        line = next(line for line in lines if re.search(ESTIMATE, line))
        result = {"case": case.label, "estimate": float(re.findall(ESTIMATE, line)[0]), "measured": max(peaks)}
        result |= {"certain": round(estimate.certain / GIB, 2), "peaks": peaks}
        result |= {"between steps": round(torch.cuda.memory_allocated() / GIB, 2)}
        result |= {"reserved": round(torch.cuda.memory_reserved() / GIB, 2)}
        result |= {"retries": sum("Out of memory" in line for line in lines)}
        print(json.dumps(result | {"seconds": round(time.monotonic() - started), "line": line}), flush=True)
        if explains and not tiny:
            print("  held by", holders(torch.cuda.memory._snapshot()["device_traces"][0]), flush=True)
        os._exit(0)

    def watched(loop: Loop, step: int) -> Any:
        if step == 1:
            note_peak()  # of loading
        if step == STEPS:
            record()
        row = take_step(loop, step)
        note_peak()
        return report() if step == STEPS else row

    with (
        mock.patch.object(PreTrainedModel, "from_pretrained", random_weights(PreTrainedModel.from_pretrained.__func__)),
        mock.patch.object(Hardware, "free_bytes", staticmethod(lambda: int(limit) - torch.cuda.memory_allocated())),
        mock.patch.object(Loop, "_step", watched),
        as_first_of(case.gpus),
    ):
        if "max_steps" not in keywords:
            record()
        getattr(rmkit, case.command)(out=tempfile.mkdtemp(), **keywords)
    note_peak()
    report()


class Job:
    """A case's process."""

    def __init__(self, case: Case, command: list[str]) -> None:
        self.case = case
        self.log = Path(tempfile.mkdtemp()) / "log"
        with self.log.open("w") as log:
            self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=log, stderr=log)

    @property
    def gpu_gib(self) -> float:
        """Infinite until it has said so."""
        asked = re.search(r"asks for (\S+) GiB", self.log.read_text())
        return float(asked[1]) + CONTEXT_GIB if asked else math.inf

    @property
    def host_gib(self) -> float:
        """Without the libraries, which all jobs share."""
        memory = psutil.Process(self.process.pid).memory_info()
        return (memory.rss - memory.shared) / GIB

    def show(self, folder: Path) -> None:
        output = self.log.read_text()
        found = re.search(r'^({"case".*)(\n  held by.*)?', output, re.MULTILINE)
        if not found:
            print(f"{self.case.label}: failed\n{output[-900:]}", flush=True)
            return
        result = json.loads(found[1])
        with (folder / "peaks.jsonl").open("a") as file:
            print(found[1], file=file)
        print(f"{result['estimate'] / (result['measured'] or 1) - 1:+.0%} {found[0]}", flush=True)


def run_all(folder: Path, arguments: argparse.Namespace) -> None:
    """Processes import ahead of their turn, and the largest that there is room for on the GPU starts."""
    script = [sys.executable, __file__, *["--tiny"] * arguments.tiny, *["--explain"] * arguments.explain, str(folder)]
    cases = [(name, index, case) for name in arguments.sets for index, case in enumerate(SETS[name])]
    cases = [entry for entry in cases if re.search(arguments.only, entry[-1].label)]
    deadline = time.monotonic() + arguments.seconds
    waiting: list[Job] = []
    running: list[Job] = []
    while (cases or waiting or running) and time.monotonic() < deadline:
        while cases and len(waiting + running) < arguments.processes:
            name, index, case = cases.pop(0)
            waiting.append(Job(case, [*script, name, "--case", str(index)]))
        is_importing = any(job.process.poll() is None and job.gpu_gib == math.inf for job in waiting)
        for job in sorted(waiting, key=lambda job: -job.gpu_gib) if running or not is_importing else ():
            if job.process.poll() is not None or sum(other.gpu_gib for other in [*running, job]) <= arguments.gib:
                waiting.remove(job)
                running.append(job)
                job.process.stdin.close()
        for job in list(running):
            if job.process.poll() is not None:
                running.remove(job)
                job.show(folder)
        if sum(job.host_gib for job in waiting + running) > arguments.host_gib:
            job = max(waiting + running, key=lambda job: job.host_gib)
            print(f"{job.case.label}: stopped, at {job.host_gib:.0f} GiB of main memory", flush=True)
            job.process.kill()
            job.process.wait()
        time.sleep(0.1)
    for job in running + waiting:
        job.process.kill()
    for case in [job.case for job in running + waiting] + [case for *_, case in cases]:
        print(f"{case.label}: no time", flush=True)


def estimated(case: Case, keywords: dict[str, Any]) -> Any:
    """What the command would estimate on the case's cards. It needs no GPU."""
    import numpy as np
    import torch

    from rmkit.data.tokenize.corpus import Lengths
    from rmkit.memory.estimate import Estimator, Room
    from rmkit.options.commands import COMMANDS
    from rmkit.results.config import layered

    options = layered(COMMANDS[case.command.replace("_", "-")], keywords)
    rows = [json.loads(line) for line in Path(options.flat()["data"]).read_text().splitlines()]
    words = np.array([[len(text.split()) for text in row.values()] for row in rows])
    answers = words[:, 1 : 2 if case.command == "train_sft" else None] + 1  # with EOS
    lengths = Lengths(words[:, 0], answers.sum(1), np.full(len(rows), answers.shape[1]))
    room = Room(torch.device("cuda"), torch.bfloat16, CARDS[case.card] * GIB)
    return Estimator(None if case.command == "score" else lengths).estimate(options, room, case.gpus)


def print_table(folder: Path) -> None:
    """As Markdown."""
    results = folder / "peaks.jsonl"
    lines = results.read_text().splitlines() if results.exists() else []
    measured = {result["case"]: f"{result['measured']:.1f}" for result in map(json.loads, lines)}
    print("| GPUs (GiB free) | Model | Command | Tokens | Least, computed | Peak, computed | Peak, measured |")
    print("|---|---|---|---|---|---|---|")
    for case in SETS["table"]:
        estimate = estimated(case, case.keywords(folder, tiny=False))
        flags = ["--no-lora"] * ("lora" in case.options) + ["--load-in-4bit"] * ("load_in_4bit" in case.options)
        flags += ["--gradient-checkpointing"] * ("gradient_checkpointing" in case.options)
        prompt, answer = DATA[case.data]
        tokens = prompt.quantile(1 - 1e-9) + (answer.quantile(1 - 1e-9) if answer else case.options["max_new_tokens"])
        command = " ".join([case.command.replace("_", "-"), *flags, *["--shard"] * (case.gpus > 1)])
        gpus = f"{case.gpus} × " * (case.gpus > 1) + f"{case.card} ({CARDS[case.card]})"
        peak = "refused" if estimate.certain > CARDS[case.card] * GIB else f"{estimate.peak / GIB:.1f}"
        cells = [gpus, case.model.title(), f"`{command}`", f"{tokens:,}", f"{estimate.needed / GIB:.1f}", peak]
        print("|", " | ".join([*cells, measured.get(case.label, "not run")]), "|")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("sets", nargs="*")
    parser.add_argument("--only", default="", help="a regular expression that a case's label must match")
    parser.add_argument("--table", action="store_true")
    parser.add_argument("--gib", type=float, default=79, help="the GPU's memory")
    parser.add_argument("--host-gib", type=float, default=60, help="main memory for all cases together")
    parser.add_argument("--processes", type=int, default=12, help="the most at once")
    parser.add_argument("--explain", action="store_true", help="say which lines hold memory at the last step's peak")
    parser.add_argument("--seconds", type=float, default=3600, help="stop after this long")
    parser.add_argument("--tiny", action="store_true", help="try the script out on a CPU")
    parser.add_argument("--case", type=int, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    if arguments.case is not None:
        measure(SETS[arguments.sets[0]][arguments.case], arguments.folder, arguments.tiny, arguments.explain)
    elif arguments.table:
        print_table(arguments.folder)
    else:
        run_all(arguments.folder, arguments)


if __name__ == "__main__":
    main()
