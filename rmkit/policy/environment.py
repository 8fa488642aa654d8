"""A policy that plays episodes, many at once, with the tools and environments that answer it."""

from __future__ import annotations

import gc
import itertools
import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from functools import cached_property, partial
from typing import Any

from rmkit.console import Advance, log
from rmkit.data.example import Example
from rmkit.data.tokenize.contexts import Contexts
from rmkit.data.tree import Ids
from rmkit.errors import InputError
from rmkit.models.pretrained import Pretrained
from rmkit.options.sampling import Generation, Stopping
from rmkit.options.tools import Tooling
from rmkit.policy.base import Completion, Policy, Sampler
from rmkit.policy.dialogue import Conversing, Dialogue, StartOver, converse_in_rounds
from rmkit.policy.episode import ChatTurns, Kept, NeedsMainThread, Play, TokenTurns, Turns
from rmkit.policy.sampling import Sampling
from rmkit.policy.tools import (
    Environments,
    ProcessState,
)
from rmkit.results.lineage import Lineage

LOGGED_CAUSES = 5


class EnvironmentPolicy(Policy):
    """Another policy, with tools and environments to answer it. Each of its completions is a whole episode."""

    def __init__(self, policy: Policy, environments: Environments, options: Tooling, requests: int = 1) -> None:
        """A policy that takes messages is asked up to `requests` times at once."""
        self.policy = policy
        self._environments = environments
        self._options = options
        self._slots = threading.Semaphore(requests)
        self._causes: set[str] = set()  # of failed episodes
        self._kept: dict[str, list[Kept]] = {}  # by environment
        self._earlier: list[weakref.ref[Any]] = []  # the instances of the last call

    def complete(
        self,
        prompts: Sequence[Example],
        sampling: Sampling,
        seed: object = 0,
        count: int = 1,
        *,
        advance: Advance | None = None,
        encoded: Sequence[Ids] | None = None,
    ) -> list[list[Completion]]:
        """`sampling.max_new_tokens` bounds all turns and replies together. `encoded` is not used."""
        self._collect_garbage()
        groups: list[list[Completion]] = []
        while batch := prompts[len(groups) : len(groups) + self.prompts_at_once(count)]:
            try:
                groups += self._play(batch, sampling, seed, count)
            except NeedsMainThread as cause:
                log.warning(f"The tools need the main thread, so they run there, one at a time: {cause}")
                self._options = self._options.model_copy(update={"tool_threads": False})
                self._kept.clear()
                continue
            except StartOver:
                continue
            if advance:
                advance(len(batch))
        for episode in (answer.episode for group in groups for answer in group if answer.episode):
            with suppress(TypeError):  # None, or a class with __slots__
                self._earlier.append(weakref.ref(episode.instance))
        return groups

    def prompts_at_once(self, count: int) -> int:
        """How many prompts it plays together, with `count` episodes each."""
        return max(self._options.max_concurrent_episodes // count, 1)

    def _collect_garbage(self) -> None:
        """An instance in a cycle, as after a tool's exception, would hold its sandbox for any number of batches."""
        if not self._options.reuse_environments and any(instance() is not None for instance in self._earlier):
            gc.collect()
        self._earlier.clear()

    def played_by(self, policy: Policy, replies: int) -> EnvironmentPolicy:
        """Another policy in the same environments, which reply to it at most so often."""
        options = self._options.model_copy(update={"max_tool_calling_iterations": replies})
        other = EnvironmentPolicy(policy, self._environments, options)
        other._kept, other._earlier = self._kept, self._earlier
        return other

    def tools_of(self, example: Example) -> list[Any]:
        """The schemas that its episodes get."""
        return self._environments.of(example).schemas

    def _play(self, prompts: Sequence[Example], sampling: Sampling, seed: object, count: int) -> list[list[Completion]]:
        model = self.policy.sampler
        plays = []
        for example, number in itertools.product(prompts, range(count)):
            if example.begun:
                raise InputError(f"{example.where}: an episode's prompt cannot end in an assistant's turn. Remove it.")
            key = [seed, example.example_id, number]
            if model is None:
                open_turns: Callable[..., Turns] = partial(ChatTurns, self.policy, self._slots, sampling, key=key)
            else:
                open_turns = partial(TokenTurns, model, self._contexts, sampling, key=key)
            plays.append(Play(self._environments, self._options, example, open_turns, self._kept))

        process = ProcessState.now()
        with self._environments.importable(), ExitStack() as unfinished:
            dialogue = Dialogue([unfinished.enter_context(closing(play.script())) for play in plays], count)
            try:
                self._converse(dialogue, sampling)
            except (NeedsMainThread, StartOver):
                dialogue.drain()
                process.restore()
                for play in plays:
                    play.give_up()
                raise
        for play in plays:
            cause = play.completion.error.partition(":")[0]
            if cause and cause not in self._causes and len(self._causes) < LOGGED_CAUSES:
                self._causes.add(cause)
                log.warning(f"An episode failed, and gets no score: {play.completion.error}")
        return [[play.completion for play in plays[first : first + count]] for first in range(0, len(plays), count)]

    def _converse(self, dialogue: Dialogue, sampling: Sampling) -> None:
        model = self.policy.sampler
        if model is None:
            dialogue.settle()
        elif isinstance(model.generator, Conversing):
            model.generator.converse(dialogue, sampling)
        else:
            converse_in_rounds(model.generator, dialogue, sampling, model.encoder.max_length + sampling.max_new_tokens)

    @cached_property
    def _contexts(self) -> Contexts:
        assert self.policy.sampler is not None
        return Contexts(self.policy.sampler.encoder)

    @property
    def files(self) -> Pretrained | None:
        return self.policy.files

    @property
    def sampler(self) -> Sampler | None:
        return self.policy.sampler

    @property
    def lineage(self) -> Lineage:
        return self.policy.lineage

    def expect(self, examples: Sequence[Example]) -> None:
        self.policy.expect(list(map(self._environments.as_asked, examples)))

    def accepted(self, examples: Sequence[Example], count: int = 1) -> list[Example]:
        return self.policy.accepted(list(map(self._environments.as_asked, examples)), count)

    def sampling(self, generation: Generation, stopping: Stopping) -> Sampling:
        return self.policy.sampling(generation, stopping)

    def is_templated(self, example: Example) -> bool:
        return True

    def fingerprints(self) -> dict[str, str]:
        return self.policy.fingerprints()

    def release(self) -> None:
        self._kept.clear()
        self._collect_garbage()
        self.policy.release()
