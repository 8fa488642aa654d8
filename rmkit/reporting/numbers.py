"""Numbers as pages show them."""

from __future__ import annotations

import math
from typing import Literal

NumberFormat = Literal["number", "rate", "points", "gain"]

# Student's interval of a few rows can reach beyond what its quantity can be.
LIMITS: dict[NumberFormat, tuple[float, float]] = {"rate": (0, 1), "points": (-1, 1)}


def shown(value: object, kind: NumberFormat = "number") -> str:
    """A rate as a percentage, a difference of rates in points, and any other number to three digits.

    A gain is a number with its sign.
    """
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return "–"
    if isinstance(value, bool) or not isinstance(value, int | float):
        return str(value)
    if kind == "rate":
        return f"{value:.1%}"
    if kind == "points":
        return f"{100 * value:+.1f} pt"
    sign = "+" if kind == "gain" else ""
    if 1000 <= abs(value) < 1e12:
        return f"{value:{sign},.0f}"
    return f"{value:{sign}.3g}"


def within_limits(value: float, kind: NumberFormat) -> float:
    """The nearest value that a quantity of this kind can have."""
    lowest, highest = LIMITS.get(kind, (-math.inf, math.inf))
    return min(max(value, lowest), highest)


def interval(low: float | None, high: float | None, kind: NumberFormat = "number") -> str:
    """`low to high`, or nothing if it is undefined. Every interval on a page is written by this."""
    if low is None or high is None or math.isnan(low):
        return ""
    start, end = (shown(within_limits(bound, kind), kind) for bound in (low, high))
    return f"{start.removesuffix(' pt')} to {end}"


def with_interval(value: float | None, low: float | None, high: float | None, kind: NumberFormat = "number") -> str:
    """A value, and in brackets its interval if it has one."""
    bounds = interval(low, high, kind)
    return f"{shown(value, kind)} ({bounds})" if bounds else shown(value, kind)
