"""The decision on a checked model, local or served."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import replace

from rmkit.data.example import Example
from rmkit.evaluation.policy.evidence import FEWEST_PROMPTS
from rmkit.evaluation.policy.examination import Examination
from rmkit.results.decision import DO_NOT_SHIP, SHIP, UNPROVEN, effect_of
from rmkit.results.estimate import Estimate
from rmkit.results.findings import Finding
from rmkit.results.findings.policy import NO_INDEPENDENT_EVIDENCE
from rmkit.results.findings.sft import FEW_SAMPLES
from rmkit.results.result import Result

MOST_STOP_TOKENS = 3
ENOUGH_SAMPLES = 200  # as many as `train-sft` checks by default; more data than that is no reason for doubt
LEEWAY = 0.2  # below --min-eos-rate; ten answers that all stop are just within it


def conclude_check(
    examples: Sequence[Example],
    findings: Sequence[Finding],
    examination: Examination,
    *,
    eos_rate: float,
    max_new_tokens: int,
    recommended: float,
    stop_tokens: Sequence[str] = (),
    seen: Collection[str] = (),
) -> Result:
    """A model is ready if it stops, shows no sign of degeneration, and answers like the data's references.

    `seen` are the keys of the prompts that it was trained on. The verdict opens with the reason for the decision.
    """
    token = f" at {' or '.join(stop_tokens[:MOST_STOP_TOKENS])}" if stop_tokens else ""
    stopping = f"{eos_rate:.0%} of its answers stop{token} within {max_new_tokens} tokens."
    errors = [finding for finding in findings if finding.severity == "error"]
    if errors:  # they name a cause, of which any sign is only a symptom
        verdict = f"{errors[0].message} {stopping} Found: {error_codes(errors)}."
        return Result(verdict=verdict, findings=findings, decision=DO_NOT_SHIP)
    other = "the reference answers" if _answered(examples) else "a sound answer"
    degenerate = examination.findings(other)
    if degenerate:
        verdict = f"{degenerate[0].message} {stopping}"
        return Result(verdict=verdict, findings=[*findings, *degenerate], decision=DO_NOT_SHIP)

    open_signs = replace(examination, unsettled=()).doubts(other)  # faults have findings of their own here
    findings = [*findings, *_too_few_references(examples, seen), *open_signs]
    findings.sort(key=lambda finding: finding.code == FEW_SAMPLES.code)  # it says the least
    advice = "" if math.isnan(recommended) else f" For online DPO use --max-new-tokens {recommended:.0f}."
    doubts = [finding for finding in findings if effect_of(finding) == UNPROVEN]
    if doubts:
        return Result(verdict=f"{doubts[0].message} {stopping}{advice}", findings=findings, decision=UNPROVEN)
    return Result(verdict=f"Ready: {stopping}{advice}", findings=findings, decision=SHIP)


def few_samples(eos_rate: Estimate, min_eos_rate: float, *, has_more: bool) -> list[Finding]:
    """A finding if enough answers may have stopped by luck. `has_more` says that some of the data was left out."""
    is_cut_short = has_more and eos_rate.n < ENOUGH_SAMPLES
    if eos_rate.value < min_eos_rate or eos_rate.low >= min_eos_rate - (0 if is_cut_short else LEEWAY):
        return []
    return [FEW_SAMPLES(f"{eos_rate.n} samples are too few to show that it stops {min_eos_rate:.0%} of the time.")]


def error_codes(findings: Sequence[Finding]) -> str:
    """The codes of the errors, each once."""
    return ", ".join(dict.fromkeys(finding.code for finding in findings if finding.severity == "error"))


def _answered(examples: Sequence[Example]) -> set[str]:
    return {example.prompt_key for example in examples if example.responses}


def _too_few_references(examples: Sequence[Example], seen: Collection[str]) -> list[Finding]:
    answered = _answered(examples)
    count = len(answered.difference(seen))
    if count >= FEWEST_PROMPTS:
        return []
    message = f"Only {count} prompts have a reference answer, too few to show that it answers well."
    if not answered:
        message = "The data has no reference answers, so nothing shows that it answers well."
    elif count < len(answered):
        message = f"It was trained on all but {count} of the {len(answered)} prompts, so its answers may be memory."
    fix = f"Run `rmkit check-sft` on at least {FEWEST_PROMPTS} held-out prompts with their answers."
    return [NO_INDEPENDENT_EVIDENCE(message, fix=fix)]
