"""The kinds of label that train-rm learns from: for each, what is read, the task, and the held-out evaluation."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from rmkit.data.example import Example
from rmkit.data.reader import Need, grouped_by_prompt
from rmkit.distributed.processes import World
from rmkit.evaluation.labels.attributes import joined_by_prompt, ranked_by_weights
from rmkit.evaluation.labels.evaluate import evaluate_attributes, evaluate_thumbs
from rmkit.evaluation.labels.votes import with_votes
from rmkit.evaluation.reward.evaluate import RewardEvaluation, evaluate_reward
from rmkit.evaluation.reward.origin import Origin
from rmkit.evaluation.reward.probes import Probes
from rmkit.evaluation.reward.probing import Probing
from rmkit.evaluation.reward.ratings import evaluate_ratings
from rmkit.options.reward_training import TrainRmOptions
from rmkit.rewards.model import ModelReward
from rmkit.runtime import Model
from rmkit.training.tasks.labels import AttributeTask, ThumbsTask
from rmkit.training.tasks.reward import BradleyTerryTask, RegressionTask, RewardTask


@dataclass(frozen=True)
class HeldOut:
    """A trained reward, and the examples to evaluate it on."""

    reward: ModelReward
    examples: Sequence[Example]
    options: TrainRmOptions
    world: World
    origin: Origin

    @property
    def probing(self) -> Probing:
        """Tries the run's probes on the reward."""
        return Probing(self.reward, Probes.of(self.options), self.options.seed, self.world)


@dataclass(frozen=True)
class Objective:
    """How a reward model learns from one kind of label."""

    need: Need
    task: Callable[[Model, TrainRmOptions, Sequence[Example], World], RewardTask]
    evaluate: Callable[[HeldOut], list[RewardEvaluation]]  # on the labels, and then on any pairs that they imply
    # Whether these held-out examples give an accuracy for --min-accuracy to check.
    has_accuracy: Callable[[Sequence[Example], TrainRmOptions], bool] = lambda examples, _: bool(examples)


def ranked(examples: Iterable[Example]) -> list[Example]:
    """Those that prefer one response to another."""
    return [example for example in examples if any(example.pairs())]


def _on_pairs(held_out: HeldOut) -> list[RewardEvaluation]:
    pairs = ranked(held_out.examples)
    if not pairs:
        return []
    options = held_out.options
    evaluation = evaluate_reward(held_out.reward, pairs, options, options.seed, held_out.world, held_out.origin)
    return [with_votes(evaluation)]


def _on_ratings(held_out: HeldOut) -> list[RewardEvaluation]:
    on_pairs = _on_pairs(replace(held_out, examples=list(grouped_by_prompt(held_out.examples))))
    options = held_out.options
    on_ratings = evaluate_ratings(
        held_out.probing, held_out.examples, options, held_out.origin, has_pairs=bool(on_pairs)
    )
    return [on_ratings, *on_pairs]


def _on_thumbs(held_out: HeldOut) -> list[RewardEvaluation]:
    return [evaluate_thumbs(held_out.probing, held_out.examples, held_out.options, held_out.origin)]


def _on_attributes(held_out: HeldOut) -> list[RewardEvaluation]:
    by_attribute, pairs = evaluate_attributes(held_out.reward, held_out.examples, held_out.options, held_out.world)
    return [by_attribute, *_on_pairs(replace(held_out, examples=pairs))]


def _ratings_rank(examples: Sequence[Example], _: TrainRmOptions) -> bool:
    return bool(ranked(grouped_by_prompt(examples)))


def _attributes_rank(examples: Sequence[Example], options: TrainRmOptions) -> bool:
    return bool(ranked_by_weights(joined_by_prompt(examples), options.weights_by_attribute))


OBJECTIVES = {
    "bradley_terry": Objective("pairs", BradleyTerryTask, _on_pairs),
    "regression": Objective("ratings", RegressionTask, _on_ratings, _ratings_rank),
    "binary": Objective("thumbs", ThumbsTask, _on_thumbs),
    "attributes": Objective("attributes", AttributeTask, _on_attributes, _attributes_rank),
}


def objective_of(options: TrainRmOptions) -> Objective:
    """The one that --attributes or --loss-type asks for."""
    return OBJECTIVES["attributes" if options.attributes else options.loss_type]
