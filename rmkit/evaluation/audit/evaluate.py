"""From out-of-fold scores to flagged rows and a verdict on the labels."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import stats

from rmkit.data.example import Example
from rmkit.data.subset import InputRow
from rmkit.evaluation.audit.noise import LabelNoise
from rmkit.evaluation.audit.repeats import find_repeats, is_grouped
from rmkit.evaluation.audit.rows import AuditedRow
from rmkit.evaluation.labels.votes import agreement_groups
from rmkit.evaluation.reward.measurement import LengthBaseline
from rmkit.evaluation.reward.rows import ScoredExample
from rmkit.evaluation.statistics import rate_over
from rmkit.results.decision import LABELS, SHIP, UNPROVEN, effect_of, worst
from rmkit.results.estimate import Estimate
from rmkit.results.findings import Finding
from rmkit.results.findings import audit as codes
from rmkit.results.result import Result

LEAST_ACCURACY = 0.53
WIDEST_INTERVAL = 0.25  # of the share of wrong labels
MANY_ROWS = 0.05
LEAST_VOTES = 2


@dataclass(frozen=True)
class Audit:
    """The audited rows, in the input's order, and the result that holds them."""

    rows: list[AuditedRow]
    result: Result


@dataclass(frozen=True)
class FoldEvidence:
    """What the fold models make of the labels as a whole."""

    noise: LabelNoise
    accuracy: Estimate
    length: LengthBaseline

    @classmethod
    def of(cls, scored: Sequence[ScoredExample]) -> FoldEvidence:
        """Each input row counts once, however many pairs it implies."""
        margins = [margin for row in scored for margin in row.margins]
        weights = [min(row.example.rows / len(row.margins), 1) for row in scored for _ in row.margins]
        return cls(
            LabelNoise.fit(margins, weights),
            rate_over(scored, lambda row: row.correct),
            LengthBaseline.of(scored),
        )

    @property
    def weakness(self) -> str:
        """Why the models' doubts mean nothing, or an empty string."""
        agreement = f"They agree with {self.accuracy.as_percent()} of the labels that they never saw"
        if not _cautious_low(self.accuracy) > LEAST_ACCURACY:
            return f"{agreement}, which is not clearly better than a coin."
        if not _cautious_low(self.length.gain) > 0:
            length = f"picking the {self.length.rule} answer ({self.length.accuracy.value:.1%})"
            return f"{agreement}, which is not clearly better than {length}."
        share = self.noise.share
        if share.high - share.low > WIDEST_INTERVAL:
            return f"{agreement}, which leaves the share of wrong labels between {share.low:.0%} and {share.high:.0%}."
        return ""


def _cautious_low(estimate: Estimate) -> float:
    """Each fold trains the models that score the others, which up to doubles the variance that the interval assumes."""
    return estimate.value - math.sqrt(2) * (estimate.value - estimate.low)


def audit_rows(
    input_rows: Iterable[InputRow],
    examples: Sequence[Example],
    scored: Sequence[ScoredExample],
    threshold: float,
    train_command: str,
) -> Audit:
    """`examples` are all that were read, ties included. `scored` are those that the fold models could score.

    `train_command` trains on clean.jsonl; the findings end in it.
    """
    evidence = FoldEvidence.of(scored)
    example_of = {number: example for example in examples for number in example.row_numbers}
    repeats = find_repeats(examples)
    rows = []
    for number, where, fields in input_rows:
        row = AuditedRow(number, where, evidence.noise.share.value, example_of.get(number))
        row.fields = {} if row.example else fields or {}
        row.duplicate_of = repeats.duplicate_of.get(number)
        row.contradicted_by = repeats.contradicted_by.get(number)
        row.is_kept = fields is not None and row.duplicate_of is None and number not in repeats.outvoted
        rows.append(row)

    can_doubt = not evidence.weakness
    for item in scored:
        for number, margins in _margins_by_row(item):
            row = rows[number]
            row.scores = np.array(item.scores)
            row.margin = float(np.mean(margins))
            row.suspicion = float(evidence.noise.suspicion(margins).mean())
            row.is_suspect = can_doubt and row.suspicion >= threshold
            row.is_kept = row.is_kept and not row.is_suspect
    return Audit(rows, Result.merge(_against_votes(rows), _result(rows, evidence, train_command)))


