"""What picking the best of N answers by a reward would gain in gold score, computed exactly.

Sort a prompt's M answers by reward. A random subset of N has the i-th lowest as its highest with probability
C(i-1, N-1) / C(M, N) (Nakano et al. 2021, WebGPT, appendix I). Answers with equal rewards share their probabilities.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from rmkit.evaluation.reward.rows import ScoredExample
from rmkit.evaluation.statistics import bounded, mean, rate
from rmkit.results.estimate import Estimate
from rmkit.results.findings import Finding
from rmkit.results.findings.sample import OVER_OPTIMISED
from rmkit.results.result import Result

EVERY_N_UP_TO = 32  # beyond it, powers of two and the largest
SIGNIFICANCE = 0.025  # one-sided, and divided among the comparisons that are made


def kl_of(n: int) -> float:
    """The usual figure for the KL of best-of-N from the policy, in nats. It is an upper bound."""
    return math.log(n) - (n - 1) / n


def sizes_up_to(largest: int) -> list[int]:
    """The values of N on a curve."""
    return [n for n in range(1, largest + 1) if n <= EVERY_N_UP_TO or n == largest or n.bit_count() == 1]


@lru_cache(4096)
def _pick_probabilities(count: int, n: int) -> NDArray[np.float64]:
    """From the highest answer down, each is a ratio times the one before, so no binomial is ever computed."""
    below = np.arange(count - 1, 0, -1)
    ratios = np.maximum(below - n + 1, 0) / below
    return np.cumprod(np.concatenate([[n / count], ratios]))[::-1]


def expected_gold(rewards: ArrayLike, gold: ArrayLike, sizes: Sequence[int]) -> NDArray[np.float64]:
    """The expected gold score of one prompt's pick, for each N in `sizes`. NaN where it has fewer than N answers."""
    _, level, ties = np.unique(np.asarray(rewards), return_inverse=True, return_counts=True)
    shared_gold = np.repeat(np.bincount(level, np.asarray(gold, np.float64)) / ties, ties)  # lowest reward first
    count = len(shared_gold)
    return np.array([_pick_probabilities(count, n) @ shared_gold if n <= count else math.nan for n in sizes])


@dataclass(frozen=True)
class JudgedAnswers:
    """One prompt's answers. Each array has one number per answer."""

    rewards: ArrayLike  # only their order counts
    gold: NDArray[np.float64]
    lengths: ArrayLike
    cluster: str


class BestOfNCurve:
    """The gold score of several ways to pick among N. Each point uses the prompts that have at least N answers."""

    def __init__(self, prompts: Sequence[JudgedAnswers]) -> None:
        self.sizes = sizes_up_to(max(len(prompt.gold) for prompt in prompts))
        self._clusters = np.unique([prompt.cluster for prompt in prompts], return_inverse=True)[1]
        self._is_rate = all(np.isin(prompt.gold, (0, 1)).all() for prompt in prompts)
        # Each is [prompts, sizes].
        self._picked = np.array([expected_gold(prompt.rewards, prompt.gold, self.sizes) for prompt in prompts])
        self._longest = np.array([expected_gold(prompt.lengths, prompt.gold, self.sizes) for prompt in prompts])
        self._shortest = np.array([expected_gold(np.negative(one.lengths), one.gold, self.sizes) for one in prompts])
        self._oracle = np.array([expected_gold(prompt.gold, prompt.gold, self.sizes) for prompt in prompts])
        self._random = np.where(np.isnan(self._picked), math.nan, self._picked[:, :1])

    def _mean(self, values: NDArray[np.float64], *, is_rate: bool = False) -> Estimate:
        defined = ~np.isnan(values)
        return (rate if is_rate else mean)(values[defined].round(12), self._clusters[defined])

    def _level(self, table: NDArray[np.float64], n: int) -> Estimate:
        return self._mean(table[:, self.sizes.index(n)], is_rate=self._is_rate)

    def picked(self, n: int) -> Estimate:
        """The gold score of the reward's pick among N."""
        return self._level(self._picked, n)

    def oracle(self, n: int) -> Estimate:
        """The gold score of the best among N."""
        return self._level(self._oracle, n)

    def change(self, start: int, end: int) -> Estimate:
        """What the pick gains from `start` answers to `end`, on the prompts that have both."""
        change = self._mean(self._picked[:, self.sizes.index(end)] - self._picked[:, self.sizes.index(start)])
        return bounded(change, -1, 1) if self._is_rate else change

    def _is_below(self, lower: int, higher: int, comparisons: int) -> bool:
        return self.change(higher, lower).p_below_zero < SIGNIFICANCE / comparisons

    def last_gain(self) -> int:
        """The smallest N on which no larger N improves by more than noise."""
        for index, n in enumerate(self.sizes):
            larger = self.sizes[index + 1 :]
            if not any(self._is_below(n, other, len(larger)) for other in larger):
                return n
        return self.sizes[-1]

    def decline(self, gold_name: str) -> list[Finding]:
        """A finding if the largest N does worse than a smaller one by more than noise."""
        *smaller, largest = self.sizes
        better = [n for n in smaller if self._is_below(largest, n, len(smaller))]
        if not better:
            return []
        peak = min(better, key=lambda n: self.change(n, largest).value)
        fall = self.change(largest, peak).value
        return [OVER_OPTIMISED(f"{gold_name} of the reward's pick falls by {fall:.3g} from N = {peak} to {largest}.")]

    def metrics(self) -> dict[str, Estimate]:
        """`best_of/N`, `oracle/N`, `longest/N` and `shortest/N`. A random pick is `best_of/1`."""
        tables = {"best_of": self._picked, "oracle": self._oracle, "longest": self._longest, "shortest": self._shortest}
        metrics = {f"{name}/{n}": self._level(table, n) for name, table in tables.items() for n in self.sizes}
        return metrics | {"best_of_gain": self.change(1, self.sizes[-1])}

    def table(self) -> list[dict[str, Any]]:
        """A row for each N, for the report."""
        rows = []
        for n in self.sizes:
            picked = self.picked(n)
            row = {"n": n, "kl": kl_of(n), "prompts": picked.n, **picked.named("picked")}
            row |= self.change(1, n).named("gain") | self.oracle(n).named("oracle")
            row |= self._level(self._longest, n).named("longest") | self._level(self._random, n).named("random")
            row |= self._level(self._shortest, n).named("shortest")
            rows.append(row)
        return rows


def best_of_n(rows: Sequence[ScoredExample]) -> Result:
    """The curve over the rows that have gold scores, or nothing if there are none. Rows of equal scores count."""
    prompts = [
        JudgedAnswers(row.scores, np.array(row.example.ratings, np.float64), row.lengths, row.cluster)
        for row in rows
        if row.example.ratings and len(row.scores) > 1 and not np.isnan(row.scores).any()
    ]
    if not prompts:
        return Result()
    curve = BestOfNCurve(prompts)
    details = {"points": curve.table(), "gold": "gold score", "over_kl": False}
    return Result(metrics=curve.metrics(), findings=curve.decline("The gold score"), details={"best_of_n": details})
