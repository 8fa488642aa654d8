"""Compare a policy with a baseline model, or with the data's reference answers."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from transformers import PreTrainedTokenizerBase

from rmkit.data.example import Example, full_text
from rmkit.distributed.processes import World
from rmkit.evaluation.messages import reference_completion, reference_message
from rmkit.evaluation.policy.conclusion import Bars, Wording, conclude
from rmkit.evaluation.policy.evaluate import NONE_SCORED, Scorers, measure_side, with_signs
from rmkit.evaluation.policy.evidence import in_words, monitor_evidence
from rmkit.evaluation.policy.examination import Examination
from rmkit.evaluation.policy.rows import ComparedAnswers
from rmkit.evaluation.policy.win_rate import WinRates, measure_wins
from rmkit.evaluation.reward.criteria import describe_criteria
from rmkit.policy.base import Completion
from rmkit.results.decision import DO_NOT_SHIP
from rmkit.results.estimate import Estimate
from rmkit.results.findings.policy import MIN_WIN_RATE, WORSE
from rmkit.results.result import Result
from rmkit.rewards.base import Reward
from rmkit.rewards.notes import judge_metrics, note_findings


@dataclass(frozen=True)
class PairedAnswers:
    """Both sides' answers to the same prompts."""

    examples: Sequence[Example]
    policy: Sequence[Completion]
    baseline: Sequence[Completion]
    baseline_name: str  # as it stands in a sentence
    examination: Examination


def reference_candidates(examples: Sequence[Example], tokenizer: PreTrainedTokenizerBase | None) -> list[Completion]:
    """Each example's own answer, in the form that a sample has. Without a tokenizer, its length is in words."""
    if tokenizer is None:
        return [reference_completion(example) for example in examples]
    texts = [full_text([reference_message(example)]) for example in examples]
    encoded = tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
    return [reference_completion(example, ids) for example, ids in zip(examples, encoded, strict=True)]


def compare_with_baseline(
    contest: PairedAnswers,
    reward: Reward,
    world: World,
    bars: Bars,
    min_win_rate: float | None = None,
    *,
    monitor: Reward | None = None,
    scored: Sequence[ComparedAnswers] = (),
    vetted: Callable[[Bars], Bars] = lambda bars: bars,
) -> Result:
    """Let `reward` pick between the two sides' answers. `scored` are the first rows, from an earlier look.

    `vetted` may probe the reward, and so is called only once the answers are scored.
    """
    bars = bars.among(contest.examples)
    pairs = list(zip(contest.policy, contest.baseline, strict=True))
    rows = Scorers(reward, world, monitor).rows(contest.examples, pairs, "baseline", bars, scored)
    notes = world.count(reward.notes)
    bars = vetted(bars)
    rows, examination = with_signs(rows, contest.examination, bars)
    wins = measure_wins(rows, bars.looks)

    metrics: dict[str, float | Estimate] = {**wins.metrics(), **judge_metrics(notes)}
    if not reward.pairwise:
        metrics["reward_gain"] = wins.gain.mean
    clusters = [row.cluster for row in rows]
    sides = {"model": [row.policy for row in rows], "baseline": [row.other for row in rows]}
    for label, side in sides.items():
        measured = measure_side(side, clusters)
        metrics[f"{label}/eos_rate"] = measured.eos_rate
        metrics[f"{label}/length"] = measured.length.value
        metrics[f"{label}/score"] = measured.score.value

    name = contest.baseline_name
    # What a function pays for, its author chose. A model or a judge is prone to pay for length unasked.
    is_learned = any(leaf.is_learned for leaf in reward.leaves)
    on_wins = wins.findings(name, length_is_bias=is_learned)
    findings = [*examination.findings(name), *on_wins, *note_findings(notes, sampled=True)]
    by_monitor = monitor_evidence(rows, bars.looks)
    if by_monitor:
        metrics["monitor_reward_gain"] = by_monitor.gain
    if by_monitor and by_monitor.disagrees:
        findings.append(WORSE(f"Against {name}, the monitor reward changes by {in_words(by_monitor.gain)}."))
    conclusion = conclude(rows, wins, examination, findings, _wording(wins, name), bars)
    if min_win_rate is not None:
        held_out = conclusion.estimate("held_out_win_rate") if bars.seen and bars.held_out(rows) else wins.win_rate
        conclusion = _gated(conclusion, wins, held_out, min_win_rate, name)
    return Result.merge(
        examination.as_result(), Result(metrics=metrics, rows=rows), describe_criteria(notes), conclusion
    )


def _gated(conclusion: Result, wins: WinRates, held_out: Estimate, least: float, name: str) -> Result:
    """A missed --min-win-rate states the win rate, so it takes the place of any verdict that does not condemn."""
    if wins.win_rate.value >= least and held_out.value >= least:
        return conclusion
    controlled = wins.length_controlled.value
    where, rate = "", wins.win_rate
    rest = "" if math.isnan(controlled) else f" At equal length it is {controlled:.1%}."
    if rate.n and not held_out.value >= rate.value:
        where, rate = " on held-out prompts", held_out
        rest = f" On all prompts, {_wording(wins, name).measured}"
    message = f"Against {name} the win rate{where} is {rate.as_percent()}, below the required {least:.1%}."
    if not rate.n:
        message = f"No pair{where} has a score for both answers, so the required win rate of {least:.1%} is not shown."
    verdict = "" if conclusion.decision == DO_NOT_SHIP else message + rest
    return Result.merge(conclusion, Result(verdict, findings=[MIN_WIN_RATE(message)]))


def _wording(wins: WinRates, name: str) -> Wording:
    controlled = wins.length_controlled.value
    at_equal_length = "" if math.isnan(controlled) else f", and {controlled:.1%} at equal length"
    measured = f"the win rate is {wins.win_rate.as_percent()}{at_equal_length}."
    return Wording(
        measured=measured if wins.win_rate.n else NONE_SCORED,
        better=f"Better than {name}",
        worse=f"Worse than {name}",
        same=f"Not shown to differ from {name}",
        other=name,
    )
