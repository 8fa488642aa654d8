"""When an option has an effect. One that is asked for and would have none is refused, unless that is harmless."""

from __future__ import annotations

import glob
import inspect
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel

from rmkit.options.keys import is_url

SMOOTHING_LOSSES = ("robust", "exo_pair", "udpo", "aot", "aot_unpaired")


@dataclass(frozen=True)
class Need:
    """What some options need of others. The parameters of `is_met` name those others, and get their values.

    It is passed over by a command that lacks one of them, unless that parameter has a default.
    """

    names: str  # separated by spaces
    is_met: Callable[..., object]
    otherwise: str  # completes "--option has no effect ..."
    # The run still does all that the option asks, as greedy decoding stays within any --top-p. A sweep or a set of
    # options for several commands may pass it, and gets only a notice.
    is_harmless: bool = False

    @property
    def deciding(self) -> list[str]:
        """The options that decide whether it is met."""
        return list(inspect.signature(self.is_met).parameters)

    def is_unmet(self, options: BaseModel) -> bool:
        """Whether `names` have no effect among these options."""
        fields = type(options).model_fields
        given = {name: getattr(options, name) for name in self.deciding if name in fields}
        try:
            inspect.signature(self.is_met).bind(**given)
        except TypeError:
            return False
        return not self.is_met(**given)


def _items(*values: Any) -> list[Any]:
    return [item for value in values for item in (value if isinstance(value, list) else [value]) if item is not None]


def is_model(spec: object) -> bool:
    """Whether a reward or a policy is one that this process loads, and no function or server."""
    is_function = callable(spec) or ".py:" in str(spec) or str(spec).endswith(".py")
    return not is_function and not is_url(spec)


def _any_model(*values: Any) -> bool:
    return any(map(is_model, _items(*values)))


def _any_url(*values: Any) -> bool:
    return any(map(is_url, _items(*values)))


def _any_text_reward(*values: Any) -> bool:
    """Whether a reward reads rendered text, as a model does here or behind a URL."""
    return _any_model(*values) or _any_url(*values)


def _several(rewards: Any, judge: Any, other: Any) -> bool:
    return len(_items(rewards, judge)) > 1 or len(_items(other)) > 1


def _has_reward_url(reward_model: Any, monitor_reward: Any = None) -> bool:
    return _any_url(reward_model, monitor_reward)


def _holds_out(eval_data: Any, eval_split: str | None, eval_share: float) -> bool:
    return bool(eval_data or eval_split or eval_share)


def _splits_data(eval_data: Any, eval_split: str | None) -> bool:
    return not (eval_data or eval_split)


def _may_be_on_hub(source: object) -> bool:
    """os.path, because pathlib raises on text that is too long for a name."""
    return isinstance(source, str) and not glob.has_magic(source) and not os.path.exists(os.path.expanduser(source))  # noqa: PTH110, PTH111


def _has_splits(data: Any) -> bool:
    """Whether a source is on the Hub, or is a data set that was saved to disk. With no `data`, a benchmark is."""
    saved = [f"{source}/{name}" for source in _items(data) for name in ("dataset_dict.json", "state.json")]
    is_saved = any(os.path.isfile(os.path.expanduser(file)) for file in saved)  # noqa: PTH111, PTH113
    return not data or is_saved or any(map(_may_be_on_hub, _items(data)))


def _is_whole_split(data: Any, split: str | None) -> bool:
    """`datasets` calls the rows of a file the train split. A folder may hold other splits' files too."""
    return split == "train" and all(os.path.isfile(str(source)) for source in _items(data))  # noqa: PTH113


NO_SPLITS = "on files, which have no splits: name the file itself"
NOT_SPLIT = "with --eval-data or --eval-split: nothing of --data is held out"
GREEDY = "at --temperature 0, which is greedy"
NO_GENERATOR_URL = "here: it needs a server, as --generator URL"
NO_JUDGE_URL = "here: it needs a URL as --judge"
NO_REWARD_MODEL = "here: no reward is a model"
NO_REWARD_URL = "here: no reward is a URL"
NO_POLICY_HERE = "here: it describes the policy, and this process loads none"
NOT_HELD_OUT = "here: it needs held-out data, from --eval-data or an --eval-share above 0"
ONE_REWARD = "here: it needs several rewards to combine"

