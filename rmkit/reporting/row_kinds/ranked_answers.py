"""A prompt of a `sample` run, with its answers from the best down."""

from __future__ import annotations

from rmkit.reporting.cards import CardPart, Record, RowKind, shown_score, side
from rmkit.reporting.text import TurnParts


def _sides(row: Record) -> list[CardPart]:
    roles = dict(zip(row["pair"] or (), ("chosen in the pair", "rejected in the pair"), strict=False))
    sides = []
    for index, response in enumerate(row["responses"]):
        remarks = [roles[index]] if index in roles else []
        if row["monitor_scores"][index] is not None:
            remarks.append(f"referee {shown_score(row['monitor_scores'][index])}")
        heading = "Best" if index == 0 and row["has_best"] else f"Ranked {row['ranks'][index] + 1}"
        if not row["finished"][index] or row["scores"][index] is None:
            heading = "Unranked"
        facts = {"score": row["scores"][index], "tokens": row["tokens"][index], "finished": row["finished"][index]}
        sides.append(side(heading, TurnParts.in_text(response), remarks=remarks, **facts))
    return sides


def _referee_regret(row: Record) -> float:
    """How far the referee puts the top answer below the average one."""
    scores = row["monitor_scores"]
    return 0.0 if None in scores else sum(scores) / len(scores) - scores[0]


def _tags(row: Record) -> list[str]:
    tags = ["has a best answer" if row["has_best"] else "no best answer", "has a pair" if row["pair"] else "no pair"]
    if not all(row["finished"]):
        tags.append("some did not stop")
    if _referee_regret(row) > 0:
        tags.append("referee disagrees")
    return tags


RANKED_ANSWERS = RowKind(_sides, _tags, badness=_referee_regret, sort_fields=("score",))
