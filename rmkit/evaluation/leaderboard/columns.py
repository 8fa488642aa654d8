"""What a row of battles says: which columns hold the models, the answers and the verdict."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import chain, cycle
from operator import itemgetter
from typing import Any

import numpy as np

from rmkit.data.example import BadRow, Message, Text
from rmkit.data.layouts import cells
from rmkit.data.remarks import brief_list
from rmkit.data.sources.records import column_key
from rmkit.evaluation.leaderboard.battles import STYLE, Floats, Integers, Texts, answer_hash, style_of
from rmkit.evaluation.leaderboard.verdicts import (
    FAILED,
    NO_VERDICT,
    BattleOutcome,
    VerdictReader,
)

# The columns that may fill each role, likeliest first. A dot leads into a nested cell.
ROLES: dict[str, tuple[str, ...]] = {
    "model_a": ("model_a", "left", "model_1", "model1"),
    "model_b": ("model_b", "right", "model_2", "model2"),
    "winner": ("winner", "verdict", "label"),
    "winner_model_a": ("winner_model_a",),
    "winner_model_b": ("winner_model_b",),
    "winner_tie": ("winner_tie",),
    "model": ("model",),
    "baseline": ("baseline", "baseline_model"),
    "preference": ("preference",),
    "games": ("games",),
    "generator_1": ("generator_1",),
    "generator_2": ("generator_2",),
    "prompt_id": ("prompt_id", "question_id", "uid", "prompt", "instruction", "question"),
    "prompt": ("prompt", "instruction", "question"),
    "weight": ("weight",),
    "judge": ("judge", "annotator"),
    "response_a": ("response_a", "answer_a", "output_a", "conversation_a", "response", "output", "answer", "output_2"),
    "response_b": ("response_b", "answer_b", "output_b", "conversation_b", "baseline_response", "baseline_output"),
    "length_a": ("length_a", "length", "conv_metadata.sum_assistant_a_tokens", "sum_assistant_a_tokens"),
    "length_b": ("length_b", "baseline_length", "conv_metadata.sum_assistant_b_tokens", "sum_assistant_b_tokens"),
    **{
        f"{role}_{side}": (f"{role}_{side}", f"conv_metadata.{name}_count_{side}", f"{name}_count_{side}")
        for role, name in (("headers", "header"), ("lists", "list"), ("bold", "bold"))
        for side in "ab"
    },
}
FLAGS = ("winner_model_a", "winner_model_b", "winner_tie")

THOUSANDS = re.compile(r"[1-9]\d{0,2}\.\d{3}")

Row = Mapping[str, Any]
Getter = Callable[[Row], Any]


class BattleColumns:
    """Where rows with one set of columns hold each role, and how they say who won."""

    def __init__(self, names: Sequence[str], named: Mapping[str, str], verdicts: VerdictReader, baseline: str) -> None:
        self.names = names
        self.get: dict[str, Getter] = {}
        self._verdicts = verdicts
        self._baseline = baseline
        by_key = {column_key(name): name for name in names}
        taken = {column_key(column) for role, column in named.items() if not role.startswith("slice ")}
        roles = dict(ROLES)
        if "generator_1" in by_key or "generator_1" in named:  # the model is the second, and is read as side a
            roles |= {"response_a": ("output_2",), "response_b": ("output_1",)}
        elif "games" not in by_key:  # in LMArena's files, it is the person who voted
            roles["judge"] = ()
        wanted = {role: [path for path in paths if path not in taken] for role, paths in roles.items()}
        used = set()
        for role, paths in (wanted | {role: [column] for role, column in named.items() if column}).items():
            for path in paths if named.get(role) != "" else ():
                head, *inner = [path] if column_key(path) in by_key else path.split(".")
                if column_key(head) in by_key:
                    used.add(by_key[column_key(head)])
                    self.get[role] = _getter(by_key[column_key(head)], inner)
                    break
        if "prompt" in self.get and "prompt_id" not in named and (named.get("prompt") or "prompt_id" not in self.get):
            self.get["prompt_id"] = self.get["prompt"]
        self.unused = [name for name in names if name not in used]
        self.layout, self._sides, self.outcomes = self._recognise(named)
        self.has_baseline = self._sides[0] != "model_a"

    def _has(self, *roles: str) -> bool:
        return all(role in self.get for role in roles)

    def _recognise(
        self, named: Mapping[str, str]
    ) -> tuple[str, tuple[str, str], Callable[[Row, str, str], list[BattleOutcome]]]:
        if self._has("model_a", "model_b"):
            sides = ("model_a", "model_b")
            if named.get("preference"):
                return "battles with a preference", sides, self._preference
            if self._has(*FLAGS[:2]) and "winner" not in named:
                return "battles with a column for each outcome", sides, self._flags
            if self._has("preference") and not self._has("winner") and "winner" not in named:
                raise BadRow(
                    "preference could be for either model; pass --columns preference=preference if it is the chance "
                    "that model_a wins, or --columns winner=preference if it names the winner"
                )
            return "battles with a winner", sides, self._winner
        if self._has("generator_1", "generator_2"):
            return "AlpacaEval annotations", ("generator_2", "generator_1"), self._annotation
        if self._has("model", "games"):
            return "Arena-Hard judgments", ("model", "baseline"), self._games
        if self._has("model"):
            return "preferences against a baseline", ("model", "baseline"), self._preference
        raise BadRow(
            f"the row has {brief_list(self.names)}, but a battle needs model_a, model_b and winner, or model and "
            "preference; name them with --columns, as in model_a=COLUMN; for answers, pass --judge or --reward-model"
        )

    def cell(self, row: Row, role: str) -> Any:
        return self.get[role](row) if role in self.get else None

    def column(self, rows: list[Row], role: str) -> list[Any]:
        return list(map(self.get[role], rows)) if role in self.get else [None] * len(rows)

    def numbers(self, rows: list[Row], role: str) -> Floats:
        values = self.column(rows, role)
        with suppress(ValueError, TypeError, OverflowError):
            numbers = np.array(values, np.float64)
            if numbers.ndim == 1 and not (numbers < 0).any() and not np.isinf(numbers).any():
                return numbers
        return np.array([_number(value, role) for value in values])

    def counts(self, rows: list[Row], role: str) -> Floats:
        counts = self.numbers(rows, role)
        for index in np.flatnonzero(counts % 1 > 0):
            cell = self.cell(rows[index], role)
            if isinstance(cell, str) and THOUSANDS.fullmatch(cell.strip()):
                raise BadRow(f"{role} is a count, and {cell} may have a point between thousands; write it without")
        return counts

    def models(self, rows: list[Row], side: int) -> list[str]:
        role = self._sides[side]
        names = self.column(rows, role)
        if role == "baseline":
            names = [self._baseline if cells.is_empty(name) else name for name in names]
        names = [(name if isinstance(name, str) else cells.string(name, role)).strip() for name in names]
        if not all(names):
            raise BadRow(f"{role} is missing")
        return names

    def answers(self, rows: list[Row]) -> tuple[Floats, Integers]:
        """Both sides' style, and their hashes. A count in a column goes before one from the text."""
        style = np.full((len(rows), 2, len(STYLE)), np.nan)
        hashes = np.zeros((len(rows), 2), np.int64)
        for side, letter in enumerate("ab"):
            if self._has("response_a", "response_b"):
                answers = map(_answer, self.column(rows, f"response_{letter}"))
                style[:, side], hashes[:, side] = zip(*answers, strict=True)
        for index, role in enumerate(STYLE):
            if self._has(f"{role}_a", f"{role}_b"):
                counts = np.column_stack([self.counts(rows, f"{role}_a"), self.counts(rows, f"{role}_b")])
                is_known = ~np.isnan(counts).any(axis=1)
                style[is_known, :, index] = counts[is_known]
        return style, hashes

    def prompts(self, rows: list[Row]) -> list[Any]:
        """What tells each row's prompt from others: its id, or else how its conversation opens."""
        if self._has("prompt_id") or not self._has("response_a"):
            return self.column(rows, "prompt_id")
        return [_exchange(cell)[0] or None for cell in self.column(rows, "response_a")]

    def texts(self, row: Row) -> Texts:
        prompt = self.cell(row, "prompt")
        (asked, a), (_, b) = (_exchange(_in_turn(prompt, self.cell(row, f"response_{side}"))) for side in "ab")
        context, last = _exchange(prompt)
        return Texts(asked or context or last or "", a, b)

    def human(self, row: Row, a: str, b: str) -> float:
        """A human label is written as the verdicts beside it are."""
        if self.cell(row, "human") in (None, ""):
            return math.nan
        if self.outcomes == self._annotation:
            return self._annotation(row, a, b, "human")[0].share
        is_number = cells.as_number(self.cell(row, "human")) is not None
        if is_number and self.outcomes in (self._preference, self._games):
            return self._preference(row, a, b, "human")[0].share
        return self._verdicts.read(self.cell(row, "human"), a, b, "human").share

    def all_outcomes(self, rows: list[Row], a: list[str], b: list[str]) -> list[list[BattleOutcome]]:
        """A verdict that names no model means the same in every row, and is read once."""
        verdicts = list(map(str, self.column(rows, "winner")))
        names = {name.lower() for name in {*a, *b}}
        if self.outcomes != self._winner or any(verdict.strip().lower() in names for verdict in set(verdicts)):
            return list(map(self.outcomes, rows, a, b))
        meanings = {verdict: [self._verdicts.read(verdict, "", "")] for verdict in dict.fromkeys(verdicts)}
        return list(map(meanings.__getitem__, verdicts))

    def _winner(self, row: Row, a: str, b: str) -> list[BattleOutcome]:
        return [self._verdicts.read(self.cell(row, "winner"), a, b)]

    def _flags(self, row: Row, a: str, b: str) -> list[BattleOutcome]:
        won, lost, tied = (_number(self.cell(row, flag), flag) for flag in FLAGS)
        if math.isnan(won + lost):
            return [NO_VERDICT]
        tied = max(0, 1 - won - lost) if math.isnan(tied) else tied
        if abs(won + lost + tied - 1) > 0.02:
            raise BadRow(f"{', '.join(FLAGS)} should add up to 1")
        return [BattleOutcome((won + tied / 2) / (won + lost + tied))]

    def _preference(self, row: Row, a: str, b: str, role: str = "preference") -> list[BattleOutcome]:
        share = _number(self.cell(row, role), role)
        if share > 1:
            raise BadRow(
                f"{role} is {share:g}, and should be the chance from 0 to 1 that {a} wins; for AlpacaEval's scale "
                "from 1 to 2, name the models with --columns generator_1=BASELINE_COLUMN,generator_2=MODEL_COLUMN"
            )
        return [BattleOutcome(share)]

    def _annotation(self, row: Row, a: str, b: str, role: str = "preference") -> list[BattleOutcome]:
        """1 is a win for generator_1, and 2 for generator_2. Old files have 0 for a tie, and -1 for a failure."""
        if cells.as_number(self.cell(row, role)) == -1:
            return [NO_VERDICT]
        preference = _number(self.cell(row, role), role)
        if 0 < preference < 1 or preference > 2:
            raise BadRow(f"{role} is {preference:g}, and beside generator_1 and generator_2 it runs from 1 to 2")
        return [BattleOutcome(0.5 if preference == 0 else preference - 1)]

    def _games(self, row: Row, a: str, b: str) -> list[BattleOutcome]:
        """The baseline is answer A in the first game, and answer B in the second."""
        games = cells.structure(self.cell(row, "games"))
        if not isinstance(games, list) or len(games) > 2 or not all(isinstance(game, dict | None) for game in games):
            raise BadRow("games should list one or two judgments, each with a score such as A>B")
        outcomes = [self._verdicts.read((game or {}).get("score"), "", "") for game in games]
        # One game of two would carry the judge's liking for a place.
        if not outcomes or any(math.isnan(outcome.share) for outcome in outcomes):
            return [NO_VERDICT] * max(1, len(outcomes))
        return [outcomes[0]._replace(share=1 - outcomes[0].share), *outcomes[1:]]


