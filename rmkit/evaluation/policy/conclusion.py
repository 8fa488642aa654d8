"""From a comparison and its independent evidence to a decision and a first line.

`ship` needs every check to have passed. A check that was cut short, or that too few prompts left open, has not.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from rmkit.data.example import Example
from rmkit.evaluation.episodes import MORE_TASKS
from rmkit.evaluation.policy.evidence import (
    FEWEST_PROMPTS,
    Evidence,
    Verifier,
    in_words,
    monitor_evidence,
    reference_evidence,
)
from rmkit.evaluation.policy.examination import Examination
from rmkit.evaluation.policy.gain import ALONE, Gain, negated, with_failures_as_losses
from rmkit.evaluation.policy.people import REWARD_SHOWS_GAIN, is_asked, labels_needed
from rmkit.evaluation.policy.rows import ComparedAnswers
from rmkit.evaluation.policy.win_rate import WinRates
from rmkit.evaluation.sequential import NEGLIGIBLE, at_least, effect_size, shortfall
from rmkit.results.decision import DO_NOT_SHIP, SHIP, UNPROVEN, Decision, effect_of
from rmkit.results.findings import Finding, Remedy
from rmkit.results.findings.policy import (
    NO_CLEAR_GAIN,
    NO_INDEPENDENT_EVIDENCE,
    SEEN_PROMPTS,
    TOO_LITTLE_EVIDENCE,
    WON_BY_LENGTH,
    WORSE,
)
from rmkit.results.result import Metrics, Result

TRAINED_AGAINST = "it was trained against the reward that picks the winner"


@dataclass(frozen=True)
class Wording:
    """The parts of a verdict that depend on the command."""

    measured: str  # a clause with the win rate, such as "it wins 70% against its start"
    better: str  # how the verdict opens for each outcome
    worse: str
    same: str
    other: str  # the other side, as it stands in a sentence


@dataclass(frozen=True)
class Bars:
    """What may not speak for the policy. Each text is a clause that says why, and is empty if that source may."""

    reward: str = TRAINED_AGAINST
    monitor: str = ""
    references: str = ""
    seen: frozenset[str] = frozenset()  # the `prompt_key` of each prompt that it was trained on
    looks: tuple[int, ...] = ()  # the numbers of prompts at which the evaluation may stop, if there are several
    verifiers: tuple[Verifier, ...] = ()  # the parts of the reward that may speak for it, whatever `reward` says

    def among(self, examples: Sequence[Example]) -> Bars:
        """For the prompts that were drawn, which may all be new."""
        return replace(self, seen=self.seen & {example.prompt_key for example in examples})

    def held_out(self, rows: Sequence[ComparedAnswers]) -> list[ComparedAnswers]:
        """The rows whose prompts are new to the policy."""
        return [row for row in rows if row.example.prompt_key not in self.seen]


def conclude(
    rows: Sequence[ComparedAnswers],
    wins: WinRates,
    examination: Examination,
    findings: Sequence[Finding],
    wording: Wording,
    bars: Bars,
) -> Result:
    """`findings` are all that the comparison has found. They are part of the result."""
    held_out = bars.held_out(rows)
    held_out_gain = _gain(held_out, bars) if bars.seen else wins.gain
    overlap = _overlap(rows, held_out_gain, wins, wording) if bars.seen else Result()
    findings = [*findings, *overlap.findings]
    measured = wording.measured
    if wins.gain.is_shown and not wins.win_rate.low > 0.5:
        measured = f"the reward rises by {in_words(wins.gain.mean)}, although {measured}"

    def result(verdict: str, decision: Decision, *doubts: Finding) -> Result:
        details = {REWARD_SHOWS_GAIN: wins.gain.is_shown and held_out_gain.is_shown}
        every = [*findings, *doubts]
        return Result(verdict, overlap.metrics, every, details=details, decision=decision, reason_for=decision)

    condemning = [finding for finding in findings if effect_of(finding) == DO_NOT_SHIP]
    if wins.is_worse and condemning[0] in wins.findings(wording.other):  # which states the win rate too
        also = "".join(f" {finding.message}" for finding in condemning[1:2])
        return result(f"{wording.worse}: {measured}{also}", DO_NOT_SHIP)
    if condemning:
        return result(f"{condemning[0].message} By the reward, {measured}", DO_NOT_SHIP)

    # Every doubt is a finding, whichever the verdict names: what settles one must not uncover another.
    evidence = _independent_evidence(held_out, examination, bars)
    agreeing = [source for source in evidence if source.agrees]
    by_verifiers = (verifier.evidence(held_out, bars.looks) for verifier in bars.verifiers)
    if any(source and source.agrees for source in by_verifiers):  # what goes with length in right answers is no bias
        findings = [finding for finding in findings if finding.code != WON_BY_LENGTH.code]
    stands_alone = not bars.reward and wins.gain.is_shown_alone and held_out_gain.is_shown_alone
    is_shown = wins.gain.is_shown and bool(agreeing or bars.reward or stands_alone or overlap.decision)
    on_gain = list(_doubts_on_gain(wins.gain, held_out_gain, held_out, evidence, wording, bars, is_shown=is_shown))
    open_questions = [
        *_open_questions(rows, held_out, bars, alone=stands_alone and not agreeing),
        *examination.doubts(wording.other),
    ]
    doubts = [*on_gain, *open_questions]

    by_length = [finding for finding in findings if finding.code == WON_BY_LENGTH.code and finding.effect]
    if not is_shown:
        return result(f"{wording.same}: {measured}", UNPROVEN, *doubts)
    if by_length:
        return result(by_length[0].message, UNPROVEN, *doubts)
    if overlap.decision:
        return result(f"{overlap.findings[0].message} On all prompts, {measured}", UNPROVEN, *doubts)
    if on_gain:
        verdict = f"Nothing independent of its reward confirms the gain. By that reward, {measured}"
        return result(verdict, UNPROVEN, *doubts)
    if doubts:
        return result(f"{doubts[0].message} By the reward, {measured}", UNPROVEN, *doubts)
    support = "".join(f" So says {source.describe()}, {source.standing}." for source in agreeing[:1])
    if bars.seen:
        support = f" {overlap.findings[0].message}{support}"
    return replace(result(f"{measured}{support}", SHIP), praise=wording.better)


def _gain(rows: Sequence[ComparedAnswers], bars: Bars) -> Gain:
    return Gain.of([row.reward_gain for row in rows], [row.cluster for row in rows], bars.looks)


def _doubts_on_gain(
    every: Gain,
    held_out: Gain,
    rows: Sequence[ComparedAnswers],
    evidence: Sequence[Evidence],
    wording: Wording,
    bars: Bars,
    *,
    is_shown: bool,
) -> Iterator[Finding]:
    """That the reward shows no gain, and that nothing independent confirms it. `rows` are the held-out ones."""
    # The source that is nearest to agreeing. One whose gain is too small to matter is not worth more prompts.
    promising = [source.margins for source in evidence if source.promise >= NEGLIGIBLE]
    confirming = max(promising, key=lambda margins: min(map(effect_size, margins)), default=())
    remedy = held_out.shortfall(confirming if bars.reward else ())
    if not held_out.win_rate.n and bars.seen:
        remedy = Remedy("new-rows", SEEN_PROMPTS.fix)
    if not is_shown:
        said = f"Against {wording.other} the win rate is {every.win_rate.as_percent()}"
        if every.is_graded:
            said += f", and the reward changes by {in_words(every.mean)}"
        if every.is_divided:
            remedy = Remedy("second-opinion", "Let people say whether its many wins outweigh its few large losses.")
            yield NO_CLEAR_GAIN(f"{said}. The two disagree.", remedy=remedy)
        elif every.is_shown:
            yield NO_CLEAR_GAIN(f"{said}. Only one of the two shows a gain, and not at p < {ALONE}.", remedy=remedy)
        elif every.is_graded and every.mean.high < 0:
            yield NO_CLEAR_GAIN(f"{said}. Its losses are larger than its wins.", remedy=remedy)
        else:
            yield NO_CLEAR_GAIN(f"{said}, which may be chance.", remedy=remedy)

    if not bars.reward or any(source.agrees for source in evidence):
        return
    if not is_shown and (confirming or remedy.action != "more-rows"):
        return  # the same remedy serves
    reason = "Nothing independent confirms a gain."  # it stays true beside labels that do not either
    if evidence:
        reason = f"No gain is shown by {' or by '.join(source.describe() for source in evidence)}."
    opening = f"The policy wins, but {bars.reward}." if is_shown else f"A gain would not be enough, as {bars.reward}."
    if not confirming:
        asked = [row for row in rows if is_asked(row.as_record())]
        if asked:
            remedy = labels_needed(_gain(asked, bars).win_rate)
    yield NO_INDEPENDENT_EVIDENCE(f"{opening} {reason}", remedy=remedy)


def _overlap(rows: Sequence[ComparedAnswers], held_out: Gain, every: WinRates, wording: Wording) -> Result:
    """What the prompts that are new to the policy show. It has a decision only if they take the gain away."""
    prompts = len({row.example.prompt_key for row in rows})
    seen = len({row.example.prompt_key for row in rows if row.seen})
    metrics: Metrics = {
        "prompt_overlap": sum(row.seen for row in rows) / len(rows),
        "held_out_win_rate": held_out.win_rate,
    }
    if every.is_worse:  # it has no gain to doubt
        return Result(metrics=metrics)
    message = f"The policy was trained on all {prompts} prompts, so none is held out."
    if seen < prompts:
        message = (
            f"The policy was trained on {seen} of the {prompts} prompts, "
            f"and on the others its win rate is {held_out.win_rate.as_percent()}."
        )
    shows_no_gain_anyway = not every.gain.is_shown and not held_out.win_rate.high < 0.5  # which is the doubt then
    if (held_out.is_shown or shows_no_gain_anyway) and held_out.win_rate.clusters >= FEWEST_PROMPTS:
        return Result(metrics=metrics, findings=[SEEN_PROMPTS(message, severity="info", effect=None)])
    findings = [SEEN_PROMPTS(message, remedy=_on_new_prompts(held_out))]
    if held_out.win_rate.high < 0.5:
        findings.append(WORSE(f"On the prompts that it was not trained on, the policy loses to {wording.other}."))
    return Result(metrics=metrics, findings=findings, decision=UNPROVEN)


def _on_new_prompts(held_out: Gain) -> Remedy:
    needed = held_out.shortfall()
    total = max(needed.have + (needed.more or 0), FEWEST_PROMPTS)
    advice = f"Evaluate on about {total:,} prompts that were in none of the training data."
    return needed if needed.is_negligible else replace(needed, action="new-rows", advice=advice)


def _independent_evidence(held_out: Sequence[ComparedAnswers], examination: Examination, bars: Bars) -> list[Evidence]:
    references = examination.references
    if references and bars.seen:
        before = [row.other.candidate for row in held_out]
        after = [row.policy.candidate for row in held_out]
        tasks = [row.cluster for row in held_out]
        references = reference_evidence([row.example for row in held_out], before, after, tasks, bars.looks)
    sources = [(monitor_evidence(held_out, bars.looks), bars.monitor), (references, bars.references)]
    if bars.reward:
        sources += [(verifier.evidence(held_out, bars.looks), "") for verifier in bars.verifiers]
    return [source.barred(why) if why else source for source, why in sources if source]


def _open_questions(
    rows: Sequence[ComparedAnswers], held_out: Sequence[ComparedAnswers], bars: Bars, *, alone: bool
) -> Iterator[Finding]:
    """The reasons not to ship that more evidence might remove. `alone`: nothing but the reward shows the gain."""
    prompts = len({row.cluster for row in held_out if row.win is not None})
    failed = sum(map(_has_failed, rows))
    asked = len({row.example.prompt_key for row in held_out if row.win is not None})
    if prompts < FEWEST_PROMPTS <= asked:
        tasks = "one task" if prompts == 1 else f"{prompts} tasks"
        message = f"The environment gave {asked} prompts only {tasks}, and `ship` needs {FEWEST_PROMPTS}."
        yield TOO_LITTLE_EVIDENCE(message, fix=MORE_TASKS, remedy=Remedy("repeat", MORE_TASKS))
    elif prompts < FEWEST_PROMPTS and (held_out or not bars.seen):
        message = f"Only {prompts} prompts were scored, and `ship` needs {FEWEST_PROMPTS}."
        remedy = Remedy("repeat", "Make the reward score every answer.") if failed else None
        yield TOO_LITTLE_EVIDENCE(message, remedy=remedy or at_least(FEWEST_PROMPTS, prompts))
    elif failed and _gain(rows, bars).is_shown:
        worst_cases = [_if_failures_lose(some, bars) for some in (rows, held_out)]
        if not all(gain.is_shown_alone if alone else gain.is_shown for gain in worst_cases):
            yield TOO_LITTLE_EVIDENCE(
                f"The reward could not compare {failed} of the {len(rows)} pairs. "
                "If those are losses, no gain is shown.",
                fix="Make the reward score every answer, or evaluate on more prompts.",
                remedy=Remedy(advice="Make the reward score every answer."),
            )

    if rows[0].policy.monitor_reward is None:
        return
    monitor = monitor_evidence(rows, bars.looks)
    scored = monitor.gain.clusters if monitor else 0
    if scored < FEWEST_PROMPTS <= prompts:
        yield TOO_LITTLE_EVIDENCE(
            f"The monitor reward scored both answers for only {scored} prompts.",
            fix="Make it score every answer.",
            remedy=Remedy(),
        )
    elif monitor and monitor.may_disagree:
        remedy = Remedy(advice="Make it score every answer.") if monitor.caveat else shortfall(negated(monitor.gain))
        yield TOO_LITTLE_EVIDENCE(f"A fall is neither shown nor ruled out in {monitor.describe()}.", remedy=remedy)


def _has_failed(row: ComparedAnswers) -> bool:
    """A reward that does not apply to a prompt scores neither answer. One that scores only one has failed."""
    return row.reward_failed or math.isnan(row.policy.reward) != math.isnan(row.other.reward)


def _if_failures_lose(rows: Sequence[ComparedAnswers], bars: Bars) -> Gain:
    gains = with_failures_as_losses([row.reward_gain for row in rows], [_has_failed(row) for row in rows])
    return Gain.of(gains, [row.cluster for row in rows], bars.looks)
