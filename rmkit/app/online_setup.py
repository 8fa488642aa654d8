"""What an online training command needs before its first step: prompts, rewards and a policy that samples."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from rmkit.app.independence import warn_of_flaws
from rmkit.app.lineage import reward_lineage
from rmkit.app.online_generator import connected_server, with_generator
from rmkit.app.training_run import TrainingRun
from rmkit.models.encoders import encoder_for, prompt_encoder
from rmkit.options.base import as_list
from rmkit.options.online import Online
from rmkit.results.lineage import Lineage
from rmkit.rewards.identity import reward_identity
from rmkit.rewards.loading import RewardLoader
from rmkit.training.rollouts import Penalties, RolloutCollector


@contextmanager
def online_collector(job: TrainingRun, options: Online) -> Iterator[tuple[RolloutCollector, Lineage]]:
    """Read the prompts, and load the rewards and the policy. The collector samples until the block ends.

    The lineage is the monitor's.
    """
    _register_rewards(job, options)
    encoder = encoder_for(job.pretrained, options, generative=True)
    encoder = prompt_encoder(job.pretrained, encoder, options.max_new_tokens, options.max_prompt_length)
    job.read(encoder, "prompts", generative=True)

    with connected_server(job, options) as server:
        loader = RewardLoader(job.runtime, subject=False)
        reward = loader.load(options.reward_model, "reward", as_list(options.reward_weights), judge=True)
        monitor = loader.load(options.monitor_reward, "monitor") if as_list(options.monitor_reward) else None
        job.keep_scorable_prompts([reward, monitor] if monitor else [reward])
        trained_against = reward_lineage(options, options.reward_model, reward, judge=True)
        job.add_to_lineage(trained_against.passed_on("trained_against"))
        warn_of_flaws(trained_against, job.run)
        watching = reward_lineage(options, options.monitor_reward, monitor) if monitor else Lineage()
        warn_of_flaws(watching, job.run)
        reward, monitor = job.witnessed(reward, monitor, options.allow_reward_change)

        model = job.start("policy")
        sampling = model.sampling(options)
        job.describe_model(stops=sampling.stops)
        with with_generator(job, options, server, sampling) as policy:
            policy = replace(policy, parses_for_functions=options.parse_completions)
            collector = RolloutCollector(
                policy, sampling, options.num_generations, options.seed, reward, _penalties(options), monitor
            )
            yield collector, watching


def _register_rewards(job: TrainingRun, options: Online) -> None:
    by_role = {"reward": reward_identity(options, options.reward_model, as_list(options.reward_weights), judge=True)}
    if as_list(options.monitor_reward):
        by_role["monitor reward"] = reward_identity(options, options.monitor_reward)
    job.register_rewards(by_role, options.allow_reward_change)


def _penalties(options: Online) -> Penalties:
    return Penalties(
        missing_eos=options.missing_eos_penalty,
        per_token=options.length_penalty,
        short=options.short_response_penalty,
        min_length=options.min_response_length,
        unfinished_reward=options.unfinished_reward,
    )
