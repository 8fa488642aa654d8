"""What a layout works with: one row, and the settings of its file."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from rmkit.data.example import Example
from rmkit.data.layouts.fields import Fields
from rmkit.data.layouts.labels import LabelReader
from rmkit.data.layouts.messages import MessageReader
from rmkit.data.remarks import Kind, Remark

# What a command needs of each row:
#   pairs      two or more ranked responses       answers   the best response alone
#   ratings    responses with numbers             prompts   the prompt, and responses if there are any
#   responses  at least one, as they are          any       pairs if the layout has them, else prompts
#   thumbs     responses rated 1 or 0             attributes  responses rated on each of `Settings.attributes`
Need = Literal["pairs", "ratings", "responses", "answers", "prompts", "any", "thumbs", "attributes"]


@dataclass(frozen=True)
class Settings:
    """What holds for every row of one file."""

    need: Need
    columns: Mapping[str, str]
    labels: LabelReader
    keep_markers: bool  # leave `Human:` and the like in a plain prompt
    attributes: tuple[str, ...] = ()
    lists_turns: bool = False  # as in Chatbot Arena, the prompt and each response are lists with an item for each turn


class InputRow(Fields):
    """One row while it is being read."""

    def __init__(self, record: Mapping[str, Any], settings: Settings, from_arrow: bool = False) -> None:
        super().__init__(record, settings.columns)
        self.settings = settings
        self.reader = MessageReader(from_arrow)
        self.remarks = self.reader.remarks
        self.ranked_by = ""  # what decided the order, in words
        self.used: set[str] = set()  # columns that were used, and also stay among the user's own

    def use(self, role: str) -> Any:
        """The role's value, or None. Its column counts as used, and still travels with the example."""
        self.used.add(self.name(role) or "")
        return self.peek(role)

    def remark(self, kind: Kind, subject: str = "") -> None:
        """Note a guess, or something that is left unused."""
        self.remarks.append(Remark(kind, subject))


@dataclass(frozen=True)
class Layout:
    """One way of arranging prompts and responses in columns."""

    name: str
    fits: Callable[[Fields], bool]
    read: Callable[[InputRow], Example]
    roles: tuple[str, ...] = ()  # naming one of these in --columns selects the layout
    ranked: bool = False
    grouped: bool = False  # each row is one rated response, and rows with one prompt make a ranking
    only_for: tuple[Need, ...] = ()  # if given, other needs pass over it
    # For rows that nest their fields: the flat row that the roles are looked up in.
    flatten: Callable[[Fields], dict[str, Any]] | None = None
