"""A run's one decision. Its first line, its badge, its exit code and every summary derive from this value."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Final, Literal

from rmkit.results.findings import Finding
from rmkit.results.findings.registry import Effect

Decision = Literal["ship", "unproven", "do-not-ship"]
SHIP: Final = "ship"
UNPROVEN: Final = "unproven"
DO_NOT_SHIP: Final = "do-not-ship"
BEST_TO_WORST: tuple[Decision, ...] = (SHIP, UNPROVEN, DO_NOT_SHIP)
LABELS: dict[Decision, str] = {SHIP: "Ship", UNPROVEN: "Unproven", DO_NOT_SHIP: "Do not ship"}

POLICY_TRAINING_COMMANDS = ("dpo", "online-dpo", "grpo")
JUDGING_COMMANDS = (
    *POLICY_TRAINING_COMMANDS,
    *("train-rm", "eval-rm", "audit", "train-sft", "check-sft", "compare", "nightly", "demo"),
)

SEVERITIES = ("error", "warning", "info")

_SHORTEST_LEAD = 30  # characters. Without a decision in front, a shorter sentence says too little alone
_LONGEST_LEAD = 200
_SENTENCE_END = re.compile(r"(?<=[.!?])\s")
_LABEL = re.compile(r"(Ship|Unproven|Do not ship)[:.] ")
_PRAISE = re.compile(r"(Improved|Ready|Better|Usable|Good)\b(: )?")


def worst(*decisions: Decision | None) -> Decision | None:
    """The worst of the decisions that are given, or None if none is."""
    given = [decision for decision in decisions if decision is not None]
    return max(given, key=BEST_TO_WORST.index, default=None)


def reaches(decision: Decision | None, threshold: Decision | None) -> bool:
    """Whether `decision` is `threshold` or a worse one. This is what --fail-on asks."""
    if decision is None or threshold is None:
        return False
    return BEST_TO_WORST.index(decision) >= BEST_TO_WORST.index(threshold)


def effect_of(finding: Finding) -> Effect | None:
    """The best decision that a finding allows. An error that declares no effect means `do-not-ship`."""
    if finding.effect is None and finding.severity == "error":
        return DO_NOT_SHIP
    return finding.effect


def decide(
    command: str, proposed: Decision | None, findings: Iterable[Finding], *, broken: bool = False
) -> Decision | None:
    """The decision of a run, or None if its command judges nothing.

    `proposed` is the best that its evaluations allow. Without one, or in a run that broke, nothing has been shown.
    """
    if command not in JUDGING_COMMANDS and proposed is None:
        return None
    if broken:
        proposed = worst(proposed, UNPROVEN)
    return worst(proposed or UNPROVEN, *map(effect_of, findings))


def worst_first(findings: Iterable[Finding]) -> list[Finding]:
    """By what they do to the decision, and then by severity. Findings that are equal in both keep their order."""

    def rank(finding: Finding) -> tuple[int, int]:
        return -BEST_TO_WORST.index(effect_of(finding) or SHIP), SEVERITIES.index(finding.severity)

    return sorted(findings, key=rank)


def agreeing_verdict(
    verdict: str, written_for: Decision | None, decision: Decision | None, findings: Sequence[Finding]
) -> str:
    """`verdict` as the first line of a run: short of `ship`, it opens with the decision and then with its reason.

    The reason is the worst finding that leads to that decision. An evaluation whose own first sentence is the reason
    says so by writing the decision in front of it. `written_for` is the decision of that evaluation.
    """
    if not verdict or decision is None or decision == SHIP or verdict.startswith(LABELS[decision]):
        return verdict
    opening = _LABEL.match(verdict) or _PRAISE.match(verdict)
    reasons = reasons_for(decision, findings)
    if decision == UNPROVEN and not (written_for or opening or reasons):
        return verdict  # it claims nothing, as in "Trained for 10 steps."

    if opening and opening[0].endswith(" "):
        verdict = verdict[opening.end() :]
    verdict = verdict[:1].upper() + verdict[1:]
    if not reasons:
        return f"{LABELS[decision]}. {verdict}"
    before, _, after = verdict.partition(reasons[0])
    return " ".join(filter(None, [f"{LABELS[decision]}.", reasons[0], before.strip(), after.strip()]))


def reasons_for(decision: Decision | None, findings: Iterable[Finding]) -> list[str]:
    """The messages of the findings that lead to `decision`, the worst first."""
    return [finding.message for finding in worst_first(findings) if decision and effect_of(finding) == decision]


def split_verdict(verdict: str, messages: Iterable[str] = ()) -> tuple[str, str]:
    """What stands in bold, and the rest.

    That is the decision and the first sentence. If the verdict opens with one of the findings' `messages`, and that is
    short, it is the whole message: its first sentence may only set the scene.
    """
    body = without_label(verdict)
    start = len(verdict) - len(body)
    whole = [len(message) for message in messages if body.startswith(message) and len(message) <= _LONGEST_LEAD]
    end = _SENTENCE_END.search(verdict, start + max(whole, default=0) if start else _SHORTEST_LEAD)
    if not end:
        return verdict, ""
    return verdict[: end.start()], verdict[end.end() :]


def reason_in(verdict: str, messages: Iterable[str] = ()) -> str:
    """What stands in bold, without the decision."""
    return without_label(split_verdict(verdict, messages)[0])


def without_label(verdict: str) -> str:
    """The verdict without the decision in front."""
    label = _LABEL.match(verdict)
    return verdict[label.end() :] if label else verdict


def findings_in(summary: Mapping[str, Any]) -> list[Finding]:
    """The findings of a summary.json, the worst first."""
    return worst_first(
        Finding(item["code"], item["severity"], item["message"], item["fix"], item["effect"])
        for item in summary["findings"]
    )
