"""From --tools and --environment to the user's code, and an environment's `get_reward` as a reward."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

import numpy as np

from rmkit.data.example import Example, digest
from rmkit.errors import InputError
from rmkit.options.base import Options, OptionsT
from rmkit.options.rewards import Judging, Rewarding, is_judge_a_member, named_rewards
from rmkit.options.sampling import Stopping
from rmkit.options.tools import ENVIRONMENT_REWARD, NamedFactory, Tooling
from rmkit.options.values import RewardSpec, as_list
from rmkit.policy.base import ENVIRONMENT_REWARDS
from rmkit.policy.tools import GET_REWARD, Environment, Environments, Function
from rmkit.rewards.base import Reward, SampledIds, TrainingProgress
from rmkit.rewards.marks import function_identity, function_name
from rmkit.rewards.score import Scores
from rmkit.rewards.settings import RewardIdentity, RewardKind
from rmkit.rewards.user_modules import RewardFile, is_function_spec

EPISODE_TOKENS = 512  # the default of --max-new-tokens with tools, as in TRL


def _named(spec: RewardSpec) -> tuple[str, RewardSpec]:
    """The name that was given to an environment, if any, and the environment."""
    if isinstance(spec, NamedFactory):
        return spec.name, spec.factory
    if callable(spec):
        return "", spec
    if not is_function_spec(str(spec)):
        raise InputError(f"Name a tool as file.py:function, and an environment as file.py:Class, and not as {spec}.")
    file, separator, rest = str(spec).rpartition(".py:")
    attribute, _, name = rest.partition("=")
    return (name, file + separator + attribute) if separator else ("", spec)


@contextmanager
def _importable(files: Sequence[RewardFile]) -> Iterator[None]:
    with ExitStack() as stack:
        for file in files:
            stack.enter_context(file.neighbours_importable())
        yield


def load_environments(options: Tooling) -> Environments:
    """Import the user's files. Whatever cannot be a tool or an environment is an InputError."""
    files: list[RewardFile] = []

    def load(spec: RewardSpec) -> tuple[str, Function]:
        name, spec = _named(spec)
        if callable(spec):
            return name, spec
        files.append(RewardFile(str(spec)))
        return name, files[-1].import_function()

    functions = [load(spec)[1] for spec in as_list(options.tools)]
    factories = [load(spec) for spec in as_list(options.environment)]
    environments = [Environment(name or function_name(factory), factory, functions) for name, factory in factories]
    by_name = {environment.name: environment for environment in environments or [Environment("", None, functions)]}
    if len(by_name) < len(environments):
        raise InputError("Two environments have the same name. Name each, as in --environment NAME=file.py:Class.")
    with _importable(files):
        for environment in by_name.values():
            environment.schemas  # noqa: B018
    return Environments(by_name, len(factories) > 1 or any(name for name, _ in factories), partial(_importable, files))


def fitted_to_tools(options: OptionsT) -> OptionsT:
    """With room for several turns. As in TRL, `get_reward` adds to the reward, unless an option gives it a role."""
    tooling = options[Tooling]
    has_reward = tooling.is_used and any(one.has(GET_REWARD) for one in load_environments(tooling).by_name.values())
    is_named = ENVIRONMENT_REWARD in named_rewards(options)
    if is_named and not has_reward:
        raise InputError(f"The reward {ENVIRONMENT_REWARD} needs an --environment that has get_reward().")
    if not tooling.is_used:
        return options
    rewards = as_list(options.flat()["reward_model"])
    weights = as_list(options[Rewarding].reward_weights)
    if has_reward and not is_named:
        rewards.append(ENVIRONMENT_REWARD)
    if ENVIRONMENT_REWARD in rewards and len(weights) == len(rewards) + is_judge_a_member(options) - 1 and weights:
        weights.insert(rewards.index(ENVIRONMENT_REWARD), 1.0)
    if not rewards and not options[Judging].judge:
        raise InputError("Name a reward with --reward-model or --judge, or give the environment a get_reward().")
    options = options.with_values(reward_model=rewards, reward_weights=weights)
    is_set = "max_new_tokens" in options[Stopping].model_fields_set
    return options if is_set else options.with_values(max_new_tokens=EPISODE_TOKENS)


def tools_identity(options: Options) -> RewardIdentity:
    """Of the code of all tools and environments."""
    tooling = options.get(Tooling) or Tooling()
    environments = [function_identity(_named(spec)[1]) for spec in as_list(tooling.environment)]
    functions = [function_identity(spec) for spec in as_list(tooling.tools)]
    description = ", ".join(identity.description for identity in environments or functions)
    return RewardIdentity(digest([identity.fingerprint for identity in environments + functions]), description)


class EnvironmentReward(Reward):
    """What `get_reward` returned at the end of each episode. It does not apply to any other answer."""

    uses_columns = True
    is_learned = False

    def __init__(self, options: Tooling) -> None:
        kinds = {one.kind.__name__ for one in load_environments(options).by_name.values() if one.has(GET_REWARD)}
        self.name = kinds.pop() if len(kinds) == 1 else "environment"

    def score(
        self, examples: Sequence[Example], ids: SampledIds = None, training: TrainingProgress | None = None
    ) -> list[Scores]:
        return [Scores(np.array(_rewards_of(example), np.float64)) for example in examples]


def _rewards_of(example: Example) -> list[float | None]:
    columns = example.response_columns or []
    if len(columns) != len(example.responses):
        return [None] * len(example.responses)
    return [own.get(ENVIRONMENT_REWARDS) for own in columns]


ENVIRONMENT = RewardKind(
    lambda spec: spec == ENVIRONMENT_REWARD,
    lambda spec, loading: EnvironmentReward(loading.runtime.options[Tooling]),
    lambda spec, options, settings: tools_identity(options),
)
