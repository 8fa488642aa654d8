"""Charts of two sides' answers to the same prompts."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from rmkit.reporting import charts
from rmkit.reporting.cards import Record
from rmkit.reporting.charts import Chart
from rmkit.reporting.row_kinds.compared import deciding_reward
from rmkit.results.record import Run


def before_and_after_charts(run: Run, rows: Sequence[Record]) -> Iterator[Chart | None]:
    """A policy against its own start."""
    return _side_charts(rows, {"after": "", "before": "before_"})


def baseline_charts(run: Run, rows: Sequence[Record]) -> Iterator[Chart | None]:
    """A policy against a baseline."""
    return _side_charts(rows, {"model": "", "baseline": "baseline_"})


def _side_charts(rows: Sequence[Record], prefixes: Mapping[str, str]) -> Iterator[Chart | None]:
    scores = {side: [deciding_reward(row, prefix) for row in rows] for side, prefix in prefixes.items()}
    lengths = {side: [row[f"{prefix}length"] for row in rows] for side, prefix in prefixes.items()}
    which = "Evaluated" if any(row.get("seen_prompt") for row in rows) else "Held-out"
    yield charts.histograms(f"{which} scores", scores, "reward, after any penalties", counted="answers")
    yield charts.histograms(f"{which} lengths", lengths, "tokens", counted="answers")
