"""What a section is built from, and what it gives the page."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rmkit.reporting.headlines import Headline
from rmkit.reporting.selection import ShownRows
from rmkit.results.record import Run


@dataclass(frozen=True)
class RunData:
    """A run, with the rows that its page uses."""

    run: Run
    selection: ShownRows
    headlines: Sequence[Headline]

    @property
    def details(self) -> Mapping[str, Any]:
        """The tables that the run stored for its page."""
        return self.run.summary.get("details", {})


@dataclass(frozen=True)
class Section:
    """A template in templates/sections, which gets `content` under that name."""

    template: str
    content: Any
    title: str = ""  # the page writes it as a heading, and links to it from its top

    @property
    def anchor(self) -> str:
        """The id of its heading."""
        return re.sub(r"\W+", "-", f"{self.title} section".lower())
