"""Options of training on the policy's own answers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from rmkit.options.base import Commas, PathValue, Rewards, as_list
from rmkit.options.compute import Stopping
from rmkit.options.rates import GRPO
from rmkit.options.rewards import PolicyRewards
from rmkit.options.training import Preference, Referenced

LOCAL_GENERATORS = ("auto", "builtin", "stock")
CorrectionMode = Literal["sequence_mask", "sequence_truncate", "token_mask", "token_truncate"]
RewardScaling = Literal["group", "batch", "none"]


class Generating(Referenced):
    """What samples the answers."""

    generator: str = Field(
        default="auto", description="The URL of a vLLM server that samples the answers; or auto, builtin or stock."
    )
    generator_ahead: bool = Field(
        default=False, description="Let the server sample the next batch while this one trains, one batch stale."
    )
    generator_folder: PathValue | None = Field(
        default=None,
        description="Where adapters are written for the server, which must see the same path. By default, in --out.",
    )
    generator_timeout: float = Field(
        default=600.0, gt=0, description="Maximum seconds without a reply from the server."
    )
    generator_key_variable: str | None = Field(
        default=None,
        description="The environment variable that holds the server's API key. By default, a server on this machine "
        "gets VLLM_API_KEY, and any other gets no key.",
    )

    @property
    def uses_server(self) -> bool:
        """Whether `--generator` is a URL."""
        return self.generator not in LOCAL_GENERATORS

    @model_validator(mode="after")
    def _check_generator(self) -> Self:
        if not self.uses_server:
            return self
        scheme, _, address = self.generator.partition("://")
        if scheme not in ("http", "https") or not address:
            raise ValueError("--generator should be a URL such as http://localhost:8000, or auto, builtin or stock.")
        if not self.lora:
            raise ValueError(
                "--generator URL sends the server a LoRA adapter at each step, and vLLM's HTTP API cannot load whole "
                "weights from a file. Drop --no-lora, or drop --generator to sample in this process."
            )
        return self


class Online(PolicyRewards, Stopping, Generating):
    """Training on the policy's own answers."""

    most_held_out = 200

    reward_model: Rewards = Field(
        default=(), description="A reward model, or file.py:function. Repeat it to add up several rewards."
    )
    monitor_reward: Rewards = Field(
        default=(), description="A second reward that is logged, and never trained against, to detect reward hacking."
    )
    num_generations: int = Field(default=2, ge=2, le=64, description="Answers sampled per prompt.")
    num_iterations: int = Field(
        default=1, ge=1, description="Passes over each sampled batch. Each pass is one optimizer step."
    )
    missing_eos_penalty: float = Field(
        default=1.0, ge=0, description="Subtracted from the reward of an answer that does not stop."
    )
    length_penalty: float = Field(default=0.0, ge=0, description="Subtracted from the reward for each token.")
    min_response_length: int = Field(
        default=0, ge=0, description="Answers with fewer tokens get --short-response-penalty."
    )
    short_response_penalty: float = Field(
        default=1.0, ge=0, description="Subtracted from the reward of an answer below --min-response-length."
    )
    unfinished_reward: float | None = Field(
        default=None,
        description="Replace the reward by this value, instead of the penalties, if an answer does not stop or is "
        "below --min-response-length.",
    )
    min_reward_gap: float = Field(
        default=0.0, ge=0, description="A prompt whose answers' rewards differ by less than this counts as a tie."
    )
    parse_completions: bool = Field(
        default=False,
        description="Give a reward function only the final answer as an answer's content. By default it gets all that "
        "the model wrote, as in TRL, <think> tags included.",
    )
    max_prompt_length: int | None = Field(
        default=None, ge=2, description="Maximum tokens in a prompt. By default, as many as leave room for the answer."
    )
    total_episodes: int | None = Field(
        default=None, gt=0, description="Total number of prompts to sample for. Overrides --num-train-epochs."
    )
    max_kl: float | None = Field(
        default=None, gt=0, description="Stop and save when a step's KL from the reference is above this."
    )
    preflight: bool = Field(
        default=True, description="Before training, check that the policy stops and that the reward varies."
    )
    allow_reward_change: bool = Field(
        default=False, description="With --resume, accept a reward or judge that has changed, such as a fixed function."
    )

    @model_validator(mode="after")
    def _check_online(self) -> Self:
        if not as_list(self.reward_model) and not self.judge:
            raise ValueError("Name a reward with --reward-model or --judge.")
        if self.temperature == 0 or self.top_k == 1:
            raise ValueError(
                "Greedy samples are all the same, so none would be better than another. Raise --temperature or --top-k."
            )
        if self.min_response_length >= self.max_new_tokens:
            raise ValueError("--min-response-length should be below --max-new-tokens, or every answer is penalised.")
        if self.total_episodes and self.max_steps:
            raise ValueError("--total-episodes and --max-steps both set the run's length. Keep one.")
        return self


