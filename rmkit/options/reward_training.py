"""Options of train-rm."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from rmkit.options.labels import Labels
from rmkit.options.rates import LEVELS, PAIRS, Rates
from rmkit.options.reward_checks import RewardChecks
from rmkit.options.training import Offline


class TrainRmOptions(Labels, RewardChecks, Offline):
    """Options of `train-rm`."""

    rates = PAIRS

    loss_type: Literal["bradley_terry", "regression", "binary"] = Field(
        default="bradley_terry",
        description="bradley_terry learns from pairs and ranked lists; regression fits ratings by squared error; "
        "binary learns from thumbs up and down. --attributes are always fitted by regression.",
    )
    margin: str | None = Field(
        default=None,
        description="By how much the chosen answer should win: a column's name, `scores` for the difference between "
        "the two ratings, or `auto` for the `margin` column of the rows that have one.",
    )
    margin_scale: float = Field(default=1.0, gt=0, description="Multiply the margin by this.")
    center_rewards_coefficient: float = Field(
        default=0.0, ge=0, description="Weight of a penalty that pulls the mean reward toward zero."
    )
    label_smoothing: float = Field(default=0.0, ge=0, lt=0.5, description="The probability that a label is wrong.")
    keep_ties: bool = Field(default=False, description="Also train on tied pairs, with a soft label of 0.5.")
    harden: bool = Field(
        default=False,
        description="Also train the model to score padded, repeated, cut-off and irrelevant answers below the "
        "originals, so that a policy cannot game it that way.",
    )
    harden_strength: float = Field(
        default=1.0, gt=0, le=100, description="Weight of the --harden loss. Higher trades accuracy for robustness."
    )

    @classmethod
    def rates_for(cls, values: Mapping[str, Any]) -> Rates:
        is_on_pairs = values.get("loss_type", "bradley_terry") == "bradley_terry" and not values.get("attributes")
        return PAIRS if is_on_pairs else LEVELS

    @classmethod
    def unmarked_automatic_values(cls, config: Mapping[str, Any]) -> dict[str, Any]:
        if config.get("learning_rate") is None:  # the release that recorded no rate had the lower ones for pairs too
            return {"learning_rate": LEVELS.at(0, lora=config.get("lora", True))}
        return super().unmarked_automatic_values(config)

    @classmethod
    def default_texts(cls) -> dict[str, str]:
        texts = super().default_texts()
        texts["learning_rate"] += "; lower for ratings, thumbs and attributes"
        return texts

    @model_validator(mode="after")
    def _check_attribute_options(self) -> Self:
        if self.attributes and (self.loss_type == "binary" or self.harden):
            raise ValueError("--attributes cannot be combined with --loss-type binary or --harden.")
        return self
