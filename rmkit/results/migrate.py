"""What earlier formats stored, brought to today's as it is read. `options/migrate.py` does so for config.yaml.

Formats 1 and 2 both call themselves 1, so most steps go by what a file holds. No step changes a stored file.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rmkit.results.decision import (
    BEST_TO_WORST,
    DO_NOT_SHIP,
    JUDGING_COMMANDS,
    LABELS,
    SHIP,
    UNPROVEN,
    Decision,
    agreeing_verdict,
    decide,
    findings_in,
    reasons_for,
    without_label,
    worst,
)
from rmkit.results.findings import REGISTRY

Json = Mapping[str, Any]


# A run's summary.json


def upgraded_summary(stored: Json) -> dict[str, Any]:
    """Format 1 has no effects and no decision. A finding gets its code's effect, and a run what its evidence allows."""
    summary = {**stored, "findings": [_with_effect(finding) for finding in stored["findings"]]}
    command = summary["command"]
    if command in JUDGING_COMMANDS and summary.get("decision") not in BEST_TO_WORST:
        is_broken = summary["status"] == "broken"
        summary["decision"] = decide(command, _best_allowed(summary), findings_in(summary), broken=is_broken)
    return summary


def _with_effect(finding: Json) -> Json:
    if "effect" in finding:
        return finding
    code = REGISTRY.get(finding["code"])
    return {**finding, "effect": code.effect if code and code.severity == finding["severity"] else None}


def _best_allowed(summary: Json) -> Decision:
    command = summary["command"]
    metrics = summary["metrics"]
    if summary["status"] == "failed" or summary["verdict"].startswith(LABELS[DO_NOT_SHIP]):
        return DO_NOT_SHIP
    if command == "nightly":
        checks = summary.get("details", {}).get("checks", {}).values()
        return worst(*map(_best_allowed, checks)) or UNPROVEN
    if command in ("train-rm", "eval-rm"):
        return SHIP if (metrics.get("accuracy_low") or 0) > 0.5 else UNPROVEN
    if command in ("train-sft", "check-sft"):
        return SHIP if metrics.get("eos_rate") is not None else UNPROVEN
    return UNPROVEN  # such a run did not record whether its reward was the one that the policy was trained against


def upgraded_verdict(summary: Json) -> str:
    """Before format 3, a verdict need not open with the decision and its reason. The summary keeps the recorded one."""
    verdict = summary["verdict"]
    if summary.get("format", 1) >= 3 or summary["status"] == "broken":
        return verdict
    decision = summary.get("decision")
    findings = findings_in(summary)
    reasons = reasons_for(decision, findings)
    body = without_label(verdict)
    if summary["command"] == "nightly" and decision and decision != SHIP and not reasons and body == verdict:
        return f"{LABELS[decision]}. {verdict.removesuffix('.')}, but passing is not enough to ship."
    if reasons and not body.startswith(tuple(reasons)):
        verdict = body
    return agreeing_verdict(verdict, None, decision, findings)


# A nightly's history


def check_outcome(entry: Json, night: Path) -> dict[str, Any]:
    """The decision and the verdict of a check in format 1, which kept its own verdict even if the gate failed it."""
    decision = _own_decision(entry, night) if entry["status"] == "passed" else DO_NOT_SHIP
    return {"decision": decision, "verdict": " ".join(entry["problems"]) or entry["verdict"]}


def _own_decision(entry: Json, night: Path) -> Decision | None:
    try:
        summary = upgraded_summary(json.loads((night / entry["folder"] / "summary.json").read_bytes()))
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError):  # pruned or damaged
        summary = upgraded_summary({**entry, "findings": []})
    return summary.get("decision")


# A checkpoint


def upgraded_manifest(stored: Json) -> Json:
    """Format 1 keeps no model beside the training state, so it does not list which files are that state."""
    return {"training_state": list(stored["sha256"]), **stored}


def upgraded_state(stored: Json) -> Json:
    """Of a run's inputs, format 1 holds only `identity`, and format 2 has no hash of the examples."""
    provenance = {"rewards": {}, "reward_changes": [], "trains_added_tokens": False, "examples": ""}
    rollouts = {  # only an online task reads these
        "batches": len(stored["loop"]["history"]),  # format 1 took one step per batch
        "batch_metrics": {},
        "samples": [],
        "sample_every": 1,
        "unscored_steps": {},
        "reward_notes": {},
    }
    return {**provenance, **stored, "task": rollouts | stored["task"]}
