"""Each process's peak memory under --shard, in every phase of training, resuming and export, against its share.

python sharded_memory.py DIR [--device cuda] [--processes 4] [--narrower 4] [--jobs LoRA]

The model is Llama-3-8B with its widths, vocabulary and LoRA rank divided by --narrower, so its parts keep their
proportions. A peak counts all that the process holds beyond what it held before: resident memory, sampled every 5 ms,
and on a GPU torch's own peak. With fewer GPUs than processes, all share the first. The default needs 12 GB of memory,
and --narrower 16 is enough to try it out.
"""

import argparse
import ctypes
import gc
import multiprocessing
import os
import socket
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import psutil
import torch
from workload import SHAPES, write_data, write_model

import rmkit
import rmkit.commands.export
import rmkit.commands.train_sft
from rmkit.runtime import Runtime
from rmkit.training import run
from rmkit.training.checkpoints import StoredCheckpoint
from rmkit.training.loop import Loop

WATCHED = [
    (Runtime, "start", "load"),
    (StoredCheckpoint, "load", "resume"),
    (Loop, "restore", "resume"),
    (Loop, "_step", "step"),
    (Loop, "_save", "checkpoint"),
    (run, "save_model", "save and check"),
]
# The bytes for each weight that a phase must hold: a bf16 base; or fp32 weights, two moments and a gradient.
BYTES = {
    "all weights": {"load": 4, "resume": 12, "step": 16, "checkpoint": 12, "save and check": 4, "export": 4},
    "LoRA": {"load": 2, "step": 2, "checkpoint": 2, "save and check": 2, "export": 4},
}
ADAPTER_BYTES = {"load": 4, "step": 16, "checkpoint": 12, "save and check": 4, "export": 0}
PHASES = [(job, phase) for job, phases in BYTES.items() for phase in phases]
LORA_RANK = 16
IDLE = -1
M_MMAP_THRESHOLD = -3


class Meter:
    """One process's peaks. The parent samples its resident memory, so that no sample waits for the GIL."""

    def __init__(self, context: Any) -> None:
        self.phase = context.RawValue("i", IDLE)
        self.before = context.RawValue("q", 0)
        self.host = context.RawArray("q", len(PHASES))
        self.gpu = context.RawArray("q", len(PHASES))

    def sample(self, process: psutil.Process) -> None:
        phase = self.phase.value
        resident = process.memory_info().rss - self.before.value
        if phase == self.phase.value != IDLE:
            self.host[phase] = max(self.host[phase], resident)

    def start(self) -> None:
        """Count from here."""
        gc.collect()
        self.before.value = psutil.Process().memory_info().rss
        self._on_gpu = torch.cuda.memory_allocated()

    @contextmanager
    def during(self, job: str, name: str) -> Iterator[None]:
        phase = self.phase.value = PHASES.index((job, name))
        if torch.cuda.is_initialized():
            torch.cuda.reset_peak_memory_stats()
        try:
            yield
        finally:
            self.phase.value = IDLE
            self.gpu[phase] = max(self.gpu[phase], torch.cuda.max_memory_allocated() - self._on_gpu)


def train_and_export(meter: Meter, job: str, model: Path, out: Path, options: dict[str, Any]) -> None:
    """SFT. With all weights, it is stopped after its first checkpoint, and resumed."""

    def watched(function: Callable[..., Any], name: str) -> Callable[..., Any]:
        return lambda *args, **kwargs: meter.during(job, name)(function)(*args, **kwargs)

    def stop(loop: Loop) -> None:
        if len(loop.history) == 1:
            raise rmkit.RunError("Stopped, to be resumed.")

    options = options | {"model": model, "out": out / "run", "lora": job == "LoRA"}
    with ExitStack() as stack:
        for owner, method, name in WATCHED:
            stack.enter_context(mock.patch.object(owner, method, watched(getattr(owner, method), name)))
        meter.start()
        if job != "LoRA":
            with mock.patch.object(Loop, "_check_finite", stop), suppress(rmkit.RunError):
                rmkit.train_sft(**options)
            gc.collect()
        rmkit.train_sft(**options, resume=True)
    gc.collect()
    with meter.during(job, "export"):
        rmkit.export(out / "run", out=out / "export", device=options["device"])


