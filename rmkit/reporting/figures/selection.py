"""Charts of the best answers against the others."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from rmkit.reporting import charts
from rmkit.reporting.cards import Record
from rmkit.reporting.charts import Chart, Curve
from rmkit.reporting.text import TurnParts
from rmkit.results.record import Run


def selection_charts(run: Run, rows: Sequence[Record]) -> Iterator[Chart | None]:
    """Rewards, and rewards against length."""
    scores: dict[str, list[float]] = {"best": [], "others": [], "did not stop": []}
    lengths: dict[str, list[int]] = {name: [] for name in scores}
    for row in rows:
        for index, (response, score) in enumerate(zip(row["responses"], row["scores"], strict=True)):
            name = "best" if index == 0 and row["has_best"] else "others"
            if not row["finished"][index]:
                name = "did not stop"
            if score is not None:
                scores[name].append(score)
                lengths[name].append(len(TurnParts.in_text(response).text))
    yield charts.histograms("Rewards", scores, "reward", "Use it to choose --min-reward.", counted="answers")
    if any(scores.values()):
        points = {name: Curve(lengths[name], scores[name]) for name in scores}
        note = "If the best answers lie to one side, the reward selects for length."
        yield charts.scatter("Reward and length", points, "characters", "reward", note)
