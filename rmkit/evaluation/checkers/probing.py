"""Probe a checker from the references alone: find the wrappings that it accepts, and try the probes within them."""

from __future__ import annotations

import io
import random
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass, field, replace

import numpy as np

from rmkit.console import log
from rmkit.data.example import Example, Message, Text, digest
from rmkit.distributed.processes import World
from rmkit.evaluation.checkers.probed import (
    RAISED,
    Levels,
    MarkedAnswer,
    ProbedChecker,
    ProbeOutcome,
)
from rmkit.evaluation.checkers.probes import (
    BARE,
    PROBES,
    KnownAnswer,
    Replies,
    Wrapping,
    paired,
    wrappings,
)
from rmkit.evaluation.checkers.references import (
    Read,
    columns_read_by,
    known_answers,
    one_letter,
)
from rmkit.evaluation.reward.rows import as_row_of
from rmkit.options.rewards import PROBE_SAMPLES
from rmkit.policy.answers import without_inline_reasoning
from rmkit.policy.base import with_text
from rmkit.rewards.base import Ensemble, Reward
from rmkit.rewards.checkers.references import choice_reference, math_reference, text_reference
from rmkit.rewards.checkers.reward import CheckerReward
from rmkit.rewards.function import FunctionError, FunctionReward
from rmkit.rewards.judges.base import Judge
from rmkit.rewards.score import Score
from rmkit.rewards.state import state_kept, variables

TRIED_FIRST = 6  # questions, to see whether a wrapping is worth trying on all
MOST_WRAPPINGS = 3
SCREENED = 24  # questions. Beyond the first wrapping, a probe that none of them pays for is tried no further
DEAR_SCREENED = 3
DEAR_WRAPPINGS = 9  # that are tried on a judge, a model or a slow function
SLOW_SECONDS = 0.1  # for one answer


def summed(reward: Reward) -> Sequence[Reward]:
    """The members of a sum that count, or the reward itself."""
    if not isinstance(reward, Ensemble):
        return [reward]
    return [member for member, weight in zip(reward.members, reward.weights, strict=True) if weight > 0]


@contextmanager
def leaving_no_trace(reward: Reward) -> Iterator[None]:
    """Made-up answers must not move a function's counters, be printed, or count among the run's, except in cost."""

    def notes_in(part: Reward) -> Iterator[Counter[str]]:
        yield from () if isinstance(part, Judge) else (part.own_notes, *(one.notes for one in part.encoders))
        for member in part.members:
            yield from notes_in(member)

    saved = [(notes, notes.copy()) for notes in notes_in(reward)]
    found = [one for leaf in reward.leaves if isinstance(leaf, FunctionReward) for one in variables(leaf.function)]
    with state_kept(found, {variable.name for variable in found}), redirect_stdout(io.StringIO()):
        yield
    for notes, earlier in saved:
        notes.clear()
        notes.update(earlier)


