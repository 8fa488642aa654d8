"""Compare a policy's held-out answers before and after training."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from rmkit.data.example import Example
from rmkit.distributed.processes import World
from rmkit.evaluation.messages import repeats, whole_answer
from rmkit.evaluation.policy.conclusion import Bars, Wording, conclude
from rmkit.evaluation.policy.conduct import Played, read_conduct
from rmkit.evaluation.policy.evidence import Evidence, monitor_evidence
from rmkit.evaluation.policy.examination import Examination, Side, examine
from rmkit.evaluation.policy.rows import ComparedAnswers, ScoredCandidate
from rmkit.evaluation.policy.signs import MeasuredSign, SampleStatistics, degeneration, row_tags
from rmkit.evaluation.policy.traits import Reader
from rmkit.evaluation.policy.win_rate import WinRates, measure_wins
from rmkit.evaluation.statistics import FEW_CLUSTERS, average, mean_over, rate_over
from rmkit.evaluation.text_metrics import identical_share
from rmkit.policy.base import Completion, with_answers
from rmkit.results.decision import DO_NOT_SHIP, UNPROVEN
from rmkit.results.estimate import Estimate
from rmkit.results.findings import Finding, Remedy
from rmkit.results.findings.policy import RARELY_STOPS
from rmkit.results.findings.training import COLLAPSE, REWARD_HACKING
from rmkit.results.result import Result
from rmkit.rewards.base import Reward, TrainingProgress
from rmkit.rewards.score import Values

Penalise = Callable[[Values, Sequence[Completion]], Values]
LEAST_EOS_RATE = 0.5
NONE_SCORED = "no prompt has a score for both answers."
START = "the starting policy"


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
    are_episodes: bool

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
            are_episodes=self.are_episodes,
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
    """`clusters` has each answer's task."""
    rows = [_Row(scored, cluster) for scored, cluster in zip(side, clusters, strict=True)]
    rows = [row for row in rows if row.side.candidate.ending != "failed"]
    candidates = [row.side.candidate for row in rows]
    clusters = [row.cluster for row in rows]
    return SideMeasurements(
        eos_rate=rate_over(rows, lambda row: row.side.candidate.finished),
        reward=_level(rows, lambda row: row.side.reward),
        score=_level(rows, lambda row: row.side.score),
        length=mean_over(rows, lambda row: row.side.candidate.length),
        monitor_reward=_level(rows, lambda row: row.side.monitor_reward),
        repetition_rate=average([repeats(candidate) for candidate in candidates]),
        empty_rate=average([candidate.empty for candidate in candidates]),
        identical_rate=identical_share(clusters, [whole_answer(candidate) for candidate in candidates]),
        are_episodes=any(len(candidate.messages) > 1 for candidate in candidates),
    )


@dataclass(frozen=True)
class Scorers:
    """What scores both sides' answers."""

    reward: Reward
    world: World
    monitor: Reward | None = None
    penalise: Penalise = lambda values, _: values
    training: TrainingProgress | None = None

    def rows(
        self,
        examples: Sequence[Example],
        pairs: Sequence[tuple[Completion, Completion]],
        other_name: Literal["baseline", "before"],
        bars: Bars,
        scored: Sequence[ComparedAnswers] = (),
    ) -> list[ComparedAnswers]:
        """The policy's answer is the first of a pair. The first rows are not scored again if they are `scored`."""
        examples, pairs = examples[len(scored) :], pairs[len(scored) :]
        answered, ids = with_answers(examples, pairs)
        rewarded = self.reward.score_all(answered, self.world, ids=ids, training=self.training)
        monitored = self.monitor and self.monitor.score_all(answered, self.world, ids=ids, training=self.training)
        rows = list(scored)
        for index, (example, pair, scores) in enumerate(zip(examples, pairs, rewarded, strict=True)):
            rewards = scores.unless_failed(self.penalise(scores.values, pair))
            watched = monitored[index] if monitored else [None, None]
            ours, theirs = map(ScoredCandidate.of, pair, scores, rewards.tolist(), watched)
            rows.append(ComparedAnswers(example, ours, theirs, other_name, seen=example.prompt_key in bars.seen))
        return rows


