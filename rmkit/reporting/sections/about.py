"""How the run was made."""

from __future__ import annotations

import shlex
from collections.abc import Iterator

import yaml

from rmkit.reporting.files import records
from rmkit.reporting.numbers import interval, shown, within_limits
from rmkit.reporting.sections.base import RunData, Section


def about(data: RunData) -> Section | None:
    """Self-checks, data, models, hardware, versions, every metric, and the command that repeats the run."""
    run = data.run
    content = {
        "files": records(run),
        "repeat": shlex.join(["rmkit", run.command, "--config", str(run.path / "config.yaml")]),
        "config": yaml.safe_dump(run.config, sort_keys=False, allow_unicode=True),
        "metrics": list(_every_metric(data)),
        "rendered": data.details.get("rendered"),
    }
    return Section("about.html", content, "This run")


def _every_metric(data: RunData) -> Iterator[tuple[str, str, str]]:
    """Each name, value and interval, on the scale that summary.json has them."""
    metrics = data.run.metrics
    kinds = {line.metric: line.kind for line in data.headlines}
    for name, value in metrics.items():
        if name.endswith(("_low", "_high")):
            continue
        bounds = (metrics.get(f"{name}_low"), metrics.get(f"{name}_high"))
        low, high = (None if bound is None else within_limits(bound, kinds.get(name, "number")) for bound in bounds)
        yield name, shown(value), interval(low, high)
