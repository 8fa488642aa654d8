"""The first line of a reward's report, and the decision that it states."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

from rmkit.evaluation.reward.diagnosis import evidence, has_not_beaten_length, is_below_chance, weak_slices
from rmkit.evaluation.reward.measurement import RewardMeasurements
from rmkit.evaluation.reward.probe_rates import first_few
from rmkit.results.decision import BEST_TO_WORST, DO_NOT_SHIP, LABELS, SHIP, UNPROVEN
from rmkit.results.findings import Finding
from rmkit.results.findings import reward as codes
from rmkit.results.findings.data import TRAIN_OVERLAP
from rmkit.results.result import Result

ResultT = TypeVar("ResultT", bound=Result)


def gravest_first(*parts: Result) -> Result:
    """The parts as one result, whose verdict opens with that of the part that holds the decision down."""
    ordered = sorted(parts, key=lambda part: -BEST_TO_WORST.index(part.allows or SHIP))
    merged = Result.merge(*parts, Result(decision=SHIP))
    verdict = " ".join(part.verdict for part in ordered if part.verdict)
    findings = [finding for part in ordered for finding in part.findings]
    return replace(merged, verdict=verdict, findings=findings, decision=merged.allows)


def stated(finding: Finding) -> Result:
    """A finding as a part of a verdict. It is mentioned if it bears on the decision."""
    part = Result(findings=[finding])
    return replace(part, verdict=finding.message) if part.allows else part


def with_label(result: ResultT) -> ResultT:
    """Short of `ship`, the verdict opens with the decision. That tells a run that the reason follows."""
    if result.decision in (None, SHIP):
        return result
    return replace(result, verdict=f"{LABELS[result.decision]}. {result.verdict}")


def ranking_verdict(measured: RewardMeasurements, findings: Sequence[Finding]) -> Result:
    """What these findings on the reward's ranking allow. Every reason is in it, the gravest first."""
    raised = {finding.code for finding in findings}
    condemning = []
    if codes.MIN_ACCURACY.code in raised:
        condemning.append(f"{measured.accuracy.value:.1%} accuracy is below the required minimum.")
    if codes.WORSE_THAN_BASELINE.code in raised and measured.baseline:
        condemning.append(
            f"This reward is worse than the baseline: {measured.accuracy.value:.1%} accuracy against "
            f"{measured.baseline.accuracy.value:.1%}."
        )
    weak = weak_slices(measured)
    if weak:
        condemning.append(f"It is clearly below chance on {first_few([str(one) for one in weak])}.")

    doubts = []
    if any(finding.code == TRAIN_OVERLAP.code and finding.effect for finding in findings):
        doubts.append("Every prompt is one that it was trained on.")
    if codes.UNDERTRAINED.code in raised:
        doubts.append("It is undertrained.")
    on_ranking = (codes.NO_BETTER_THAN_CHANCE.code, codes.NO_BETTER_THAN_LENGTH.code)
    ranking = f"{'Overall, it' if condemning else 'This reward'} {_ranking(measured, raised)}."
    conclusion = gravest_first(
        Result(" ".join(condemning), decision=DO_NOT_SHIP if condemning else None),
        Result(ranking, findings=[finding for finding in findings if finding.code in on_ranking]),
        Result(" ".join(doubts), decision=UNPROVEN if doubts else None),
    )
    return replace(conclusion, findings=findings)


def _ranking(every_row: RewardMeasurements, raised: set[str]) -> str:
    measured = evidence(every_row)
    accuracy = f"{measured.accuracy.value:.1%} accuracy"
    if measured is not every_row:
        accuracy += f" on the {measured.accuracy.n} rows with a new prompt"
    elif measured.overlap and measured.overlap.prompts:
        accuracy += " on prompts that it was trained on"
    figures = f"{accuracy}, where the {measured.length.rule} answer wins {measured.length.accuracy.value:.1%}"

    if every_row.tie_rate == 1:
        return "gives both answers of every pair the same score"
    if is_below_chance(measured):
        return f"is worse than chance, with {figures}"
    if codes.NO_BETTER_THAN_CHANCE.code in raised:
        return f"is not shown to beat chance, with {figures}"
    if codes.NO_BETTER_THAN_LENGTH.code in raised:
        return f"{has_not_beaten_length(measured)}, with {figures}"
    return f"beats length, with {figures}"
