"""Score episodes as their batch ends, so that an evaluation need not keep their environments alive."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from rmkit.console import progress
from rmkit.data.example import Example
from rmkit.distributed.processes import World
from rmkit.policy.base import ENVIRONMENTS, Completion, Policy, with_answers
from rmkit.policy.environment import EnvironmentPolicy
from rmkit.policy.sampling import Sampling
from rmkit.rewards.base import EarlyScores, Reward, TrainingProgress


def environment_readers(*rewards: Reward | None) -> list[Reward]:
    """The rewards, or members of their sums, that may look into an episode's instance."""
    readers = []
    for reward in filter(None, rewards):
        if reward.may_read(ENVIRONMENTS):
            readers += environment_readers(*reward.members) if reward.is_sum else [reward]
    return readers


@dataclass(frozen=True)
class EarlyScoring:
    """Answers to any number of prompts, with one batch of instances alive at a time.

    The `readers` score each batch as it ends, and recall that later: one that reads `trainer_state`, only at one of the
    `moments`. Other rewards need no instance, so a judge still gets both sides' answers together.
    """

    readers: Sequence[Reward]
    moments: Sequence[TrainingProgress | None] = (None,)

    def complete_all(
        self,
        policy: Policy,
        prompts: Sequence[Example],
        sampling: Sampling,
        seed: object,
        world: World,
        label: str,
        count: int = 1,
    ) -> list[list[Completion]]:
        """As `Policy.complete_all`."""
        if not isinstance(policy, EnvironmentPolicy):
            return policy.complete_all(prompts, sampling, seed, world, label, count)
        size = policy.prompts_at_once(count)

        def complete_share(share: Sequence[Example]) -> list[list[Completion]]:
            groups: list[list[Completion]] = []
            with progress(label, len(share)) as advance:
                for start in range(0, len(share), size):
                    batch = share[start : start + size]
                    groups += policy.complete(batch, sampling, seed, count, advance=advance)
                    self._free(batch, groups[start:])
            return groups

        return world.map(complete_share, prompts)

    def _free(self, examples: Sequence[Example], groups: Sequence[Sequence[Completion]]) -> None:
        episodes = [answer.episode for group in groups for answer in group if answer.episode]
        if not any(episode.environment for episode in episodes):
            return
        answered, ids = with_answers(examples, groups)
        calls = {reader.call_at(moment): moment for reader in self.readers for moment in self.moments}
        scores = {
            call: [score for row in call[0].score_answers(answered, ids, moment) for score in row]
            for call, moment in calls.items()
        }
        for index, episode in enumerate(episodes):
            by_call = {call: given[index] for call, given in scores.items()}
            episode.early_scores.extend(score.value for score in by_call.values())
            episode.hold(EarlyScores(by_call) if by_call else None)
