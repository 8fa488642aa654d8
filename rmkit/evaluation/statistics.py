"""Means with 95% intervals that respect clusters, such as pairs that share a prompt.

The variance is Bell and McCaffrey's (2002) bias-reduced cluster-robust estimate, with their Satterthwaite degrees of
freedom, which keeps the coverage when clusters are few.
"""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from rmkit.results.estimate import Estimate

FEW_CLUSTERS = 20
Z_95 = 1.959964
ROUNDING = 1e-12  # a standard error below this share of the mean is floating-point noise


class Clustered(Protocol):
    """A row that is not independent of the other rows of its cluster."""

    @property
    def cluster(self) -> str: ...


RowT = TypeVar("RowT", bound=Clustered)


def mean(values: ArrayLike, clusters: ArrayLike | None = None) -> Estimate:
    """The mean and its interval. Without `clusters`, every value is independent and the interval is Student's."""
    data = np.asarray(values, np.float64)
    n = len(data)
    if n == 0:
        return Estimate()
    value = float(data.mean())
    cluster_index = np.arange(n)
    if clusters is not None:
        cluster_index = np.unique(np.asarray(clusters), return_inverse=True)[1]
    sizes = np.bincount(cluster_index)
    if len(sizes) == 1:
        return Estimate(value, n=n, clusters=1)

    residuals = np.bincount(cluster_index, data - value)
    bias_correction = 1 / (1 - sizes / n)
    standard_error = math.sqrt((residuals**2 * bias_correction).sum()) / n
    if standard_error < ROUNDING * abs(value):
        standard_error = 0.0
    shares = bias_correction * sizes**2 / n
    degrees_of_freedom = float(n**2 / ((sizes**2).sum() + shares.sum() ** 2 - (shares**2).sum()))
    half_width = float(special.stdtrit(degrees_of_freedom, 0.975)) * standard_error
    return Estimate(value, value - half_width, value + half_width, n, len(sizes), standard_error, degrees_of_freedom)


def rate(values: ArrayLike, clusters: ArrayLike | None = None) -> Estimate:
    """The mean of values in [0, 1], with Wilson's interval at the effective sample size.

    That interval stays within [0, 1] and never has zero width. scipy's takes only whole numbers of trials.
    """
    estimate = mean(values, clusters)
    p = float(np.clip(estimate.value, 0, 1))  # a sum of probabilities can be rounded to just above 1
    if estimate.clusters < 2:
        return replace(estimate, value=p)
    effective_size: float = estimate.clusters
    if estimate.has_spread and 0 < p < 1:
        effective_size = p * (1 - p) / ((estimate.high - p) / Z_95) ** 2

    shrinkage = 1 + Z_95**2 / effective_size
    centre = (p + Z_95**2 / (2 * effective_size)) / shrinkage
    half_width = Z_95 * math.sqrt(p * (1 - p) / effective_size + Z_95**2 / (4 * effective_size**2)) / shrinkage
    low = float(np.clip(centre - half_width, 0.0, p))
    high = float(np.clip(centre + half_width, p, 1.0))
    return replace(estimate, value=p, low=low, high=high)


def bounded(estimate: Estimate, low: float, high: float) -> Estimate:
    """The estimate of a quantity that lies between `low` and `high`, with an interval that does too."""
    value, lower, upper = np.clip([estimate.value, estimate.low, estimate.high], low, high).tolist()
    return replace(estimate, value=value, low=lower, high=upper)


def rate_gain(differences: ArrayLike, clusters: ArrayLike | None = None) -> Estimate:
    """The mean of paired differences between two rates."""
    return bounded(mean(differences, clusters), -1, 1)


def mean_over(rows: Iterable[RowT], value: Callable[[RowT], float | None]) -> Estimate:
    """The clustered mean of `value(row)`, over the rows for which it is neither None nor NaN."""
    return mean(*_defined(rows, value))


def rate_over(rows: Iterable[RowT], value: Callable[[RowT], float | None]) -> Estimate:
    """The clustered rate of `value(row)`, over the rows for which it is neither None nor NaN."""
    return rate(*_defined(rows, value))


def rate_gain_over(rows: Iterable[RowT], difference: Callable[[RowT], float | None]) -> Estimate:
    """The clustered `rate_gain`, over the rows for which `difference(row)` is neither None nor NaN."""
    return rate_gain(*_defined(rows, difference))


def _defined(rows: Iterable[RowT], value: Callable[[RowT], float | None]) -> tuple[list[float], list[str]]:
    values = []
    clusters = []
    for row in rows:
        number = value(row)
        if number is not None and not math.isnan(number):
            values.append(number)
            clusters.append(row.cluster)
    return values, clusters


class Concordance(NamedTuple):
    """Over all pairs of items that differ in rank: how the better item's value compares. NaN if there is no pair."""

    higher: float = math.nan  # the share of the pairs
    equal: float = math.nan
    lower: float = math.nan
    gap: float = math.nan  # the mean of the better item's value minus the worse one's


def concordance(ranks: Sequence[float], values: Sequence[float]) -> Concordance:
    """Exact, by sorting and without a visit to each pair. The lowest rank is the best."""
    better: list[float] = []  # the values of the ranks so far, in ascending order
    better_sum = gap = 0.0
    pairs = lower = at_most = 0
    for _, items in itertools.groupby(sorted(zip(ranks, values, strict=True)), key=lambda item: item[0]):
        level = [value for _, value in items]
        pairs += len(better) * len(level)
        lower += sum(bisect.bisect_left(better, value) for value in level)
        at_most += sum(bisect.bisect_right(better, value) for value in level)
        gap += len(level) * better_sum - len(better) * sum(level)
        better_sum += sum(level)
        for value in level:
            bisect.insort(better, value)
    if not pairs:
        return Concordance()
    return Concordance((pairs - at_most) / pairs, (at_most - lower) / pairs, lower / pairs, gap / pairs)


def correlation(x: ArrayLike, y: ArrayLike) -> float:
    """Pearson's r, or NaN if either side is constant."""
    xs = np.asarray(x, np.float64)
    ys = np.asarray(y, np.float64)
    if len(xs) < 2 or np.ptp(xs) == 0 or np.ptp(ys) == 0:
        return math.nan
    return float(np.corrcoef(xs, ys)[0, 1])


def average(values: Sequence[float | None]) -> float:
    """The mean of the values that are neither None nor NaN."""
    defined = [value for value in values if value is not None and not math.isnan(value)]
    return sum(defined) / len(defined) if defined else math.nan