# By the class of options in which the names have this meaning.
NEEDS: dict[str, list[Need]] = {
    "Lora": [
        Need("lora_r lora_alpha lora_dropout lora_target_modules lora_experts", lambda lora: lora, "with --no-lora"),
    ],
    "Reading": [
        Need(
            "dataset_split",
            lambda data, dataset_split: _has_splits(data) or _is_whole_split(data, dataset_split),
            NO_SPLITS,
        ),
        Need(
            "dataset_config",
            lambda data, eval_data=None: not data or any(map(_may_be_on_hub, _items(data, eval_data))),
            "here: no data comes from the Hub",
        ),
    ],
    "Training": [
        Need("eval_split", lambda data, eval_data: _has_splits(eval_data or data), f"{NO_SPLITS}, as --eval-data"),
        Need("eval_share", _splits_data, NOT_SPLIT),
        Need("split_seed", _splits_data, NOT_SPLIT, is_harmless=True),
        Need("eval_steps", _holds_out, NOT_HELD_OUT),
        Need("split_seed", _holds_out, NOT_HELD_OUT, is_harmless=True),
        Need("keep_best early_stopping_patience", lambda eval_steps: eval_steps, "here: it needs --eval-steps"),
        Need(
            "warmup_steps",
            lambda lr_scheduler_type: lr_scheduler_type != "constant",
            "on --lr-scheduler-type constant, unlike constant_with_warmup",
        ),
    ],
    "TrainSftOptions": [Need("metric min_eos_rate", _holds_out, NOT_HELD_OUT)],
    "TrainRmOptions": [
        Need("slice_by cluster_by probe waive_probe", _holds_out, NOT_HELD_OUT),
        Need(
            "margin center_rewards_coefficient keep_ties",
            lambda loss_type, attributes: loss_type == "bradley_terry" and not attributes,
            "on ratings, thumbs or attributes: it applies to pairs",
        ),
        Need(
            "label_smoothing",
            lambda loss_type, attributes: loss_type != "regression" and not attributes,
            "on regression: it applies to pairs and thumbs",
        ),
        Need("margin_scale", lambda margin: margin, "here: it needs --margin"),
        Need("harden_strength", lambda harden: harden, "here: it needs --harden"),
        Need("attribute_weights", lambda attributes: attributes, "here: it needs --attributes"),
    ],
    "RewardChecks": [
        Need("probe", lambda probe_samples: probe_samples, "at --probe-samples 0"),
        Need(
            "probe_sentences",
            lambda probe_samples, search_samples, harden=False: probe_samples or search_samples or harden,
            "at --probe-samples 0",
        ),
    ],
    "Preference": [
        Need(
            "label_smoothing",
            lambda loss_type: set(loss_type) & set(SMOOTHING_LOSSES),
            f"on this --loss-type: only {', '.join(SMOOTHING_LOSSES)} use it",
        ),
        Need("discopop_tau", lambda loss_type: "discopop" in loss_type, "here: it needs --loss-type discopop"),
        Need("dpop_lambda", lambda loss_type: "dpop" in loss_type, "here: it needs --loss-type dpop"),
    ],
    "Generation": [
        Need("top_k", lambda temperature, top_k: temperature or top_k == 1, GREEDY, is_harmless=True),
        Need("top_p", lambda temperature: temperature, GREEDY, is_harmless=True),
        Need("temperature top_p", lambda top_k: top_k != 1, "at --top-k 1, which is greedy", is_harmless=True),
    ],
    "Generating": [
        Need("generator_ahead generator_folder", lambda generator: is_url(generator), NO_GENERATOR_URL),
        Need(
            "generator_timeout generator_key_variable",
            lambda generator: is_url(generator),
            NO_GENERATOR_URL,
            is_harmless=True,
        ),
    ],
    "Online": [
        Need(
            "missing_eos_penalty short_response_penalty",
            lambda unfinished_reward: unfinished_reward is None,
            "with --unfinished-reward, which replaces the penalties",
        ),
        Need(
            "short_response_penalty",
            lambda min_response_length: min_response_length,
            "here: it needs --min-response-length",
        ),
    ],
    "GrpoOptions": [
        Need("ref_model", lambda beta, max_kl: beta or max_kl, "at --beta 0"),
        Need(
            "dynamic_sampling_batches", lambda dynamic_sampling: dynamic_sampling, "here: it needs --dynamic-sampling"
        ),
        Need(
            "normalize_advantages",
            lambda loss_type: loss_type == "rloo",
            "here: it is for --loss-type rloo, and the others take --scale-rewards",
        ),
        Need(
            "vllm_importance_sampling_mode vllm_importance_sampling_clip_max vllm_importance_sampling_clip_min",
            lambda generator, vllm_importance_sampling_correction: (
                is_url(generator) and vllm_importance_sampling_correction
            ),
            "here: it needs --generator URL, with the correction on",
        ),
    ],
    "Judging": [
        Need("judge_prompt judge_max_tokens", lambda judge: judge, "here: it needs --judge"),
        Need("judge_model judge_temperature", lambda judge: is_url(judge), NO_JUDGE_URL),
        Need(
            "judge_key_variable judge_concurrency judge_timeout",
            lambda judge: is_url(judge),
            NO_JUDGE_URL,
            is_harmless=True,
        ),
    ],
    "PolicyRewards": [
        Need("allow_reward_change", lambda resume: resume, "here: it applies only with --resume"),
        Need(
            "reward_ensemble",
            lambda reward_model, judge, monitor_reward=None: _several(reward_model, judge, monitor_reward),
            ONE_REWARD,
            is_harmless=True,
        ),
        Need("reward_key_variable", _has_reward_url, NO_REWARD_URL, is_harmless=True),
        Need("reward_timeout", _has_reward_url, NO_REWARD_URL),
        Need(
            "reward_label reward_chat_template",
            lambda reward_model, monitor_reward=None: _any_text_reward(reward_model, monitor_reward),
            NO_REWARD_MODEL,
        ),
        Need(
            "reward_load_in_4bit",
            lambda reward_model, judge, monitor_reward=None: _any_model(reward_model, judge, monitor_reward),
            "here: this process loads no reward model or judge",
            is_harmless=True,
        ),
    ],
    "Scoring": [
        Need(
            "reward_ensemble",
            lambda model, judge=None, baseline=None: _several(model, judge, baseline),
            ONE_REWARD,
            is_harmless=True,
        ),
        Need(
            "reward_key_variable",
            lambda model, baseline=None: _any_url(model, baseline),
            NO_REWARD_URL,
            is_harmless=True,
        ),
        # In serve, which has no data, it limits a function too.
        Need("reward_timeout", lambda data, model, baseline=None: _any_url(model, baseline), NO_REWARD_URL),
        Need("reward_label", lambda model, baseline=None: _any_text_reward(model, baseline), NO_REWARD_MODEL),
        Need("ref_model beta", lambda model, baseline=None: _any_model(model, baseline), "here: no reward is a policy"),
        Need(
            "load_in_4bit",
            lambda model, judge=None, baseline=None: _any_model(model, judge, baseline),
            "here: this process loads no model",
            is_harmless=True,
        ),
    ],
    "ServedPolicyOptions": [
        Need("served_model", lambda model: is_url(model), "here: it needs a URL as --model"),
        Need("served_baseline", lambda baseline: is_url(baseline), "here: it needs a URL as --baseline"),
        Need("local_model", lambda model: is_url(model), "here: it needs a URL as --model"),
        Need(
            "served_key_variable served_concurrency served_timeout",
            lambda model, baseline=None: _any_url(model, baseline),
            "here: no policy is a URL",
            is_harmless=True,
        ),
        Need(
            "load_in_4bit",
            lambda model, baseline=None, local_model=None: _any_model(model, baseline, local_model),
            NO_POLICY_HERE,
        ),
        Need(
            "chat_template",
            lambda chat_template, model, baseline=None, local_model=None: (
                _any_model(model, baseline, local_model) or (chat_template == "none" and _any_url(model, baseline))
            ),
            NO_POLICY_HERE,
        ),
    ],
    "InspectOptions": [
        Need(
            "max_new_tokens max_prompt_length",
            lambda for_command: for_command in (None, "online-dpo", "grpo"),
            "on this --for-command, which samples no answers to train on",
        ),
    ],
    "SampleOptions": [
        Need(
            "num_generations temperature top_k top_p max_new_tokens stop_token stop_token_id",
            lambda model: model,
            "here: it needs a policy as --model, and without one the data's answers are ranked",
        ),
        Need(
            "min_gap max_length_ratio",
            lambda num_generations: num_generations > 1,
            "at --num-generations 1, which gives no pairs",
        ),
    ],
}


def _asks_for_something(options: BaseModel, name: str) -> bool:
    """A default asks for nothing, and neither does a value that turns something off."""
    value = getattr(options, name)
    default = type(options).model_fields[name].default
    return value is not None if default is None else bool(value) and value != default


def without_effect(options: BaseModel) -> Iterator[tuple[str, Need]]:
    """Each option that is set and would change nothing, with the need that it lacks."""
    fields = type(options).model_fields
    for group in type(options).__mro__:
        for need in NEEDS.get(group.__name__, ()):
            names = [name for name in need.names.split() if name in fields and _asks_for_something(options, name)]
            if names and need.is_unmet(options):
                yield from ((name, need) for name in names)