class OnlineDpoOptions(Online, Preference):
    """Options of `online-dpo`."""


def _scaling_name(value: Any) -> Any:
    """TRL also takes a switch."""
    return {"true": "group", "false": "none"}.get(str(value).lower(), value)


class GrpoOptions(Online):
    """Options of `grpo`."""

    rates = GRPO

    num_generations: int = Field(default=8, ge=2, le=256, description="Answers sampled per prompt: the group's size.")
    temperature: float = Field(default=1.0, ge=0, le=10, description="The temperature of sampling and of the loss.")
    loss_type: Literal["dapo", "grpo", "dr_grpo", "rloo"] = Field(
        default="dapo",
        description="dapo averages over the step's tokens, grpo over each answer's, and dr_grpo divides by "
        "--max-new-tokens. rloo uses a leave-one-out baseline and whole answers.",
    )
    beta: float = Field(
        default=0.0, ge=0, le=100, description="The weight of the KL from the reference. At 0, it is not computed."
    )
    scale_rewards: Annotated[RewardScaling | None, BeforeValidator(_scaling_name)] = Field(
        default=None, description="Divide advantages by the standard deviation of the group, of the batch, or by none."
    )
    normalize_advantages: bool = Field(
        default=False, description="For rloo: divide advantages by their standard deviation over the batch."
    )
    reward_clip_range: Annotated[Sequence[float], Commas] = Field(
        default=(), description="Clip rewards to LOW,HIGH before they become advantages."
    )
    epsilon: float = Field(default=0.2, ge=0, description="Clip the importance ratio to 1 ± this.")
    epsilon_high: float | None = Field(default=None, ge=0, description="Another upper clip. By default, --epsilon.")
    delta: float | None = Field(
        default=None, gt=1, description="Also cap the importance ratio at this where the advantage is negative."
    )
    importance_sampling_level: Literal["token", "sequence"] = Field(
        default="token", description="One importance ratio per token, or their geometric mean per answer (GSPO)."
    )
    mask_truncated_completions: bool = Field(default=False, description="Give no loss to an answer that does not stop.")
    dynamic_sampling: bool = Field(
        default=False, description="Replace each tied group by a fresh prompt's, as in DAPO."
    )
    dynamic_sampling_batches: int = Field(
        default=4,
        ge=1,
        le=100,
        description="With --dynamic-sampling, sample at most this many more batches of prompts in a step.",
    )
    use_bias_correction_kl: bool = Field(default=True, description="Weight the KL term by the importance ratio.")
    vllm_importance_sampling_correction: bool = Field(
        default=True, description="With --generator URL, correct for the gap between its log-probs and the trainer's."
    )
    vllm_importance_sampling_mode: CorrectionMode = Field(
        default="sequence_mask",
        description="Correct per answer or per token, and mask or truncate a weight that is out of bounds.",
    )
    vllm_importance_sampling_clip_max: float = Field(default=3.0, gt=0, description="The upper bound of that weight.")
    vllm_importance_sampling_clip_min: float | None = Field(
        default=None, ge=0, description="The lower bound of that weight."
    )

    @property
    def clip_range(self) -> tuple[float, float]:
        """The bounds of the importance ratio."""
        high = self.epsilon if self.epsilon_high is None else self.epsilon_high
        return 1 - self.epsilon, 1 + high

    @property
    def reward_scaling(self) -> RewardScaling:
        """The scaling in use."""
        return self.scale_rewards or ("none" if self.loss_type == "rloo" else "group")

    @classmethod
    def default_texts(cls) -> dict[str, str]:
        return super().default_texts() | {"scale_rewards": "group; none for rloo"}

    @field_validator("reward_clip_range")
    @classmethod
    def _is_a_range(cls, bounds: Sequence[float]) -> Sequence[float]:
        if bounds and not (len(bounds) == 2 and bounds[0] < bounds[1]):
            raise ValueError("it should be two numbers, the lower one first, as in -5,5")
        return bounds

    @model_validator(mode="after")
    def _check_grpo(self) -> Self:
        if self.loss_type == "rloo":
            self._check_rloo()
        if (self.vllm_importance_sampling_clip_min or 0) >= self.vllm_importance_sampling_clip_max:
            raise ValueError("--vllm-importance-sampling-clip-min should be below --vllm-importance-sampling-clip-max.")
        return self

    def _check_rloo(self) -> None:
        if self.reward_scaling != "none":
            raise ValueError("--loss-type rloo takes --normalize-advantages instead of --scale-rewards.")
        if self.importance_sampling_level != "token":
            raise ValueError(
                "--loss-type rloo has a ratio of its own for each answer. Drop --importance-sampling-level."
            )
        if self.vllm_importance_sampling_mode.startswith("token"):
            raise ValueError("--loss-type rloo weighs whole answers. Use sequence_mask or sequence_truncate.")
