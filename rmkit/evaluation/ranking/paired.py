"""Rank by paired differences on the same rows, with Bonferroni's correction for the number of comparisons."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import combinations

import numpy as np
from numpy.typing import NDArray
from scipy import special

from rmkit.evaluation.statistics import bounded, mean, rate
from rmkit.results.ranking import Gap, Ranking, Standing

Vector = NDArray[np.float64]
Seeds = Mapping[str, Vector]  # each run's value on every row; the runs differ only by seed

ERROR_RATE = 0.05  # the chance that any interval of a ranking misses


def rank(entrants: Mapping[str, Seeds], clusters: Sequence[str], *, is_rate: bool) -> Ranking:
    """An entrant with several seeds counts as their mean on each row. Equal entrants keep their order."""
    estimator = rate if is_rate else mean
    standings = [
        Standing(name, estimator(_row_means(seeds), clusters), {run: float(row.mean()) for run, row in seeds.items()})
        for name, seeds in entrants.items()
    ]
    standings.sort(key=lambda standing: -standing.estimate.value)

    pairs = list(combinations(standings, 2))
    seed_variance, seed_freedom = _pooled_seed_variance(standings)
    gaps = []
    for higher, lower in pairs:
        differences = _row_means(entrants[higher.name]) - _row_means(entrants[lower.name])
        from_seeds = seed_variance * (1 / len(higher.by_run) + 1 / len(lower.by_run))
        gap = Gap(higher.name, lower.name, mean(differences, clusters), is_clear=False)
        gap = _tested(gap, differences, clusters, ERROR_RATE / len(pairs), from_seeds, seed_freedom)
        gaps.append(replace(gap, estimate=bounded(gap.estimate, -1, 1)) if is_rate else gap)
    return Ranking(standings, gaps)


def _row_means(seeds: Seeds) -> Vector:
    return np.mean(list(seeds.values()), axis=0)


def _pooled_seed_variance(standings: Sequence[Standing]) -> tuple[float, int]:
    """With its degrees of freedom. A setting that was run once is taken to vary as the others do."""
    freedom = sum(len(standing.by_run) - 1 for standing in standings)
    squares = sum((standing.seed_spread or 0.0) ** 2 * (len(standing.by_run) - 1) for standing in standings)
    return (squares / freedom if freedom else 0.0), freedom


def _tested(
    gap: Gap, differences: Vector, clusters: Sequence[str], level: float, from_seeds: float, seed_freedom: int
) -> Gap:
    """The gap with its interval at `level`, which covers both the choice of rows and the choice of seeds."""
    estimate = gap.estimate
    if estimate.clusters < 2:
        return gap
    from_rows = estimate.standard_error**2
    variance = from_rows + from_seeds
    half_width = 0.0
    if variance > 0:
        # Satterthwaite's degrees of freedom for a sum of two variances.
        freedom = variance**2 / (from_rows**2 / estimate.degrees_of_freedom + from_seeds**2 / max(seed_freedom, 1))
        half_width = float(special.stdtrit(freedom, 1 - level / 2)) * math.sqrt(variance)
    estimate = replace(estimate, low=estimate.value - half_width, high=estimate.value + half_width)

    # Where few clusters differ at all, a t-interval is too narrow. They must be enough for a sign test to succeed.
    differing = len({cluster for cluster, difference in zip(clusters, differences, strict=True) if difference})
    return replace(gap, estimate=estimate, is_clear=estimate.low > 0 and 2 * 0.5**differing < level)
