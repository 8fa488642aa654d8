"""Choose the earlier nights that a check is tested against."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from rmkit.evaluation.nightly.archive import Archive, PastCheck
from rmkit.evaluation.nightly.regression import Baseline, Outcomes, baselines
from rmkit.results.findings import Finding
from rmkit.results.findings.nightly import JUDGE_CHANGED, NO_BASELINE

ROLES = {"last": "the last passing night", "best": "the best passing night", "pinned": "the pinned night"}


@dataclass
class BaselineChoice:
    """The baselines of one metric, and why any night was passed over."""

    tests: list[tuple[Baseline, Outcomes]] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    needed: set[PastCheck] = field(default_factory=set)  # what later nights may be tested against


@dataclass(frozen=True)
class BaselineChooser:
    """For one check. `level` is the false-alarm rate allowed to each gated metric."""

    archive: Archive
    check_name: str
    pin: str | None
    level: float
    rows: str | None  # the digest of tonight's example ids
    has_same_judge: Callable[[PastCheck], bool]

    def choose(self, metric: str) -> BaselineChoice:
        """The pinned night if it can be used. Otherwise the last and the best passing night that can."""
        choice = BaselineChoice()
        earlier = self.archive.earlier(self.check_name)
        measured = [past for past in earlier if past.entry.metrics.get(metric) is not None]
        passing = [past for past in measured if past.entry.status == "passed"]
        if passing and not self.has_same_judge(passing[-1]):
            choice.findings.append(self._judge_changed(passing[-1]))
        self._choose_among([past for past in passing if self.has_same_judge(past)], metric, choice)
        if not self.pin:
            return choice

        pinned = self._pinned(self.pin, measured, metric)
        pinned.needed |= choice.needed  # for when the pin is dropped
        if not pinned.tests:
            pinned.tests = choice.tests
            pinned.findings += choice.findings
        return pinned

    def _pinned(self, pin: str, measured: Sequence[PastCheck], metric: str) -> BaselineChoice:
        baseline = Baseline("pinned", pin, self.level)
        past = next((past for past in measured if past.night.name == pin), None)
        if past is None:
            return BaselineChoice(findings=[self._no_examples(baseline)])
        if not self.has_same_judge(past):
            return BaselineChoice(findings=[self._judge_changed(past)], needed={past})
        outcomes = self.archive.outcomes(past)
        if outcomes is None:
            return BaselineChoice(findings=[self._no_examples(baseline)])
        return BaselineChoice(tests=[(baseline, outcomes.by_metric[metric])], needed={past})

    def _choose_among(self, passing: Sequence[PastCheck], metric: str, choice: BaselineChoice) -> None:
        """A night that turns out to be pruned or damaged is dropped, and the choice is made again."""
        candidates = {past.night.name: past for past in passing}
        named_a_pruned_night = False
        while True:
            choice.tests = []
            for baseline in self._last_and_best(list(candidates.values()), metric):
                past = candidates[baseline.night]
                outcomes = self.archive.outcomes(past)
                if outcomes is None:
                    break
                choice.tests.append((baseline, outcomes.by_metric[metric]))
            else:
                choice.needed |= {candidates[baseline.night] for baseline, _ in choice.tests}
                return
            del candidates[baseline.night]
            if self.archive.is_pruned(past) and not named_a_pruned_night:
                choice.findings.append(self._no_examples(baseline))
                named_a_pruned_night = True

    def _last_and_best(self, passing: Sequence[PastCheck], metric: str) -> list[Baseline]:
        def values(checks: Sequence[PastCheck]) -> dict[str, float]:
            return {past.night.name: past.entry.metrics[metric] or 0.0 for past in checks}

        found = baselines(values(passing), self.level)
        # Values on different rows do not rank alike, so the best night on tonight's rows is preferred.
        same_rows = [past for past in passing if past.entry.rows == self.rows]
        if len(same_rows) > 1:
            return found[:1] + baselines(values(same_rows), self.level)[1:]
        return found

    def _no_examples(self, baseline: Baseline) -> Finding:
        return NO_BASELINE(f"{ROLES[baseline.kind]}, {baseline.night}, has no examples to compare with.")

    def _judge_changed(self, past: PastCheck) -> Finding:
        return JUDGE_CHANGED(
            f"the judge or its rubric has changed since {past.night.name}, so tonight's result is "
            "not compared with that night's."
        )
