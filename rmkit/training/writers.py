"""The listeners that a training command gives the loop. Those that write to the run folder are here."""

from __future__ import annotations

import time

from rmkit.console import is_main_process
from rmkit.engine.base import Engine
from rmkit.options.training import Training
from rmkit.reporting.page import write_report
from rmkit.results.folder import RunFolder
from rmkit.results.result import Result
from rmkit.training.history import History
from rmkit.training.listeners import EarlyStopping, Evaluation, Goal, KeepBest, Listener
from rmkit.training.tasks.base import Task

REFRESH_SECONDS = 60


class StepWriter(Listener):
    """Keeps metrics.csv up to date. Its first write also moves the checkpoints of an overwritten run aside."""

    def __init__(self, run: RunFolder) -> None:
        self._run = run

    def start(self, history: History) -> None:
        self._run.write_steps(history)

    def after_step(self, history: History) -> None:
        self._run.write_steps(history)


class ReportRefresher(Listener):
    """Draws the report of the unfinished run now and then, and leaves the task's details in the run at the end."""

    def __init__(self, run: RunFolder, task: Task, total_steps: int) -> None:
        self._run = run
        self._task = task
        self._total_steps = total_steps
        self._last_refresh = time.monotonic()

    def after_step(self, history: History) -> None:
        if time.monotonic() - self._last_refresh <= REFRESH_SECONDS or not is_main_process():
            return
        self._record_details()
        status = f"Not finished: at step {len(history)} of {self._total_steps} when last seen."
        write_report(self._run.write_summary(status, finished=False))
        self._last_refresh = time.monotonic()

    def close(self) -> None:
        self._record_details()

    def _record_details(self) -> None:
        self._run.record(Result(details={"training": self._task.details()}))


def evaluation_listeners(
    evaluation: Evaluation, goal: Goal, engine: Engine, options: Training, *, can_condemn: bool = False
) -> list[Listener]:
    """What `--keep-best` and `--early-stopping-patience` ask for, after the evaluation that they follow."""
    listeners: list[Listener] = [evaluation]
    if options.keep_best:
        listeners.append(KeepBest(goal, engine, or_the_start=can_condemn))
    if options.early_stopping_patience:
        listeners.append(EarlyStopping(goal, options.early_stopping_patience, evaluation.total_steps))
    return listeners
