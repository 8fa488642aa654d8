"""Judge a DPO policy by its implicit reward on held-out pairs."""

from __future__ import annotations

from collections.abc import Sequence

from rmkit.evaluation.reward.diagnosis import evidence, is_below_chance, weak_slices
from rmkit.evaluation.reward.measurement import measure_reward
from rmkit.evaluation.reward.rows import ScoredExample
from rmkit.evaluation.reward.verdict import gravest_first, stated
from rmkit.results.decision import DO_NOT_SHIP, UNPROVEN
from rmkit.results.findings.policy import NO_CLEAR_GAIN
from rmkit.results.findings.reward import SUBSET_BELOW_CHANCE
from rmkit.results.findings.training import CHOSEN_LESS_LIKELY
from rmkit.results.result import Result

# Both are falls in the log-probability of the held-out chosen answers, in nats per token.
MAX_CHOSEN_FALL = 0.3
HARMLESS_CHOSEN_FALL = 0.1


def evaluate_implicit_reward(rows: Sequence[ScoredExample], chosen_fall: float) -> Result:
    """`chosen_fall` is how much less likely the data's chosen answers became, in nats per token.

    A policy that has collapsed can still rank pairs well, but it no longer finds those answers likely.
    """
    every_row = measure_reward(rows)
    measured = evidence(every_row)
    accuracy = measured.accuracy.as_percent()
    pairs = "held-out pairs" if measured is every_row else "the held-out pairs with a new prompt"
    moved = Result(f"The policy moved toward the chosen answer on {accuracy} of {pairs}.")
    doubts = []

    if not measured.accuracy.low > 0.5:  # also if there is no interval
        message = f"Held-out accuracy of the implicit reward is {accuracy}, which may be chance."
        finding = NO_CLEAR_GAIN(message, fix="Train longer, or raise --learning-rate.")
        moved = Result(message, findings=[finding], decision=UNPROVEN)
    if is_below_chance(measured):
        verdict = (
            f"The policy moved toward the chosen answer on only {accuracy} of {pairs}, which is worse than chance."
        )
        moved = Result(verdict, findings=moved.findings, decision=DO_NOT_SHIP)
    if measured.overlap and measured.overlap.prompts:
        doubts.append(Result("It was trained on all of the held-out prompts.", decision=UNPROVEN))
    if chosen_fall > HARMLESS_CHOSEN_FALL:
        message = f"The chosen answers became less likely too, by {chosen_fall:.2f} nats per token."
        findings = [CHOSEN_LESS_LIKELY(message)] if chosen_fall > MAX_CHOSEN_FALL else []
        verdict = f"{message} Check what it writes with `rmkit compare`."
        doubts.append(Result(verdict, findings=findings, decision=UNPROVEN))
    weak = weak_slices(every_row)
    if weak:
        message = f"It moved toward the rejected answers on {', '.join(map(str, weak))}."
        doubts.append(stated(SUBSET_BELOW_CHANCE(message, fix="Add pairs of that kind, and run `rmkit dpo` again.")))
    return Result.merge(
        every_row.as_result(), Result(metrics={"chosen_fall": chosen_fall}), gravest_first(moved, *doubts)
    )
