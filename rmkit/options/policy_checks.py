"""Options of the commands that measure a policy."""

from __future__ import annotations

from typing import Self

from pydantic import Field, model_validator

from rmkit.options.base import DATA, MODEL, Names, PathValue, Rewards, as_list
from rmkit.options.compute import Compute, Generation, Stopping
from rmkit.options.deciding import Deciding
from rmkit.options.reading import DataPaths
from rmkit.options.rewards import PolicyRewards
from rmkit.options.served import URL_TOO, ServedPolicyOptions, is_served


class StopChecks(Generation):
    """How a model's answers are checked."""

    max_new_tokens: int | None = Field(
        default=None,
        gt=0,
        description="Maximum tokens in a sampled answer. By default 256, or more if the references are long.",
    )
    min_eos_rate: float = Field(default=0.9, ge=0, le=1, description="The share of sampled answers that must stop.")
    metric: Names = Field(default=(), description="Extra text metrics from the `evaluate` library, by name or path.")


class CheckSftOptions(Deciding, ServedPolicyOptions, StopChecks, Compute):
    """rmkit check-sft"""

    model: PathValue = Field(description=MODEL + URL_TOO)
    local_model: PathValue | None = Field(
        default=None,
        description="With a URL as --model: the model that was converted for it. The check then says where the "
        "server differs in stop tokens, template, BOS and sampling defaults.",
    )
    data: DataPaths = Field(description="Prompts, ideally with reference answers. " + DATA)
    max_prompts: int = Field(
        default=500, gt=0, description="If the data has more rows than this, a seeded sample of them is checked."
    )
    fix: PathValue | None = Field(
        default=None, description="Write a copy of the model to this new folder, with its config files corrected."
    )

    @model_validator(mode="after")
    def _check_local_or_served(self) -> Self:
        if is_served(self.local_model):
            raise ValueError("--local-model takes a folder or a Hub id.")
        if self.fix and is_served(self.model):
            raise ValueError("--fix corrects a model's files, which a server does not give. Run it on the local model.")
        return self


class CompareOptions(Deciding, ServedPolicyOptions, PolicyRewards, Stopping, Compute):
    """rmkit compare"""

    model: PathValue = Field(description=MODEL + URL_TOO)
    baseline: PathValue | None = Field(
        default=None, description="The model to beat, local or served. By default, the data's own answers."
    )
    served_baseline: str | None = Field(default=None, description="--served-model for a URL in --baseline.")
    data: DataPaths = Field(description=DATA)
    reward_model: Rewards = Field(
        default=(), description="What picks the winner: a reward model or file.py:function. Repeat it for an ensemble."
    )
    trained_on_reward: bool | None = Field(
        default=None,
        description="Whether this reward had a part in making --model, and so cannot certify it. A model that rmkit "
        "trained says so itself. Say no only for one that has lost its record, on prompts that are new to it.",
    )
    min_win_rate: float | None = Field(
        default=None, ge=0, le=1, description="Fail with exit code 1 if the win rate is below this."
    )

    @model_validator(mode="after")
    def _has_reward(self) -> Self:
        if not as_list(self.reward_model) and not self.judge:
            raise ValueError("Name what decides, with --reward-model or --judge.")
        return self
