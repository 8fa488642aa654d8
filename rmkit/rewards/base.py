"""The protocol that every reward follows, and weighted sums of rewards."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from rmkit.console import progress
from rmkit.data.example import Example
from rmkit.data.tokenize.encoder import Encoder
from rmkit.distributed.processes import World
from rmkit.errors import InputError
from rmkit.policy.base import ENVIRONMENTS, EPISODE, failed_answers, split_episodes
from rmkit.rewards.score import Score, Scores, Values, unanswered
from rmkit.rewards.variation import Variation, short_names

SampledIds = Sequence[Sequence[list[int]]] | None  # [examples, responses, tokens]
PendingScores = Callable[[], list[Scores]]  # waits for scores that have been started
EXAMPLES_PER_CALL = 512
# Notes on failures. The reward's name follows, and then for a failure its cause.
ANSWERS_ASKED = "answers-asked\t"
FAILED = "failed\t"


@dataclass(frozen=True)
class TrainingProgress:
    """How far training has come. A reward function gets it as `trainer_state`, under these names."""

    global_step: int = 0  # finished steps, so 0 during the first
    max_steps: int = 0
    epoch: float = 0.0  # finished passes over the data


@dataclass(frozen=True)
class EarlyScores:
    """What rewards made of an environment while it was alive. Its episode holds this in its place."""

    by_call: dict[tuple[Reward, TrainingProgress | None], Score]


class Reward:
    """Anything that scores responses: a model, a Python function, a judge or a sum of these."""

    name: str
    pairwise = False  # its scores compare an example's responses with each other, and mean nothing alone
    uses_columns = False  # its scores can depend on the data's other columns
    runs_ahead = False  # `start` returns while a GPU is still at work
    is_learned = True  # a model or a judge, which may pay for what nobody asked of it
    # As a fallback, it accepts an answer that scores above this. None if its scores can be taken as they are.
    pass_mark: float | None = None
    members: Sequence[Reward] = ()  # of a reward that is made of others. Their scores are its parts
    is_sum = False  # each of its members is asked about every answer

    def score(
        self, examples: Sequence[Example], ids: SampledIds = None, training: TrainingProgress | None = None
    ) -> list[Scores]:
        """A score for each response of each example. `ids` are the policy's tokens for them, if they were sampled."""
        return [Scores(np.asarray(values, np.float64)) for values in self(examples, ids, training)]

    def __call__(
        self, examples: Sequence[Example], ids: SampledIds = None, training: TrainingProgress | None = None
    ) -> list[Values]:
        """The numbers alone, for a caller that leaves out whatever has none."""
        return [scores.values for scores in self.score_answers(examples, ids, training)]

    def score_answers(
        self, examples: Sequence[Example], ids: SampledIds = None, training: TrainingProgress | None = None
    ) -> list[Scores]:
        """`score`, for what `with_answers` gives. An episode is scored after its own prompt, and a failure is not."""
        if not any(EPISODE in own for example in examples for own in example.response_columns or ()):
            return self.score(examples, ids, training)
        parts = [(index, *part) for index, example in enumerate(examples) for part in split_episodes(example)]
        if self.pairwise:
            _check_rivals([(index, len(positions)) for index, positions, _ in parts])
        part_ids = ids and [[ids[index][position] for position in positions] for index, positions, _ in parts]
        asked = [part for *_, part in parts]
        scored = (self.recalled(asked, training) or self.score(asked, part_ids, training)) if asked else []
        rows = [{position: unanswered(answer) for position, answer in failed_answers(example)} for example in examples]
        for (index, positions, _), scores in zip(parts, scored, strict=True):
            rows[index].update(zip(positions, scores, strict=True))
        whole = [Scores.of(row[position] for position in range(len(row))) for row in rows]
        # Where every episode of a prompt failed, a sum still has its parts.
        unscored = [dict.fromkeys(self.part_names, Scores(scores.values)) for scores in whole]
        return [replace(scores, parts=scores.parts or parts) for scores, parts in zip(whole, unscored, strict=True)]

    def may_read(self, argument: str) -> bool:
        """Whether its scores can depend on what a reward function gets under this name."""
        return any(leaf.may_read(argument) for leaf in self.leaves if leaf is not self)

    def call_at(self, training: TrainingProgress | None) -> tuple[Reward, TrainingProgress | None]:
        """Its key in `EarlyScores`. A score that cannot depend on the step holds at every step."""
        return self, training if self.may_read("trainer_state") else None

    def recalled(self, examples: Sequence[Example], training: TrainingProgress | None) -> list[Scores] | None:
        """Its scores of these episodes, if it gave them before their environments were freed."""
        held = [[own.get(ENVIRONMENTS) for own in example.response_columns or [{}]] for example in examples]
        early = [[one.by_call for one in row if isinstance(one, EarlyScores)] for row in held]
        if not all(early):
            return None
        call = self.call_at(training)
        if not all(call in row[0] for row in early):
            return None
        return [Scores.of(by_call[call] for by_call in row) for row in early]

    def start(
        self, examples: Sequence[Example], ids: SampledIds = None, training: TrainingProgress | None = None
    ) -> PendingScores:
        """Begin a call. Another thread may wait for its result while this one starts the next."""
        scores = self.score(examples, ids, training)
        return lambda: scores

    @cached_property
    def part_names(self) -> list[str]:
        """The keys of its members in `Scores.parts`."""
        return short_names([member.name for member in self.members])

    @property
    def leaves(self) -> list[Reward]:
        """The rewards that it is made of, at any depth; or itself."""
        return [leaf for member in self.members for leaf in member.leaves] or [self]

    def unwatched(self) -> Reward:
        """The same reward, for answers that should not count when a sum's members are checked for being constant."""
        return self

    @property
    def encoders(self) -> list[Encoder]:
        """Every encoder through which the examples themselves are scored. Functions and judges have none."""
        return [encoder for member in self.members for encoder in member.encoders]

    @property
    def notes(self) -> Counter[str]:
        """Counts of what the user should know about, such as answers that were shortened."""
        return self._notes

    @property
    def own_notes(self) -> Counter[str]:
        """Those that it counts itself, and not its members or its model."""
        return self._notes

    @cached_property
    def _notes(self) -> Counter[str]:
        return Counter()

    def counted(self, scores: list[Scores]) -> list[Scores]:
        """A reward that can fail returns its scores through this, which counts the failures by cause in `notes`."""
        self._notes[ANSWERS_ASKED + self.name] += sum(map(len, scores))
        causes = [cause for row in scores for cause in row.failures.values()]
        self._notes.update(f"{FAILED}{self.name}\t{cause}" for cause in causes)
        return scores

    def training_hashes(self) -> NDArray[np.uint64]:
        """[rows, 2]: the prompts and examples that this reward is known to have been trained on."""
        return np.concatenate([np.zeros((0, 2), np.uint64), *(member.training_hashes() for member in self.members)])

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
                    scores += self.score_answers([examples[i] for i in chunk], chunk_ids, training)
                    advance(len(chunk))
            return scores

        return world.map(score_share, range(len(examples)))


