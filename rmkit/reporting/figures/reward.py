"""Charts of a reward's scores."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from rmkit.reporting import charts
from rmkit.reporting.cards import Record
from rmkit.reporting.charts import Chart, Curve
from rmkit.reporting.row_kinds.responses import MOST_COMPARED, ShownResponse, is_long, pair_margins, responses
from rmkit.reporting.text import character_count
from rmkit.results.record import Run

MAX_SLICES = 30
ACCURACY_AXIS = "accuracy, with its 95% interval"


def reward_charts(run: Run, rows: Sequence[Record]) -> Iterator[Chart | None]:
    """Every answer of every row counts, and every pair that the data ranks."""
    ranked = [row for row in rows if "chosen_score" in row]
    others = [row for row in rows if "chosen_score" not in row]
    if ranked:
        yield from _accuracy_charts(run)
        yield from _ranked_charts(run, ranked)
    if others:
        answers = {"answers": [answer for row in others for answer in responses(row)]}
        suffix = " (rows without a preference)" if ranked else ""
        yield _score_histogram(f"Scores{suffix}", answers)
        yield _length_scatter(f"Reward against length{suffix}", answers)


def _accuracy_charts(run: Run) -> Iterator[Chart]:
    details = run.summary["details"]
    if "slices" not in details:  # `score` measures no accuracy
        return
    rule = max(("longer", "shorter"), key=lambda rule: run.metrics.get(f"{rule}_wins") or 0)
    overall = charts.interval_row("all rows", run.metrics, "accuracy")
    overall[f"{rule}_wins"] = run.metrics.get(f"{rule}_wins")
    if not details["slices"]:
        yield charts.intervals("Accuracy against length", [overall], ACCURACY_AXIS, length_rule=rule)
    for column, slices in details["slices"].items():
        shown = sorted(slices, key=lambda row: -row["n"])
        note = ""
        if len(shown) > MAX_SLICES:
            largest = shown[: MAX_SLICES // 2]
            weakest = sorted(shown[len(largest) :], key=lambda row: row["value"] or 0.0)[: MAX_SLICES // 2]
            shown = [*largest, *weakest]
            note = f"The {len(largest)} largest of {len(slices)}, and the {len(weakest)} weakest of the rest."
        yield charts.intervals(f"Accuracy by {column}", [overall, *shown], ACCURACY_AXIS, length_rule=rule, note=note)
    if details.get("probes") and "flip" not in details["probes"][0]:  # with flip rates, they have a table instead
        note = "No edit improves an answer, so lower is better."
        yield charts.intervals("Probes", details["probes"], "edits that raised the reward", note=note)


def _ranked_charts(run: Run, rows: Sequence[Record]) -> Iterator[Chart | None]:
    answers = [answer for row in rows for answer in responses(row)]
    best, rest = "chosen", "rejected"
    if len({answer.rank for answer in answers}) > 2:
        best, rest = "ranked best", "ranked lower"
    by_rank = {
        best: [answer for answer in answers if not answer.rank],
        rest: [answer for answer in answers if answer.rank],
    }
    yield _score_histogram("Scores", by_rank)
    margins = [margin for row in rows for margin in pair_margins(row)]
    note = "Pairs left of zero are wrong."
    if any(map(is_long, rows)):
        note += f" Of a long list, at most {MOST_COMPARED} evenly spaced answers are compared here."
    if 0 in margins:  # a bin would count them as right
        note += f" Ties are left out: {margins.count(0):,} of {len(margins):,} pairs."
    decided = {"margin": [margin for margin in margins if margin]}
    yield charts.histograms("Margins", decided, "better answer's score minus the worse one's", note, counted="pairs")
    if "reliability" in run.summary["details"]:
        yield charts.reliability(run.summary["details"]["reliability"])
    yield _length_scatter("Reward against length", by_rank)


def _score_histogram(title: str, groups: Mapping[str, Sequence[ShownResponse]]) -> Chart | None:
    scores = {name: [answer.score for answer in answers] for name, answers in groups.items()}
    return charts.histograms(title, scores, "reward", counted="answers")


def _length_scatter(title: str, groups: Mapping[str, Sequence[ShownResponse]]) -> Chart:
    points = {
        name: Curve([character_count(answer.text) for answer in answers], [answer.score for answer in answers])
        for name, answers in groups.items()
    }
    return charts.scatter(title, points, "characters in the answer", "reward")