def _margins_by_row(item: ScoredExample) -> Iterator[tuple[int, list[float]]]:
    """A rated response is judged by the pairs that it is part of, and any other row by all of its pairs."""
    example = item.example
    if not is_grouped(example):
        yield example.row_numbers[0], item.margins
        return
    margins: list[list[float]] = [[] for _ in example.responses]
    for (better, worse), margin in zip(item.pairs, item.margins, strict=True):
        margins[better].append(margin)
        margins[worse].append(margin)
    yield from zip(example.row_numbers, margins, strict=True)


def _against_votes(rows: Sequence[AuditedRow]) -> Result:
    """Where the data has votes or soft labels: whether suspicion rises as the support for the label falls."""
    voted = []
    for row in rows:
        example = row.example
        if example is None or example.share is None or row.margin is None:
            continue
        if example.votes is None or len(example.votes) >= LEAST_VOTES:
            voted.append((1 - example.share, row.suspicion, row.margin < 0))
    if len({dissent for dissent, _, _ in voted}) < 2:
        return Result()
    dissent, suspicion, is_opposed = np.array(voted).T
    table = []
    for name, members in agreement_groups(1 - dissent):
        table.append(
            {
                "name": name,
                "n": int(members.sum()),
                "suspicion": float(suspicion[members].mean()),
                "opposed": float(is_opposed[members].mean()),
            }
        )
    correlation = float(stats.spearmanr(suspicion, dissent).statistic) if np.ptp(suspicion) else float("nan")
    return Result(metrics={"disagreement_correlation": correlation}, details={"suspicion_by_agreement": table})


def _result(rows: Sequence[AuditedRow], evidence: FoldEvidence, train_command: str) -> Result:
    counts = {flag: sum(flag in row.flags for row in rows) for flag in ("suspect", "duplicate", "contradiction")}
    kept = sum(row.is_kept for row in rows)
    share = Estimate() if evidence.weakness else evidence.noise.share
    metrics: dict[str, float | Estimate] = {
        "n": len(rows),
        "n_clusters": evidence.accuracy.clusters,
        "wrong_share": share,
        "suspects": counts["suspect"],
        "duplicates": counts["duplicate"],
        "contradictions": counts["contradiction"],
        "clean_rows": kept,
        "accuracy": evidence.accuracy,
        **evidence.length.metrics(),
    }
    if evidence.weakness:
        opening = "The models are too weak to tell which labels are wrong."
    else:
        opening = f"An estimated {share.as_percent()} of the labels are wrong."
    findings = list(_findings(evidence, counts, len(rows), train_command))
    decision = worst(*map(effect_of, findings)) or SHIP
    if evidence.weakness or any(finding.code == codes.SUSPECT_LABELS.code and finding.effect for finding in findings):
        opening = f"{LABELS[decision]}. {opening}"  # it is the reason
    verdict = (
        f"{opening} clean.jsonl keeps {kept} of {len(rows)} rows; {counts['suspect']} are suspect, "
        f"{counts['duplicate']} duplicate and {counts['contradiction']} contradictory."
    )
    return Result(verdict=verdict, metrics=metrics, findings=findings, rows=rows, decision=decision)


def _findings(evidence: FoldEvidence, counts: dict[str, int], total: int, train_command: str) -> Iterator[Finding]:
    share = evidence.noise.share
    if evidence.weakness:
        yield codes.AUDIT_TOO_WEAK(f"The models are too weak for their doubts to mean anything. {evidence.weakness}")
    elif counts["suspect"] or share.value >= MANY_ROWS:
        finding = codes.SUSPECT_LABELS(
            f"{counts['suspect']} labels are suspect, and an estimated {share.as_percent()} of all are wrong.",
            fix=f"Review the rows at the top of the report, then train without them: {train_command}",
        )
        if share.value < MANY_ROWS:
            finding = replace(finding, severity="info", effect=None)
        elif share.low < MANY_ROWS:
            finding = replace(finding, effect=UNPROVEN)
        yield finding
    repeated = counts["duplicate"] + counts["contradiction"]
    if repeated:
        yield codes.REPEATED_ROWS(
            f"{counts['duplicate']} rows repeat an earlier row, and {counts['contradiction']} contradict another.",
            severity="warning" if counts["contradiction"] or repeated > MANY_ROWS * total else "info",
            fix=f"Train without them: {train_command}",
        )
