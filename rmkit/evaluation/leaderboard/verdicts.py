"""Who won a battle, from a verdict that may be a word, a side or a model's name."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

from rmkit.data.example import BadRow
from rmkit.data.layouts import cells
from rmkit.data.layouts.labels import SIDES, label_key
from rmkit.errors import InputError, brief

STRONG_WEIGHT = 3.0  # as Arena-Hard counts `A>>B`
SHARES = {"a": 1.0, "b": 0.0, "tie": 0.5}
WORDS = SIDES | {"x": "a", "y": "b", "b<a": "a", "b<<a": "a", "a<b": "b", "a<<b": "b", "b=a": "tie", "bothbad": "tie"}
WORDS["tie_(inconsistent)"] = "tie"  # MT-Bench's verdict that followed the order
BOTH_BAD = ("tie_(bothbad)", "both_bad", "bothbad", "neither")
FAILED = ("error", "failed", "invalid", "unknown", "n/a", "na")
PLACES = {"0", "1", "2"}  # as verdicts, these may count the sides
NAME = "name"  # in --labels, for a verdict that is the name of the model that won


class BattleOutcome(NamedTuple):
    share: float  # model a's
    weight: float = 1.0
    both_bad: bool = False


NO_VERDICT = BattleOutcome(math.nan)


@dataclass
class _Usage:
    """What one column of one file shows about verdicts such as A, which may be a side or a model's name."""

    unclear: dict[str, tuple[str, str]] = field(default_factory=dict)  # with models for which the two readings differ
    either: dict[str, str] = field(default_factory=dict)  # as written, by key
    sides: set[str] = field(default_factory=set)  # these named no model of their row
    has_names: bool = False  # some verdict can only be a name

    @property
    def means_sides(self) -> bool:
        """A column that has model_a beside A and B may well have names too."""
        words = self.sides | {key for key in self.either if WORDS.get(key) in ("a", "b")}
        return bool(self.sides) and not self.has_names and len(words) <= 2 and PLACES.isdisjoint(self.either)

    @property
    def means_names(self) -> bool:
        """Beside names, a tie or a failure is still a word."""
        is_word = any(key in FAILED or WORDS.get(key) == "tie" for key in map(label_key, self.unclear))
        return self.has_names and not self.sides and not is_word

    def error(self, file: str, what: str) -> InputError:
        text, (a, b) = next(iter(self.unclear.items()))
        meanings = WORDS | ({min(a, b): "a", max(a, b): "b"} if text in PLACES else {})
        written = sorted(self.either.items())
        as_names = ",".join(f"{label}={NAME}" for _, label in written)
        as_words = ",".join(f"{label}={meanings[key]}" for key, label in written if key in meanings)
        return InputError(
            f"In {file}, the {what} {text!r} may be a model's name, or a word for a side or an outcome. "
            f"The two differ where model_a is {a!r} and model_b is {b!r}. "
            f"If it is the winner's name, pass --labels {as_names}. "
            f"If it is not, {f'pass --labels {as_words}' if as_words else 'rename the model'}."
        )


class VerdictReader:
    """Reads who won from a word such as `model_a` or `A>>B`, from a model's name, or as --labels says.

    A name goes before a word, except in `by_side`, which holds a file and a role for each such column.
    """

    def __init__(self, labels: Mapping[str, str], by_side: Collection[tuple[str, str]] = ()) -> None:
        self.file = ""  # that is being read
        self._given = {label_key(label): side for label, side in labels.items()}
        self._by_side = by_side
        self._word = lru_cache(4096)(self._read_word)
        self._key = lru_cache(4096)(label_key)
        self._usage: dict[tuple[str, str], _Usage] = defaultdict(_Usage)

    def read(self, value: Any, a: str, b: str, role: str = "winner") -> BattleOutcome:
        text = str(value).strip()
        key = self._key(text)
        if self._given.get(key, NAME) != NAME or (self.file, role) in self._by_side:
            return self._word(text)
        usage = self._usage[self.file, role]
        is_word = key not in self._given and (key in WORDS or key in FAILED)
        winners = [name for name in (a, b) if name == text] or [name for name in (a, b) if name.lower() == text.lower()]
        if not (text and winners and (is_word or key in self._given or text in winners)):
            outcome = self._word(text)
            if outcome.share in (0, 1):
                usage.sides.add(key)
            return outcome
        outcome = BattleOutcome(float(winners[0] == a))
        is_place = key not in self._given and {a, b} <= PLACES
        if not (is_word or is_place):
            usage.has_names |= key not in PLACES
            return outcome
        usage.either[key] = text
        if a != b and (a > b if is_place else self._word(text).share != outcome.share):
            usage.unclear.setdefault(text, (a, b))
        return outcome

    def _read_word(self, text: str) -> BattleOutcome:
        key = label_key(text)
        side = self._given.get(key) or WORDS.get(key)
        if side == NAME:
            raise BadRow(f"the verdict {brief(text)} is a model's name by --labels, but neither model has that name")
        if side in SHARES:
            return BattleOutcome(SHARES[side], STRONG_WEIGHT if ">>" in key or "<<" in key else 1.0, key in BOTH_BAD)
        if cells.is_empty(text) or key in FAILED:
            return NO_VERDICT
        if cells.as_number(text) is None:
            raise BadRow(f"the verdict {brief(text)} names neither model; say what it means, as in --labels WORD=tie")
        raise BadRow(
            f"the verdict {text} could mean either model; say which, as in --labels 1=a,0=b,0.5=tie, "
            "or with --columns preference=COLUMN if it is the chance that model_a wins"
        )

    def misread(self) -> list[tuple[str, str]]:
        """The columns that turned out to hold sides, and have to be read again. One that may hold either is refused."""
        unclear = {column: usage for column, usage in self._usage.items() if usage.unclear and not usage.means_names}
        for (file, role), usage in unclear.items():
            if not usage.means_sides:
                raise usage.error(file, "human label" if role == "human" else "verdict")
        return list(unclear)
