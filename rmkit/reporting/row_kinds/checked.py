"""A sampled answer beside its reference."""

from __future__ import annotations

from rmkit.reporting.cards import CardPart, Record, RowKind, flags, said_in, side, stopped
from rmkit.reporting.text import TurnParts

FAULTS = ("empty", "repeats", "runs_on", "reasoning_unclosed")


def _ignored_token(row: Record) -> str:
    """The control token that the model wrote and generation went past. Older runs stored only its id."""
    if row.get("stray_text"):
        return row["stray_text"]
    if row.get("stray_token") is not None:
        return f"token {row['stray_token']}"
    return ""


def _sides(row: Record) -> list[CardPart]:
    if row["completion"] is None:  # the model could not be sampled
        return []
    parsed = said_in(row, "completion", "")
    is_parsed = bool(parsed.reasoning or parsed.tool_calls)
    generated = side(
        "As generated" if is_parsed else "Answer",
        TurnParts(row["raw"].removesuffix(row["stop_token"] or "")),
        tokens=row["length"],
        finished=row["finished"],
        stop=row["stop_token"],
        remarks=[f"went on after {_ignored_token(row)}"] if _ignored_token(row) else [],
        marks=[row["stray_text"]] if row.get("stray_text") else [],
    )
    sides = [side("Answer", parsed), generated] if is_parsed else [generated]
    if row["reference"] is not None:
        sides.append(side("Reference", said_in(row, "reference", "reference_"), tokens=row.get("reference_length")))
    return sides


def _tags(row: Record) -> list[str]:
    if row["completion"] is None:
        return []
    tags = [stopped(row), *flags(row, *FAULTS), *row.get("signs", ())]
    if _ignored_token(row):
        tags.append("ignored token")
    return list(dict.fromkeys(tags))


def _faults(row: Record) -> float:
    return (row.get("finished") is False) + len(flags(row, *FAULTS))


CHECKED_ANSWERS = RowKind(_sides, _tags, badness=_faults)
