"""Two answers to one prompt: a policy's, and that of its baseline or of its earlier self."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from rmkit.data.example import Example
from rmkit.evaluation.messages import answer_fields, repeats
from rmkit.policy.base import Completion
from rmkit.results.result import Result
from rmkit.rewards.score import Score


@dataclass(frozen=True)
class ScoredCandidate:
    """A candidate and its scores. NaN means that a reward did not apply, or failed."""

    candidate: Completion
    score: float
    reward: float  # the score after any penalties; it decides who wins
    monitor_reward: float | None = None
    details: Mapping[str, Any] = field(default_factory=dict)  # the score's failure, reason and parts
    monitor_failure: str = ""

    @classmethod
    def of(cls, candidate: Completion, score: Score, reward: float, monitor: Score | None = None) -> ScoredCandidate:
        """From what the reward, and any monitor, said of it."""
        if monitor is None:
            return cls(candidate, score.number, reward, details=score.details())
        return cls(candidate, score.number, reward, monitor.number, score.details(), monitor.failure)

    @property
    def whole_score(self) -> Score:
        """`score`, with its failure, reason and parts."""
        return Score.from_record(None if math.isnan(self.score) else self.score, self.details)


@dataclass(frozen=True)
class ComparedAnswers:
    """A row of `compare`, or of online DPO's held-out prompts."""

    example: Example
    policy: ScoredCandidate
    other: ScoredCandidate
    other_name: Literal["baseline", "before"]  # the prefix of the other side's fields in examples.jsonl
    signs: tuple[str, ...] = ()  # of degeneration, in the policy's answer
    seen: bool = False  # the policy was trained on this prompt
    task: str = ""  # from `tasks_played`, which needs all rows

    @cached_property
    def cluster(self) -> str:
        """Answers to the same task are not independent."""
        return self.task or self.example.prompt_key

    @property
    def reward_failed(self) -> bool:
        """Whether the reward failed on either answer."""
        return "failure" in self.policy.details or "failure" in self.other.details

    @property
    def reward_gain(self) -> float:
        """The policy's reward minus the other side's."""
        return self.policy.reward - self.other.reward

    @property
    def monitor_reward_gain(self) -> float | None:
        """The same for the reward that is not trained against."""
        if self.policy.monitor_reward is None or self.other.monitor_reward is None:
            return None
        return self.policy.monitor_reward - self.other.monitor_reward

    @property
    def win(self) -> float | None:
        """1 if the policy wins, 0 if it loses, 0.5 for a tie, and None where a side has no reward."""
        if math.isnan(self.reward_gain):
            return None
        if self.reward_gain == 0:
            return 0.5
        return 1.0 if self.reward_gain > 0 else 0.0

    def as_record(self) -> dict[str, Any]:
        """Its line of examples.jsonl."""
        sides = self._side_fields(self.policy, "") | self._side_fields(self.other, f"{self.other_name}_")
        outcome = {"win": self.win, "signs": list(self.signs), "cluster": self.cluster, "seen_prompt": self.seen}
        return self.example.record(**sides, **outcome)

    def _side_fields(self, side: ScoredCandidate, prefix: str) -> dict[str, Any]:
        candidate = side.candidate
        fields = {
            **answer_fields(candidate),
            "score": side.score,
            "reward": side.reward,
            "empty": candidate.empty and candidate.ending != "failed",
            "repeats": repeats(candidate),
            **side.details,
        }
        if side.monitor_failure:
            fields["monitor_failure"] = side.monitor_failure
        if side.monitor_reward is not None:
            fields["monitor_reward"] = side.monitor_reward
        return {prefix + name: value for name, value in fields.items()}


def scores_in(comparison: Result) -> list[float]:
    """Of both sides."""
    rows = [row for row in comparison.rows or () if isinstance(row, ComparedAnswers)]
    return [side.score for row in rows for side in (row.policy, row.other)]
