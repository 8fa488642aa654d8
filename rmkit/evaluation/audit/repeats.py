"""Rows that repeat or contradict other rows. No model is involved."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from rmkit.data.example import Example, digest


class LabelClaim(NamedTuple):
    """One thing that a row says: which of two responses is better, or how one is rated."""

    subject: str
    verdict: str


@dataclass
class Repeats:
    """Rows are known by their numbers in the input."""

    duplicate_of: dict[int, int] = field(default_factory=dict)  # the first row that says the same
    contradicted_by: dict[int, int] = field(default_factory=dict)  # the first row that says otherwise
    outvoted: set[int] = field(default_factory=set)  # contradicted by as many rows as agree with it, or more


def is_grouped(example: Example) -> bool:
    """Whether each of the example's responses came from a row of its own."""
    return len(example.row_numbers) > 1


def _rows(example: Example) -> Iterator[tuple[int, str, list[LabelClaim]]]:
    """Each input row of an example: its number, a hash of all that it says, and its claims."""
    context = digest([example.prompt, example.tools, example.template_kwargs])
    texts = [digest(response) for response in example.responses]
    if is_grouped(example):
        for number, text, rating in zip(example.row_numbers, texts, example.ratings or [], strict=True):
            claim = LabelClaim(context + text, str(rating))
            yield number, digest(claim), [claim]
        return
    pairs = {(texts[better], texts[worse]) for better, worse in example.pairs()}
    claims = [LabelClaim(context + min(pair) + max(pair), pair[0]) for pair in sorted(pairs) if pair[0] != pair[1]]
    yield example.row_numbers[0], digest([context, sorted(zip(example.ranks, texts, strict=True))]), claims


def find_repeats(examples: Sequence[Example]) -> Repeats:
    """The duplicates and contradictions among the rows behind these examples."""
    rows = sorted(row for example in examples for row in _rows(example))
    repeats = Repeats()
    first_with_content: dict[str, int] = {}
    first_with_claim: dict[LabelClaim, int] = {}
    verdicts: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for number, content, claims in rows:
        first = first_with_content.setdefault(content, number)
        if first != number:
            repeats.duplicate_of[number] = first
        for claim in claims:
            first_with_claim.setdefault(claim, number)
            verdicts[claim.subject][claim.verdict] += 1

    for number, _, claims in rows:
        for subject, own in claims:
            counts = verdicts[subject]
            for other in counts.keys() - {own}:
                opponent = first_with_claim[LabelClaim(subject, other)]
                repeats.contradicted_by[number] = min(opponent, repeats.contradicted_by.get(number, opponent))
                if counts[other] >= counts[own]:
                    repeats.outvoted.add(number)
    return repeats
