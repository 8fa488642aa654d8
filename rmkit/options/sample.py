"""Options of sample."""

from __future__ import annotations

from typing import Self

from pydantic import Field, model_validator

from rmkit.options.base import DATA, MODEL, PathValue, Rewards, as_list
from rmkit.options.compute import Compute, Stopping
from rmkit.options.reading import DataPaths
from rmkit.options.rewards import PolicyRewards
from rmkit.options.served import URL_TOO, ServedPolicyOptions


class SampleOptions(ServedPolicyOptions, PolicyRewards, Stopping, Compute):
    """rmkit sample"""

    model: PathValue | None = Field(
        default=None,
        description=f"{MODEL}{URL_TOO} Without it, the answers in --data are ranked.",
    )
    data: DataPaths = Field(description=DATA)
    reward_model: Rewards = Field(
        default=(), description="What ranks the answers: a reward model, a URL or file.py:function. Can be repeated."
    )
    monitor_reward: Rewards = Field(
        default=(), description="A referee that ranks nothing. The report shows what it gains as N grows."
    )
    num_generations: int = Field(default=8, gt=0, description="Answers to sample for each prompt.")
    max_new_tokens: int = Field(default=512, gt=0, description="Maximum number of tokens in a sampled answer.")
    min_reward: float | None = Field(default=None, description="Leave out best and chosen answers that score less.")
    keep_share: float = Field(
        default=1.0, gt=0, le=1, description="Keep this share of the prompts: those whose best answers score highest."
    )
    min_gap: float = Field(default=0.0, ge=0, description="The least difference in reward within a pair.")
    max_length_ratio: float | None = Field(
        default=None,
        ge=1,
        description="Match pairs in length: the longer answer has at most this many times the characters of the other.",
    )
    prompts_per_batch: int | None = Field(
        default=None,
        gt=0,
        description="Prompts that each process does between saves; it changes speed, not results. "
        "By default, enough for 2048 answers on a GPU and 64 elsewhere.",
    )
    resume: bool = Field(default=False, description="Continue the run in --out from its last saved prompt.")
    allow_reward_change: bool = Field(default=False, description="With --resume, go on although the reward differs.")

    @model_validator(mode="after")
    def _can_rank(self) -> Self:
        if not as_list(self.reward_model) and not self.judge:
            raise ValueError("Name what ranks the answers, with --reward-model or --judge.")
        if self.resume and (self.overwrite or not self.out):
            raise ValueError("--resume needs --out, and cannot go with --overwrite.")
        if self.model and self.num_generations > 1 and (self.temperature == 0 or self.top_k == 1):
            raise ValueError("Greedy sampling gives the same answer every time. Raise --temperature or --top-k.")
        if self.model and self.judge and self.num_generations < 2:
            raise ValueError("A judge compares answers, so it needs --num-generations of 2 or more.")
        return self
