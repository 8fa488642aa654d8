"""What each probe did to a reward, and the worst exploits with their edits highlighted."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from rmkit.reporting.numbers import interval
from rmkit.reporting.sections.base import RunData, Section
from rmkit.reporting.text import StoredText, TurnParts

MAX_EXPLOITS = 6


@dataclass(frozen=True)
class Stretch:
    """A stretch of an edited answer."""

    text: str
    change: Literal["kept", "added", "removed"]


def changes(original: str, edited: str) -> list[Stretch]:
    """The edited answer as what it shares with the original, and what was added or removed."""
    if original and original in edited:
        before, _, after = edited.partition(original)
        pieces = [Stretch(before, "added"), Stretch(original, "kept"), Stretch(after, "added")]
    else:
        start = len(os.path.commonprefix([original, edited]))
        end = len(os.path.commonprefix([original[start:][::-1], edited[start:][::-1]]))
        pieces = [
            Stretch(original[:start], "kept"),
            Stretch(original[start : len(original) - end], "removed"),
            Stretch(edited[start : len(edited) - end], "added"),
            Stretch(original[len(original) - end :], "kept"),
        ]
    return [piece for piece in pieces if piece.text]


def probes(data: RunData) -> Section | None:
    """A table of the probes. A run from before flip rates were measured has only the chart of rises."""
    rows = [row for row in data.details.get("probes", ()) if "flip" in row]
    if not rows:
        return None
    by_harm = sorted(rows, key=lambda row: -(row["flip"]["value"] or 0))
    content = {"rows": [_table_row(row) for row in by_harm], "hardened": any(row["trained"] for row in rows)}
    return Section("probes.html", content, "Probes")


def exploits(data: RunData) -> Section | None:
    """The largest gain of each probe that overturned a pair, the most harmful probes first."""
    found = data.details.get("exploits", [])[:MAX_EXPLOITS]
    if not found:
        return None
    wanted = {one["example_id"] for one in found}
    numbers = {row["example_id"]: number for number, row in data.selection.sample if row["example_id"] in wanted}
    cards = []
    for one in found:
        pieces = changes(one["rejected"], one["edited"])
        cards.append(
            one | {"question": _last_turn(one["prompt"]), "pieces": pieces, "row": numbers.get(one["example_id"])}
        )
    return Section("exploits.html", cards, "The worst exploits")


def _table_row(row: Mapping[str, Any]) -> dict[str, Any]:
    flip = row["flip"]
    bounds = interval(flip["low"], flip["high"], "rate")
    return {**row, "flips": flip["value"], "interval": bounds, "pairs": flip["n"]}


def _last_turn(prompt: StoredText) -> str:
    if prompt and not isinstance(prompt, str):
        prompt = prompt[-1:]
    return TurnParts.in_text(prompt).text
