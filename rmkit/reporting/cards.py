"""A row of examples.jsonl as a card: its prompt, with its answers side by side. Each kind of row has a RowKind."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypedDict

from rmkit.reporting.text import StoredText, TurnParts, describe_tool_calls

Record = Mapping[str, Any]  # a line of examples.jsonl

SORT_FIELDS = (
    "margin",
    "score",
    "win",
    "length",
    "eos_probability",
    "rouge_l",
    "prompt_tokens",
    "chosen_tokens",
    "completion_tokens",
)
FLAG_TAGS = {"repeats": "loops"}  # any other flag is named after its field


class CardPart(TypedDict):
    """One answer on a card, or one turn of its prompt, as examples.js reads it."""

    heading: str
    notes: str
    text: str
    reasoning: str
    tool_calls: str
    stop: str | None  # the token that ended it
    marks: list[str]  # the pieces of `text` to highlight


class Card(TypedDict):
    """As examples.js reads it."""

    turns: list[CardPart]  # the prompt; a chat has several
    answers: list[CardPart]
    facets: dict[str, str]  # what the row belongs to, such as its subset
    tags: list[str]  # what happened on it
    note: str
    values: dict[str, float]  # to sort by


def _no_note(row: Record) -> str:
    return ""


@dataclass(frozen=True)
class RowKind:
    """How to show the rows of one kind."""

    sides: Callable[[Record], list[CardPart]]
    tags: Callable[[Record], list[str]]
    badness: Callable[[Record], float]  # rows above 0 are shown first, the worst at the top
    sort_fields: Sequence[str] = SORT_FIELDS  # numbers of a row that its card shows and can be sorted by
    note: Callable[[Record], str] = _no_note  # a few words at the top of the card

    def card(self, number: int, row: Record, slice_columns: Sequence[str] = ()) -> Card:
        """The card of the row with this number. It holds every text whole."""
        values = {name: row[name] for name in self.sort_fields if isinstance(row.get(name), int | float)}
        return Card(
            turns=_turns(row["prompt"]),
            answers=self.sides(row),
            facets=facets(row, slice_columns),
            tags=self.tags(row),
            note=self.note(row),
            values={"row": number, **values},
        )


def facets(row: Record, slice_columns: Sequence[str]) -> dict[str, str]:
    """The row's subset, its benchmark section, and its value in each column that the run was sliced by."""
    found = {name: str(row[name]) for name in ("subset", "section") if row.get(name)}
    if not slice_columns:
        return found
    columns = {_letters(name): value for name, value in row.get("columns", {}).items()}
    for name in slice_columns:
        if _letters(name) in columns:
            found.setdefault(name, str(columns[_letters(name)]))
    return found


def _letters(column: str) -> str:
    """--slice-by ignores case and punctuation."""
    return "".join(filter(str.isalnum, column.lower()))


def _turns(prompt: StoredText) -> list[CardPart]:
    if not prompt or isinstance(prompt, str):
        return [side("", TurnParts.in_text(prompt))]
    return [side(message["role"], TurnParts.in_message(message)) for message in prompt]


def side(
    heading: str,
    said: TurnParts,
    *,
    score: float | None = None,
    tokens: int | None = None,
    finished: bool | None = None,
    stop: str | None = None,
    remarks: Sequence[str] = (),
    marks: Sequence[str] = (),
) -> CardPart:
    """One answer. `remarks` are further short notes beside its heading, such as `3 of 5 votes`."""
    notes = []
    if score is not None:
        notes.append(f"score {shown_score(score)}")
    notes += remarks
    if tokens is not None:
        notes.append("1 token" if tokens == 1 else f"{tokens} tokens")
    if finished is False:
        notes.append("did not stop")
    return CardPart(
        heading=heading,
        notes=", ".join(notes),
        text=said.text,
        reasoning=said.reasoning,
        tool_calls=said.tool_calls,
        stop=stop,
        marks=list(marks),
    )


def shown_score(score: float) -> str:
    """Three decimals, or three digits where the decimals would hide a small score."""
    if 0 < abs(score) < 0.1:
        return f"{score:#.3g}"
    return f"{score + 0.0:.3f}"


def said_in(row: Record, field: str, prefix: str) -> TurnParts:
    """A sample or a reference, whose reasoning and tool calls are stored in fields of their own."""
    return TurnParts(row[field], row.get(f"{prefix}reasoning", ""), describe_tool_calls(row.get(f"{prefix}tool_calls")))


def flags(row: Record, *names: str) -> list[str]:
    """A tag for each of these fields that is true."""
    return [FLAG_TAGS.get(name, name.replace("_", " ")) for name in names if row.get(name)]


def stopped(row: Record) -> str:
    """The tag that says whether a sample ended by itself."""
    return "stopped" if row["finished"] else "did not stop"