def with_signs(
    rows: Sequence[ComparedAnswers], examination: Examination, bars: Bars
) -> tuple[list[ComparedAnswers], Examination]:
    """Add the signs that need scores, and mark each row with its task and the signs that it shows."""
    rows = [replace(row, task=task) for row, task in zip(rows, examination.tasks, strict=True)]
    readings = [*examination.readings, *_conduct(rows, examination, bars)]
    tagged = [replace(row, signs=row_tags(readings, index)) for index, row in enumerate(rows)]
    return tagged, replace(examination, readings=readings)


def _conduct(rows: Sequence[ComparedAnswers], examination: Examination, bars: Bars) -> list[MeasuredSign]:
    """Another model may know what this one has to look up. And an answer that is shown to be right needs no call."""
    if examination.other_side == "data":
        return []
    before = [Played(row.other.candidate, row.other.score) for row in rows]
    after = [Played(row.policy.candidate, row.policy.score) for row in rows]
    checkers = [one for one in bars.verifiers if one.reads_answer]
    sources = [None if bars.references else examination.references, *(one.evidence(rows) for one in checkers)]
    is_right = any(not one.parts for one in checkers) or any(source and source.agrees for source in sources)
    needs_calls = examination.other_side == "ancestor" and not is_right
    return read_conduct([row.cluster for row in rows], before, after, needs_calls=needs_calls)


def compare_before_and_after(
    examples: Sequence[Example],
    before: Sequence[Completion],
    after: Sequence[Completion],
    reward: Reward,
    world: World,
    *,
    penalise: Penalise,
    monitor: Reward | None = None,
    bars: Bars | None = None,
    reader: Reader | None = None,
    training_findings: Sequence[Finding] = (),
    training: TrainingProgress | None = None,
    scored: Sequence[ComparedAnswers] = (),
) -> Result:
    """Score one answer to each example from before training and one from after, and decide.

    `reader` is the reference model. `training_findings` come from the training steps: they are part of the result,
    unless the held-out answers give the same code. `scored` are the first rows, from an earlier look.
    The metric `independent_gain` is the monitor's gain or else the references', if either may speak for the policy.
    """
    bars = (bars or Bars()).among(examples)
    examination = examine(examples, *read_sides(examples, (before, after), reader, world), looks=bars.looks)
    scorers = Scorers(reward, world, monitor, penalise, training)
    pairs = list(zip(after, before, strict=True))
    rows, examination = with_signs(scorers.rows(examples, pairs, "before", bars, scored), examination, bars)
    return _evaluate_change(rows, examination, bars, training_findings)


def read_sides(
    examples: Sequence[Example], sides: Sequence[Sequence[Completion]], reader: Reader | None, world: World
) -> list[Side]:
    """Samples from models with the reader's own vocabulary, as the reader finds them."""
    return list(map(Side, sides, reader.read(examples, sides, world))) if reader else list(map(Side, sides))