def _getter(column: str, inner: Sequence[str]) -> Getter:
    def get(row: Row) -> Any:
        value = row[column]
        for key in inner:
            value = cells.structure(value)
            value = value.get(key) if isinstance(value, dict) else None
        return value

    return get if inner else itemgetter(column)


def _number(value: Any, role: str) -> float:
    """A number that is not negative, or NaN for an empty cell. LMArena splits its counts by kind, in a dict."""
    if isinstance(value, int | float) and 0 <= value < math.inf:
        return float(value)
    value = cells.structure(value)
    if isinstance(value, dict):
        return sum(_number(part or 0, role) for part in value.values())
    if cells.is_empty(value) or str(value).lower() in FAILED:
        return math.nan
    number = cells.number(value, role)
    if number < 0:
        raise BadRow(f"{role} is {number:g}, and cannot be negative")
    return number


def _text(value: Any) -> str:
    """What the model wrote, in a text, a list of turns or a conversation."""
    if isinstance(value, list):
        return "\n".join(filter(None, map(_text, value)))
    if isinstance(value, dict):
        is_the_models = value.get("role", "assistant") == "assistant"
        return _text(value.get("content") or value.get("text")) if is_the_models else ""
    return "" if cells.is_null(value) else str(value)


def _turns(cell: Any) -> Any:
    """The list of turns that a cell holds or spells, or else the cell."""
    turns = cells.structure(cell)
    is_turns = isinstance(turns, list) and all(isinstance(turn, str | None) or "role" in str(turn) for turn in turns)
    return turns if is_turns else cell


