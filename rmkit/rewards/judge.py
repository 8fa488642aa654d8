"""Pairwise judges. Each pair is judged in both orders, and a verdict that follows the order is a tie."""

from __future__ import annotations

from abc import abstractmethod
from collections import Counter
from collections.abc import Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np

from rmkit.data.example import Example
from rmkit.rewards.base import Reward, SampledIds, Scores, TrainingProgress
from rmkit.rewards.question import question
from rmkit.rewards.verdicts import Verdict

REUSED = "verdicts-reused"
FORCED = "verdicts-forced"


def cause_note(verdict: Verdict) -> str:
    """The key in a judge's notes that counts the pairs left undecided for this reason."""
    return f"judge-unreadable/{verdict.name}"


class _Pair(NamedTuple):
    example: int
    first: int
    second: int


class Judge(Reward):
    """A response's score is its share of wins against the example's other responses. A tie counts half."""

    pairwise = True

    def __init__(self, name: str, template: str) -> None:
        self.name = name
        self._template = template
        self._notes: Counter[str] = Counter()

    @property
    def notes(self) -> Counter[str]:
        return self._notes

    @abstractmethod
    def ask(self, questions: list[str]) -> list[Verdict]:
        """A verdict for each question."""

    def __call__(
        self, examples: Sequence[Example], ids: SampledIds = None, training: TrainingProgress | None = None
    ) -> list[Scores]:
        pairs = [
            _Pair(index, first, second)
            for index, example in enumerate(examples)
            for first, second in combinations(range(len(example.responses)), 2)
            if example.responses[first] != example.responses[second]
        ]
        questions = []
        for pair in pairs:
            questions.append(self._question(examples[pair.example], pair.first, pair.second))
            questions.append(self._question(examples[pair.example], pair.second, pair.first))
        verdicts = self.ask(questions) if questions else []

        scores = [np.full(len(example.responses), 0.5) for example in examples]
        for pair, straight, swapped in zip(pairs, verdicts[::2], verdicts[1::2], strict=True):
            opponents = len(scores[pair.example]) - 1
            advantage = (self._outcome(straight, swapped) - 0.5) / opponents
            scores[pair.example][pair.first] += advantage
            scores[pair.example][pair.second] -= advantage
        return [row.round(12) for row in scores]  # so that equal records tie exactly

    def _question(self, example: Example, shown_as_a: int, shown_as_b: int) -> str:
        answers = example.responses
        return question(example.prompt, answers[shown_as_a], answers[shown_as_b], example.tools, self._template)

    def _outcome(self, straight: Verdict, swapped: Verdict) -> float:
        """1 if the pair's first response won in both orders, 0 if it lost in both, and otherwise one half."""
        self._notes["judged"] += 1
        for verdict in (straight, swapped):
            if not verdict.is_given:
                self._notes.update(["judge-unreadable", cause_note(verdict)])
                return 0.5
        if Verdict.TIE in (straight, swapped):
            return 0.5
        if straight == swapped:
            self._notes["position-bias"] += 1
            return 0.5
        return 1.0 if straight == Verdict.A else 0.0