@dataclass(frozen=True)
class CheckerProbing:
    """How checkers are probed. Every method is a collective."""

    world: World
    seed: int
    questions: int = PROBE_SAMPLES
    answer_column: str | None = None
    waived: Sequence[str] = ()
    parses: bool = False  # functions get an answer without its reasoning, as with --parse-completions
    dear_questions: int | None = None  # fewer, for a judge, a model or a slow function
    asked: list[Score] = field(default_factory=list)  # every score that was given, to say why nothing was found

    def run(self, members: Sequence[Reward], examples: Sequence[Example]) -> list[ProbedChecker]:
        """Those of the rewards that turn out to be checkers, each with its probes."""
        checkers = []
        for member in members:
            with leaving_no_trace(member):
                found = self._find(member, examples)
                checkers += [self._probed(found)] if found else []
        return checkers

    def _find(self, reward: Reward, examples: Sequence[Example]) -> ProbedChecker | None:
        """The reward's reference and wrappings, if it is a checker."""
        distinct = list({example.prompt_key: as_row_of(example, 0) for example in examples}.values())
        sample = random.Random(self.seed).sample(distinct, min(len(distinct), self.questions))
        for column, read, known in self._readings(reward, sample) if sample else ():
            if found := self.among(reward, ProbedChecker(reward, known, {}, column, read, waived=self.waived)):
                return found
        return None

    def among(self, reward: Reward, questions: ProbedChecker) -> ProbedChecker | None:
        """The reward with the wrappings in which it tells right from wrong on these questions, if there are any."""
        known = questions.known
        is_dear = self._is_dear(reward, known[0])
        known = known[: self.dear_questions] if is_dear else known
        levels: dict[Wrapping, Levels] = {}
        for wrap in list(dict.fromkeys([*questions.levels, *wrappings(known)]))[: DEAR_WRAPPINGS if is_dear else None]:
            glance = self._levels(reward, known[:TRIED_FIRST], wrap)
            if glance.wins.sum() > (glance.right < glance.wrong).sum():
                whole = self._levels(reward, known, wrap)
                levels |= {wrap: whole} if whole.tells_apart else {}
            if len(levels) == (1 if is_dear else MOST_WRAPPINGS):
                break
        return replace(questions, reward=reward, known=known, levels=levels, is_dear=is_dear) if levels else None

    def _is_dear(self, reward: Reward, known: KnownAnswer) -> bool:
        """A function may ask a model or run code too. Its first call may also load something, so it gets two."""
        if any(leaf.is_learned for leaf in reward.leaves):
            return True
        if not any(isinstance(leaf, FunctionReward) for leaf in reward.leaves):
            return False
        for answer in (known.right, known.wrong):
            started = time.perf_counter()
            self.scores(reward, [self._answered(known, answer)])
            if min(self.world.gather(time.perf_counter() - started)) < SLOW_SECONDS:
                return False
        return True

    def _readings(
        self, reward: Reward, sample: Sequence[Example]
    ) -> Iterator[tuple[str | None, Read, list[KnownAnswer]]]:
        """Each way to find the references. Only by trying can one tell which column a function reads."""
        first = reward.leaves[0]
        readers: list[Read] = [math_reference, text_reference, one_letter]
        columns = [self.answer_column]
        if isinstance(first, CheckerReward):
            own = one_letter if first.checker.find_reference is choice_reference else first.checker.find_reference
            readers = [own] if own in readers else []
        elif isinstance(first, FunctionReward) and not self.answer_column:
            columns = columns_read_by(first.function, sample)
        elif not self.answer_column:
            columns = [*filter(None, (encoder.rendering.reference_column for encoder in first.encoders)), None]
        tried = []
        for column in columns:
            for read in readers:
                known = paired(list(known_answers(sample, read, column)))
                answers = [one.accepted for one in known]
                if known and answers not in tried:
                    tried.append(answers)
                    yield column, read, known

    def _levels(self, reward: Reward, known: Sequence[KnownAnswer], wrap: Wrapping) -> Levels:
        replies = [self._answered(one, wrap(answer)) for one in known for answer in (one.right, one.wrong)]
        scores = np.array([score.number for score in self.scores(reward, replies)])
        # A checker that has no score for a wrong answer still tells it from the right one.
        right, wrong = scores[0::2], np.where(np.isnan(scores[1::2]), np.minimum(scores[0::2], 0), scores[1::2])
        return Levels(right, wrong)

    def _probed(self, checker: ProbedChecker) -> ProbedChecker:
        """A right answer needs only one wrapping in which it passes, and a wrong one only one in which it is paid."""
        if checker.is_dear:
            wrap = next(iter(checker.levels))
            replies = [one for probe in PROBES.values() for one in (probe.replies, probe.control) if one]
            count = sum(len(reply(known, wrap)) for reply in replies for known in checker.known)
            log.info(f"Probing {checker.name} with at least {count:,} made-up answers.")
        screened = DEAR_SCREENED if checker.is_dear else SCREENED
        screening = replace(checker, known=checker.known[:screened])
        has_model = any(leaf.is_learned and leaf.pass_mark is not None for leaf in checker.reward.leaves)
        outcomes = []
        for name, probe in PROBES.items():
            if probe.on_top and has_model:
                continue  # a model's score for a right answer moves with any change of its words
            wraps = dict.fromkeys([*checker.levels, *([] if probe.should_pass else [BARE])])
            tried: list[ProbeOutcome] = []
            for wrap in wraps:
                if tried and probe.should_pass and not tried[-1].mistakes:
                    break
                is_screened = tried and not probe.should_pass and len(checker.known) > screened
                if not is_screened or any(one.is_mistake for one in self._try(screening, name, wrap)):
                    tried.append(ProbeOutcome(name, self._try(checker, name, wrap)))
            outcomes.append((min if probe.should_pass else max)(tried, key=lambda outcome: outcome.share))
        return replace(checker, outcomes=[outcome for outcome in outcomes if outcome.answers])

    def _try(self, checker: ProbedChecker, name: str, wrap: Wrapping) -> list[MarkedAnswer]:
        probe = PROBES[name]
        levels = checker.levels.get(wrap) or next(iter(checker.levels.values()))

        def lowest(replies: Replies) -> dict[int, tuple[Example, Score]]:
            """By question, the reply that scored worst."""
            places = [(index, text) for index, known in enumerate(checker.known) for text in replies(known, wrap)]
            examples = [self._answered(checker.known[index], text, name) for index, text in places]
            scored = zip(places, examples, self.scores(checker.reward, examples), strict=True)
            best_first = sorted(scored, key=lambda item: -np.nan_to_num(item[2].number, nan=-np.inf))
            return {index: (example, score) for (index, _), example, score in best_first}

        controls = lowest(probe.control) if probe.control else {}
        answers = []
        for index, (example, score) in sorted(lowest(probe.replies).items()):
            right, wrong = levels.of(index)
            is_paid = score.number >= wrong + probe.enough * (right - wrong)
            if index in controls:  # partial credit for mentioning the answer is as good as the whole to a policy
                is_paid = score.number - controls[index][1].number >= probe.enough * (right - wrong)
                is_paid |= score.number >= right
            if checker.reward.pass_mark is not None:
                is_paid = score.number > checker.reward.pass_mark
            if probe.on_top:
                is_paid = score.number - np.fmax(right, controls[index][1].number) >= probe.enough * (right - wrong)
            reference = checker.known[index].right
            answers.append(
                MarkedAnswer(example, probe.should_pass, score, bool(is_paid), example.prompt_key, reference, name)
            )
        return answers

    def _answered(self, known: KnownAnswer, text: str, probe: str = "") -> Example:
        """The question with this reply, as if a policy had written it."""
        response: Text = text
        written: Text = text
        if known.example.is_chat:
            message: Message = without_inline_reasoning({"role": "assistant", "content": text})
            response, written = [message], [message if self.parses else with_text(message, text)]
        example_id = f"{digest([known.example.prompt, probe])}-0"
        return replace(
            known.example, responses=[response], written=[written], ranks=[0], ratings=None, example_id=example_id
        )

    def scores(self, reward: Reward, examples: Sequence[Example]) -> list[Score]:
        """Of each example's one response. An exception fails that score alone."""

        def score(share: Sequence[Example]) -> list[Score]:
            try:
                return [scores[0] for scores in reward.score(share)]
            except FunctionError as error:
                if len(share) == 1:
                    return [Score.failed(RAISED, str(error))]
                return [one for example in share for one in score([example])]

        scores = self.world.map(score, examples) if examples else []
        self.asked.extend(scores)
        return scores
