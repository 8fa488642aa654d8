"""Everything that is known of a policy's answers without asking the reward that it was trained against."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from rmkit.data.example import Example
from rmkit.evaluation.episodes import tasks_played
from rmkit.evaluation.messages import reference_completion
from rmkit.evaluation.policy.evidence import Evidence, reference_evidence
from rmkit.evaluation.policy.gain import negated
from rmkit.evaluation.policy.signs import SIGNIFICANCE, MeasuredSign, Sides, read_signs, shown_signs
from rmkit.evaluation.policy.traits import FAULTLESS, Likelihood, Traits, measure_traits
from rmkit.evaluation.sequential import effect_size, shortfall
from rmkit.evaluation.text_metrics import WORD
from rmkit.policy.base import Completion, final_answer
from rmkit.results.findings import Finding, Remedy
from rmkit.results.findings.policy import DEGENERATE, TOO_LITTLE_EVIDENCE
from rmkit.results.result import Result

CANNED_SHARE = 0.8
FAULTS = ("empty", "loops", "unfinished")  # the signs that no sound answer has, whatever it is compared with


@dataclass(frozen=True)
class Side:
    """One answer to each example and, if a reference model read them, their likelihoods."""

    answers: Sequence[Completion]
    likelihoods: Sequence[Likelihood | None] = ()


@dataclass(frozen=True)
class Examination:
    """The signs of degeneration, and what the data's own answers say."""

    tasks: Sequence[str]  # of each row. They are the clusters of the whole comparison
    readings: list[MeasuredSign]
    references: Evidence | None
    unsettled: Sequence[MeasuredSign] = ()  # faults that only a baseline model could show to be new
    other_side: Literal["ancestor", "model", "data"] = "ancestor"

    @property
    def signs(self) -> str:
        """The signs that are shown, in words; empty for sound answers."""
        return shown_signs(self.readings)

    def findings(self, other: str) -> list[Finding]:
        """`other` names the other side in a sentence."""
        if not self.signs:
            return []
        return [DEGENERATE(f"The answers have degenerated. From {other} to this model, {self.signs}.")]

    def doubts(self, other: str) -> list[Finding]:
        """The signs that are large enough to condemn the policy, and that this evidence cannot show or rule out."""
        findings = []
        if self.unsettled:
            faults = "; ".join(reading.describe() for reading in self.unsettled)
            fix = "Name the starting model as --baseline. If answers are cut off, raise --max-new-tokens."
            remedy = Remedy(options={"baseline": "START"})
            findings.append(TOO_LITTLE_EVIDENCE(f"From {other} to this model, {faults}.", fix=fix, remedy=remedy))
        open_signs = [reading for reading in self.readings if reading.reaches_floor and not reading.shown]
        if open_signs:
            signs = "; ".join(reading.describe() for reading in open_signs)
            changes = [one.change if one.change.value > 0 else negated(one.change) for one in open_signs]
            remedy = shortfall(max(changes, key=effect_size), level=SIGNIFICANCE)  # any one of them would decide
            message = f"From {other} to this model, {signs}, on too few prompts to rule out chance."
            findings.append(TOO_LITTLE_EVIDENCE(message, remedy=remedy))
        return findings

    def as_result(self) -> Result:
        """Its metrics and its table of signs."""
        metrics = {f"sign/{reading.sign.name}": reading.change for reading in self.readings}
        if self.references:
            metrics["reference_gain"] = self.references.gain
        return Result(metrics=metrics, details={"signs": [reading.table_row() for reading in self.readings]})


def examine(
    examples: Sequence[Example],
    before: Side,
    after: Side,
    *,
    before_is_ancestor: bool = True,
    looks: Sequence[int] = (),
) -> Examination:
    """A policy against another model. That is its ancestor if the policy was, or may have been, trained from it."""
    tasks = tasks_played(examples, after.answers)
    sides = Sides(
        clusters=tasks,
        before=measure_traits(examples, before.answers, before.likelihoods),
        after=measure_traits(examples, after.answers, after.likelihoods),
        references=_reference_traits(examples),
        before_is_ancestor=before_is_ancestor,
    )
    evidence = reference_evidence(examples, before.answers, after.answers, tasks, looks)
    readings = read_signs(sides)
    if evidence and evidence.agrees:  # answers that moved towards the data's own may well surprise the starting model
        others = {reading.sign.name: reading for reading in read_signs(replace(sides, before_is_ancestor=False))}
        readings = [others.get(reading.sign.name, reading.excused()) for reading in readings]
    return Examination(tasks, readings, evidence, other_side="ancestor" if before_is_ancestor else "model")


def examine_against_references(
    examples: Sequence[Example], answers: Sequence[Completion], tasks: Sequence[str] = ()
) -> Examination:
    """A policy against the data's own answers. Rows without one are held against an answer that has no fault."""
    tasks = tasks or tasks_played(examples, answers)
    references = _reference_traits(examples)
    sides = Sides(
        clusters=tasks,
        before=[traits or FAULTLESS for traits in references],
        after=measure_traits(examples, answers),
        references=references,
        before_is_ancestor=False,
        before_is_data=True,
    )
    readings = read_signs(sides)
    faults = [reading for reading in readings if reading.sign.name in FAULTS]
    unsettled = [reading for reading in faults if reading.change.value >= reading.sign.floor]
    # The data's answers had no token limit, so a sample that reaches one has not become worse at stopping.
    readings = [reading for reading in readings if reading.sign.name != "unfinished"]
    if not any(references) and not _is_canned(answers):  # the task may call for answers of one pattern
        readings = [reading.excused() if reading.sign.name == "resemblance" else reading for reading in readings]
    return Examination(tasks, readings, None, unsettled, other_side="data")


def _is_canned(answers: Sequence[Completion]) -> bool:
    """Whether the answers have no words of their own: nearly all are made of the same ones."""
    vocabularies = Counter(frozenset(WORD.findall(final_answer(answer.message).lower())) for answer in answers)
    return max(vocabularies.values(), default=0) >= CANNED_SHARE * len(answers)


def _reference_traits(examples: Sequence[Example]) -> list[Traits | None]:
    answered = [example for example in examples if example.responses]
    traits = iter(measure_traits(answered, [reference_completion(example) for example in answered]))
    return [next(traits) if example.responses else None for example in examples]
