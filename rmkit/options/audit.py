"""Options of audit."""

from __future__ import annotations

from typing import Self

from pydantic import Field, model_validator

from rmkit.options.base import DATA, PathValue
from rmkit.options.compute import Compute
from rmkit.options.deciding import Deciding
from rmkit.options.rates import AUDIT, Learning
from rmkit.options.reading import DataPaths
from rmkit.options.rendering import Overlong

MIN_STEPS = 100
MAX_EPOCHS = 4


class AuditOptions(Deciding, Learning, Overlong, Compute):
    """Options of `audit`."""

    rates = AUDIT

    model: PathValue = Field(description="The model that each fold starts from. It must not have seen --data.")
    data: DataPaths = Field(description=DATA)
    folds: int = Field(
        default=4, ge=2, description="Number of parts, split by prompt. Each is scored by its own model."
    )
    repeats: int = Field(default=2, gt=0, description="Number of different splits. A row's scores are averaged.")
    suspicion_threshold: float = Field(
        default=0.5, gt=0, lt=1, description="Flag a row if its label is wrong with at least this probability."
    )
    batch_size: int = Field(default=16, gt=0, description="Examples per optimizer step, summed over all processes.")
    num_train_epochs: float | None = Field(default=None, gt=0, description="Passes of each model over its rows.")
    max_steps: int | None = Field(
        default=None, gt=0, description="Optimizer steps of each model. Overrides --num-train-epochs."
    )
    gradient_checkpointing: bool = Field(
        default=False, description="Recompute activations in the backward pass: less memory, slower steps."
    )

    def epochs(self, rows: int) -> float:
        """Passes over `rows` training rows. More passes would begin to memorise the wrong labels."""
        return self.num_train_epochs or min(max(MIN_STEPS * self.batch_size / rows, 1), MAX_EPOCHS)

    @classmethod
    def default_texts(cls) -> dict[str, str]:
        return super().default_texts() | {"num_train_epochs": f"1, or up to {MAX_EPOCHS} to reach {MIN_STEPS} steps"}

    @model_validator(mode="after")
    def _can_train(self) -> Self:
        if self.load_in_4bit and not self.lora:
            raise ValueError("4-bit weights cannot be trained. Drop --no-lora or --load-in-4bit.")
        return self
