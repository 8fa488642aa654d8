"""What votes say about the labels, and about a reward that is measured against them."""

from __future__ import annotations

import math
import shlex
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray
from scipy import optimize, special

from rmkit.data.example import Example, digest
from rmkit.data.remarks import brief_list
from rmkit.evaluation.reward.evaluate import RewardEvaluation
from rmkit.evaluation.reward.rows import ScoredExample
from rmkit.evaluation.statistics import rate
from rmkit.results.estimate import Estimate
from rmkit.results.findings import labels as codes
from rmkit.results.result import Result

# The least share of the votes that the label has in each group, best first.
AGREEMENT_GROUPS = {"unanimous": 1.0, "80% to 99%": 0.8, "65% to 79%": 0.65, "51% to 64%": 0.5001, "50% or less": 0.0}
TIE = 0.5
LEAST_VOTES_TO_JUDGE = 20  # of one annotator
SIGNIFICANCE = 0.05
LOW_KAPPA = 0.2
MOST_ANNOTATORS_LISTED = 15


@dataclass
class VotedPair:
    """All the votes on two responses, from however many rows. 1 is a vote for the one whose hash is lower."""

    cluster: str
    votes: list[float] = field(default_factory=list)
    annotators: list[str | None] = field(default_factory=list)

    def count(self, vote: float) -> int:
        return self.votes.count(vote)


def agreement_groups(shares: NDArray[np.float64]) -> Iterator[tuple[str, NDArray[np.bool_]]]:
    """The name and the members of each group that has any. `shares` are those of the votes for the label."""
    ceiling = math.inf
    for name, floor in AGREEMENT_GROUPS.items():
        members = (shares.round(6) >= floor) & (shares.round(6) < ceiling)
        ceiling = floor
        if members.any():
            yield name, members


def _pair_key(example: Example) -> tuple[str, bool]:
    """What rows about the same two responses share, and whether this row has them in the opposite order."""
    first, second = map(digest, example.responses)
    return digest([example.prompt, min(first, second), max(first, second)]), first > second


def pool_votes(examples: Iterable[Example]) -> dict[str, VotedPair]:
    """The pairs that have at least two votes. A file may have one row per pair, or one per vote."""
    pairs: dict[str, VotedPair] = {}
    for example in examples:
        if not example.votes:
            continue
        key, is_reversed = _pair_key(example)
        pair = pairs.setdefault(key, VotedPair(example.prompt_key))
        annotators: Sequence[str | None] = example.annotators or (None,) * len(example.votes)
        for vote, annotator in zip(example.votes, annotators, strict=True):
            if annotator is None or annotator not in pair.annotators:  # nobody should agree with their own copy
                pair.votes.append(1 - vote if is_reversed else vote)
                pair.annotators.append(annotator)
    return {key: pair for key, pair in pairs.items() if len(pair.votes) > 1}


def measure_agreement(pairs: Sequence[VotedPair]) -> Result:
    """How far the annotators agree with each other, and which of them do no better than a coin."""
    if not pairs:
        return Result()
    agreeing = []
    for pair in pairs:
        same = sum(math.comb(count, 2) for count in Counter(pair.votes).values())
        agreeing.append(same / math.comb(len(pair.votes), 2))
    agreement = rate(agreeing, [pair.cluster for pair in pairs])
    votes = sum(len(pair.votes) for pair in pairs)
    ties = sum(pair.count(TIE) for pair in pairs) / votes
    by_chance = ties**2 + (1 - ties) ** 2 / 2  # which response comes first means nothing, so both are equally likely
    kappa = (agreement.value - by_chance) / (1 - by_chance) if by_chance < 1 else math.nan
    findings = []
    if kappa < LOW_KAPPA:
        message = f"Two annotators agree {agreement.as_percent()} of the time, and would {by_chance:.1%} by chance."
        findings.append(codes.LOW_AGREEMENT(message))
    measured = Result(
        metrics={"agreement": agreement, "chance_agreement": by_chance, "kappa": kappa, "voted_pairs": len(pairs)},
        findings=findings,
    )
    return Result.merge(measured, _judge_annotators(pairs))


