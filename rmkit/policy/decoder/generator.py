"""The built-in generator: continuous batching over a paged cache, on the fused or packed engine.

Generating and training never run at once, so each may have all the memory that is free.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import ClassVar

import torch
from transformers import PreTrainedConfig

from rmkit.console import Advance, log
from rmkit.data.tree import Ids
from rmkit.engine.base import Engine, Unsupported
from rmkit.engine.budget import activations_per_token
from rmkit.engine.tree_engine import TreeEngine
from rmkit.policy.decoder.schedule import Schedule
from rmkit.policy.decoder.step import Decoder
from rmkit.policy.decoder.turns import TurnSchedule
from rmkit.policy.dialogue import Dialogue
from rmkit.policy.sampling import Keys, Sample, Sampling

GPU_SHARE = 0.92  # of the free memory, for all that generating needs
CPU_SHARE = 0.5
SHARE_AFTER_FAILURE = 0.75  # of the share with which memory ran out
SMALL_SHARE = 0.25  # the most for logits, for a merged copy that crowds the cache, and for what is kept between calls
LOGIT_BYTES = 8  # for each row and token of the vocabulary, in a prefill and in the graphs' own pool
SORTED_LOGIT_BYTES = 64  # the same where top-p sorts them
KEPT_BITS = 5  # of the free memory, so that which rows run together rarely depends on what else is running


class BuiltinGenerator:
    """Decides what the decoder may take, and whether it keeps that until the next call."""

    name: ClassVar[str] = "builtin"

    def __init__(self, engine: Engine, max_cache_bytes: int | None = None) -> None:
        """By default, the cache may grow into the memory that is free at each call."""
        if not isinstance(engine, TreeEngine):
            raise Unsupported("it needs the fused or packed engine")
        self._engine = engine
        self._max_cache_bytes = max_cache_bytes
        self._share = GPU_SHARE if engine.hardware.is_gpu else CPU_SHARE
        self._merged: bool | None = None  # how the decoder holds the weights, or None if it does not

    @cached_property
    def decoder(self) -> Decoder:
        """The device's side of decoding."""
        return Decoder(self._engine)

    def generate(
        self, prompts: Sequence[Ids], keys: Keys, sampling: Sampling, advance: Advance | None = None
    ) -> list[list[Sample]]:
        """See `Generator.generate`."""
        if not len(prompts):
            return []
        with self._engine.forward("generate"):
            plan = partial(Schedule, self.decoder, prompts, keys, sampling)
            return self._engine.retrying(partial(self._attempt, plan, prompts, sampling, advance))

    def converse(self, dialogue: Dialogue, sampling: Sampling) -> None:
        """See `Conversing.converse`. It takes one round, unless a template rewrites the prompt itself."""

        def take_turns() -> None:
            while dialogue.settle():
                contexts = [request.context for request in dialogue.asked.values()]
                self._attempt(partial(TurnSchedule, self.decoder, dialogue, sampling), contexts, sampling)

        with self._engine.forward("generate"):
            self._engine.retrying(take_turns)

    def _attempt(
        self,
        plan: Callable[[int], Schedule],
        prompts: Sequence[Ids],
        sampling: Sampling,
        advance: Advance | None = None,
    ) -> list[list[Sample]]:
        """`plan` makes the schedule, from the most rows of a batch."""
        engine = self._engine
        tokens = max(engine.budget(training=False), max(map(len, prompts)) + sampling.max_new_tokens)
        for_prefill = prefill_bytes(engine.config, engine.activation_factor, tokens, engine.hardware.dtype)
        spare = rounded_down(engine.hardware.free_bytes() + self._held_bytes())
        sorts_logits = sampling.top_p < 1 and not sampling.top_k
        row_bytes = engine.vocabulary * (SORTED_LOGIT_BYTES if sorts_logits else LOGIT_BYTES)
        max_rows = min(self.decoder.max_rows, int(SMALL_SHARE * spare) // row_bytes)
        schedule = plan(max_rows)
        room = int(self._share * spare) - for_prefill - schedule.most_rows * row_bytes

        copy = engine.decoding_bytes(merged=True)
        merged = copy < SMALL_SHARE * spare or copy + schedule.most_bytes() <= room
        limits = schedule.page_limits(self._max_cache_bytes or max(room - engine.decoding_bytes(merged), 0))
        is_oversized = any(pool.size > limit for pool, limit in zip(self.decoder.pools.values(), limits, strict=True))
        if self._merged not in (None, merged) or is_oversized:
            self._release()
        if self._merged is None and copy + schedule.most_bytes() > SMALL_SHARE * spare:
            torch.cuda.empty_cache()  # a cache that lay between training's blocks would keep them from being reused
        log.debug("Decoding with %s pages of cache, and LoRA %s.", limits, "merged" if merged else "apart")

        try:
            self._merged = merged
            self.decoder.begin(merged)
            groups = schedule.run(limits, advance)
        except torch.OutOfMemoryError:
            self._share *= SHARE_AFTER_FAILURE
            self._release()
            raise
        if self._held_bytes() > SMALL_SHARE * spare:
            self._release()
        if engine.settings.sharded_over:  # the decoder holds the whole output layer
            self._merged = None
            del self.decoder
        return groups

    def _held_bytes(self) -> int:
        if self._merged is None:
            return 0
        return self.decoder.cache_bytes + self._engine.decoding_bytes(self._merged)

    def _release(self) -> None:
        self.decoder.release()
        self._merged = None
        torch.cuda.empty_cache()


def prefill_bytes(config: PreTrainedConfig, factor: float, tokens: float, dtype: torch.dtype) -> int:
    """What is kept free for one layer of a prefill."""
    per_token = activations_per_token(config, factor, checkpointing=False)
    return int(tokens * per_token / config.num_hidden_layers) * dtype.itemsize


def rounded_down(count: int) -> int:
    """To its first `KEPT_BITS` bits."""
    dropped = max(count.bit_length() - KEPT_BITS, 0)
    return count >> dropped << dropped
