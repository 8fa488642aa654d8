"""Which of two responses a label prefers."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from rmkit.data.example import BadRow
from rmkit.data.layouts import cells
from rmkit.data.remarks import brief_list
from rmkit.data.sources.records import column_key
from rmkit.errors import InputError, brief

SIDE_WORDS = {
    "a": ("a", "a>b", "a>>b", "left", "first", "model_a", "response_a", "answer_a"),
    "b": ("b", "b>a", "b>>a", "right", "second", "model_b", "response_b", "answer_b"),
    "tie": ("tie", "a=b", "draw", "equal", "same", "both", "neither", "both_bad", "tie_(bothbad)"),
}
SIDES = {word: side for side, words in SIDE_WORDS.items() for word in words}
# HelpSteer's columns hold a strength from -3 to 3. Below zero, the first response is the better one.
SIGNED_COLUMNS = ("overall_preference", "preference_strength")
SIGNED = {"-3": "a", "-2": "a", "-1": "a", "0": "tie", "1": "b", "2": "b", "3": "b"}
# Numbers with one published meaning, by the columns of the first response and of the label.
PUBLISHED = {
    ("human_ref_a", "labels"): {"1": "a", "0": "b"},  # SHP
    ("response1", "overall_preference"): SIGNED,  # HelpSteer3
    ("response_1", "preference_strength"): SIGNED,  # HelpSteer2
}
FRACTION = re.compile(r"0[.,]\d+")
NUMBER_OR_TRUTH = re.compile(r"-?\d+|true|false")


def label_key(value: Any) -> str:
    """One spelling for `Model A`, `model-a` and `model_a`, for `A > B` and `A>B`, and for `1.0` and `1`."""
    key = str(value).strip().lower()[:100]
    key = re.sub(r"\s*([>=])\s*", r"\1", key)
    key = re.sub(r"[\s-]+(?=[a-z(])|\s+", "_", key)
    return re.sub(r"^(-?\d+)[.,]0+$", r"\1", key)


class LabelReader:
    """Reads one file's labels. Numbers are settled from all that the file holds, or the user is asked."""

    def __init__(self, given: Mapping[str, str], all_labels: Callable[[], Iterable[Any]], file: str) -> None:
        if "name" in given.values():
            raise InputError(
                f"--labels LABEL=name is for a leaderboard's battles. For {file}, use a, b, tie, up or down."
            )
        self.given = {label_key(label): side for label, side in given.items()}
        self._all_labels = all_labels
        self._file = file
        self._numbers: dict[str, str] = {}

    def side(self, value: Any, column: str, first: str, second: str) -> str:
        """'a', 'b' or 'tie', given the names of the label's column and of the two responses."""
        if cells.is_null(value) or value == "":
            raise BadRow(f"{column} is missing")
        key = label_key(value)
        side = self.named_side(value, column, first, second)
        if side:
            return side
        if not self.given and FRACTION.fullmatch(key):
            raise self._soft_label_error(column, first, second)
        if self.given or not NUMBER_OR_TRUTH.fullmatch(key):
            raise BadRow(f"{column} is {brief(value)}, which names neither response; say what it means with --labels")
        if not self._numbers:
            self._numbers = self._settle_numbers(column, first, second)
        return self._numbers[key]

    def named_side(self, value: Any, column: str, first: str, second: str) -> str | None:
        """Like `side`, but None unless the label is a known word or --labels explains it."""
        key = label_key(value)
        column_names = {first.replace("_", ""): "a", second.replace("_", ""): "b"}
        published = PUBLISHED.get((column_key(first), column_key(column)), {})
        known = SIDES | column_names | published | self.given
        side = known.get(key) or known.get(key.replace("_", ""))
        return side if side in SIDE_WORDS else None

    def _soft_label_error(self, column: str, first: str, second: str) -> InputError:
        return InputError(
            f"{self._file}: {column} holds numbers between 0 and 1. If they are soft labels, say whose share they "
            f"are: --columns share={column} for {first}, or --columns share_b={column} for {second}."
        )

    def _settle_numbers(self, column: str, first: str, second: str) -> dict[str, str]:
        keys = set(map(label_key, self._all_labels()))
        if any(FRACTION.fullmatch(key) for key in keys):
            raise self._soft_label_error(column, first, second)
        seen = {key for key in keys if NUMBER_OR_TRUTH.fullmatch(key)}
        counts_from_zero = first.endswith("0")
        if counts_from_zero and seen <= {"0", "1"}:
            return {"0": "a", "1": "b"}
        if not counts_from_zero and "2" in seen and seen <= {"1", "2"}:
            return {"1": "a", "2": "b"}
        example = "true=a,false=b" if seen <= {"true", "false"} else "0=a,1=b or --labels 1=a,2=b,0=tie"
        raise InputError(
            f"{self._file}: {column} holds {brief_list(sorted(seen)[:7])}, which could mean either of {first} and "
            f"{second}. Say which with --labels, where a is {first} and b is {second}: for example --labels {example}."
        )