def work(rank: int, port: int, meter: Meter, models: list[Path], out: Path, given: argparse.Namespace) -> None:
    # A real model's matrices are too large for malloc to keep once they are freed. These must behave alike.
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 2**16)
    torch.set_num_threads(1)  # as under torchrun
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(given.processes))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo")
    if torch.cuda.device_count() < given.processes:  # NCCL takes them for hosts with a GPU each
        os.environ.update(LOCAL_RANK="0", NCCL_HOSTID=f"host-{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    options = {"data": given.folder / "tldr-8.jsonl", "device": given.device, "shard": True}
    options |= {"batch_size": given.processes, "max_steps": 2, "warmup_steps": 0, "eval_share": 0}
    tiny, model = models
    for job in given.jobs:
        own = {"lora_r": LORA_RANK // given.narrower, "dtype": "bf16"} if job == "LoRA" else {}
        unread = Meter(multiprocessing)  # the tiny model only brings the libraries into memory
        train_and_export(unread, job, tiny, out / f"tiny {job}", options | own)
        train_and_export(meter, job, model, out / job, options | own)


def write_workload(folder: Path, narrower: int) -> list[Path]:
    shape = SHAPES["llama-8b"]
    names = ("vocabulary", "width", "mlp_width", "heads", "kv_heads")
    sizes = {name: max(getattr(shape, name) // narrower, 1) for name in names}
    SHAPES[f"llama-8b-by-{narrower}"] = replace(shape, **sizes)
    write_data(folder, "tldr", 8, tiny=True)
    return [write_model(folder / "tiny", "llama-8b", tiny=True), write_model(folder, f"llama-8b-by-{narrower}")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=lambda path: Path(path).resolve())
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--processes", type=int, default=4)
    parser.add_argument("--narrower", type=int, choices=(1, 2, 4, 8, 16), default=4)
    parser.add_argument("--jobs", nargs="+", choices=BYTES, default=list(BYTES))
    given = parser.parse_args()
    context = multiprocessing.get_context("fork")  # so this process must not touch the GPU
    with context.Pool(1) as pool:
        models = pool.apply(write_workload, (given.folder, given.narrower))
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    meters = [Meter(context) for _ in range(given.processes)]
    with tempfile.TemporaryDirectory(dir=given.folder) as out:
        workers = [
            context.Process(target=work, args=(rank, port, meter, models, Path(out), given))
            for rank, meter in enumerate(meters)
        ]
        for worker in workers:
            worker.start()
        processes = [psutil.Process(worker.pid) for worker in workers]
        with suppress(KeyboardInterrupt):  # the phases so far are still printed
            while any(worker.is_alive() for worker in workers):
                for meter, process in zip(meters, processes, strict=True):
                    with suppress(psutil.Error):
                        meter.sample(process)
                time.sleep(0.005)
        for worker in workers:
            worker.kill()
            worker.join()
        adapters = Path(out, "LoRA").rglob("adapter_model.safetensors")
        adapter = max((file.stat().st_size for file in adapters), default=0) // torch.float32.itemsize

    weights = sum(file.stat().st_size for file in models[1].glob("*.safetensors")) // torch.bfloat16.itemsize
    print(f"{weights:,} weights on {given.processes} processes. The largest peak of any, in shares:\n")
    print("| Training | Phase | Share, MiB | Host | GPU |\n|---|---|---|---|---|")
    for index, (job, phase) in enumerate(PHASES):
        share = (
            BYTES[job][phase] * weights + (ADAPTER_BYTES[phase] * adapter if job == "LoRA" else 0)
        ) / given.processes
        host = max(meter.host[index] for meter in meters) / share
        gpu = max(meter.gpu[index] for meter in meters) / share
        if job in given.jobs:
            print(f"| {job} | {phase} | {share / 2**20:.0f} | {host:.2f} | {gpu:.2f} |")
    if any(worker.exitcode for worker in workers):
        raise SystemExit("A process failed, so the table is incomplete.")


if __name__ == "__main__":
    main()