def _judge_annotators(pairs: Sequence[VotedPair]) -> Result:
    """Each vote for a side is compared with the side that most of the other annotators took."""
    outcomes: defaultdict[str, list[bool]] = defaultdict(list)
    for pair in pairs:
        lead = pair.count(1) - pair.count(0)
        for annotator, vote in zip(pair.annotators, pair.votes, strict=True):
            own = round(2 * vote - 1)
            if annotator is not None and own and lead != own:
                outcomes[annotator].append((lead - own > 0) == (own > 0))
    judged = {name: results for name, results in outcomes.items() if len(results) >= LEAST_VOTES_TO_JUDGE}
    if not judged:
        return Result()

    from scipy import stats  # slow to import, and most data has no votes

    counts = np.array([len(results) for results in judged.values()])
    agreed = np.array([sum(results) for results in judged.values()])
    typical = float(np.median(agreed / counts))
    beats_a_coin = stats.binom.sf(agreed - 1, counts, 0.5) < SIGNIFICANCE
    is_below_others = stats.false_discovery_control(stats.binom.cdf(agreed, counts, typical)) < SIGNIFICANCE
    at_chance = ~beats_a_coin & is_below_others
    table = [
        rate(results).table_row(name) | {"at_chance": bool(flag)}
        for (name, results), flag in zip(judged.items(), at_chance, strict=True)
    ]
    table.sort(key=lambda row: (not row["at_chance"], row["value"]))
    names = [str(row["name"]) for row in table if row["at_chance"]]
    findings = []
    if names:
        message = (
            f"{len(names)} of the {len(judged)} annotators with enough votes side with the others no more often than "
            f"a coin would, where {typical:.0%} is typical: {brief_list(names)}."
        )
        option = shlex.join(["--ignore-annotators", ",".join(names)])
        fix = f"Check their work. To train or evaluate without their votes, add `{option}`."
        findings.append(codes.ANNOTATORS_AT_CHANCE(message, fix=fix))
    return Result(
        metrics={"annotators": len(judged), "annotators_at_chance": len(names), "annotator_agreement": typical},
        findings=findings,
        details={"annotators": table[: max(len(names), MOST_ANNOTATORS_LISTED)]},
    )


def accuracy_ceiling(for_label: NDArray[np.float64], against: NDArray[np.float64]) -> float:
    """The accuracy to expect of a reward that knew which side most people take, from the counts of a few votes.

    Each pair's true share is taken to come from a symmetric beta distribution, which is fitted to the counts.
    """
    from scipy import stats  # slow to import, and most data has no votes

    def negative_log_likelihood(log_alpha: float) -> float:
        alpha = math.exp(log_alpha)
        return -float(stats.betabinom.logpmf(for_label, for_label + against, alpha, alpha).sum())

    alpha = math.exp(optimize.minimize_scalar(negative_log_likelihood, bounds=(-7, 7), method="bounded").x)
    return float(special.betainc(alpha + against, alpha + for_label, 0.5).mean())


def measure_against_votes(rows: Sequence[ScoredExample]) -> Result:
    """A reward's accuracy by how far the annotators agreed, and the most that any reward could get."""
    pairs = pool_votes(row.example for row in rows)
    voted = []
    shares = []
    counts = []
    for row in rows:
        example = row.example
        if example.share is None or not row.margins:
            continue
        key, is_reversed = _pair_key(example)
        if key in pairs:
            votes = [1 - vote if is_reversed else vote for vote in pairs[key].votes]
            counts.append((votes.count(1), votes.count(0)))
            shares.append(sum(votes) / len(votes))
        elif example.votes is None:
            shares.append(example.share)
        else:
            continue  # a single vote says nothing about agreement
        voted.append(row)
    if not voted:
        return Result()

    share = np.array(shares)
    correct = np.array([row.correct for row in voted])
    is_wrong = np.array([row.margin < 0 for row in voted])
    clusters = np.array([row.cluster for row in voted])
    metrics: dict[str, float | Estimate] = {
        "vote_accuracy": rate(correct * share + is_wrong * (1 - share), clusters),
        "vote_ceiling": float(np.maximum(share, 1 - share).mean()),
    }
    verdict = ""
    if len(counts) == len(voted):
        ceiling = accuracy_ceiling(*np.array(counts, np.float64).T)
        metrics["accuracy_ceiling"] = ceiling
        verdict = f"The annotators' disagreement limits accuracy to about {ceiling:.0%}."
    table = [rate(correct[members], clusters[members]).table_row(name) for name, members in agreement_groups(share)]
    return Result(verdict=verdict, metrics=metrics, details={"accuracy_by_agreement": table})


def with_votes(evaluation: RewardEvaluation) -> RewardEvaluation:
    """The evaluation as it is, if its rows have no votes."""
    votes = measure_against_votes([row for row in evaluation.rows or () if isinstance(row, ScoredExample)])
    return replace(
        evaluation,
        verdict=f"{evaluation.verdict} {votes.verdict}".strip(),
        metrics={**evaluation.metrics, **votes.metrics},
        details={**evaluation.details, **votes.details},
    )
