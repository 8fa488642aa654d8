"""DAPO's dynamic sampling (Yu et al. 2025): a tied group teaches nothing, so a fresh prompt's group takes its place."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rmkit.distributed.processes import World
from rmkit.options.online import GrpoOptions
from rmkit.training.advantages import Table, clipped, tied_groups
from rmkit.training.group_metrics import reward_metrics
from rmkit.training.replay import gather_in_order
from rmkit.training.rollouts import RolloutGroup

Collect = Callable[[NDArray[np.int64]], list[RolloutGroup]]  # samples and scores these rows of the training data


class Refilled(NamedTuple):
    """A batch whose tied groups have been replaced."""

    groups: Sequence[RolloutGroup]  # of all processes
    spare_groups: Sequence[RolloutGroup]  # all that were sampled to that end, by any process


@dataclass(frozen=True)
class DynamicSampling:
    """Replaces the groups in which no answer would have an advantage."""

    options: GrpoOptions

    def describe(self, planned: Sequence[RolloutGroup]) -> dict[str, float]:
        """The metrics of a batch's rewards, before any group is replaced."""
        return reward_metrics(_rewards(planned), self.options.min_reward_gap)

    def refill(
        self, planned: Sequence[RolloutGroup], spare_rows: NDArray[np.int64], collect: Collect, world: World
    ) -> Refilled:
        """Try `spare_rows` in order until no group is tied. One that finds no replacement stays. A collective."""
        groups = list(planned)
        places = list(np.flatnonzero(self._tied(groups)))
        spare_rows = spare_rows[: self.options.dynamic_sampling_batches * len(groups)]
        spare_groups: list[RolloutGroup] = []
        useful = len(groups) - len(places)
        while places and len(spare_groups) < len(spare_rows):
            # Each round waits for its longest answer, so it takes as many prompts as should be enough.
            useful_share = max(useful, 1) / (len(groups) + len(spare_groups))
            rows = spare_rows[len(spare_groups) :][: math.ceil(len(places) / useful_share)]
            fresh = gather_in_order(collect(rows[world.rank :: world.size]), world)
            spare_groups += fresh
            untied = [group for group, is_tied in zip(fresh, self._tied(fresh), strict=True) if not is_tied]
            useful += len(untied)
            for group in untied[: len(places)]:
                groups[places.pop(0)] = group
        return Refilled(groups, spare_groups)

    def _tied(self, groups: Sequence[RolloutGroup]) -> NDArray[np.bool_]:
        return tied_groups(clipped(_rewards(groups), self.options.reward_clip_range), self.options.min_reward_gap)


def _rewards(groups: Sequence[RolloutGroup]) -> Table:
    return np.array([group.rewards for group in groups], np.float64)
