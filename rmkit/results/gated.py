"""A check's summary with the nightly's findings about it, so that its own folder and page give the night's answer."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from rmkit.results.decision import LABELS, effect_of, findings_in, worst
from rmkit.results.findings import Finding

BEFORE_GATE = "before_gate"  # the key of summary.json that keeps what the gate changed
SEVERITY_ORDER = ("error", "warning", "info")


def with_gate(summary: Mapping[str, Any], gate_findings: Sequence[Finding]) -> dict[str, Any]:
    """`summary` with the gate's findings added. Its status, decision and verdict follow them."""
    own = without_gate(summary)
    if not gate_findings:
        return own
    own_decision = own.get("decision")
    decision = worst(own_decision, *map(effect_of, gate_findings))
    findings = [*gate_findings, *findings_in(own)]
    findings.sort(key=lambda finding: SEVERITY_ORDER.index(finding.severity))
    changes: dict[str, Any] = {"decision": decision, "findings": [asdict(finding) for finding in findings]}

    errors = [finding for finding in gate_findings if finding.severity == "error"]
    if errors:
        changes["status"] = "failed"
    reasons = [finding for finding in gate_findings if effect_of(finding) == decision]
    if decision and reasons and (errors or decision != own_decision):
        changes["verdict"] = f"{LABELS[decision]}: {reasons[0].message}"
    return own | changes | {BEFORE_GATE: {key: own[key] for key in changes if key in own}}


def without_gate(summary: Mapping[str, Any]) -> dict[str, Any]:
    """The summary as the check's command wrote it, for a later night that reuses its scores."""
    own = dict(summary)
    own |= own.pop(BEFORE_GATE, {})
    return own
