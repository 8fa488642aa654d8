"""The protocol that every reward follows, and weighted sums of rewards."""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from rmkit.console import progress
from rmkit.data.example import Example
from rmkit.data.tokenize.encoder import Encoder
from rmkit.distributed.processes import World
from rmkit.rewards.variation import Variation, short_names

Scores = NDArray[np.float64]  # [responses] of one example
SampledIds = Sequence[Sequence[list[int]]] | None  # [examples, responses, tokens]
PendingScores = Callable[[], list[Scores]]  # waits for scores that have been started
EXAMPLES_PER_CALL = 512


@dataclass(frozen=True)
class TrainingProgress:
    """How far training has come. A reward function gets it as `trainer_state`, under these names."""

    global_step: int = 0  # finished steps, so 0 during the first
    max_steps: int = 0
    epoch: float = 0.0  # finished passes over the data


@dataclass(frozen=True)
class RewardPart:
    """What one member of a sum gave, before its weight."""

    name: str
    scores: list[Scores]


class Reward(ABC):
    """Anything that scores responses: a model, a Python function, a judge or a sum of these."""

    name: str
    pairwise = False  # its scores compare an example's responses with each other, and mean nothing alone
    uses_columns = False  # its scores can depend on the data's other columns
    runs_ahead = False  # `start` returns while a GPU is still at work

    @abstractmethod
    def __call__(
        self, examples: Sequence[Example], ids: SampledIds = None, training: TrainingProgress | None = None
    ) -> list[Scores]:
        """A score for each response of each example; NaN where the reward does not apply.

        `ids` are the policy's tokens for those responses, where they were sampled.
        """

    def start(
        self, examples: Sequence[Example], ids: SampledIds = None, training: TrainingProgress | None = None
    ) -> PendingScores:
        """Begin a call. Another thread may wait for its result while this one starts the next."""
        scores = self(examples, ids, training)
        return lambda: scores

    def parts(
        self, examples: Sequence[Example], ids: SampledIds = None, training: TrainingProgress | None = None
    ) -> list[RewardPart]:
        """The scores of each member of a sum. Any other reward has one part."""
        return [RewardPart(self.name, self(examples, ids, training))]

    def combine(self, parts: Sequence[RewardPart]) -> list[Scores]:
        """What calling this reward would give, from its `parts`."""
        return parts[0].scores

    def unwatched(self) -> Reward:
        """The same reward, for answers that should not count when a sum's members are checked for being constant."""
        return self

    @property
    def encoders(self) -> list[Encoder]:
        """Every encoder through which the examples themselves are scored. Functions and judges have none."""
        return []

    @property
    def notes(self) -> Counter[str]:
        """Counts of what the user should know about, such as answers that were shortened."""
        return Counter()

    def training_hashes(self) -> NDArray[np.uint64]:
        """[rows, 2]: the prompts and examples that this reward is known to have been trained on."""
        return np.zeros((0, 2), np.uint64)

    def score_all(
        self,
        examples: Sequence[Example],
        world: World,
        label: str = "Scoring",
        ids: SampledIds = None,
        training: TrainingProgress | None = None,
    ) -> list[Scores]:
        """Score any number of examples, shared between the processes, and show progress."""

        def score_share(indices: Sequence[int]) -> list[Scores]:
            scores: list[Scores] = []
            with progress(label, len(indices)) as advance:
                for start in range(0, len(indices), EXAMPLES_PER_CALL):
                    chunk = indices[start : start + EXAMPLES_PER_CALL]
                    chunk_ids = [ids[i] for i in chunk] if ids else None
                    scores += self([examples[i] for i in chunk], chunk_ids, training)
                    advance(len(chunk))
            return scores

        return world.map(score_share, range(len(examples)))


class Ensemble(Reward):
    """A weighted sum. As in TRL, a member that does not apply adds nothing. If none applies, the sum does not."""

    def __init__(self, members: Sequence[Reward], weights: Sequence[float]) -> None:
        self.members = members
        self.weights = np.array(weights, np.float64)
        self.name = " + ".join(f"{weight:g} × {member.name}" for weight, member in zip(weights, members, strict=True))
        self.pairwise = any(member.pairwise for member in members)
        self.uses_columns = any(member.uses_columns for member in members)
        self.runs_ahead = any(member.runs_ahead for member in members)
        self._variation = Variation()

    def __call__(
        self, examples: Sequence[Example], ids: SampledIds = None, training: TrainingProgress | None = None
    ) -> list[Scores]:
        return self.combine(self.parts(examples, ids, training))

    def start(
        self, examples: Sequence[Example], ids: SampledIds = None, training: TrainingProgress | None = None
    ) -> PendingScores:
        started = [(member.name, member.start(examples, ids, training)) for member in self.members]
        return lambda: self.combine(self._watched(examples, [RewardPart(name, wait()) for name, wait in started]))

    def parts(
        self, examples: Sequence[Example], ids: SampledIds = None, training: TrainingProgress | None = None
    ) -> list[RewardPart]:
        parts = [RewardPart(member.name, member(examples, ids, training)) for member in self.members]
        return self._watched(examples, parts)

    def _watched(self, examples: Sequence[Example], parts: list[RewardPart]) -> list[RewardPart]:
        names = short_names([part.name for part in parts])
        for name, weight, part in zip(names, self.weights, parts, strict=True):
            if weight and len(parts) > 1:  # one with no weight is only there to be logged
                self._variation.add(name, examples, part.scores)
        return parts

    @property
    def member_notes(self) -> Counter[str]:
        """Those of its notes that say how each member varies."""
        return self._variation.notes

    def unwatched(self) -> Reward:
        twin = copy.copy(self)
        twin._variation = Variation()
        return twin

    def combine(self, parts: Sequence[RewardPart]) -> list[Scores]:
        by_member = [part.scores for part in parts]
        return [self._weighted_sum(np.array(scores)) for scores in zip(*by_member, strict=True)]

    def _weighted_sum(self, scores: NDArray[np.float64]) -> Scores:
        """[members, responses] to [responses]."""
        total = np.nansum(scores * self.weights[:, None], axis=0)
        none_applies = np.isnan(scores).all(axis=0)
        return np.where(none_applies, np.nan, total)

    @property
    def encoders(self) -> list[Encoder]:
        return [encoder for member in self.members for encoder in member.encoders]

    @property
    def notes(self) -> Counter[str]:
        return sum((member.notes for member in self.members), self.member_notes)

    def training_hashes(self) -> NDArray[np.uint64]:
        return np.concatenate([member.training_hashes() for member in self.members])
