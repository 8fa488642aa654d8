"""Columns that are named like a response, and hold what a reward function checks an answer against."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from rmkit.data.layouts import cells
from rmkit.data.layouts.fields import CONVERSATION_NAMES, NAMES, Fields
from rmkit.data.layouts.lists import ITEM_SCORE_KEYS
from rmkit.data.layouts.messages import BEGUN_KEYS, ROLES, is_message
from rmkit.data.layouts.row import Need
from rmkit.data.sources.records import column_key

GOLD_NAMES = ("answer", "answers", "solution", "reference", "target", "targets")
RANKING_ROLES = ("scores", "ranks", "order", "best")


def gold_columns(sample: Sequence[Mapping[str, Any]], columns: Mapping[str, str], need: Need) -> set[str]:
    """The keys of the columns that no layout should read as responses. They only travel with the row."""
    rows = [Fields(record, columns) for record in sample]
    named = {column_key(path.partition(".")[0]) for path in columns.values()}
    present = {key for row in rows for key in row.names} - named
    is_ranked = any(row.has(role) for row in rows for role in RANKING_ROLES) or "order" in columns
    ends_in_answer = all(map(_ends_in_answer, rows))
    others = present.intersection([*NAMES["completion"], *NAMES["responses"]]).difference(GOLD_NAMES)
    is_answered = ends_in_answer or any(not cells.is_empty(row.column(key)) for row in rows for key in others)
    is_answered |= any(columns.get(role) for role in ("completion", "responses"))

    gold = set()
    for key in present.intersection([*NAMES["completion"], *GOLD_NAMES]):
        values = [row.column(key) for row in rows if not cells.is_null(row.column(key))]
        if not values:
            is_gold = True
        elif key not in GOLD_NAMES:
            is_gold = False
        elif key in NAMES["completion"] and all(map(_is_response, values)):
            is_gold = ends_in_answer
        elif is_ranked or any(map(_ranks_itself, values)):
            is_gold = False
        else:  # alone, a list of texts may be the responses, best first
            is_gold = is_answered or need == "any" or (need == "prompts" and not all(map(cells.is_strings, values)))
        if is_gold:
            gold.add(key)
    return gold


def _ends_in_answer(row: Fields) -> bool:
    """Whether the row's only prompt is a conversation that has its answer."""
    turns = cells.structure(row.peek("prompt"))
    if row.name("prompt") not in CONVERSATION_NAMES or "prompt" in row.mapped or not isinstance(turns, list):
        return False
    last = turns[-1] if turns else None
    if not isinstance(last, dict) or any(last.get(key) is True for key in BEGUN_KEYS):
        return False
    return ROLES.get(str(last.get("role") or last.get("from")).lower()) == "assistant"


def _is_response(value: Any) -> bool:
    if isinstance(value, list):
        return bool(value) and all(is_message(cells.structure(item)) for item in value)
    return not isinstance(value, dict) or is_message(value) or "messages" in value


def _ranks_itself(value: Any) -> bool:
    """Whether a list of responses has its scores inside it."""
    value = cells.structure(value)
    items = value if isinstance(value, list) else [value]
    keys = {*ITEM_SCORE_KEYS, "rank", "choices"}
    return any(isinstance(item, dict) and any("score" in key or key in keys for key in item) for item in items)
