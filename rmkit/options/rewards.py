"""How rewards and judges are set up."""

from __future__ import annotations

from typing import Literal

from pydantic import Field

from rmkit.options.base import Numbers, PathValue
from rmkit.options.keys import SEVERAL_HOSTS
from rmkit.options.labels import AttributeWeighting


class Rewarding(AttributeWeighting):
    """How several rewards, or several labels of one, become one number."""

    reward_weights: Numbers = Field(default=(), description="One weight for each reward, in order. By default all 1.")
    reward_ensemble: Literal["sum", "min", "mean-minus-std"] = Field(
        default="sum",
        description="How several rewards are combined. The minimum, and the mean minus the standard deviation, are "
        "harder to game than the sum.",
    )
    reward_label: str | None = Field(
        default=None, description="For a classifier with several labels: the one whose log-odds is the reward."
    )
    reward_key_variable: str | None = Field(
        default=None,
        description="The environment variable that holds the key of a reward that is given as a URL. By default, a "
        "server on this machine gets RMKIT_API_KEY, and any other gets no key." + SEVERAL_HOSTS,
    )
    reward_timeout: float = Field(
        default=300.0,
        gt=0,
        description="Maximum seconds for one request to a reward's URL, including retries. In `serve`, also for one "
        "call of a reward function.",
    )


class Judging(Rewarding):
    """A pairwise judge."""

    judge: PathValue | None = Field(
        default=None, description="A pairwise judge: a chat model, or the base URL of an OpenAI-compatible endpoint."
    )
    judge_model: str | None = Field(default=None, description="The model's name at the judge's endpoint.")
    judge_prompt: PathValue | None = Field(
        default=None,
        description="Your own rubric, as a file or as text. With {prompt}, {answer_a} and {answer_b} in it, "
        "it is the whole question.",
    )
    judge_key_variable: str | None = Field(
        default=None,
        description="The environment variable that holds the endpoint's API key. By default, https://api.openai.com "
        "gets OPENAI_API_KEY, and any other endpoint gets no key.",
    )
    judge_concurrency: int = Field(default=8, gt=0, le=256, description="Concurrent requests to the endpoint.")
    judge_max_tokens: int = Field(
        default=4096, gt=0, description="Maximum tokens in the judge's reply, including its reasoning."
    )
    judge_temperature: float | None = Field(
        default=None, ge=0, le=2, description="The judge's sampling temperature. By default, the endpoint's own."
    )
    judge_timeout: float = Field(
        default=600.0, gt=0, description="Maximum seconds to wait for one verdict, including retries."
    )
    reuse: bool = Field(
        default=True,
        description="Reuse the endpoint's cached verdicts, if it repeats a sample of them. --no-reuse asks it again.",
    )


class PolicyRewards(Judging):
    """Rewards that score a policy's answers. `--chat-template` and `--load-in-4bit` describe the policy, not them."""

    reward_load_in_4bit: bool = Field(default=False, description="Hold reward models and the judge in 4 bits.")
    reward_chat_template: PathValue = Field(
        default="auto",
        description="--chat-template for reward models. With none, they get a plain prompt and answer joined as text.",
    )
    reward_special_tokens: bool = Field(
        default=True, description="Add the tokenizer's BOS and EOS tokens to the text that reward models get."
    )
