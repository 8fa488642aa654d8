"""The gated delta rule (Yang et al. 2024) over a row of trees: every branch starts from its trunk's final state.

For each token, with a state S [key_dim, value_dim] per head:

    S = exp(log_decay) * S
    S = S + outer(k, beta * (v - k @ S))
    output = q @ S

Trunks and branches are cut into chunks, whose inner work is batched matrix products. Only the states are sequential,
and all chunks at the same depth of their trees take that step together.
"""

from __future__ import annotations

from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rmkit_kernels.backend import Operation
from rmkit_kernels.rms_norm import add_rms_norm
from rmkit_kernels.tree_layout import TreeLayout

CHUNK = 64
L2_NORM_EPS = 1e-6


class _Chunks(NamedTuple):
    """The row as chunks, ordered by depth. The last chunk of a trunk or branch has empty cells."""

    tokens: Tensor  # [chunks * CHUNK]: each cell's token, or any token for an empty cell
    filled: Tensor  # bool [chunks * CHUNK]
    cells: Tensor  # [tokens]: each token's cell
    counts: list[int]  # chunks at each depth
    parents: tuple[Tensor, ...]  # for each depth, the place of each chunk's predecessor in the depth before
    forks: list[tuple[int, int]]  # for each trunk, the number of its chunks and the place of the last


@lru_cache(maxsize=1)  # the layers of a forward share it
def _chunks(layout: TreeLayout) -> _Chunks:
    by_depth: list[list[tuple[int, int, int]]] = []  # (first token, end of its trunk or branch, parent)

    def add(start: int, length: int, depth: int, parent: int) -> tuple[int, int]:
        for first in range(start, start + length, CHUNK):
            if depth == len(by_depth):
                by_depth.append([])
            by_depth[depth].append((first, start + length, parent))
            parent = len(by_depth[depth]) - 1
            depth += 1
        return depth, parent

    start = 0
    forks = []
    for trunk, branches in layout.shapes:
        fork = add(start, trunk, depth=0, parent=0)
        forks.append(fork)
        start += trunk
        for length in branches:
            add(start, length, *fork)
            start += length

    firsts, ends, parents = torch.tensor([chunk for depth in by_depth for chunk in depth]).T
    tokens = firsts[:, None] + torch.arange(CHUNK)
    filled = (tokens < ends[:, None]).flatten()
    tokens = tokens.flatten() % start
    cells = torch.empty(start, dtype=torch.int64)
    cells[tokens[filled]] = filled.nonzero()[:, 0]
    counts = [len(depth) for depth in by_depth]
    upload = layout.upload
    return _Chunks(upload(tokens), upload(filled), upload(cells), counts, upload(parents).split(counts), forks)


class _ToChunks(Operation):
    """[tokens, heads, dim] to [chunks, heads, CHUNK, dim]. Empty cells reach no output, so backward is a gather too."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, chunks: _Chunks) -> Tensor:
        ctx.chunks = chunks
        return x.index_select(0, chunks.tokens).unflatten(0, (-1, CHUNK)).transpose(1, 2).contiguous()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad.transpose(1, 2).flatten(0, 1).index_select(0, ctx.chunks.cells), None


class _UnitLowerInverse(Operation):
    """The inverse of I + the strictly lower triangle of a matrix, computed in fp32 and returned in `dtype`."""

    @staticmethod
    def forward(ctx: Any, matrix: Tensor, dtype: torch.dtype) -> Tensor:
        identity = torch.eye(CHUNK, device=matrix.device).expand_as(matrix)
        inverse = torch.linalg.solve_triangular(matrix, identity, upper=False, unitriangular=True).to(dtype)
        ctx.save_for_backward(inverse)
        return inverse

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        (inverse,) = ctx.saved_tensors
        return -(inverse.mT @ grad @ inverse.mT).tril(-1).float(), None


def l2_normalised(x: Tensor, scale: float) -> Tensor:
    """Each head's vector, at the length `scale`."""
    dim = x.shape[-1]
    weight = torch.full([dim], scale * dim**-0.5, device=x.device)
    _, normalised = add_rms_norm(x, None, weight, L2_NORM_EPS / dim)
    return normalised


def _scan(
    values: Tensor, reads: Tensor, writes: Tensor, decays: Tensor, chunks: _Chunks, final_states: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The state at the start of each chunk, and the values that the chunk adds once that state is subtracted."""
    heads, _, key_dim = reads.shape[1:]
    state = values.new_zeros(1, heads, key_dim, values.shape[-1], dtype=torch.float32)
    states = []
    new_values = []
    by_depth = [tensor.split(chunks.counts) for tensor in (values, reads, writes, decays)]
    for parents, value, read, write, decay in zip(chunks.parents, *by_depth, strict=True):
        state = state.index_select(0, parents)
        states.append(state.to(values.dtype))
        new_values.append(value - read @ states[-1])
        state = torch.addcmul(write.mT @ new_values[-1], state, decay)
        if final_states is not None:
            for tree, (depth, place) in enumerate(chunks.forks):
                if depth == len(states):
                    final_states[tree] = state[place]
    return torch.cat(states), torch.cat(new_values)


def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    layout: TreeLayout,
    final_states: Tensor | None = None,
) -> Tensor:
    """q, k, v and the output are [tokens, heads, dim]; `log_decay` and `beta` are fp32 [tokens, value heads].

    q and k are first normalised to length one, and q is scaled by dim ** -0.5. Matrix products run in the inputs'
    precision; decays, the triangular inverse and the running state are fp32. The state at the end of each trunk is
    written into `final_states` [trees, value heads, key_dim, value_dim], if that is given.
    """
    dtype = v.dtype
    chunks = _chunks(layout)
    q = _ToChunks.run(l2_normalised(q, q.shape[-1] ** -0.5), chunks)
    k = _ToChunks.run(l2_normalised(k, 1.0), chunks)
    v = _ToChunks.run(v, chunks)
    if q.shape[1] != v.shape[1]:
        q, k = (x.repeat_interleave(v.shape[1] // x.shape[1], 1) for x in (q, k))
    # An empty cell neither writes nor decays.
    filled = chunks.filled.view(-1, 1, CHUNK, 1)
    beta = _ToChunks.run(beta[..., None], chunks) * filled
    log_decay = (_ToChunks.run(log_decay[..., None], chunks) * filled)[..., 0].cumsum(-1)[..., None]

    future = torch.ones(CHUNK, CHUNK, dtype=torch.bool, device=q.device).triu(1)
    decay_between = (log_decay - log_decay.mT).masked_fill(future, -torch.inf).exp()
    decay_from_start = log_decay.exp()
    decay_to_end = (log_decay[:, :, -1:] - log_decay).exp()

    # The chunk's writes depend on each other through a triangular system (the paper's WY representation).
    inverse = _UnitLowerInverse.run((k @ k.mT) * (decay_between * beta), dtype)
    values = (inverse * beta.mT.to(dtype)) @ v
    reads = (inverse * (beta * decay_from_start).mT.to(dtype)) @ k
    writes = k * decay_to_end.to(dtype)
    states, new_values = _scan(values, reads, writes, decay_from_start[:, :, -1:], chunks, final_states)

    within_chunk = ((q @ k.mT) * decay_between.to(dtype)) @ new_values
    output = torch.addcmul(within_chunk, q @ states, decay_from_start.to(dtype))
    return output.transpose(1, 2).flatten(0, 1).index_select(0, chunks.cells)
