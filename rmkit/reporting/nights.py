"""A night's checks as the nightly's pages show them, and each night's own page."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from jinja2 import TemplateError

from rmkit.errors import InputError
from rmkit.reporting.headlines import Headline
from rmkit.reporting.html import render_page
from rmkit.reporting.layouts import headlines_of
from rmkit.reporting.outcome import Badge
from rmkit.reporting.page import write_report
from rmkit.reporting.subjects import Subject, model_subject, subjects
from rmkit.results.decision import BEST_TO_WORST, DO_NOT_SHIP, SHIP, UNPROVEN, Decision
from rmkit.results.files import replacing
from rmkit.results.history import CheckEntry, Night
from rmkit.results.record import Run
from rmkit.results.safety.destinations import PAGE_SIGNATURE

SYMBOLS: dict[Decision, str] = {SHIP: "✓", UNPROVEN: "?", DO_NOT_SHIP: "✗"}
NIGHT_MARK = b'<meta name="rmkit-night"'  # in the head of a check's page that was drawn with its night
NIGHT_FILES = ("summary.md", "junit.xml", "summary.json", "config.yaml")
UNDRAWABLE = (InputError, OSError, LookupError, TypeError, ValueError, AttributeError, TemplateError)


@dataclass(frozen=True)
class Cell:
    """One check on one night."""

    entry: CheckEntry
    decision: Decision
    page: Path | None
    is_pruned: bool
    subjects: list[Subject]

    @classmethod
    def of(cls, night: Night, name: str) -> Cell:
        """As its files stand now."""
        entry = night.checks[name]
        folder = night.run.path / entry.folder
        page = folder / "report.html"
        is_gone = not page.is_file() and not (folder / "summary.json").is_file()
        is_pruned = is_gone and entry.status != "broken"
        about = model_subject(entry.command, entry.model)
        with suppress(*UNDRAWABLE):
            about = subjects(Run.open(folder)) or about
        return cls(entry, night.decision_of(name), page if page.is_file() else None, is_pruned, about)

    @property
    def badge(self) -> Badge:
        """The same as at the top of its own page."""
        return Badge("Broken", "bad") if self.entry.status == "broken" else Badge.of(self.decision)

    @property
    def gravity(self) -> tuple[int, bool]:
        """A page lists the gravest check first."""
        return BEST_TO_WORST.index(self.decision), self.entry.status != "passed"

    @property
    def symbol(self) -> str:
        """Its mark in the grid, which does not depend on colour."""
        return "!" if self.entry.status == "broken" else SYMBOLS[self.decision]

    @property
    def headline(self) -> Headline | None:
        """Its first headline number."""
        return next(iter(headlines_of(self.entry.command, self.entry.metrics)), None)


def cells_of(night: Night) -> dict[str, Cell]:
    """By the name of the check."""
    return {name: Cell.of(night, name) for name in night.checks}


def draw_check_pages(night: Night, *, every_check: bool) -> None:
    """Draw the checks' pages that are missing, and those under a red mark that were drawn without their night.

    With `every_check`, the other pages that were drawn without their night are drawn again too.
    """
    for name, entry in night.checks.items():
        page = night.run.path / entry.folder / "report.html"
        is_wanted = every_check or night.decision_of(name) == DO_NOT_SHIP or not page.exists()
        if is_wanted and NIGHT_MARK not in _content(page, 8192):
            with suppress(*UNDRAWABLE):  # it is pruned, or it is damaged, which the night's findings say
                write_report(Run.open(page.parent))


def write_night_page(night: Night, cells: dict[str, Cell], page: Path) -> None:
    """A page that is up to date is not written again, and a file that is not rmkit's is left alone."""
    files = [night.run.path / name for name in NIGHT_FILES if (night.run.path / name).is_file()]
    html = render_page("night.html", page, night=night, cells=cells, files=files)
    present = _content(page)
    if present == html.encode(errors="backslashreplace") or (present and PAGE_SIGNATURE not in present):
        return
    with replacing(page) as file:
        file.write(html)


def _content(file: Path, size: int = -1) -> bytes:
    if not file.is_file():
        return b""
    with file.open("rb") as stream:
        return stream.read(size)
