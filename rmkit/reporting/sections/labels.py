"""Results on attributes, thumbs and votes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from rmkit.reporting import charts
from rmkit.reporting.cards import Record
from rmkit.reporting.headlines import HeadlineMetric
from rmkit.reporting.numbers import NumberFormat, shown, with_interval
from rmkit.reporting.sections.base import RunData, Section
from rmkit.reporting.sections.table import table_section
from rmkit.reporting.svg import INK, SERIES, draw
from rmkit.results.record import Run

if TYPE_CHECKING:
    from matplotlib.axes import Axes

AUC = HeadlineMetric(
    "auc", "AUC on thumbs", "number", "length_auc", "longer wins", ("length_baseline_auc", "shorter wins")
)
VOTE_HEADLINES = (
    HeadlineMetric("accuracy_ceiling", "Ceiling on accuracy", "rate"),
    HeadlineMetric("agreement", "Two annotators agree", "rate", "chance_agreement", "by chance"),
)


def _with_interval(row: Mapping[str, Any], kind: NumberFormat) -> str:
    return with_interval(row["value"], row["low"], row["high"], kind)


def attributes(data: RunData) -> Section | None:
    """How well each output follows its ratings."""
    metrics = data.run.metrics
    rows = []
    for attribute in data.details.get("attributes", []):
        prefix = f"attribute/{attribute['name']}"
        rows.append(
            [
                attribute["name"],
                shown(attribute["weight"]),
                shown(attribute["n"]),
                _with_interval(charts.interval_row("", metrics, f"{prefix}/correlation"), "number"),
                _with_interval(charts.interval_row("", metrics, f"{prefix}/accuracy"), "rate"),
                shown(metrics.get(f"{prefix}/rmse")),
                shown(metrics.get(f"{prefix}/rating_std")),
            ]
        )
    return table_section(
        "Attributes",
        ["Attribute", "Weight", "Ratings", "Rank correlation", "Accuracy", "Error (RMSE)", "Spread of ratings"],
        rows,
        note="Accuracy is on two responses to one prompt whose ratings differ. In brackets are 95% intervals. "
        "The rest of this page is about the weighted sum.",
    )


def auc_by_slice(data: RunData) -> Section | None:
    """For thumbs, with subsets or --slice-by."""
    rows = [
        [row["name"], shown(row["n"]), _with_interval(row, "number")] for row in data.details.get("auc_by_slice", [])
    ]
    return table_section("AUC by slice", ["Slice", "Responses", "AUC"], rows)


def accuracy_by_agreement(data: RunData) -> Section | None:
    """A reward should be right most often where the annotators agreed."""
    metrics = data.run.metrics
    rows = [
        [group["name"], shown(group["n"]), _with_interval(group, "rate")]
        for group in data.details.get("accuracy_by_agreement", [])
    ]
    note = (
        f"The reward sides with {shown(metrics.get('vote_accuracy'), 'rate')} of the single votes. No reward can side "
        f"with more than {shown(metrics.get('vote_ceiling'), 'rate')} of them. A vote for a tie counts as half."
    )
    return table_section("Accuracy by agreement", ["Votes for the label", "Pairs", "Accuracy"], rows, note=note)


def annotators(data: RunData) -> Section | None:
    """The annotators who least often side with the others."""
    metrics = data.run.metrics
    rows = [
        [row["name"], shown(row["n"]), _with_interval(row, "rate"), "at chance" if row["at_chance"] else ""]
        for row in data.details.get("annotators", [])
    ]
    note = (
        f"The lowest {len(rows)} of the {shown(metrics.get('annotators'))} annotators with enough votes. "
        f"The median is {shown(metrics.get('annotator_agreement'), 'rate')}."
    )
    return table_section("Annotators", ["Annotator", "Votes", "Sides with the others", ""], rows, note=note)


def thumb_charts(run: Run, rows: Sequence[Record]) -> Iterator[charts.Chart | None]:
    """The ROC curve, calibration, and the scores of both kinds of response."""
    details = run.summary["details"]
    if "roc" in details:
        curve = details["roc"]
        yield charts.Chart(
            "ROC curve",
            draw(
                lambda axes: _against_diagonal(axes, curve["false_positives"], curve["true_positives"]),
                "share of thumbs down above a threshold",
                "share of thumbs up above it",
            ),
            "The area under the curve is the AUC. A coin lies on the dotted line.",
        )
    if "thumb_reliability" in details:
        yield _reliability(details["thumb_reliability"])
        scores = {
            "thumb up": [row["score"] for row in rows if row["thumb_up"]],
            "thumb down": [row["score"] for row in rows if not row["thumb_up"]],
        }
        yield charts.histograms("Scores by thumb", scores, "score", "The less the two overlap, the better.")


def _against_diagonal(axes: Axes, xs: Sequence[float], ys: Sequence[float]) -> None:
    axes.plot([0, 1], [0, 1], ":", color=INK)
    axes.plot(xs, ys, color=SERIES[0], linewidth=1.5, clip_on=False)
    axes.set(xlim=(0, 1), ylim=(0, 1))


def _reliability(bins: Sequence[Mapping[str, float]]) -> charts.Chart:
    predicted = [row["predicted"] for row in bins]
    observed = [row["observed"] for row in bins]
    counts = np.array([row["n"] for row in bins])

    def plot(axes: Axes) -> None:
        _against_diagonal(axes, predicted, observed)
        axes.scatter(predicted, observed, 12 + 120 * counts / counts.max(), color=SERIES[0], clip_on=False)

    note = "A calibrated reward lies on the dotted line. Larger dots hold more responses."
    return charts.Chart("Reliability", draw(plot, "sigmoid(score)", "share of thumbs up"), note)


LABEL_SECTIONS = (attributes, auc_by_slice, accuracy_by_agreement, annotators)
