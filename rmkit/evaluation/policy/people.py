"""What people would say of a policy's answers, from their labels on a few rows and the judge's verdicts on all.

It works on the lines of examples.jsonl, so a stored run needs neither sampling nor judging again.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from rmkit.data.example import as_turns
from rmkit.evaluation import statistics
from rmkit.evaluation.human_labels import AnswerPair, HumanLabels
from rmkit.evaluation.policy.gain import ALONE, SIGNIFICANCE, allowing_for_ties
from rmkit.evaluation.prediction_powered import TOLERATED_BIAS, CorrectedRate, corrected_rate
from rmkit.evaluation.sequential import above, clusters_needed, rounded_up, shortfall
from rmkit.evaluation.statistics import Z_95
from rmkit.results.decision import DO_NOT_SHIP, SHIP, UNPROVEN
from rmkit.results.estimate import Estimate
from rmkit.results.findings import Finding, Remedy
from rmkit.results.findings.people import JUDGE_DIFFERS, PEOPLE_SEE_NO_GAIN
from rmkit.results.findings.policy import NO_CLEAR_GAIN, NO_INDEPENDENT_EVIDENCE, WON_BY_LENGTH
from rmkit.results.result import Result

Record = Mapping[str, Any]

FEWEST_LABELLED_PROMPTS = 10
WITHOUT_LABELS = "without_labels"  # in the details: the decision and the findings, for other labels to start from
REWARD_SHOWS_GAIN = "reward_shows_gain"  # in the details
OF_GAIN = (NO_CLEAR_GAIN.code, NO_INDEPENDENT_EVIDENCE.code, WON_BY_LENGTH.code)  # the doubts that people can remove
HIGHEST_EXPECTED = 0.75  # people seldom agree more, whatever a reward says
STANDING_IN = {
    "yes": "It can stand in for people here",
    "no": "It cannot stand in for people",
    "unknown": "These labels do not show whether it can stand in for people",
}


def pair_of(row: Record) -> AnswerPair | None:
    """The policy's answer is the first. None if a request failed, which would look like an empty answer."""
    other = "before_" if "before_completion" in row else "baseline_"
    if "error" in row or f"{other}error" in row:
        return None
    prompt = row["prompt"]
    for opening in row.get("episode_prompt", ()):  # an environment adds its task to the last turn, or as a new one
        turns = as_turns(prompt, "user")
        prompt = [*turns[:-1], *(last for last in turns[-1:] if last["role"] != opening["role"]), opening]
    return AnswerPair(prompt, _answer(row, ""), _answer(row, other), row["example_id"])


def is_asked(row: Record) -> bool:
    """Whether the page asks people about the row."""
    pair = pair_of(row)
    return pair is not None and not pair.is_equal


def _answer(row: Record, prefix: str) -> list[dict[str, Any]]:
    if row.get(f"{prefix}messages"):  # an agent's last words may claim what it has not done
        return row[f"{prefix}messages"]
    message = {
        "role": "assistant",
        "content": row[f"{prefix}completion"],
        "reasoning_content": row.get(f"{prefix}reasoning"),
        "tool_calls": row.get(f"{prefix}tool_calls"),
    }
    return [message]


@dataclass(frozen=True)
class LabelledRow:
    """A line of examples.jsonl, and the policy's share of people's labels on it."""

    fields: Record
    human_win: float | None

    @cached_property
    def pair(self) -> AnswerPair | None:
        """What people are shown of it."""
        return pair_of(self.fields)

    def as_record(self) -> dict[str, Any]:
        """Its line of examples.jsonl."""
        return {**self.fields, "human_win": self.human_win}


