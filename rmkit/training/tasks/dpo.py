"""DPO on given pairs (Rafailov et al. 2023)."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from rmkit.console import progress
from rmkit.data.seen_prompts import with_prompts
from rmkit.data.tokenize.corpus import Corpus
from rmkit.data.tree import Tree
from rmkit.distributed.processes import World
from rmkit.engine.base import Engine
from rmkit.evaluation.policy.evidence import FEWEST_PROMPTS
from rmkit.evaluation.reward.implicit import evaluate_implicit_reward
from rmkit.evaluation.reward.rows import ScoredExample, mark_seen_in_training
from rmkit.options.training import DpoOptions
from rmkit.results.findings.policy import SEEN_PROMPTS
from rmkit.results.result import Result
from rmkit.runtime import Model
from rmkit.training.listeners import Goal
from rmkit.training.losses import LossMix, Pairs
from rmkit.training.reference_cache import ReferenceCache, summed_logps
from rmkit.training.tasks.base import Batch, EvaluatedTask, Item, Outputs, Row
from rmkit.training.tasks.preference import PreferenceTask, pair_metrics

PRECOMPUTE_CHUNK = 4096  # rows


def _best_and_worst(tree: Tree) -> Tree:
    return tree.select([0, -1])


def _lengths(pair: Tree) -> list[int]:
    return [len(pair.targets(side)) for side in (0, 1)]


class DpoTask(PreferenceTask, EvaluatedTask):
    """Of a ranked list, the best response is paired with the worst."""

    goal = Goal("rewards/margins")

    def __init__(
        self, model: Model, reference: Engine, options: DpoOptions, losses: LossMix, world: World, held_out: Corpus
    ) -> None:
        super().__init__(model, reference, options, losses, world)
        self.held_out = held_out
        self._held_out_pairs = [_best_and_worst(tree) for _, tree in held_out]
        self._cache: ReferenceCache | None = None

    def precompute_reference(self, train: Corpus, cache: ReferenceCache) -> None:
        """Fill the cache for all rows, and use it from now on instead of the reference."""
        with progress("Reference log-probs", len(train) + len(self.held_out)) as advance:
            for corpus in (train, self.held_out):
                for start in range(0, len(corpus), PRECOMPUTE_CHUNK):
                    end = min(start + PRECOMPUTE_CHUNK, len(corpus))
                    pairs = [_best_and_worst(corpus[index][1]) for index in range(start, end)]
                    cache.fill(self.reference, pairs, self.world)
                    advance(len(pairs))
        self._cache = cache

    def prepare(self, rows: Sequence[Row]) -> Batch:
        items = []
        for example, tree in rows:
            pair = _best_and_worst(tree)
            constants: dict[str, ArrayLike] = {"lengths": _lengths(pair)}
            if self._cache:
                constants["reference"] = self._cache[pair]
            items.append(Item(example, pair, constants))
        return Batch(items)

    def outputs(self, items: Sequence[Item]) -> Outputs:
        if self._cache:
            policy = self.engine.logps([item.tree for item in items])
            return {"policy": policy.sum(dim=1).view(-1, 2)}
        policy, reference = self.token_logps(items)
        return {"policy": policy.sum(dim=2), "reference": reference.sum(dim=2)}

    def _score_held_out(self) -> Pairs:
        trees = self._held_out_pairs
        with self.engine.forward("reward"):
            policy = summed_logps(self.engine, trees, self.world)
        if self._cache:
            reference = [self._cache[tree] for tree in trees]
        else:
            with self.reference.forward("reference"):
                reference = summed_logps(self.reference, trees, self.world)
        columns = {"policy": policy, "reference": reference, "lengths": [_lengths(tree) for tree in trees]}
        return self.pairs({name: torch.tensor(np.array(rows), dtype=torch.float32) for name, rows in columns.items()})

    def evaluate(self) -> dict[str, float]:
        pairs = self._score_held_out()
        return {"loss": float(self.losses(pairs).mean()), **pair_metrics(pairs)}

    def final_evaluation(self, train: Corpus, trained_prompts: NDArray[np.uint64]) -> Result:
        """Measure the implicit reward on the held-out pairs, as a reward model would be measured.

        `trained_prompts` are the hashes of all that the policy has been trained on, also before this run.
        """
        pairs = self._score_held_out()
        implicit_rewards = (pairs.beta * pairs.log_ratios).tolist()
        rows = []
        for example, rewards in zip(self.held_out.examples(), implicit_rewards, strict=True):
            pair = replace(example, responses=[example.responses[0], example.responses[-1]], ranks=[0, 1])
            rows.append(ScoredExample.of(pair, rewards))
        chosen_fall = -float((pairs.log_ratios[:, 0] / pairs.lengths[:, 0]).mean())
        rows = mark_seen_in_training(rows, with_prompts(train.hashes, trained_prompts))
        evaluation = evaluate_implicit_reward(rows, chosen_fall)
        new_prompts = {row.cluster for row in rows if not (row.seen and row.seen.prompt)}
        if len(new_prompts) < min(FEWEST_PROMPTS, len({row.cluster for row in rows})):
            message = f"Of the evaluation's prompts, {len(new_prompts)} are new to the policy and its ancestors."
            evaluation = Result.merge(evaluation, Result(findings=[SEEN_PROMPTS(message)]))
        return Result.merge(evaluation, Result(metrics={"eval_loss": float(self.losses(pairs).mean())}))
