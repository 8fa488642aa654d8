"""Responses that are marked good or bad one by one, as in KTO data and in a product's feedback log."""

from __future__ import annotations

from rmkit.data.example import BadRow, Example
from rmkit.data.layouts import cells
from rmkit.data.layouts.building import build
from rmkit.data.layouts.fields import Fields
from rmkit.data.layouts.labels import label_key
from rmkit.data.layouts.pairs import read_pair
from rmkit.data.layouts.row import InputRow, Layout
from rmkit.data.layouts.single import read_conversation
from rmkit.errors import brief

UP = ("1", "+1", "true", "yes", "up", "thumbs_up", "thumb_up", "👍", "good", "like", "positive", "desirable")
DOWN = (
    "0",
    "-1",
    "false",
    "no",
    "down",
    "thumbs_down",
    "thumb_down",
    "👎",
    "bad",
    "dislike",
    "negative",
    "undesirable",
)
THUMBS = dict.fromkeys(UP, 1.0) | dict.fromkeys(DOWN, 0.0)
COLUMNS = ("label", "kto_tag", "desirable", "thumbs", "thumb", "thumbs_up", "feedback", "liked", "is_good", "vote")


def _column(row: Fields) -> tuple[str, object] | None:
    """The name and value of the column that holds the thumb. One that --columns names comes first."""
    for role in ("label", "score"):
        if row.mapped.get(role) and row.has(role):
            return row.mapped[role], row.peek(role)
    names = [name for name in (*COLUMNS, row.name("score")) if name in row.names]
    readable = [name for name in names if label_key(row.column(name)) in THUMBS]
    name = next(iter(readable + names), None)
    return None if name is None else (name, row.column(name))


def holds_a_thumb(row: Fields) -> bool:
    """Whether the row marks its response as good or bad."""
    found = _column(row)
    return found is not None and label_key(found[1]) in THUMBS


def _read_thumb(row: InputRow) -> float:
    column, value = _column(row) or ("the label", None)
    if cells.is_empty(value):
        raise BadRow(f"{column} is missing")
    key = label_key(value)
    given = row.settings.labels.given.get(key)
    if given is None and key not in THUMBS:
        raise BadRow(
            f"{column} is {brief(value)}, which is neither a thumb up nor down; "
            "say what each value means, as in --labels great=up,poor=down"
        )
    row.used.add(column)
    row.ranked_by = column
    return THUMBS[key] if given is None else float(given == "up")


def _read_conversation(row: InputRow) -> Example:
    example = read_conversation(row)
    example.ratings = [_read_thumb(row)] * len(example.responses)
    return example


def _read_pair(row: InputRow) -> Example:
    """As TRL unpairs such data: the chosen response is good, and the rejected one bad."""
    example = read_pair(row)
    example.ratings = [float(rank == 0) for rank in example.ranks]
    return example


THUMB_LAYOUTS = (
    Layout(
        "chosen and rejected, as thumbs up and down",
        lambda row: row.has("chosen", "rejected"),
        _read_pair,
        roles=("chosen", "rejected"),
    ),
    Layout(
        "responses with thumbs",
        lambda row: row.has("completion") and _column(row) is not None,
        lambda row: build(row, [row.take("completion")], [_read_thumb(row)], rated=True),
        roles=("completion",),
    ),
    Layout(
        "conversations with thumbs",
        lambda row: row.has("messages") and _column(row) is not None,
        _read_conversation,
        roles=("messages",),
    ),
)