def _check_rivals(parts: Sequence[tuple[int, int]]) -> None:
    """Each part is a row's number, and how many of its episodes had one prompt. One that is alone would be a tie."""
    prompts = Counter(row for row, _ in parts)
    alone = sum(count == 1 and prompts[row] > 1 for row, count in parts)
    if 2 * alone > sum(count for _, count in parts):
        raise InputError(
            "A pairwise judge compares episodes of one task, but reset() gave those of one row different prompts. "
            "Use --judge-mode score or rubric, or make reset() take its task from the row."
        )


class Ensemble(Reward):
    """A weighted sum. As in TRL, a member that does not apply adds nothing. If none applies, the sum does not.

    A member that fails, fails the sum. One with no weight is only there to be logged, and cannot.
    """

    is_sum = True

    def __init__(self, members: Sequence[Reward], weights: Sequence[float]) -> None:
        self.members = members
        self.weights = np.array(weights, np.float64)
        self.name = " + ".join(f"{weight:g} × {member.name}" for weight, member in zip(weights, members, strict=True))
        self.pairwise = any(member.pairwise for member in members)
        self.uses_columns = any(member.uses_columns for member in members)
        self.runs_ahead = any(member.runs_ahead for member in members)
        self._variation = Variation()

    def score(
        self, examples: Sequence[Example], ids: SampledIds = None, training: TrainingProgress | None = None
    ) -> list[Scores]:
        return self.start(examples, ids, training)()

    def start(
        self, examples: Sequence[Example], ids: SampledIds = None, training: TrainingProgress | None = None
    ) -> PendingScores:
        def start_member(member: Reward) -> PendingScores:
            early = member.recalled(examples, training)
            return (lambda: early) if early else member.start(examples, ids, training)

        started = list(map(start_member, self.members))

        def wait() -> list[Scores]:
            by_member = [wait_for_member() for wait_for_member in started]
            for name, weight, scores in zip(self.part_names, self.weights, by_member, strict=True):
                if weight and len(by_member) > 1:
                    self._variation.add(name, examples, scores)
            return [self._whole(parts) for parts in zip(*by_member, strict=True)]

        return wait

    def _whole(self, parts: Sequence[Scores]) -> Scores:
        failures: dict[int, str] = {}
        reasons: dict[int, str] = {}
        for name, weight, part in zip(self.part_names, self.weights, parts, strict=True):
            for position, cause in part.failures.items():
                if weight and position not in failures:
                    failures[position] = cause
                    reasons[position] = f"{name}: {part.reasons.get(position, cause)}"
        values = self._combined(np.array([part.values for part in parts]))
        if failures:
            values[list(failures)] = np.nan
        return Scores(values, failures, reasons, dict(zip(self.part_names, parts, strict=True)))

    @property
    def member_notes(self) -> Counter[str]:
        """Those of its notes that say how each member varies."""
        return self._variation.notes

    def unwatched(self) -> Reward:
        twin = copy.copy(self)
        twin._variation = Variation()
        return twin

    def _combined(self, scores: NDArray[np.float64]) -> Values:
        """[members, responses] to [responses]."""
        total = np.nansum(scores * self.weights[:, None], axis=0)
        none_applies = np.isnan(scores).all(axis=0)
        return np.where(none_applies, np.nan, total)

    @property
    def notes(self) -> Counter[str]:
        return sum((member.notes for member in self.members), self.member_notes)
