"""A run's page. The run's command chooses its sections, its charts and how its rows are shown."""

from __future__ import annotations

from pathlib import Path

from rmkit.reporting.files import products
from rmkit.reporting.html import write_page
from rmkit.reporting.layouts import headlines_of, layout_of
from rmkit.reporting.nightly_check import NightlyCheck
from rmkit.reporting.sections.base import RunData
from rmkit.reporting.sections.mistakes import mistakes
from rmkit.reporting.selection import ShownRows
from rmkit.reporting.subjects import subjects
from rmkit.results.record import Run


def write_report(run: Run, page: Path | None = None) -> None:
    """Draw the page from the run's folder, to `page` or else to the run's own report.html."""
    layout = layout_of(run.command)
    row_kind = layout.row_kind
    builders = list(layout.sections)
    name = run.path.resolve().name

    check = NightlyCheck.of(run)
    if check:
        run = check.gated(run)
        name = check.name
        row_kind = check.row_kind(row_kind)
        builders.insert(1, check.section)  # below the tiles
        if check.regressed and mistakes in builders:
            builders.remove(mistakes)  # the flipped examples take their place

    slice_columns = list(run.summary.get("details", {}).get("slices", ()))
    selection = ShownRows.of(run.examples(), row_kind, slice_columns)
    run_data = RunData(run, selection, headlines_of(run.command, run.metrics))
    sections = [section for section in (build(run_data) for build in builders) if section]
    top = {"name": name, "about": subjects(run), "products": products(run)}
    write_page("run.html", page or run.report, run=run, check=check, sections=sections, **top)
