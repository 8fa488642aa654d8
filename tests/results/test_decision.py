"""One decision for each run, and a first line that agrees with it."""

import itertools
from pathlib import Path

import pytest

import rmkit
from rmkit.results.decision import BEST_TO_WORST, LABELS, reaches, worst
from rmkit.results.findings import Finding
from rmkit.results.findings.policy import NO_CLEAR_GAIN
from rmkit.results.folder import RunFolder
from rmkit.results.result import Result

FINDINGS = {
    "ship": Finding("note", "warning", "A note.", ""),
    "unproven": Finding("doubt", "info", "A doubt.", "", "unproven"),
    "do-not-ship": Finding("fault", "error", "A fault.", ""),
}


def summary_of(folder, command, *results, broken=""):
    run = RunFolder(folder, command, {})
    for result in results:
        run.record(result)
    return run.write_summary(broken).summary


@pytest.mark.parametrize("verdict", ["Improved: it wins.", "Ready: it stops.", "Better than before.", "Ship. It wins."])
def test_the_worst_decision_counts_and_opens_the_verdict(tmp_path, verdict):
    for proposed, allowed in itertools.product(BEST_TO_WORST, repeat=2):
        results = Result(verdict=verdict, decision=proposed), Result(findings=[FINDINGS[allowed]])
        summary = summary_of(tmp_path, "compare", *results)
        expected = BEST_TO_WORST[max(BEST_TO_WORST.index(proposed), BEST_TO_WORST.index(allowed))]
        assert summary["decision"] == expected
        assert summary["status"] == ("failed" if allowed == "do-not-ship" else "passed")
        assert summary["verdict"].startswith(verdict if expected == "ship" else LABELS[expected])
        if expected != proposed:
            assert FINDINGS[allowed].message in summary["verdict"]


def test_a_run_that_showed_nothing_is_unproven(tmp_path):
    assert summary_of(tmp_path, "dpo")["decision"] == "unproven"
    assert summary_of(tmp_path, "dpo", Result(decision="ship"), broken="It broke.")["decision"] == "unproven"
    assert "decision" not in summary_of(tmp_path, "score", Result(findings=[FINDINGS["do-not-ship"]]))


def test_a_call_overrides_the_declared_effect():
    assert NO_CLEAR_GAIN("").effect == "unproven"
    assert NO_CLEAR_GAIN("", effect=None).effect is None


def test_fail_on():
    assert [reaches(decision, "unproven") for decision in (None, *BEST_TO_WORST)] == [False, False, True, True]
    assert [reaches(decision, "do-not-ship") for decision in BEST_TO_WORST] == [False, False, True]
    assert not reaches("do-not-ship", None)
    assert worst(None, None) is None


def test_runs_stored_without_a_decision_get_one():
    stored = Path(__file__).parents[1] / "formats" / "1"
    expected = {"nightly": "unproven", "eval-rm": "unproven", "online-dpo": "unproven", "check-sft": "do-not-ship"}
    expected["dpo"] = "unproven"  # it broke
    for name, decision in expected.items():
        assert rmkit.Run.open(stored / name).decision == decision