def _evaluate_change(
    rows: Sequence[ComparedAnswers],
    examination: Examination,
    bars: Bars,
    training_findings: Sequence[Finding],
) -> Result:
    clusters = [row.cluster for row in rows]
    before = measure_side([row.other for row in rows], clusters)
    after = measure_side([row.policy for row in rows], clusters)
    wins = measure_wins(rows, bars.looks)
    by_monitor = monitor_evidence(rows, bars.looks)
    sources = [(by_monitor, bars.monitor), (examination.references, bars.references)]
    evidence = [source for source, why_barred in sources if source and not why_barred]

    has_monitor = rows[0].policy.monitor_reward is not None
    metrics = {
        **wins.metrics(),
        **_side_metrics("before", before, has_monitor),
        **_side_metrics("after", after, has_monitor),
        "reward_gain": wins.gain.mean,
    }
    if has_monitor:
        metrics["monitor_reward_gain"] = by_monitor.gain if by_monitor else Estimate()
    if evidence:
        metrics["independent_gain"] = evidence[0].gain

    held_out = _gaming(before, after, examination, by_monitor, bars)
    # The alarms of the steps are unpaired, so given enough held-out prompts they alone only raise a doubt.
    is_confirmed = bool(held_out) or len(set(clusters)) < FEW_CLUSTERS
    alarms = [*training_findings, *degeneration(before.statistics(), after.statistics(), monitor_fell=False)]
    findings = {finding.code: finding for finding in (*held_out, *wins.findings(START))}
    for alarm in reversed(alarms):
        findings.setdefault(alarm.code, _weighed(alarm, is_confirmed))
    if after.eos_rate.value < LEAST_EOS_RATE:  # as the preflight would have said
        longer = Remedy("repeat", options={"max_new_tokens": 2 * max(row.policy.candidate.length for row in rows)})
        message = f"After training, {after.eos_rate.value:.0%} of the answers stop."
        findings[RARELY_STOPS.code] = RARELY_STOPS(message, remedy=longer)
    wording = _wording(wins, before, after, "the evaluation's prompts" if bars.seen else "held-out prompts")
    conclusion = conclude(rows, wins, examination, list(findings.values()), wording, bars)
    return Result.merge(examination.as_result(), Result(metrics=metrics, rows=rows), conclusion)


def _weighed(alarm: Finding, is_confirmed: bool) -> Finding:
    if alarm.code not in (COLLAPSE.code, REWARD_HACKING.code):
        return alarm
    if is_confirmed:
        return replace(alarm, effect=DO_NOT_SHIP)
    return replace(
        alarm,
        effect=UNPROVEN,
        remedy=Remedy(advice="Evaluate the saved model by itself."),
        message=f"{alarm.message} The paired tests on held-out prompts do not confirm it.",
    )


def _gaming(
    before: SideMeasurements, after: SideMeasurements, examination: Examination, by_monitor: Evidence | None, bars: Bars
) -> list[Finding]:
    signs = [examination.signs] if examination.signs else []
    if by_monitor and by_monitor.disagrees:
        fall = f"{before.monitor_reward.value:.3g} to {after.monitor_reward.value:.3g}"
        monitor = "the monitor reward" if bars.monitor else "the reward that is not trained against"
        signs.append(f"{monitor} went from {fall}")
    if not signs:
        return []
    if examination.signs and not after.reward.value > before.reward.value:
        return examination.findings(START)
    return [REWARD_HACKING(f"The policy shows signs of gaming its reward: {'; '.join(signs)}.", effect=DO_NOT_SHIP)]


def _side_metrics(label: str, side: SideMeasurements, has_monitor: bool) -> dict[str, float | Estimate]:
    metrics: dict[str, float | Estimate] = {
        f"{label}/eos_rate": side.eos_rate,
        f"{label}/repetition_rate": side.repetition_rate,
        f"{label}/reward": side.reward,
        f"{label}/score": side.score,
        f"{label}/length": side.length,
        f"{label}/empty_rate": side.empty_rate,
        f"{label}/identical_rate": side.identical_rate,
    }
    if has_monitor:
        metrics[f"{label}/monitor_reward"] = side.monitor_reward
    return metrics


def _wording(wins: WinRates, before: SideMeasurements, after: SideMeasurements, prompts: str) -> Wording:
    measured = (
        f"it wins {wins.win_rate.as_percent()} against its start on {prompts}; the reward went from "
        f"{before.reward.value:.3g} to {after.reward.value:.3g} and the stop rate from {before.eos_rate.value:.0%} to "
        f"{after.eos_rate.value:.0%}."
    )
    return Wording(
        measured if wins.win_rate.n else NONE_SCORED,
        better="Improved",
        worse="Worse",
        same="No clear gain",
        other=START,
    )
