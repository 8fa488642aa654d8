"""A nightly's pages and history.csv. They are rebuilt each time from the nights' folders."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from jinja2 import TemplateError

from rmkit.errors import InputError
from rmkit.reporting import charts
from rmkit.reporting.html import Badge, absolute, render_page, write_page
from rmkit.reporting.layout import Headline
from rmkit.reporting.page import write_report
from rmkit.reporting.pages import headlines_of
from rmkit.reporting.subjects import Subject, model_subject, subjects
from rmkit.results.decision import BEST_TO_WORST, DO_NOT_SHIP, SHIP, UNPROVEN, Decision
from rmkit.results.files import replacing, write_csv
from rmkit.results.history import NIGHT_NAME, NOT_RATES, CheckEntry, History, Night
from rmkit.results.record import Run
from rmkit.results.safety.destinations import PAGE_SIGNATURE

if TYPE_CHECKING:
    import pandas as pd

SYMBOLS: dict[Decision | None, str] = {SHIP: "✓", UNPROVEN: "?", DO_NOT_SHIP: "✗", None: "·"}
NIGHT_MARK = b'<meta name="rmkit-night"'  # in the head of a check's page that was drawn with its night
NIGHT_FILES = ("summary.md", "junit.xml", "summary.json", "config.yaml")
UNDRAWABLE = (InputError, OSError, LookupError, TypeError, ValueError, AttributeError, TemplateError)

GRID_NIGHTS = 21
TREND_NIGHTS = 180
TRENDS = {
    "accuracy": "accuracy",
    "auc": "AUC",
    "eos_rate": "stop rate",
    "rouge_l": "ROUGE-L",
    "win_rate": "win rate",
    "reward": "mean reward",
    "watched_win_share": "share of wins",
}
FIRST_COLUMNS = ("night", "check", "command", "model", "status", "reused", "decision")


@dataclass(frozen=True)
class Cell:
    """One check on one night."""

    entry: CheckEntry
    decision: Decision | None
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
        if self.entry.status == "broken":
            return Badge("Broken", "bad")
        return Badge.of(self.decision) if self.decision else Badge("Done", "info")

    @property
    def gravity(self) -> tuple[int, bool]:
        """A page lists the gravest check first."""
        return BEST_TO_WORST.index(self.decision or SHIP), self.entry.status != "passed"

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


def write_history(latest: Run, page: Path, *, redraw_checks: bool = False) -> None:
    """Draw the index of the history whose folder is `latest`, and bring the nights' own pages up to date.

    With `redraw_checks`, every check's page that was drawn without its night is drawn again.
    """
    nights = History.read(latest.path).nights
    table = history_table(nights)
    rows = table.where(table.notna(), None).to_dict("records")
    write_csv(latest.path / "history.csv", list(table.columns), rows)

    night_name = latest.stored.details.get("night")  # None if the last nightly did not reach its end
    tonight = next((night for night in nights if night.name == night_name), None)
    cells = {}
    for night in nights:
        draw_check_pages(night, every_check=redraw_checks)
        cells[night.name] = cells_of(night)
        write_night_page(night, cells[night.name], night.run.report)

    current_names = list(nights[-1].checks) if nights else []
    write_page(
        "history.html",
        page,
        latest=latest,
        folder=latest.path,
        tonight=tonight,
        nights=nights,
        nights_per_grid=GRID_NIGHTS,
        cells=cells,
        names=list(dict.fromkeys(name for night in reversed(nights) for name in night.checks)),
        current_names=current_names,
        charts=list(_trends(table, nights[-TREND_NIGHTS:], current_names)),
    )


def write_nightly_page(run: Run, page: Path) -> None:
    """Redraw what `rmkit report` was given: a whole history, or one night of it."""
    folder = absolute(run.path)
    nights = History.read(folder.parent).nights if NIGHT_NAME.match(folder.name) else []
    night = next((night for night in nights if night.name == folder.name), None)
    if night is None:
        write_history(run, page, redraw_checks=True)
        return
    draw_check_pages(night, every_check=True)
    write_night_page(night, cells_of(night), page)


def history_table(nights: Sequence[Night]) -> pd.DataFrame:
    """A row for each night and check, with every metric."""
    import pandas as pd  # slow to import, and a mistake in the options comes through this module

    rows = []
    for night in nights:
        for name, entry in night.checks.items():
            decision = night.decision_of(name)
            first_cells = (night.name, name, entry.command, entry.model, entry.status, entry.reused, decision)
            rows.append(dict(zip(FIRST_COLUMNS, first_cells, strict=True)) | entry.metrics)
    # dtype=object keeps counts whole in a column that some checks lack.
    return pd.DataFrame(rows, columns=None if rows else FIRST_COLUMNS, dtype=object)


def _trends(table: pd.DataFrame, nights: Sequence[Night], check_names: Iterable[str]) -> Iterator[charts.Chart]:
    numbers = {night.name: night.number for night in nights}
    recent = table[table["night"].isin(numbers)]
    for name in check_names:
        for metric, label in TRENDS.items():
            columns = ["night", metric, f"{metric}_low", f"{metric}_high"]
            points = recent[recent["check"] == name].reindex(columns=columns).dropna(subset=[metric])
            if points.empty:
                continue
            night_names, values, lows, highs = (points[column].tolist() for column in columns)
            curve = charts.Curve([numbers[night] for night in night_names], values)
            band = charts.Band(lows, highs)
            yield charts.lines(
                f"{name}: {label}",
                {label: curve},
                "night",
                y=f"{label}, with its 95% interval",
                rates=metric not in NOT_RATES,
                band=band,
            )
