"""The account of one reading: where each row went, and what was guessed on the way."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, TypedDict

from rmkit.data.example import Example
from rmkit.data.remarks import Remark
from rmkit.errors import InputError

# Rows dropped for these reasons hold nothing to learn from, so they are no loss.
HARMLESS_DROPS = ("tie", "single-response", "undesirable", "unrated", "ignored-annotator")
MAX_COLUMNS = 256  # that every row is given, so that rows with names of their own do not fill memory
MAX_SUBJECTS = 20  # for each kind of remark, so that memory stays flat


class Occurrence(TypedDict):
    rows: int
    first: str


@dataclass
class Tally:
    """Where each row went: read = kept + dropped. Every field can be stored as JSON."""

    source: str = ""
    layout: str = ""
    revision: str | None = None
    read: int = 0
    dropped: Counter[str] = field(default_factory=Counter)
    first: dict[str, str] = field(default_factory=dict)  # each reason's first row
    notes: Counter[str] = field(default_factory=Counter)  # about kept rows
    ranked_by: list[str] = field(default_factory=list)  # what decided which response is better
    remarks: dict[str, dict[str, Occurrence]] = field(default_factory=dict)  # by kind, then by subject
    lineages: list[str] = field(default_factory=list)  # the distinct cells of the lineage column
    columns: list[str] = field(default_factory=list)  # the user's own, of any row

    def drop(self, reason: str, where: str, rows: int = 1) -> None:
        """Count rows that are not used."""
        self.dropped[reason] += rows
        self.first.setdefault(reason, where)

    def remark(self, remark: Remark, where: str) -> None:
        """Count a row to which the remark applies."""
        subjects = self.remarks.setdefault(remark.kind.value, {})
        if remark.subject in subjects:
            subjects[remark.subject]["rows"] += 1
        elif len(subjects) < MAX_SUBJECTS:
            subjects[remark.subject] = {"rows": 1, "first": where}

    def note_columns(self, example: Example) -> None:
        """Remember the names of a row's own columns."""
        if len(self.columns) < MAX_COLUMNS and list(example.columns) != self.columns:
            self.columns = list(dict.fromkeys([*self.columns, *example.columns]))[:MAX_COLUMNS]

    def fill_columns(self, example: Example) -> None:
        """Give a row None for the columns that only others have, so that a reward function always gets them all."""
        for name in self.columns:
            example.columns.setdefault(name, None)

    @property
    def kept(self) -> int:
        return self.read - self.dropped.total()

    def as_dict(self) -> dict[str, Any]:
        """The `data` entry of summary.json."""
        shown = {name: value for name, value in vars(self).items() if name not in ("lineages", "columns")}
        return shown | {"kept": self.kept, "dropped": dict(self.dropped), "notes": dict(self.notes)}

    def check(self, max_share: float) -> None:
        """Refuse data of which nothing is left, or of which more than `max_share` is lost."""
        reasons = ", ".join(
            f"{count} {reason} (first at {self.first[reason]})" for reason, count in self.dropped.items()
        )
        if not self.read:
            raise InputError(f"{self.source} has no usable rows.")
        if not self.kept:
            raise InputError(f"{self.source} has no usable rows: {reasons}.")
        lost = sum(count for reason, count in self.dropped.items() if reason not in HARMLESS_DROPS)
        if lost > max_share * self.read:
            too_long = any(reason.endswith("too-long") for reason in self.dropped)
            fix = "Raise --max-length" if too_long else "Fix those rows"
            raise InputError(
                f"{self.source} would lose {lost} of its {self.read} rows, more than {max_share:.0%}: {reasons}. "
                f"{fix}, or accept the loss with --max-drop-share."
            )
