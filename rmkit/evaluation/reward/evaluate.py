"""Evaluate a reward on ranked examples."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from rmkit.data.example import Example
from rmkit.distributed.processes import World
from rmkit.errors import InputError
from rmkit.evaluation.reward.diagnosis import evidence, reward_findings, unscored_finding
from rmkit.evaluation.reward.measurement import RewardMeasurements, measure_reward
from rmkit.evaluation.reward.members import describe_members, score_rows
from rmkit.evaluation.reward.origin import Origin
from rmkit.evaluation.reward.probe_rates import ProbeReport
from rmkit.evaluation.reward.probes import Probes
from rmkit.evaluation.reward.probing import Probed, Probing
from rmkit.evaluation.reward.rows import LONG_LIST, ScoredExample, mark_seen_in_training
from rmkit.evaluation.reward.verdict import gravest_first, ranking_verdict, stated
from rmkit.options.reward_checks import RewardChecks
from rmkit.results.decision import effect_of
from rmkit.results.findings.reward import NO_BETTER_THAN_CHANCE
from rmkit.results.result import Result
from rmkit.rewards.base import Reward
from rmkit.rewards.notes import judge_metrics, note_findings

UNKNOWN_ORIGIN = Origin()


@dataclass(frozen=True)
class RewardEvaluation(Result):
    """A result, with every score that the reward gave, and what the record of a saved model keeps of it."""

    scores: Sequence[float] = ()
    for_record: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class ScoredData:
    """All that an evaluation needs of a reward, so that its model can be freed before a baseline is loaded."""

    rows: list[ScoredExample]
    notes: Counter[str]  # what the reward counted while it scored, such as truncated answers
    pairwise: bool
    probed: Probed = field(default_factory=Probed)
    members: Result = field(default_factory=Result)

    def with_baseline(self, baseline: Reward, world: World) -> ScoredData:
        """The same rows, also scored by `baseline`."""
        scored = baseline.score_all([row.example for row in self.rows], world)
        rows = [row.with_baseline(scores) for row, scores in zip(self.rows, scored, strict=True)]
        if not any(row.margins and row.baseline and row.baseline.margins for row in rows):
            raise InputError(f"--baseline {baseline.name} gave None for a response of every row that has scores.")
        return replace(self, rows=rows)


def evaluate_reward(
    reward: Reward,
    examples: Sequence[Example],
    options: RewardChecks,
    seed: int,
    world: World,
    origin: Origin = UNKNOWN_ORIGIN,
) -> RewardEvaluation:
    """Score, probe and measure a reward, and say what the numbers mean."""
    probing = Probing(reward, Probes.of(options), seed, world)
    return evaluate_scores(score_and_probe(probing, examples, options), options, origin)


def score_and_probe(probing: Probing, examples: Sequence[Example], options: RewardChecks) -> ScoredData:
    """The half of the evaluation that runs the reward."""
    reward = probing.reward
    longest = max(examples, key=lambda example: len(example.responses))
    if reward.pairwise and len(longest.responses) > LONG_LIST:
        raise InputError(
            f"The prompt of {longest.where} has {len(longest.responses)} responses, and a judge is asked about every "
            f"pair of them. Keep at most {LONG_LIST} for each prompt, or use a reward that scores single responses."
        )
    earlier_notes = reward.notes.copy()
    rows = score_rows(reward, examples, probing.world, options.cluster_by)
    notes = probing.world.count(reward.notes - earlier_notes)
    if not any(any(example.pairs()) for example in examples):
        raise InputError("No row prefers one response to another, so there is nothing to evaluate. Use `rmkit score`.")
    if not any(row.margins for row in rows):
        raise InputError(f"{reward.name} gave None for a response of every row, so there is nothing to evaluate.")

    probed = probing.run(mark_seen_in_training(rows, reward.training_hashes()), options)
    rows = list(probed.rows)
    return ScoredData(rows, notes, reward.pairwise, probed, describe_members(reward, rows))


def evaluate_scores(scored: ScoredData, options: RewardChecks, origin: Origin = UNKNOWN_ORIGIN) -> RewardEvaluation:
    """The half of the evaluation that needs only the scores."""
    measured = measure_reward(scored.rows, options.slice_by, pairwise=scored.pairwise)
    ranking = ranking_verdict(measured, reward_findings(measured, options.min_accuracy, origin))
    report = ProbeReport.of(scored.probed, origin)
    probes = report.as_result()
    is_useless = any(finding.code == NO_BETTER_THAN_CHANCE.code for finding in ranking.findings)
    if is_useless and not (report.failed or report.standing_failures):  # few pairs are right, and those by luck
        probes = replace(probes, verdict=report.waivers())
    conclusion = gravest_first(ranking, _unscored(scored, measured, options), probes)
    numbers = measured.as_result()
    return RewardEvaluation(
        verdict=f"{_missing_verdicts(scored.notes)} {conclusion.verdict} {scored.members.verdict}".strip(),
        decision=conclusion.decision,
        metrics={**judge_metrics(scored.notes), **numbers.metrics, **probes.metrics, **scored.members.metrics},
        findings=[*note_findings(scored.notes), *scored.members.findings, *conclusion.findings],
        rows=scored.rows,
        details={**numbers.details, **probes.details},
        scores=[score for row in scored.rows for score in row.scores],
        for_record=_for_record(measured) | report.for_record(),
    )


def _unscored(scored: ScoredData, measured: RewardMeasurements, options: RewardChecks) -> Result:
    if not measured.not_applicable:
        return Result()
    # A rank is higher for a worse response, so as scores the ranks get every pair wrong.
    rows = [row if row.is_scored else replace(row, scores=tuple(map(float, row.example.ranks))) for row in scored.rows]
    if_wrong = measure_reward(rows, options.slice_by, pairwise=scored.pairwise)
    would_ship = not any(map(effect_of, reward_findings(if_wrong, options.min_accuracy, UNKNOWN_ORIGIN)))
    return stated(unscored_finding(measured.not_applicable, len(rows), would_ship=would_ship))


def _missing_verdicts(notes: Counter[str]) -> str:
    """If most of a judge's replies could not be read, that explains its accuracy and is said first."""
    missing = notes["judge-unreadable"]
    if missing <= notes["judged"] / 2:
        return ""
    return f"The judge gave no verdict for {missing} of {notes['judged']} pairs, which count as ties."


def _for_record(measured: RewardMeasurements) -> dict[str, Any]:
    """A key is absent where nothing was measured."""
    trusted = evidence(measured)
    record: dict[str, Any] = {"accuracy": trusted.accuracy.value}
    if trusted.calibration.temperature > 0:
        record["temperature"] = trusted.calibration.temperature
    return record
