"""A run's one decision. Its first line, its badge, its exit code and every summary derive from this value."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Final, Literal

from rmkit.results.findings import REGISTRY, Finding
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

_FORMAT_WITH_REASONS = 3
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
    reasons = _reasons(decision, findings)
    if decision == UNPROVEN and not (written_for or opening or reasons):
        return verdict  # it claims nothing, as in "Trained for 10 steps."

    if opening and opening[0].endswith(" "):
        verdict = verdict[opening.end() :]
    verdict = verdict[:1].upper() + verdict[1:]
    if not reasons:
        return f"{LABELS[decision]}. {verdict}"
    before, _, after = verdict.partition(reasons[0])
    return " ".join(filter(None, [f"{LABELS[decision]}.", reasons[0], before.strip(), after.strip()]))


def _reasons(decision: Decision | None, findings: Iterable[Finding]) -> list[str]:
    return [finding.message for finding in worst_first(findings) if decision and effect_of(finding) == decision]


def split_verdict(verdict: str, messages: Iterable[str] = ()) -> tuple[str, str]:
    """What stands in bold, and the rest.

    That is the decision and the first sentence. If the verdict opens with one of the findings' `messages`, and that is
    short, it is the whole message: its first sentence may only set the scene.
    """
    body = _without_label(verdict)
    start = len(verdict) - len(body)
    whole = [len(message) for message in messages if body.startswith(message) and len(message) <= _LONGEST_LEAD]
    end = _SENTENCE_END.search(verdict, start + max(whole, default=0) if start else _SHORTEST_LEAD)
    if not end:
        return verdict, ""
    return verdict[: end.start()], verdict[end.end() :]


def reason_in(verdict: str, messages: Iterable[str] = ()) -> str:
    """What stands in bold, without the decision."""
    return _without_label(split_verdict(verdict, messages)[0])


def _without_label(verdict: str) -> str:
    label = _LABEL.match(verdict)
    return verdict[label.end() :] if label else verdict


def stored_verdict(summary: Mapping[str, Any]) -> str:
    """The first line of a summary.json. One of an earlier format is made to open with its decision and the reason."""
    verdict = summary["verdict"]
    is_current = "decision" in summary and summary.get("format", 1) >= _FORMAT_WITH_REASONS
    if is_current or summary["status"] == "broken":
        return verdict
    decision = stored_decision(summary)
    findings = stored_findings(summary)
    reasons = _reasons(decision, findings)
    if summary["command"] == "nightly" and decision and decision != SHIP and not (reasons or _LABEL.match(verdict)):
        return f"{LABELS[decision]}. {verdict.removesuffix('.')}, but passing is not enough to ship."
    if reasons and not _without_label(verdict).startswith(tuple(reasons)):
        verdict = _without_label(verdict)
    return agreeing_verdict(verdict, None, decision, findings)


def stored_findings(summary: Mapping[str, Any]) -> list[Finding]:
    """The findings of a summary.json, the worst first. One that was stored without an effect gets that of its code."""
    findings = []
    for item in summary["findings"]:
        code = REGISTRY.get(item["code"])
        declared = code.effect if code and code.severity == item["severity"] else None
        effect = item.get("effect", declared)
        findings.append(Finding(item["code"], item["severity"], item["message"], item["fix"], effect))
    return worst_first(findings)


def stored_decision(summary: Mapping[str, Any]) -> Decision | None:
    """The decision of a summary.json. One that was stored without a decision gets the one that its evidence allows."""
    if summary.get("decision") in BEST_TO_WORST:
        return summary["decision"]
    command = summary["command"]
    if command not in JUDGING_COMMANDS:
        return None
    is_broken = summary["status"] == "broken"
    return decide(command, _allowed_by_earlier_run(summary), stored_findings(summary), broken=is_broken)


def _allowed_by_earlier_run(summary: Mapping[str, Any]) -> Decision:
    command = summary["command"]
    metrics = summary["metrics"]
    if summary["status"] == "failed" or summary["verdict"].startswith(LABELS[DO_NOT_SHIP]):
        return DO_NOT_SHIP
    if command == "nightly":
        checks = summary.get("details", {}).get("checks", {}).values()
        return worst(*map(_allowed_by_earlier_run, checks)) or UNPROVEN
    if command in ("train-rm", "eval-rm"):
        return SHIP if (metrics.get("accuracy_low") or 0) > 0.5 else UNPROVEN
    if command in ("train-sft", "check-sft"):
        return SHIP if metrics.get("eos_rate") is not None else UNPROVEN
    return UNPROVEN  # such a run did not record whether its reward was the one that the policy was trained against
