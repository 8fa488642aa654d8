"""Each command's page, one module for each. The run's command alone chooses it."""

from __future__ import annotations

from collections.abc import Mapping

from rmkit.reporting.headlines import Headline, headlines
from rmkit.reporting.layouts import audit, check_sft, compare, demo, dpo, eval_rm, inspect, online_dpo, sample, score
from rmkit.reporting.layouts.base import PageLayout
from rmkit.reporting.row_kinds.responses import RESPONSES
from rmkit.reporting.sections.about import about

LAYOUTS = {
    "inspect": inspect.LAYOUT,
    "train-rm": eval_rm.LAYOUT,
    "eval-rm": eval_rm.LAYOUT,
    "dpo": dpo.LAYOUT,
    "score": score.LAYOUT,
    "audit": audit.LAYOUT,
    "train-sft": check_sft.LAYOUT,
    "check-sft": check_sft.LAYOUT,
    "online-dpo": online_dpo.LAYOUT,
    "grpo": online_dpo.LAYOUT,
    "sample": sample.LAYOUT,
    "compare": compare.LAYOUT,
    "demo": demo.LAYOUT,
}
UNKNOWN_COMMAND = PageLayout(
    RESPONSES, headlines=(), sections=[about]
)  # of a later version that writes the same format


def layout_of(command: str) -> PageLayout:
    """The layout of a command's page."""
    return LAYOUTS.get(command, UNKNOWN_COMMAND)


def headlines_of(command: str, metrics: Mapping[str, float | None]) -> list[Headline]:
    """The command's headline metrics, as far as the run measured them."""
    return headlines(layout_of(command).headlines, metrics)
