"""The kinds of chart. Values that are None are left out."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from markupsafe import Markup
from numpy.typing import NDArray

from rmkit.reporting.labels import short_labels
from rmkit.reporting.numbers import NumberFormat, within_limits
from rmkit.reporting.svg import INK, SERIES, draw
from rmkit.results.estimate import Estimate

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.axis import Axis

Values = Sequence[float | None]
TableRow = Mapping[str, Any]

DASHES = ("-", "--", "-.", ":")
MARKERS = ("o", "x", "^", "s")
MAX_POINTS = 600


@dataclass(frozen=True)
class Chart:
    """A drawn chart."""

    title: str
    svg: Markup
    note: str = ""


class Curve(NamedTuple):
    """Points."""

    xs: Values
    ys: Values


class Band(NamedTuple):
    """An interval around each point of a curve."""

    lows: Values
    highs: Values


class Bins(NamedTuple):
    """A histogram. It has one more edge than counts."""

    counts: Sequence[int]
    edges: Sequence[float]


def lines(
    title: str,
    curves: Mapping[str, Curve],
    x: str,
    *,
    y: str = "",
    rates: bool = False,
    band: Band | None = None,
    note: str = "",
) -> Chart:
    """Curves over whole numbers, such as steps. `band` is drawn around the first.

    An empty curve only keeps its colour free, so that a run has the same colour in every chart.
    """

    def plot(axes: Axes) -> None:
        for index, (label, curve) in enumerate(zip(short_labels(curves), curves.values(), strict=True)):
            if not len(curve.xs):
                continue
            marker = "o" if len(curve.xs) < 30 else ""
            xs = _thinned(curve.xs)
            ys = _thinned(curve.ys)
            axes.plot(
                xs, ys, label=label, marker=marker, markersize=3, linewidth=1.5, clip_on=False, **_line_style(index)
            )
            if band and index == 0:
                lows = _thinned(band.lows)
                axes.fill_between(xs, lows, _thinned(band.highs), color=SERIES[0], alpha=0.15, linewidth=0)
        axes.locator_params("x", nbins=6, integer=True, min_n_ticks=1)
        if rates:
            _as_percentages(axes.yaxis)
        if rates and not band:
            axes.set_ylim(-0.03, 1.03)
        elif rates:
            axes.set_ylim([within_limits(end, "rate") for end in axes.get_ylim()])

    return Chart(title, draw(plot, x, y, always_legend=len(curves) > 1), note)


def interval_row(name: str, metrics: Mapping[str, float | None], metric: str) -> dict[str, Any]:
    """One metric of a run, as a row for `intervals`."""
    return {
        "name": name,
        "value": metrics.get(metric),
        "low": metrics.get(f"{metric}_low"),
        "high": metrics.get(f"{metric}_high"),
    }


def intervals(title: str, rows: Sequence[TableRow], x: str, *, length_rule: str = "", note: str = "") -> Chart:
    """Rates with their intervals, one line for each row. `length_rule`, "longer" or "shorter", is marked too."""

    def column(name: str) -> NDArray[np.float64]:
        return np.array([row.get(name) for row in rows], float)

    def plot(axes: Axes) -> None:
        positions = range(len(rows))
        axes.hlines(positions, column("low"), column("high"), color=SERIES[0], linewidth=2)
        axes.plot(column("value"), positions, "o", color=SERIES[0], label="this reward", clip_on=False)
        if length_rule:
            by_length = column(f"{length_rule}_wins")
            axes.plot(by_length, positions, "x", color=SERIES[1], label=f"{length_rule} wins", clip_on=False)
        axes.axvline(0.5, color=INK, linewidth=0.8, linestyle=":")
        axes.set_yticks(positions, short_labels((row["name"] for row in rows), 24))
        axes.set(xlim=(0, 1), ylim=(len(rows) - 0.5, -0.5))
        _as_percentages(axes.xaxis)

    return Chart(title, draw(plot, x, height=max(1.5, 1.0 + 0.23 * len(rows))), note)


def estimates(
    title: str, rows: Mapping[str, Estimate], x: str, *, kind: NumberFormat, zero: bool = False, note: str = ""
) -> Chart:
    """Values with their intervals, on an axis that fits them. With `zero`, it includes and marks zero."""
    scale = 100 if kind == "points" else 1
    bounded = [[within_limits(value, kind) for value in (row.value, row.low, row.high)] for row in rows.values()]
    values, lows, highs = scale * np.array(bounded).T

    def plot(axes: Axes) -> None:
        positions = range(len(rows))
        axes.hlines(positions, lows, highs, color=SERIES[0], linewidth=2)
        axes.plot(values, positions, "o", color=SERIES[0], clip_on=False)
        if zero:
            axes.axvline(0, color=INK, linewidth=0.8, linestyle=":")
        axes.set_yticks(positions, short_labels(rows, 24))
        axes.set_ylim(len(rows) - 0.5, -0.5)
        axes.locator_params("x", nbins=4)
        axes.set_xlim([scale * within_limits(end / scale, kind) for end in axes.get_xlim()])
        if kind == "rate":
            _as_percentages(axes.xaxis)

    return Chart(title, draw(plot, x, height=max(1.3, 0.9 + 0.26 * len(rows))), note)


def binned(title: str, series: Mapping[str, Bins], x: str, note: str = "", *, counted: str = "rows") -> Chart:
    """Histograms that are already counted. `counted` says what the bars count."""

    def plot(axes: Axes) -> None:
        for index, (label, bins) in enumerate(zip(short_labels(series), series.values(), strict=True)):
            style = _line_style(index)
            axes.stairs(bins.counts, bins.edges, label=label, linewidth=1.5, **style)
            axes.stairs(bins.counts, bins.edges, fill=True, alpha=0.15, color=style["color"])
        axes.locator_params("y", nbins=5, integer=True)

    return Chart(title, draw(plot, x, counted), note)


def histograms(
    title: str, samples: Mapping[str, Values], x: str, note: str = "", *, counted: str = "rows"
) -> Chart | None:
    """Histograms on the same bins, or None if there are no values."""
    defined = {name: [value for value in sample if value is not None] for name, sample in samples.items()}
    every_value = [value for sample in defined.values() for value in sample]
    if not every_value:
        return None
    low = min(every_value)
    high = max(every_value)
    if high - low <= 1e-9 * max(abs(high), 1):  # a constant needs some width to be seen
        padding = max(0.5, abs(high) / 100)
        low -= padding
        high += padding
    edges = _edges(low, high, bins=min(30, 8 + len(every_value) // 15))
    series = {name: Bins(np.histogram(sample, edges)[0].tolist(), edges) for name, sample in defined.items() if sample}
    return binned(title, series, x, note, counted=counted)


def scatter(title: str, series: Mapping[str, Curve], x: str, y: str, note: str = "") -> Chart:
    """Of a long series, a random sample is drawn."""

    def plot(axes: Axes) -> None:
        for index, (label, points) in enumerate(zip(short_labels(series), series.values(), strict=True)):
            if not len(points.xs):
                continue
            # Every nth point would be the same answer of each row, where rows have n answers.
            kept = np.random.default_rng(0).permutation(len(points.xs))[:MAX_POINTS]
            axes.plot(
                np.array(points.xs, float)[kept],
                np.array(points.ys, float)[kept],
                MARKERS[index % len(MARKERS)],
                markersize=3.5,
                alpha=0.55,
                color=SERIES[index % len(SERIES)],
                label=label,
            )

    return Chart(title, draw(plot, x, y, always_legend=len(series) > 1), note)


def reliability(bins: Sequence[TableRow]) -> Chart:
    """Accuracy against confidence."""
    confidence = [row["confidence"] for row in bins]
    accuracy = [row["accuracy"] for row in bins]
    counts = np.array([row["n"] for row in bins])

    def plot(axes: Axes) -> None:
        axes.plot([0.5, 1], [0.5, 1], ":", color=INK)
        axes.plot(confidence, accuracy, color=SERIES[0], linewidth=1)
        axes.scatter(confidence, accuracy, 12 + 120 * counts / counts.max(), color=SERIES[0], clip_on=False)
        axes.set(xlim=(0.5, 1), ylim=(0, 1))
        _as_percentages(axes.xaxis)
        _as_percentages(axes.yaxis)

    note = "A calibrated reward lies on the dotted line. Larger dots hold more pairs."
    return Chart("Reliability", draw(plot, "confidence", "accuracy"), note)


def _edges(low: float, high: float, bins: int) -> list[float]:
    """No bin straddles zero, which for a margin would mix right pairs with wrong ones."""
    if not low < 0 < high:
        return np.linspace(low, high, bins + 1).tolist()
    width = (high - low) / bins
    return (width * np.arange(np.floor(low / width), np.floor(high / width) + 2)).tolist()


def _line_style(index: int) -> dict[str, str]:
    return {"color": SERIES[index % len(SERIES)], "linestyle": DASHES[index % len(DASHES)]}


def _as_percentages(axis: Axis) -> None:
    from matplotlib.ticker import PercentFormatter

    axis.set_major_formatter(PercentFormatter(1))


def _thinned(values: Values) -> NDArray[np.float64]:
    """A long series, averaged over runs of consecutive points."""
    data = np.array(values, float)
    if len(data) <= MAX_POINTS:
        return data
    return np.array([part.mean() for part in np.array_split(data, MAX_POINTS)])
