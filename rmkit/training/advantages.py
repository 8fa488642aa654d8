"""From rewards to advantages. Arrays are [groups, answers]; an answer with a NaN reward gets an advantage of 0."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

import numpy as np
from numpy.typing import NDArray

Table = NDArray[np.float64]
Scaling = Literal["group", "batch", "none"]
STD_FLOOR = 1e-4  # added to a standard deviation before dividing by it, as in TRL


def sample_std(values: Table) -> float:
    """With Bessel's correction, over the values that are not NaN. Fewer than two give NaN."""
    present = values[~np.isnan(values)]
    return float(present.std(ddof=1)) if len(present) > 1 else np.nan


def clipped(rewards: Table, bounds: Sequence[float]) -> Table:
    """`bounds` are the lowest and the highest reward, or empty."""
    return rewards.clip(bounds[0], bounds[1]) if bounds else rewards


def tied_groups(rewards: Table, min_gap: float = 0.0) -> NDArray[np.bool_]:
    """[groups]: whether no answer is better than another, by at least `min_gap`."""
    spread = np.fmax.reduce(rewards, axis=1) - np.fmin.reduce(rewards, axis=1)
    return ~((spread > 0) & (spread >= min_gap))


def _counts(rewards: Table) -> Table:
    return (~np.isnan(rewards)).sum(axis=1, keepdims=True)


def _centred(rewards: Table, min_gap: float) -> Table:
    """Each reward less its group's mean. In a tied group that is exactly 0, whatever the rounding of the mean."""
    means = np.nansum(rewards, axis=1, keepdims=True) / np.maximum(_counts(rewards), 1)
    centred = rewards - means
    centred[tied_groups(rewards, min_gap)] *= 0  # NaN stays NaN
    return centred


def group_relative(rewards: Table, scaling: Scaling, min_gap: float = 0.0) -> Table:
    """GRPO (Shao et al. 2024): the baseline is the group's mean, and `scaling` names whose spread divides."""
    advantages = _centred(rewards, min_gap)
    if scaling == "group":
        advantages /= np.array([[sample_std(group)] for group in rewards]) + STD_FLOOR
    elif scaling == "batch":
        advantages /= sample_std(rewards) + STD_FLOOR
    return np.nan_to_num(advantages)


def leave_one_out(rewards: Table, normalize: bool, min_gap: float = 0.0) -> Table:
    """RLOO (Ahmadian et al. 2024): the baseline is the mean of the group's other answers."""
    counts = _counts(rewards)
    others = np.where(counts > 1, counts - 1, np.nan)
    advantages = _centred(rewards, min_gap) * counts / others
    if normalize:  # their mean over the batch is 0 already
        advantages /= sample_std(advantages) + STD_FLOOR
    return np.nan_to_num(advantages)
