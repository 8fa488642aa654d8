"""A prompt's answers in order, and the best answer and the pair that are chosen from them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from typing import Any

import numpy as np

from rmkit.data.example import Example, Text, full_text
from rmkit.data.layouts.building import ranks_of

FULL_MARKS = 1.0  # of a checker: a run in which every answer gets this has no failures


@dataclass(frozen=True)
class RankedAnswer:
    """One answer. A score is None where its reward does not apply."""

    response: Text
    score: float | None
    finished: bool = True
    tokens: int | None = None  # of a sampled answer
    monitor_score: float | None = None
    row_number: int | None = None  # of a given answer, in the input

    @property
    def merit(self) -> float:
        """Its score, if it may be chosen. A cut answer may not: training would give it an ending that it lacks."""
        return self.score if self.finished and self.score is not None else -math.inf

    @cached_property
    def length(self) -> int:
        """In characters."""
        return len(full_text(self.response))


@dataclass(frozen=True)
class Filters:
    """What a chosen answer, and a pair, must meet."""

    min_reward: float = -math.inf
    min_gap: float = 0.0
    max_length_ratio: float | None = None
    failing: frozenset[float] = frozenset()  # what answers that fail get; the best of such answers is no good one

    def accepts(self, candidate: RankedAnswer) -> bool:
        """Whether the answer may be a best or a chosen one."""
        return math.isfinite(candidate.merit) and candidate.merit >= self.min_reward

    def accepts_pair(self, chosen: RankedAnswer, rejected: RankedAnswer) -> bool:
        """Whether two answers that may both be chosen make a pair."""
        gap = chosen.merit - rejected.merit
        if not self.accepts(chosen) or gap <= 0 or gap < self.min_gap or chosen.response == rejected.response:
            return False
        shorter, longer = sorted([chosen.length, rejected.length])
        return self.max_length_ratio is None or longer <= self.max_length_ratio * shorter


@dataclass(frozen=True)
class AnswerRanking:
    """The answers to one prompt, best first. Those that cannot be chosen come last, and tie."""

    example: Example
    candidates: list[RankedAnswer]
    filters: Filters

    @classmethod
    def of(cls, example: Example, candidates: Sequence[RankedAnswer], filters: Filters) -> AnswerRanking:
        """Equal answers keep their order."""
        return cls(example, sorted(candidates, key=lambda candidate: -candidate.merit), filters)

    @cached_property
    def eligible(self) -> list[RankedAnswer]:
        """The answers that ended and have a score."""
        return [candidate for candidate in self.candidates if math.isfinite(candidate.merit)]

    @property
    def ranks(self) -> list[int]:
        """0 is best, and equal ranks are a tie."""
        return ranks_of([candidate.merit for candidate in self.candidates])

    @property
    def all_failed(self) -> bool:
        """Whether all its finished answers failed."""
        return bool(self.eligible) and self.eligible[0].merit in self.filters.failing

    @property
    def best(self) -> RankedAnswer | None:
        """The highest-scoring finished answer, if it passes the filters."""
        return self.candidates[0] if self.filters.accepts(self.candidates[0]) and not self.all_failed else None

    @cached_property
    def pair(self) -> tuple[int, int] | None:
        """The positions of the chosen and the rejected answer: of all pairs that pass the filters, the widest apart."""
        answers = self.eligible
        positions = combinations(range(len(answers)), 2)
        accepted = [(i, j) for i, j in positions if self.filters.accepts_pair(answers[i], answers[j])]
        return max(accepted, key=lambda pair: answers[pair[0]].merit - answers[pair[1]].merit, default=None)

    def as_record(self) -> dict[str, Any]:
        """Its line of examples.jsonl."""
        return self.example.record(
            responses=[candidate.response for candidate in self.candidates],
            scores=[candidate.score for candidate in self.candidates],
            ranks=self.ranks,
            finished=[candidate.finished for candidate in self.candidates],
            tokens=[candidate.tokens for candidate in self.candidates],
            monitor_scores=[candidate.monitor_score for candidate in self.candidates],
            score=self.eligible[0].score if self.eligible else None,
            has_best=self.best is not None,
            pair=self.pair,
        )


def failing_rewards(groups: Iterable[Sequence[RankedAnswer]]) -> frozenset[float]:
    """What a failed answer gets: the lowest reward of any finished answer, if several got it.

    So does 0 in a run with higher rewards, where a penalty may put a few answers lower still.
    """
    merits = np.fromiter((candidate.merit for group in groups for candidate in group), np.float64)
    merits = merits[np.isfinite(merits)]
    if (merits == FULL_MARKS).all():
        return frozenset()
    failing = [merits.min(), 0] if merits.max() > 0 else [merits.min()]
    return frozenset(float(reward) for reward in failing if (merits == reward).sum() > 1)


def least_kept_reward(groups: Iterable[Sequence[RankedAnswer]], share: float) -> float:
    """The reward that the top `share` of the prompts reach with their best answers. All that tie at it are kept."""
    bests = [max(candidate.merit for candidate in group) for group in groups]
    bests = sorted(filter(math.isfinite, bests), reverse=True)
    if not bests:
        return -math.inf
    return bests[math.ceil(round(share * len(bests), 9)) - 1]
