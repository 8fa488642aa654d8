"""Causal attention over a row of trees: each response sees its prompt and itself, and no key is copied.

Trees lie end to end as trunk, branch, branch. In that order the queries that see key j are one run, j <= i < until[j],
and the keys that query i sees are two: its trunk [root, fork) and its own branch [start, i].
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from rmkit_kernels.backend import Kernel, Operation, dot_precision, tl, triton
from rmkit_kernels.logprobs import soft_cap
from rmkit_kernels.rope import dense_heads

CPU_QUERIES = 192  # at a time, each run with only the keys up to its end: SDPA computes whatever a mask hides


@dataclass
class TreeLayout:
    """`table` is int32 [5, padded tokens]: position, until, root, fork and start, for each token."""

    sizes: list[int]
    table: Tensor
    _masks: dict[int, list[Tensor]] = field(default_factory=dict)

    @classmethod
    def of(cls, shapes: Sequence[tuple[int, Sequence[int]]], device: torch.device) -> TreeLayout:
        """Lay out trees given as (trunk length, branch lengths)."""
        runs, sizes, root = [], [], 0
        for trunk, branches in shapes:
            start, end = root + trunk, root + trunk + sum(branches)
            runs.append((trunk, root, end, root, root, root))
            for length in branches:
                runs.append((length, start - trunk, start + length, root, root + trunk, start))
                start += length
            sizes.append(end - root)
            root = end
        runs.append((-root % 16, root, 0, 0, 0, 0))  # keeps every row of the table aligned
        columns = torch.tensor(runs, dtype=torch.int32).numpy().T
        table = torch.from_numpy(columns[1:].repeat(columns[0], axis=1))
        table[0] = torch.arange(table.shape[1], dtype=torch.int32) - table[0]
        return cls(sizes, (table.pin_memory() if device.type == "cuda" else table).to(device, non_blocking=True))

    @property
    def positions(self) -> Tensor:
        return self.table[0, : sum(self.sizes)]

    def masks(self, window: int) -> list[Tensor]:
        """One boolean [queries, keys] mask a tree."""
        if window not in self._masks:
            self._masks[window], root = [], 0
            for size in self.sizes:
                position, until = self.table[:2, root : root + size]
                index = torch.arange(root, root + size, device=until.device)
                mask = (index[:, None] >= index) & (index[:, None] < until)
                self._masks[window].append(mask & (position[:, None] - position < window) if window else mask)
                root += size
        return self._masks[window]


def masked_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: float, softcap: float) -> Tensor:
    """Attention on [batch, heads, tokens, head_dim]; SDPA cannot soft-cap, so that case is spelled out."""
    if not softcap:
        return F.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=q.shape[1] != k.shape[1])
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = torch.tanh((q @ k.mT).float() * (scale / softcap)) * softcap
    return scores.masked_fill(~mask, -torch.inf).softmax(-1).to(v.dtype) @ v


def tree_attention_reference(
    q: Tensor, k: Tensor, v: Tensor, layout: TreeLayout, scale: float, window: int = 0, softcap: float = 0.0
) -> Tensor:
    """[tokens, heads, head_dim] in and out, a tree at a time. A window or softcap of 0 means none."""
    trees = zip(*(x.transpose(0, 1)[None].split(layout.sizes, 2) for x in (q, k, v)), layout.masks(window), strict=True)
    step, parts = CPU_QUERIES if q.is_cpu else len(q), []
    for queries, keys, values, mask in trees:
        end = 0
        for part in queries.split(step, 2):
            start, end = end, end + part.shape[2]
            mixed = masked_attention(part, keys[:, :, :end], values[:, :, :end], mask[start:end, :end], scale, softcap)
            parts.append(mixed[0].transpose(0, 1))
    return torch.cat(parts)


@triton.jit
def load_rows(X, rows, stride, valid, DIM: tl.constexpr, BLOCK_D: tl.constexpr):
    column = tl.arange(0, BLOCK_D)[None, :]
    return tl.load(X + rows.to(tl.int64)[:, None] * stride + column, mask=valid[:, None] & (column < DIM), other=0.0)


@triton.jit
def store_rows(X, values, rows, stride, valid, DIM: tl.constexpr, BLOCK_D: tl.constexpr):
    column = tl.arange(0, BLOCK_D)[None, :]
    tl.store(X + rows.to(tl.int64)[:, None] * stride + column, values, mask=valid[:, None] & (column < DIM))


@triton.jit
def in_bits(products, scale, CAP: tl.constexpr):
    """Scores as base-2 logarithms, since that is the exponential which the hardware has."""
    if CAP > 0:
        return soft_cap(products * scale, CAP) * 1.4426950408889634
    return products * (scale * 1.4426950408889634)


@triton.jit
def _through_cap(dscores, scores, CAP: tl.constexpr):
    if CAP > 0:
        squashed = scores * (0.6931471805599453 / CAP)
        dscores *= 1 - squashed * squashed
    return dscores


@triton.jit
def softmax_step(scores, v, peak, mass, total, PRECISION: tl.constexpr):
    """Fold one block of keys into a running softmax. Scores are in bits, and -inf where a key is not seen."""
    higher = tl.maximum(peak, tl.max(scores, 1))
    weights, decay = tl.exp2(scores - higher[:, None]), tl.exp2(peak - higher)
    total = tl.dot(weights.to(v.dtype), v, total * decay[:, None], input_precision=PRECISION)
    return higher, mass * decay + tl.sum(weights, 1), total


@triton.jit
def _sees(TABLE, queries, keys, key_valid, tokens, WINDOW: tl.constexpr):
    """`queries` and `keys` broadcast against each other, in either orientation."""
    padded = tl.cdiv(tokens, 16) * 16
    seen = (queries >= keys) & (queries < tl.load(TABLE + padded + keys, mask=key_valid, other=0))
    if WINDOW > 0:
        here = tl.load(TABLE + queries, mask=queries < tokens, other=0)
        seen &= here - tl.load(TABLE + keys, mask=key_valid, other=0) < WINDOW
    return seen


@triton.jit(do_not_specialize=["tokens"])
def _query_pass(
    Q, K, V, OUT, LSE, DOUT, DQ, DELTA, TABLE, tokens, q_stride, k_stride, v_stride, scale,
    HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, WINDOW: tl.constexpr, CAP: tl.constexpr,
    PRECISION: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_Q: tl.constexpr, BLOCK_K: tl.constexpr,
    PACK: tl.constexpr, BACKWARD: tl.constexpr,
):  # fmt: skip
    """One block of queries, in PACK heads that share their keys: the output, or in backward the queries' gradient."""
    first = tl.program_id(0) // (HEADS // PACK) * (BLOCK_Q // PACK)
    first_head, lane = tl.program_id(0) % (HEADS // PACK) * PACK, tl.arange(0, BLOCK_Q)
    queries, head = first + lane // PACK, first_head + lane % PACK
    valid, end = queries < tokens, tl.minimum(first + BLOCK_Q // PACK, tokens)
    padded = tl.cdiv(tokens, 16) * 16
    # Later queries of the block see nothing that lies outside the first one's two runs and the block itself.
    root = tl.load(TABLE + 2 * padded + first)
    fork = tl.load(TABLE + 3 * padded + first)
    start = tl.load(TABLE + 4 * padded + first)
    shared = fork - root
    visible = shared + end - start
    clear = 0  # the leading keys that all of the block's queries see, which need no mask
    if WINDOW == 0:
        clear = tl.where(tl.load(TABLE + padded + root) >= end, shared, 0)
        clear = tl.where(tl.load(TABLE + padded + first) >= end, shared + first - start, clear) // BLOCK_K * BLOCK_K
    statistic, columns = head.to(tl.int64) * padded + queries, head[:, None] * DIM
    K += first_head // GROUP * DIM
    V += first_head // GROUP * DIM

    q = load_rows(Q + columns, queries, q_stride, valid, DIM, BLOCK_D)
    peak, mass = tl.full([BLOCK_Q], -1e30, tl.float32), tl.zeros([BLOCK_Q], tl.float32)
    total = tl.zeros([BLOCK_Q, BLOCK_D], tl.float32)
    if BACKWARD:
        dout = load_rows(DOUT + columns, queries, HEADS * DIM, valid, DIM, BLOCK_D)
        out = load_rows(OUT + columns, queries, HEADS * DIM, valid, DIM, BLOCK_D)
        delta = tl.sum(dout.to(tl.float32) * out.to(tl.float32), 1)
        tl.store(DELTA + statistic, delta, mask=valid)
        lse = tl.load(LSE + statistic, mask=valid, other=0.0)
    for masked in tl.static_range(WINDOW > 0, 2):
        for offset in range(clear if masked else 0, visible if masked else clear, BLOCK_K):
            rank = offset + tl.arange(0, BLOCK_K)
            keys, key_valid = tl.where(rank < shared, root + rank, start + rank - shared), rank < visible
            k = load_rows(K, keys, k_stride, key_valid, DIM, BLOCK_D)
            v = load_rows(V, keys, v_stride, key_valid, DIM, BLOCK_D)
            scores = in_bits(tl.dot(q, tl.trans(k), input_precision=PRECISION), scale, CAP)
            seen = scores
            if masked:
                sees = _sees(TABLE, queries[:, None], keys[None, :], key_valid[None, :], tokens, WINDOW)
                seen = tl.where(sees, scores, float("-inf"))
            if BACKWARD:
                dweights = tl.dot(dout, tl.trans(v), input_precision=PRECISION)
                dscores = _through_cap(tl.exp2(seen - lse[:, None]) * (dweights - delta[:, None]), scores, CAP)
                total = tl.dot(dscores.to(k.dtype), k, total, input_precision=PRECISION)
            else:
                peak, mass, total = softmax_step(seen, v, peak, mass, total, PRECISION)
    if BACKWARD:
        store_rows(DQ + columns, total * scale, queries, HEADS * DIM, valid, DIM, BLOCK_D)
    else:
        mass = tl.where(valid, mass, 1.0)
        store_rows(OUT + columns, total * (1 / mass)[:, None], queries, HEADS * DIM, valid, DIM, BLOCK_D)
        tl.store(LSE + statistic, peak + tl.log2(mass), mask=valid)


@triton.jit(do_not_specialize=["tokens"])
def _key_pass(
    Q, K, V, LSE, DOUT, DK, DV, DELTA, TABLE, tokens, q_stride, k_stride, v_stride, scale,
    HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, WINDOW: tl.constexpr, CAP: tl.constexpr,
    PRECISION: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_Q: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """The gradients of one block of keys and values, summed over their group's heads without atomics."""
    KV_HEADS: tl.constexpr = HEADS // GROUP
    first, kv_head = tl.program_id(0) // KV_HEADS * BLOCK_K, tl.program_id(0) % KV_HEADS
    keys = first + tl.arange(0, BLOCK_K)
    key_valid = keys < tokens
    padded = tl.cdiv(tokens, 16) * 16
    blocks = tl.cdiv(tl.max(tl.load(TABLE + padded + keys, mask=key_valid, other=0)) - first, BLOCK_Q)
    k = load_rows(K + kv_head * DIM, keys, k_stride, key_valid, DIM, BLOCK_D)
    v = load_rows(V + kv_head * DIM, keys, v_stride, key_valid, DIM, BLOCK_D)
    dk, dv = tl.zeros([BLOCK_K, BLOCK_D], tl.float32), tl.zeros([BLOCK_K, BLOCK_D], tl.float32)
    for step in range(blocks * GROUP):
        head = kv_head * GROUP + step % GROUP
        queries = first + step // GROUP * BLOCK_Q + tl.arange(0, BLOCK_Q)
        valid = queries < tokens
        statistic = head.to(tl.int64) * padded + queries
        q = load_rows(Q + head * DIM, queries, q_stride, valid, DIM, BLOCK_D)
        dout = load_rows(DOUT + head * DIM, queries, HEADS * DIM, valid, DIM, BLOCK_D)
        scores = in_bits(tl.dot(k, tl.trans(q), input_precision=PRECISION), scale, CAP)
        seen = _sees(TABLE, queries[None, :], keys[:, None], key_valid[:, None], tokens, WINDOW)
        weights = tl.where(seen, tl.exp2(scores - tl.load(LSE + statistic, mask=valid, other=0.0)[None, :]), 0.0)
        dv = tl.dot(weights.to(v.dtype), dout, dv, input_precision=PRECISION)
        delta = tl.load(DELTA + statistic, mask=valid, other=0.0)
        dscores = weights * (tl.dot(v, tl.trans(dout), input_precision=PRECISION) - delta[None, :])
        dk = tl.dot(_through_cap(dscores, scores, CAP).to(q.dtype), q, dk, input_precision=PRECISION)
    store_rows(DK + kv_head * DIM, dk * scale, keys, KV_HEADS * DIM, key_valid, DIM, BLOCK_D)
    store_rows(DV + kv_head * DIM, dv, keys, KV_HEADS * DIM, key_valid, DIM, BLOCK_D)


def tiles(dim: int, itemsize: int) -> tuple[int, int, int]:
    """BLOCK_D, BLOCK_Q and BLOCK_K, whose shared memory fits the 99 KiB of consumer cards."""
    block_d = max(1 << (dim - 1).bit_length(), 16)
    block = min(max(16384 // (block_d * itemsize), 16), 64 if itemsize == 2 else 32)
    return block_d, block, block


class _TreeAttention(Operation):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, table: Tensor, scale: float, window: int, softcap: float
    ) -> Tensor:
        tokens, heads, dim = q.shape
        tile, pack = tiles(dim, q.element_size()), math.gcd(heads // k.shape[1], 4)
        ctx.common = (table, tokens, q.stride(0), k.stride(0), v.stride(0), scale)
        ctx.common += (heads, heads // k.shape[1], dim, window, softcap, dot_precision(q.dtype), *tile)
        ctx.grid, ctx.tile, ctx.pack = (-(-tokens * pack // tile[1]) * heads // pack,), tile, pack
        out, lse = q.new_empty(q.shape), q.new_empty(heads, table.shape[1], dtype=torch.float32)
        _query_pass[ctx.grid](q, k, v, out, lse, None, None, None, *ctx.common, pack, False, num_stages=1)
        ctx.save_for_backward(q, k, v, out, lse)
        return out

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, lse = ctx.saved_tensors
        dout, delta = dout.contiguous(), torch.empty_like(lse)
        dq, dk, dv = (x.new_empty(x.shape) for x in (q, k, v))
        _query_pass[ctx.grid](q, k, v, out, lse, dout, dq, delta, *ctx.common, ctx.pack, True, num_stages=1)
        grid = (-(-len(k) // ctx.tile[2]) * k.shape[1],)
        _key_pass[grid](q, k, v, lse, dout, dk, dv, delta, *ctx.common, num_stages=3 if ctx.tile[0] <= 64 else 2)
        return dq, dk, dv, None, None, None, None


def _tree_attention(
    q: Tensor, k: Tensor, v: Tensor, layout: TreeLayout, scale: float, window: int = 0, softcap: float = 0.0
) -> Tensor:
    return _TreeAttention.run(dense_heads(q), dense_heads(k), dense_heads(v), layout.table, scale, window, softcap)


tree_attention = Kernel(_tree_attention, tree_attention_reference, tensor_cores=True)
