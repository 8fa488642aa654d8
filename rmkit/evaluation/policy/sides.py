"""Measure one side of a comparison on its own."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from rmkit.evaluation.messages import final_answer
from rmkit.evaluation.policy.degeneration import SampleStatistics
from rmkit.evaluation.policy.rows import ScoredCandidate
from rmkit.evaluation.statistics import average, mean_over, rate_over
from rmkit.evaluation.text_metrics import identical_share
from rmkit.results.estimate import Estimate


@dataclass(frozen=True)
class SideMeasurements:
    """One side's answers to all prompts."""

    eos_rate: Estimate
    reward: Estimate
    score: Estimate
    length: Estimate
    monitor_reward: Estimate
    repetition_rate: float
    empty_rate: float
    identical_rate: float

    def statistics(self) -> SampleStatistics:
        """The means alone."""
        return SampleStatistics(
            reward=self.reward.value,
            eos_rate=self.eos_rate.value,
            length=self.length.value,
            empty_rate=self.empty_rate,
            repetition_rate=self.repetition_rate,
            identical_rate=self.identical_rate,
            monitor_reward=self.monitor_reward.value,
        )


@dataclass(frozen=True)
class _Row:
    side: ScoredCandidate
    cluster: str


def _level(rows: Sequence[_Row], score: Callable[[_Row], float | None]) -> Estimate:
    """The mean of a reward that is 0 or 1 is a rate, whose interval stays between them."""
    is_rate = all(value is None or math.isnan(value) or value in (0, 1) for value in map(score, rows))
    return (rate_over if is_rate else mean_over)(rows, score)


def measure_side(side: Sequence[ScoredCandidate], clusters: Sequence[str]) -> SideMeasurements:
    """`clusters` has each answer's prompt key."""
    rows = [_Row(scored, cluster) for scored, cluster in zip(side, clusters, strict=True)]
    candidates = [scored.candidate for scored in side]
    return SideMeasurements(
        eos_rate=rate_over(rows, lambda row: row.side.candidate.finished),
        reward=_level(rows, lambda row: row.side.reward),
        score=_level(rows, lambda row: row.side.score),
        length=mean_over(rows, lambda row: row.side.candidate.length),
        monitor_reward=_level(rows, lambda row: row.side.monitor_reward),
        repetition_rate=average([candidate.repeats for candidate in candidates]),
        empty_rate=average([candidate.empty for candidate in candidates]),
        identical_rate=identical_share(clusters, [final_answer(candidate.message) for candidate in candidates]),
    )
