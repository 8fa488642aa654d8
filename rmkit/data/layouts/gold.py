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
    values = {key: [row.column(key) for row in rows if not cells.is_null(row.column(key))] for key in present}
    # Whether the responses are somewhere else than in a list of gold answers.
    is_answered = ends_in_answer or any(columns.get(role) for role in ("completion", "responses"))
    for key in present.intersection([*NAMES["completion"], *NAMES["responses"]]):
        is_text = key in NAMES["completion"] and all(isinstance(value, str) for value in values[key])
        is_answered |= bool(values[key]) and (is_text or key not in GOLD_NAMES)

    def is_gold(key: str) -> bool:
        given = values[key]
        if not given:
            return True
        if key in NAMES["completion"] and all(map(_is_response, given)):
            return ends_in_answer and key in GOLD_NAMES
        if is_ranked or any(map(_ranks_itself, given)):
            return False
        has_texts = any(_is_response(value) or cells.is_strings(value) for value in given)
        if key not in GOLD_NAMES:
            return need in ("prompts", "any") and not has_texts
        if is_answered or need == "any":
            return True
        # Alone, a list may be the responses, best first.
        if need == "prompts":
            return not all(map(cells.is_strings, given))
        return key in NAMES["completion"] and not has_texts

    gold = set(filter(is_gold, present.intersection([*NAMES["completion"], *GOLD_NAMES])))
    if need in ("prompts", "any", "answers", "responses"):  # such as a `reward` that says how to check an answer
        gold |= {key for key in present.intersection(NAMES["score"]) if any(isinstance(v, dict) for v in values[key])}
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
