"""What the reward of a `sample` run selects for."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from rmkit.reporting.numbers import NumberFormat, shown, with_interval
from rmkit.reporting.sections.base import RunData, Section
from rmkit.reporting.sections.table import table_section


def selected_traits(data: RunData) -> Section | None:
    """Each trait in the best answers, beside a random pick."""
    selection = data.details.get("selection")
    if not selection:
        return None
    note = (
        "The best answers, against all finished answers to the same prompts. Prompts whose answers all tie are left "
        "out. Training moves the policy this way."
    )
    for key, how in (("favoured", "more"), ("avoided", "less")):
        if selection[key]:
            note += f" Words that they use {how} often: {', '.join(selection[key])}."
    header = ["Trait", "Best answers", "All answers", "Difference (95% interval)", "Selected"]
    return table_section("What the reward selects for", header, list(map(_row, selection["traits"])), note=note)


def _row(trait: Mapping[str, Any]) -> list[str]:
    level: NumberFormat = "rate" if trait["is_rate"] else "number"
    change: NumberFormat = "points" if trait["is_rate"] else "gain"
    difference = with_interval(trait["value"], trait["low"], trait["high"], change)
    direction = ""
    if trait["low"] is not None:
        direction = "not clearly"
        if trait["low"] > 0:
            direction = "for"
        elif trait["high"] < 0:
            direction = "against"
    return [trait["label"], shown(trait["best"], level), shown(trait["all"], level), difference, direction]
