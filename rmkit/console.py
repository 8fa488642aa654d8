"""Messages, through `logging`, and progress: bars on a terminal and in a notebook, and log lines anywhere else."""

from __future__ import annotations

import logging
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Protocol

from rich.console import Console, RenderableType
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn
from rich.text import Text

IN_NOTEBOOK = Console().is_jupyter
# A notebook paints stderr red, and rich's own Jupyter mode makes each line an output of its own that does not wrap.
console = Console(
    stderr=not IN_NOTEBOOK, force_jupyter=False, markup=False, highlight=False, emoji=False, soft_wrap=True
)
REDRAW_EVERY_SECONDS = 0.2
BAR_WIDTH = 30
LOG_EVERY_SECONDS = 10
LEVEL_STYLES = {logging.WARNING: "yellow", logging.ERROR: "red"}


class Advance(Protocol):
    """Reports that `count` more items are done. `note` is shown with the count."""

    def __call__(self, count: int = 1, note: str = "") -> None: ...


def is_main_process() -> bool:
    """Whether this is rank 0, or the only process. It alone prints and writes the run folder."""
    return os.environ.get("RANK", "0") == "0"


def printable(text: str) -> str:
    """`text` with its control characters escaped, so that data or a model cannot steer the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], text)


class ConsoleHandler(logging.Handler):
    """Prints the first process's messages. A record may choose its look with `extra={"style": "bold"}`."""

    def emit(self, record: logging.LogRecord) -> None:
        if is_main_process():
            style = getattr(record, "style", LEVEL_STYLES.get(record.levelno))
            console.print(printable(self.format(record)), style=style)


# A host program quiets rmkit, progress included, with logging.getLogger("rmkit").setLevel(logging.WARNING).
log = logging.getLogger("rmkit")
if log.level == logging.NOTSET:
    log.setLevel(logging.INFO)
if not log.handlers:
    log.addHandler(ConsoleHandler())
    log.propagate = False  # a handler on the root logger would print each message again


class _ProgressLines:
    """Progress as log lines: one every few seconds, and the first and last if they carry a note."""

    def __init__(self, label: str, total: int | None, done: int) -> None:
        self._label = label
        self._total = total
        self._done = done
        self._last_logged = time.monotonic()

    def __call__(self, count: int = 1, note: str = "") -> None:
        self._done += count
        is_due = time.monotonic() - self._last_logged > LOG_EVERY_SECONDS
        is_noted_end = bool(note) and self._done in (1, self._total)
        if self._label and (is_due or is_noted_end):
            self._last_logged = time.monotonic()
            position = f"{self._done}/{self._total}" if self._total else str(self._done)
            log.info(f"{self._label} {position} {note}".rstrip())


class _TerminalBar(Progress):
    """The note has a line of its own: beside the bar, it would crowd out the count on a terminal of 80 columns."""

    def get_renderables(self) -> Iterator[RenderableType]:
        yield from super().get_renderables()
        yield from (Text(task.fields["note"]) for task in self.tasks if task.fields["note"])


class _NotebookBar:
    """Progress as one output that is redrawn in place. It needs no widgets, and it appears only for slow loops."""

    def __init__(self, label: str, total: int | None, done: int) -> None:
        self._label = label
        self._total = total
        self._done = done
        self._note = ""
        self._last_drawn = time.monotonic()
        self._output: Any = None

    def __call__(self, count: int = 1, note: str = "") -> None:
        self._done += count
        self._note = note
        if time.monotonic() - self._last_drawn > REDRAW_EVERY_SECONDS:
            self._draw()

    def finish(self) -> None:
        """Leave the final count in the notebook."""
        if self._output:
            self._draw()

    def _draw(self) -> None:
        from IPython.display import display

        position = str(self._done)
        if self._total:
            filled = min(BAR_WIDTH * self._done // self._total, BAR_WIDTH)
            position = f"{'█' * filled:░<{BAR_WIDTH}} {self._done}/{self._total}"
        content = {"text/plain": printable(f"{self._label} {position} {self._note}".rstrip())}
        if self._output:
            self._output.update(content, raw=True)
        else:
            self._output = display(content, raw=True, display_id=True)
        self._last_drawn = time.monotonic()


@contextmanager
def progress(label: str, total: int | None, done: int = 0) -> Iterator[Advance]:
    """Show the progress of a loop, which calls what this yields. An empty label shows nothing."""
    is_shown = label and is_main_process() and log.isEnabledFor(logging.INFO)
    if is_shown and IN_NOTEBOOK:
        notebook_bar = _NotebookBar(label, total, done)
        yield notebook_bar
        notebook_bar.finish()
    elif is_shown and console.is_terminal:
        columns = (BarColumn(), MofNCompleteColumn(), TimeRemainingColumn())
        with _TerminalBar(label, *columns, console=console, transient=True) as bar:
            task = bar.add_task(label, total=total, completed=done, note="")
            yield lambda count=1, note="": bar.update(task, advance=count, note=note)
        last = bar.tasks[0]
        if last.fields["note"]:  # the bar is gone, and the last numbers should stay
            log.info(f"{label} {last.completed:.0f}/{total} {last.fields['note']}")
    else:
        yield _ProgressLines(label, total, done)
