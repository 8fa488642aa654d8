"""One unpadded row of tokens, as the packed and fused engines run it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rmkit.data.tree import Tree
from rmkit.engine.base import upload
from rmkit_kernels.tree_attention import Memo, tree_attention
from rmkit_kernels.tree_layout import TreeLayout, TreeShape


class Attend(Protocol):
    """A layer's attention. q, k, v and the output are [tokens, heads, head_dim]; a window or softcap of 0 is none."""

    def __call__(
        self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int, softcap: float
    ) -> Tensor: ...


class Recurrence(NamedTuple):
    """Where a hybrid's recurrent layers keep what they remember of each sample while it is decoded."""

    memory: Mapping[int, Sequence[Tensor]]  # by layer; each tensor is [slots, ...]
    slots: Tensor  # [samples]
    trees: Tensor | None = None  # in a prefill, the tree that each sample goes on from


@dataclass(frozen=True)
class Row:
    """The tokens of one forward, and how they attend to each other."""

    ids: Tensor
    positions: Tensor
    attend: Attend
    keep: Tensor | None = None  # the tokens whose final hidden states are wanted; None is all
    layout: TreeLayout | None = None  # None in a decoding step, where each token belongs to another sequence
    decoding: bool = False  # use the weights that `prepare_decoding` laid out
    recurrence: Recurrence | None = None


def row_of(
    trees: Sequence[Tree], keep: NDArray[np.intp] | None, device: torch.device, multiple: int = 1, causal: bool = True
) -> Row:
    """Lay trees end to end: trunk, branch, branch, next trunk.

    The row and `keep` are each filled up to a `multiple`, with tokens whose outputs mean nothing.
    """
    ids = np.concatenate([part for tree in trees for part in (tree.trunk, *tree.branches)])
    shapes = [TreeShape(len(tree.trunk), [len(branch) for branch in tree.branches]) for tree in trees]
    filler = -len(ids) % multiple
    if filler:
        ids = np.resize(ids, len(ids) + filler)
        shapes.append(TreeShape(filler, []))
    kept = None
    if keep is not None:
        kept = upload(np.concatenate([keep, np.arange(-len(keep) % multiple)]), device)
    layout = TreeLayout.of(shapes, device, causal)

    def attend(layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int, softcap: float) -> Tensor:
        return tree_attention(q, k, v, layout, scale, window, softcap)

    return Row(upload(ids, device).long(), layout.positions, attend, kept, layout)


def attending_once(row: Row) -> Row:
    """For activation checkpointing: a layer that is recomputed gets the attention outputs of its first run."""
    layout = row.layout
    assert layout is not None  # a decoding step has no backward
    memos: dict[int, Memo] = defaultdict(list)

    def attend(layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int, softcap: float) -> Tensor:
        return tree_attention(q, k, v, layout, scale, window, softcap, memos[layer])

    return replace(row, attend=attend)


def path_places(trees: Sequence[Tree]) -> list[NDArray[np.intp]]:
    """For each response, where the tokens of its path (trunk, then branch) lie in the row."""
    places = []
    start = 0
    for tree in trees:
        trunk = np.arange(start, start + len(tree.trunk))
        start += len(tree.trunk)
        for branch in tree.branches:
            places.append(np.concatenate([trunk, np.arange(start, start + len(branch))]))
            start += len(branch)
    return places
