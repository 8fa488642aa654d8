"""The record of finished steps. What can be read from it is stored nowhere else."""

from __future__ import annotations

import math
from collections.abc import Sequence

StepMetrics = dict[str, float]  # one row of metrics.csv
History = Sequence[StepMetrics]

# What the progress line shows of a step. Online losses say little: GRPO's is 0 on every fresh batch.
PROGRESS_COLUMNS = {
    "objective/scores": "reward {:.4g}",
    "val/length": "length {:.1f}",
    "objective/kl_k3": "KL {:.3g}",
    "loss": "loss {:.4f}",
}


def progress_note(row: StepMetrics) -> str:
    """The step's numbers for the progress line, as far as its task has them."""
    note = ", ".join(text.format(row[column]) for column, text in PROGRESS_COLUMNS.items() if column in row)
    if "objective/scores" in row and "objective/kl_k3" not in row:
        return f"{note} (no KL at --beta 0)"  # it would cost a forward pass of the reference
    return note


def is_finite(row: StepMetrics) -> bool:
    """Whether the step's loss and gradient were finite. If not, it changed no weight."""
    return math.isfinite(row["loss"] + row["grad_norm"])


def non_finite_streak(history: History) -> int:
    """How many of the latest steps in a row were not finite."""
    streak = 0
    while streak < len(history) and not is_finite(history[-1 - streak]):
        streak += 1
    return streak
