"""Record where the routers of a mixture of experts send the tokens of a forward, on any engine."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rmkit.data.tree import Tree


class Routing:
    """Before each forward that is to count, the engine says how often each of its tokens does."""

    def __init__(self) -> None:
        self._repeats: Tensor | None = None
        self._records: list[tuple[Tensor, Tensor]] = []  # of each router: logits [tokens, experts], and repeats

    def count_padded(self, attention_mask: Tensor) -> None:
        """The next forward is a padded batch."""
        self._repeats = attention_mask.flatten().float()

    def count_row(self, trees: Sequence[Tree], ids: Tensor) -> None:
        """The next forward is a row of these trees. A prompt counts once for each response, as in a padded batch."""
        parts = [(len(tree.trunk), len(tree.branches), tree.size - len(tree.trunk)) for tree in trees]
        repeats = np.concatenate([np.repeat([count, 1], [trunk, branches]) for trunk, count, branches in parts])
        self._repeats = F.pad(torch.from_numpy(repeats).to(ids.device).float(), (0, len(ids) - len(repeats)))

    def skip(self) -> None:
        """The next forward does not count."""
        self._repeats = None

    @contextmanager
    def recording(self, routers: Mapping[nn.Module, int]) -> Iterator[None]:
        """`routers` says which output of each holds its logits. End the block before the backward pass."""
        with ExitStack() as stack:
            for router, index in routers.items():
                stack.enter_context(router.register_forward_hook(partial(self._record, index)))
            yield

    def _record(self, index: int, router: nn.Module, inputs: object, output: Tensor | tuple[Tensor, ...]) -> None:
        """It computes nothing, because a checkpointed layer must do the same when it runs again without the hook."""
        if self._repeats is not None:
            self._records.append((output[index] if isinstance(output, tuple) else output, self._repeats))

    def totals(self, top_k: int) -> tuple[Tensor, Tensor]:
        """For each expert, over all tokens and layers: how often it was chosen, and the sum of its probabilities."""
        choices, probabilities = [], []
        for logits, repeats in self._records:
            of_tokens = logits.flatten(0, -2).float().softmax(dim=1)
            is_chosen = torch.zeros_like(of_tokens).scatter_(1, of_tokens.topk(top_k).indices, 1.0)
            choices.append((is_chosen * repeats[:, None]).sum(dim=0))
            probabilities.append((of_tokens * repeats[:, None]).sum(dim=0))
        return torch.stack(choices).sum(dim=0), torch.stack(probabilities).sum(dim=0)