def _answer(cell: Any) -> tuple[list[float], int]:
    """An answer's style and hash."""
    if cells.is_null(cell):
        return [math.nan] * len(STYLE), 0
    text = _text(_turns(cell))
    return style_of(text), answer_hash(text)


def _in_turn(prompt: Any, answer: Any) -> Any:
    """Kaggle's Arena files list the user's turns in one cell and the model's in another. Any other answer is kept."""
    asked, said = _turns(prompt), _turns(answer)
    if not (isinstance(asked, list) and isinstance(said, list) and len(asked) == len(said) > 1):
        return answer
    if any(isinstance(turn, dict) for turn in asked + said):
        return answer
    turns = chain.from_iterable(zip(asked, said, strict=True))
    return [{"role": role, "content": text} for role, text in zip(cycle(("user", "assistant")), turns)]


def _exchange(cell: Any) -> tuple[Text, Text | None]:
    """What a conversation has before the model's first turn, and the rest. Any other text is all rest."""
    turns = _turns(cell)
    if not (isinstance(turns, list) and all(isinstance(turn, dict) and "role" in turn for turn in turns)):
        return "", None if cells.is_null(cell) else _text(turns)
    said = [Message(role=str(turn["role"]), content=_text(turn | {"role": "assistant"})) for turn in turns]
    first = next((place for place, turn in enumerate(said) if turn["role"] == "assistant"), len(said))
    return said[:first], said[first:]