@dataclass(frozen=True)
class People:
    """A comparison's rows, with the human labels that belong to them."""

    rows: Sequence[LabelledRow]
    notes: Sequence[Finding]  # on the label files
    is_random: bool  # whether the labelled rows can stand for all rows

    @classmethod
    def of(cls, rows: Sequence[Record], labels: HumanLabels) -> People:
        """`rows` are those of `compare`, or of a policy before and after training."""
        matched = labels.matched(map(pair_of, rows))
        labelled = [LabelledRow(row, matched.shares.get(place)) for place, row in enumerate(rows)]
        return cls(labelled, matched.findings, matched.is_random)

    def held_out(self) -> People:
        """Without the prompts that the policy was trained on."""
        return replace(self, rows=[row for row in self.rows if not row.fields.get("seen_prompt")])

    def rate(self) -> CorrectedRate | None:
        """People's win rate. None without a label.

        Equal answers are ties whoever looks. They count in the rate, but not as labels, nor as the judge's successes.
        """
        asked = self._asked()
        judge = np.array([row.fields["win"] for row in asked], np.float64)
        human = np.array([row.human_win for row in asked], np.float64)
        is_labelled = ~np.isnan(human)
        if not is_labelled.any():
            return None
        clusters = np.array([row.fields["cluster"] for row in asked])
        rate = corrected_rate(judge, human, clusters)
        estimate = allowing_for_ties(rate.estimate, human[is_labelled] - 0.5, clusters[is_labelled])
        differs, prompts = zip(
            *((not row.pair.is_equal, row.fields["cluster"]) for row in self.rows if row.pair), strict=True
        )
        share = statistics.rate(differs, prompts)
        return replace(
            rate,
            estimate=_with_equal_answers(estimate, share),
            labels_alone=_with_equal_answers(rate.labels_alone, share),
            fixed_variance=share.value**2 * rate.fixed_variance,
        )

    def _asked(self) -> list[LabelledRow]:
        return [row for row in self.rows if row.pair and not row.pair.is_equal]

    def confirm_gain(self, *, alone: bool = False) -> bool:
        """Whether people prefer the policy on prompts that are new to it. No reward's lineage has a part in that.

        `alone` says that the reward shows no gain, so that this is a second try at showing one.
        """
        rate = self.held_out().rate()
        if rate is None or not self.is_random:
            return False
        is_shown = rate.estimate.clusters >= FEWEST_LABELLED_PROMPTS and rate.estimate.low > 0.5
        return is_shown and (not alone or above(rate.estimate, 0.5).p_above_zero < ALONE)

    def remedy(self, *, alone: bool = False) -> Remedy | None:
        """The labels that it would still take to confirm a gain. None if more of them cannot."""
        held_out = self.held_out()
        rate = held_out.rate()
        if rate is None or not self.is_random:
            return None
        margin = above(rate.estimate, 0.5)
        level = ALONE if alone else SIGNIFICANCE
        remedy = shortfall(margin, unit="labels", level=level, fixed_variance=rate.fixed_variance)
        prompts = len({row.fields["cluster"] for row in held_out._asked()})
        if remedy.action == "more-rows" and not remedy.more:  # the judge has too few rows to help, so count without it
            remedy = shortfall(_without_judge(margin, rate.labels_alone), unit="labels", level=level)
        if not remedy.more:
            return remedy
        return _given_prompts(replace(remedy, action="more-labels"), prompts)

    def weigh(self, earlier: Result) -> Result:
        """A comparison, with what people say of it. Only a run that lists all its doubts can gain by that."""
        findings = list(earlier.findings)
        decision = earlier.decision
        verdict = earlier.verdict
        praise = earlier.praise
        doubts = [one for one in findings if one.effect == UNPROVEN and one.code in OF_GAIN]
        if doubts and decision == UNPROVEN and REWARD_SHOWS_GAIN in earlier.details:
            # Length may be what people like too, but then they must say so by themselves.
            alone = not earlier.details[REWARD_SHOWS_GAIN] or any(one.code == WON_BY_LENGTH.code for one in doubts)
            if self.confirm_gain(alone=alone):
                findings = [one for one in findings if one not in doubts]
                decision, verdict, praise = SHIP, "", ""
            elif remedy := self.remedy(alone=alone):
                findings = [replace(one, remedy=remedy) if one in doubts else one for one in findings]
        stored = {"decision": earlier.decision, "findings": [asdict(finding) for finding in earlier.findings]}
        said = replace(self.result(verdict), reason_for=earlier.reason_for if verdict else None, praise=praise)
        settled = replace(earlier, findings=findings, decision=decision)
        return Result.merge(settled, said, Result(details={WITHOUT_LABELS: stored}))

    def result(self, verdict: str = "") -> Result:
        """What the labels add to a run. Their verdict follows `verdict`."""
        rate = self.rate()
        if rate is None:
            return Result(verdict, findings=self.notes)
        metrics: dict[str, float | Estimate] = {
            "human_win_rate": rate.estimate,
            "labels_win_rate": rate.labels_alone,
            "human_labels": rate.worth.labels,
        }
        said = f"By people the win rate is {rate.estimate.as_percent()}, from {rate.worth.labels} labelled rows."
        details = {}
        if not math.isnan(rate.bias.value):
            metrics |= {
                "judge_bias": rate.bias,
                "judge_agreement": rate.worth.agreement,
                "judge_worth": round(rate.worth.extra_labels),
            }
            details = {"judge_stands_in": rate.worth.stands_in}
            said += f" The judge was worth {metrics['judge_worth']} more. {STANDING_IN[rate.worth.stands_in]}."
        findings = [*self.notes, *_findings(rate, self.remedy())]
        return Result(f"{verdict} {said}".strip(), metrics, findings, rows=self.rows, details=details)


