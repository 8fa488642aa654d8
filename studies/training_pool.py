"""Run many small trainings at once, and keep only their numbers."""

from __future__ import annotations

import json
import logging
import multiprocessing
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import torch

import rmkit
from rmkit.commands import lifecycle
from rmkit.results.record import Run

Job = Mapping[str, Any]


@contextmanager
def trained(**options: Any) -> Iterator[Run]:
    """A train-rm run in a temporary folder, without its page."""
    with tempfile.TemporaryDirectory() as folder, mock.patch.object(lifecycle, "write_report"):
        yield rmkit.train_rm(out=Path(folder) / "run", save_steps=10**6, **options)


def _start_worker() -> None:
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)


def run_all(work: Callable[[Job], Job], jobs: Sequence[Job], results: Path, processes: int) -> None:
    """Append a line to `results` as each job finishes."""
    context = multiprocessing.get_context("spawn")
    with context.Pool(processes, _start_worker) as pool, results.open("a") as file:
        for result in pool.imap_unordered(work, jobs):
            print(json.dumps(result), file=file, flush=True)
