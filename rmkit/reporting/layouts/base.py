"""What a command's page is made of."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from rmkit.reporting.cards import RowKind
from rmkit.reporting.headlines import HeadlineMetric
from rmkit.reporting.sections.base import RunData, Section


@dataclass(frozen=True)
class PageLayout:
    """A page below its verdict and findings. A section returns None if the run did not get far enough to fill it."""

    row_kind: RowKind
    headlines: Sequence[HeadlineMetric]  # the page's tiles; the model card and the nightly's summary show them too
    sections: Sequence[Callable[[RunData], Section | None]]