def with_people(comparison: Result, labels: HumanLabels | None) -> Result:
    """A comparison that was just made, with what people say of it."""
    if labels is None:
        return comparison
    return People.of([row.as_record() for row in comparison.rows or ()], labels).weigh(comparison)


def _with_equal_answers(rate: Estimate, share: Estimate) -> Estimate:
    """The win rate of all rows, from that of the `share` of them whose answers differ. The share is unsure too."""
    rate = statistics.bounded(rate, 0, 1)
    if share.value == 1:
        return rate
    value = 0.5 + share.value * (rate.value - 0.5)
    down, up = sorted((rate.value - 0.5) * (end - share.value) for end in (share.low, share.high))
    below = math.hypot(share.value * (rate.value - rate.low), down)
    beyond = math.hypot(share.value * (rate.high - rate.value), up)
    error = math.hypot(share.value * rate.standard_error, (rate.value - 0.5) * share.standard_error)
    return statistics.bounded(
        replace(rate, value=value, low=value - below, high=value + beyond, standard_error=error), 0, 1
    )


def _without_judge(margin: Estimate, labels_alone: Estimate) -> Estimate:
    """The same margin, as unsure as the labels alone would leave it."""
    return above(labels_alone, labels_alone.value - margin.value)


def _given_prompts(labels: Remedy, prompts: int) -> Remedy:
    if labels.have + (labels.more or 0) <= prompts:
        return labels
    return replace(labels, advice=f"{labels.advice} This run has only {prompts:,} prompts to label.", prompts=prompts)


def labels_needed(win_rate: Estimate, prompts: int | None = None) -> Remedy:
    """Before there is any label: how many would confirm a gain, if people saw the reward's win rate.

    That is the rate where the answers differ. `prompts` have answers to label, if not all that the win rate is from.
    """
    gain = min(win_rate.value, HIGHEST_EXPECTED) - 0.5
    error = 0.05  # of 100 labels without ties
    as_labels = Estimate(gain, gain - Z_95 * error, gain + Z_95 * error, 100, 100, error, 99)
    needed = clusters_needed(as_labels) if gain > 0 else None
    if needed is None:
        return Remedy("second-opinion", "Let people label its answers.")
    needed = rounded_up(needed)
    advice = f"If people prefer it {gain + 0.5:.0%} of the time, about {needed:,} labels would settle it."
    return _given_prompts(Remedy("second-opinion", advice, more=needed, unit="labels"), prompts or win_rate.clusters)


def _findings(rate: CorrectedRate, remedy: Remedy | None) -> Iterator[Finding]:
    cannot_stand_in = rate.worth.stands_in == "no"
    if rate.estimate.high < 0.5:
        yield PEOPLE_SEE_NO_GAIN("People prefer the answers that the policy is compared with.", effect=DO_NOT_SHIP)
    elif cannot_stand_in and rate.bias.value > 0 and not rate.estimate.low > 0.5:
        yield PEOPLE_SEE_NO_GAIN(
            "The judge overrates the policy, and people are not shown to prefer it.", remedy=remedy
        )
    if cannot_stand_in:
        yield JUDGE_DIFFERS(
            f"On the labelled rows, the judge's win rate is {rate.bias.as_points()} from people's. "
            f"To stand in for them, it should be within {100 * TOLERATED_BIAS:.0f}."
        )
