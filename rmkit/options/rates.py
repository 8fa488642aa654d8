"""The default learning rates, which fall as the model grows."""

from __future__ import annotations

import math
from dataclasses import dataclass

# In weights. The rates of small reward models were measured. The others agree with published runs: 1e-5 at 2B and 2e-6
# to 9e-6 at 8B for full reward models, and 5e-6 to 1e-5 for DPO with LoRA.
SIZES = (150e6, 8e9, 70e9)


@dataclass(frozen=True)
class Rates:
    """A default learning rate at each of SIZES."""

    lora: tuple[float, float, float]
    full: tuple[float, float, float]

    def at(self, weights: float, *, lora: bool) -> float:
        """A power law between two sizes, and constant beyond the first and the last. It has one significant digit."""
        rates = self.lora if lora else self.full
        weights = min(max(weights, SIZES[0]), SIZES[-1])
        below = 0 if weights < SIZES[1] else 1
        share = math.log(weights / SIZES[below]) / math.log(SIZES[below + 1] / SIZES[below])
        return float(f"{rates[below] * (rates[below + 1] / rates[below]) ** share:.0e}")

    def __str__(self) -> str:
        return (
            f"{self.lora[0]:g} with LoRA, {self.full[0]:g} with --no-lora, up to {in_words(SIZES[0])} weights; "
            f"falling to {self.lora[1]:g} and {self.full[1]:g} at {in_words(SIZES[1])}"
        )


PAIRS = Rates(lora=(5e-4, 5e-5, 2e-5), full=(5e-5, 5e-6, 2e-6))
# For ratings, thumbs and attributes. Those losses see the scores' level, which a high rate throws about.
LEVELS = Rates(lora=(1e-4, 2e-5, 1e-5), full=(1e-5, 2e-6, 1e-6))
AUDIT = Rates(lora=(1e-3, 1e-4, 4e-5), full=PAIRS.full)
SFT = Rates(lora=(2e-4, 1e-4, 5e-5), full=(2e-5, 1e-5, 5e-6))
DPO = Rates(lora=(3e-5, 5e-6, 5e-6), full=(1e-6, 5e-7, 2e-7))
GRPO = Rates(lora=(3e-5, 1e-5, 5e-6), full=(1e-6, 1e-6, 5e-7))


def in_words(weights: float) -> str:
    """A model's size as its name would give it, such as 135M."""
    unit, letter = next(pair for pair in ((1e9, "B"), (1e6, "M"), (1e3, "K"), (1, "")) if weights >= pair[0] * 0.9995)
    return f"{weights / unit:.3g}{letter}" if weights < 1e12 else f"{weights / unit:.0f}{letter}"
