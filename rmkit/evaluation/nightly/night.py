"""A night's result, from its gated checks."""

from __future__ import annotations

import math
from collections.abc import Mapping

from rmkit.evaluation.nightly.archive import Archive
from rmkit.evaluation.nightly.gate import GatedCheck
from rmkit.results.decision import LABELS, SHIP, UNPROVEN, Decision, reason_in, worst
from rmkit.results.history import CheckEntry, NightDetails
from rmkit.results.result import Result


def night_result(name: str, number: int, checks: Mapping[str, GatedCheck], archive: Archive) -> Result:
    """Every check's metrics and findings, the damage that was found in earlier nights, and the worst decision."""
    metrics = {}
    findings = []
    for check_name, check in checks.items():
        findings += check.findings
        for metric, value in check.entry.metrics.items():
            metrics[f"{check_name}/{metric}"] = math.nan if value is None else value
    entries = {check_name: check.entry for check_name, check in checks.items()}
    decision = worst(*(entry.decision for entry in entries.values())) or UNPROVEN
    return Result(
        verdict=_verdict(entries, decision),
        decision=decision,
        metrics=metrics,
        findings=[*findings, *archive.damage_findings()],
        details=NightDetails(number=number, night=name, checks=entries).model_dump(),
    )


def _verdict(entries: Mapping[str, CheckEntry], decision: Decision) -> str:
    if decision == SHIP:
        return "The check passed." if len(entries) == 1 else f"All {len(entries)} checks passed."

    failed = [name for name, entry in entries.items() if entry.status != "passed"]
    deciding = [name for name in [*failed, *entries] if entries[name].decision == decision]
    name = (deciding or list(entries))[0]
    if failed:
        tally = f"{len(failed)} of {len(entries)} checks failed ({', '.join(failed)})."
    else:
        tally = "No check regressed or missed a threshold, but that is not enough."
    entry = entries[name]
    messages = [problem.removeprefix(f"{name}: ") for problem in entry.problems]
    reason = reason_in(entry.verdict, [*messages, *(finding.message for finding in entry.warnings)])
    return f"{LABELS[decision]}. {name}: {reason} {tally}"
