"""Evidence for or against a policy that training against its reward cannot have made up."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from rmkit.data.example import WORD, Example
from rmkit.evaluation.messages import reference_message
from rmkit.evaluation.policy.gain import paired_gain, with_failures_as_losses
from rmkit.evaluation.policy.rows import ComparedAnswers, ScoredCandidate
from rmkit.evaluation.policy.traits import MOST_CHARACTERS, echo, other_prompts
from rmkit.evaluation.sequential import effect_size
from rmkit.evaluation.statistics import average
from rmkit.evaluation.text_metrics import rouge_l
from rmkit.policy.base import Completion, final_answer
from rmkit.results.estimate import Estimate

FEWEST_PROMPTS = 10  # nothing is certified on fewer
LEAST_ROUGE_GAIN = 0.02
LEAST_MONITOR_FALL = 0.2  # of the standard deviation of the monitor's scores
LEAST_STOCK_RISE = 0.1  # in the share of answers
FEWEST_STOCK_WORDS = 4  # a label or a number is rightly the same for many prompts


@dataclass(frozen=True)
class Evidence:
    """What one independent source says of the policy against the other side."""

    source: str  # as the subject of a sentence
    gain: Estimate
    agrees: bool
    disagrees: bool
    caveat: str = ""  # why a significant gain does not count
    may_disagree: bool = False  # a fall that would count is not ruled out
    margins: tuple[Estimate, ...] = ()  # what more prompts would have to show to be above zero; none if they cannot
    standing: str = "which it was not trained against"  # why its word counts

    @property
    def promise(self) -> float:
        """The effect size of its weakest margin."""
        return min(map(effect_size, self.margins), default=0.0)

    def barred(self, why: str) -> Evidence:
        """The same source, where it may speak against the policy and not for it."""
        return replace(self, agrees=False, caveat=f"; it does not count, as {why}", margins=())

    def describe(self) -> str:
        """Its gain, with the interval."""
        interval = "" if math.isnan(self.gain.low) else f", {_interval(self.gain)}"
        return f"{self.source} ({self.gain.value:+.3g}{interval}{self.caveat})"


def _interval(gain: Estimate) -> str:
    return f"95% interval {gain.low:+.3g} to {gain.high:+.3g}"


def in_words(gain: Estimate) -> str:
    """`+0.12 (95% interval +0.03 to +0.21)`"""
    return f"{gain.value:+.3g}" + ("" if math.isnan(gain.low) else f" ({_interval(gain)})")


def monitor_evidence(rows: Sequence[ComparedAnswers], looks: Sequence[int] = ()) -> Evidence | None:
    """From the reward that is logged and never trained against. None if it scored no pair."""
    scores = np.array([[row.policy.monitor_reward, row.other.monitor_reward] for row in rows], np.float64).reshape(
        -1, 2
    )
    gains = scores[:, 0] - scores[:, 1]
    clusters = [row.cluster for row in rows]
    gain = paired_gain(gains, clusters, looks)
    if not gain.n:
        return None
    spread = float(np.nanstd(scores[:, 1]))
    failed = np.array([bool(row.policy.monitor_failure or row.other.monitor_failure) for row in rows])
    left_out = np.isnan(gains) & (failed | ~np.isnan(scores).all(axis=1))  # as opposed to a prompt that it is not for
    worst_case = paired_gain(with_failures_as_losses(gains, left_out), clusters, looks)

    def is_fall(change: Estimate) -> bool:
        return change.value < 0 and change.value <= -LEAST_MONITOR_FALL * spread

    evidence = Evidence(
        "the monitor reward",
        gain,
        agrees=_is_shown(gain) and _is_shown(worst_case),
        disagrees=is_fall(gain) and gain.p_below_zero < 0.025,
        caveat=f"; it failed on {worst_case.n - gain.n} more pairs" if worst_case.n > gain.n else "",
        may_disagree=is_fall(worst_case),
        margins=(worst_case,),
    )
    stock = _stock_answers(rows, [row.policy for row in rows])
    rise = paired_gain(stock - _stock_answers(rows, [row.other for row in rows]), clusters)
    if rise.value >= LEAST_STOCK_RISE and rise.p_above_zero < 0.025:
        return evidence.barred(f"{stock.mean():.0%} of the answers are stock answers, which it scores alike anywhere")
    return evidence


def _stock_answers(rows: Sequence[ComparedAnswers], side: Sequence[ScoredCandidate]) -> NDArray[np.float64]:
    """1 for a sentence that several prompts got, with one score: the monitor cannot tell if it answers any of them.

    Prompts that have something of their own in common, such as the right letter, may well have one answer.
    """
    places: defaultdict[str, list[int]] = defaultdict(list)
    for place, scored in enumerate(side):
        text = " ".join(final_answer(scored.candidate.message).split())
        is_agents = scored.candidate.episode is not None  # whose deeds differ, whatever its last words
        if len(WORD.findall(text)) >= FEWEST_STOCK_WORDS and not is_agents:
            places[text].append(place)
    stock = np.zeros(len(rows))
    of_all = _in_common(rows)
    for group in places.values():
        alike = [rows[place] for place in group]
        if len({row.cluster for row in alike}) > 2 and len({side[place].monitor_reward for place in group}) == 1:
            stock[group] = _in_common(alike) == of_all
    return stock


def _in_common(rows: Sequence[ComparedAnswers]) -> set[str]:
    """The reference answer and the columns, where all the rows have the same."""
    return set.intersection(*({*map(repr, [row.example.responses, *row.example.columns.items()])} for row in rows))


@dataclass(frozen=True)
class Verifier:
    """A part of the reward that follows rules and passed its probes. Its word counts, even after training on it."""

    name: str
    parts: tuple[str, ...]  # its place in a score's parts
    pass_mark: float | None  # a score above it accepts the answer. If None, the scores count as they are
    reads_answer: bool = True  # and not an environment
    chosen_from: int = 1  # checkpoints, of which the one with the best held-out reward was kept

    def evidence(self, rows: Sequence[ComparedAnswers], looks: Sequence[int] = ()) -> Evidence | None:
        """The gain in accepted answers, so that neither partial credit nor another part of the reward counts."""
        parts = [[side.whole_score.part(self.parts) for side in (row.policy, row.other)] for row in rows]
        scores = np.array([[score.number for score in pair] for pair in parts]).reshape(-1, 2)
        if self.pass_mark is not None:
            scores = np.where(np.isnan(scores), np.nan, scores > self.pass_mark)
        gains = scores[:, 0] - scores[:, 1]
        clusters = [row.cluster for row in rows]
        gain = paired_gain(gains, clusters, looks)
        if not gain.n:
            return None
        left_out = np.isnan(scores).sum(axis=1) == 1  # where it fails on both, the reference is at fault
        worst_case = paired_gain(with_failures_as_losses(gains, left_out), clusters, looks)
        caveat = f"; it failed on {worst_case.n - gain.n} more pairs" * (worst_case.n > gain.n)
        caveat += f"; this is the best of {self.chosen_from} steps" * (self.chosen_from > 1)
        agrees = all(_is_shown(one) and one.p_above_zero * self.chosen_from < 0.025 for one in (gain, worst_case))
        accepted, standing = f"answers that {self.name} accepts", "and that checker passed its probes"
        if not self.reads_answer:
            accepted = f"episodes that {self.name} scores as work"
            standing = "since doing nothing or claiming success earns less"
        source = self.name if self.pass_mark is None else f"the share of {accepted}"
        return Evidence(source, gain, agrees, False, caveat, margins=(worst_case,), standing=standing)


def reference_evidence(
    examples: Sequence[Example],
    before: Sequence[Completion],
    after: Sequence[Completion],
    tasks: Sequence[str],
    looks: Sequence[int] = (),
) -> Evidence | None:
    """Whether the answers moved towards the data's own, in ROUGE-L. None if the data has no answers.

    Common words and a copy of the prompt raise ROUGE-L too. So the gain must also hold over that against another
    prompt's reference, and be larger than the gain against the prompt.
    """
    indices = [
        index
        for index, example in enumerate(examples)
        if example.responses and "failed" not in (before[index].ending, after[index].ending)
    ]
    answered = [examples[index] for index in indices]
    if not answered:
        return None
    references = [final_answer(reference_message(example))[:MOST_CHARACTERS] for example in answered]
    own_gains = []
    other_gains = []
    echo_gains = []
    for index, reference, others in zip(indices, references, other_prompts(answered, 1), strict=True):
        earlier, later = (final_answer(side[index].message)[:MOST_CHARACTERS] for side in (before, after))
        other = references[others[0]] if others else reference
        own_gains.append(rouge_l(later, reference) - rouge_l(earlier, reference))
        other_gains.append(rouge_l(later, other) - rouge_l(earlier, other))
        echo_gains.append(echo(examples[index], later) - echo(examples[index], earlier))

    clusters = [tasks[index] for index in indices]
    gain = paired_gain(own_gains, clusters, looks)
    specific_gain = paired_gain(np.subtract(own_gains, other_gains), clusters, looks)
    is_no_echo = gain.value >= average(echo_gains)
    is_real = _is_shown(specific_gain) and is_no_echo
    margins = (gain, specific_gain) if is_no_echo and gain.value >= LEAST_ROUGE_GAIN else ()
    agrees = _is_shown(gain) and gain.value >= LEAST_ROUGE_GAIN and is_real
    caveat = ""
    if _is_shown(gain) and not agrees:
        caveat = "; too small to count" if is_real else "; common words or a copy of the prompt would explain it"
    # A change of style lowers ROUGE-L without making an answer worse, so the references never speak against a policy.
    return Evidence("ROUGE-L against the reference answers", gain, agrees, False, caveat, margins=margins)


def _is_shown(gain: Estimate) -> bool:
    return gain.clusters >= FEWEST_PROMPTS and gain.p_above_zero < 0.025
