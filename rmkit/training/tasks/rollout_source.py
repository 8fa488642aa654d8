"""Gives an online task each step's rollouts: new ones, or on a further pass those of the first."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rmkit.data.tokenize.corpus import Corpus
from rmkit.distributed.processes import World
from rmkit.training.dynamic_sampling import DynamicSampling
from rmkit.training.group_metrics import SAMPLED_TOKENS
from rmkit.training.plan import Plan, Position
from rmkit.training.replay import Replay, gather_in_order
from rmkit.training.rollout_log import RolloutLog, RolloutRecord
from rmkit.training.rollouts import Prompt, RolloutCollector, RolloutGroup, Stopwatch
from rmkit.training.tasks.base import Row


@dataclass(frozen=True)
class RolloutState:
    """What a checkpoint holds of the rollouts."""

    record: RolloutRecord
    replay: Replay

    def as_json(self) -> dict[str, Any]:
        """Its keys of the task's state."""
        return self.record.as_json() | {"replay": self.replay.as_json()}


def _prompts(rows: Sequence[Row]) -> list[Prompt]:
    return [(example, tree.trunk) for example, tree in rows]


def _tokens(group: RolloutGroup) -> int:
    return sum(len(answer.sample.ids) for answer in group.answers)


class RolloutSource:
    """Every process calls it, also one that has no rows."""

    def __init__(
        self, collector: RolloutCollector, corpus: Corpus, plan: Plan, world: World, *, ahead: bool = False
    ) -> None:
        """With `ahead`, a server samples the next batch while this one trains."""
        self._corpus = corpus
        self._ahead = ahead
        self.collector = collector
        self.plan = plan
        self.world = world
        self.log = RolloutLog(collector.reward, world)
        self._replay = Replay()

    def groups(
        self, position: Position, rows: Sequence[Row], dynamic: DynamicSampling | None = None
    ) -> tuple[Sequence[RolloutGroup], Mapping[str, float]]:
        """One group for each of this process's rows, or in a tied one's place, and the seconds that each phase took."""
        stopwatch = Stopwatch({"generate": 0.0, "reward": 0.0})
        if position.iteration:
            groups = self._replay.share(self.world)
            if self.is_last_pass(position):
                self._replay = Replay()  # no checkpoint needs it any more
            return groups, stopwatch.seconds

        with stopwatch.phase("generate"):
            self.collector.publish_weights()
            if self._ahead:
                self._start_ahead(position.step)  # after the first batch, this one is under way already
                self._start_ahead(position.step + self.plan.iterations)
        groups = self.collector.collect_rollouts(_prompts(rows), self.plan.progress(position.step - 1), stopwatch)
        self.log.add(position.step, groups)
        if dynamic:
            groups = self._refill(position.step, groups, dynamic, stopwatch)
        if not self.is_last_pass(position):
            self._replay = Replay.gather(groups, self.world)
        return groups, stopwatch.seconds

    def _refill(
        self, step: int, groups: Sequence[RolloutGroup], dynamic: DynamicSampling, stopwatch: Stopwatch
    ) -> Sequence[RolloutGroup]:
        """The log goes on describing the step's own prompts: the groups that are kept are no fair sample."""

        def collect(rows: NDArray[np.int64]) -> list[RolloutGroup]:
            prompts = _prompts([self._corpus[row] for row in rows])
            return self.collector.collect_rollouts(prompts, self.plan.progress(step - 1), stopwatch)

        planned = gather_in_order(groups, self.world)
        refilled = dynamic.refill(planned, self.plan.spare_rows(step), collect, self.world)
        metrics = {
            **self.log.record.metrics,
            **dynamic.describe(planned),
            "spare_prompts": len(refilled.spare_groups),
            SAMPLED_TOKENS: sum(map(_tokens, [*planned, *refilled.spare_groups])),
        }
        self.log.record = replace(self.log.record, metrics=metrics)
        return refilled.groups[self.world.rank :: self.world.size]

    def _start_ahead(self, step: int) -> None:
        if step <= self.plan.steps:
            rows = [self._corpus[index] for index in self.plan.batch(step)[self.world.rank :: self.world.size]]
            self.collector.start_ahead(_prompts(rows), self.plan.progress(step - 1))

    def is_last_pass(self, position: Position) -> bool:
        """Whether the next step has a new batch."""
        return position.iteration == self.plan.iterations - 1

    def state(self) -> RolloutState:
        """What a resumed run needs."""
        return RolloutState(self.log.record, self._replay)

    def restore(self, stored: Mapping[str, Any]) -> None:
        """Take back a state."""
        self.log.restore(RolloutRecord.from_json(stored))
        self._replay = Replay.from_json(stored.get("replay", ()))
