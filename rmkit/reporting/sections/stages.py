"""The stages of the demo."""

from __future__ import annotations

from rmkit.reporting.sections.base import RunData, Section
from rmkit.results.migrate import upgraded_summary
from rmkit.results.record import Run
from rmkit.results.safety.ownership import run_in


def stages(data: RunData) -> Section | None:
    """A link to each stage's own report, with the decision that it shows."""
    runs = []
    for stage in data.details.get("stages", ()):
        folder = data.run.path / stage["name"]
        as_recorded = {"command": stage["name"], "metrics": {}, "findings": [], **stage}
        runs.append(run_in(folder) or Run(folder, upgraded_summary(as_recorded)))
    return Section("stages.html", runs) if runs else None
