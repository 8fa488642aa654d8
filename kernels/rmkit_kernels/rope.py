"""Rotary embeddings at explicit positions, which restart for each response of a tree."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from rmkit_kernels.backend import Kernel, Operation, tl, triton


def rotation(positions: Tensor, frequencies: Tensor, scale: float = 1.0) -> tuple[Tensor, Tensor]:
    """The fp32 cosines and sines [tokens, head_dim / 2] that every layer shares."""
    angles = positions[:, None].float() * frequencies.float()
    return angles.cos() * scale, angles.sin() * scale


def rope_reference(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Rotate queries and keys [tokens, heads, head_dim], pairing each head's first half with its second."""
    cos, sin = cos[:, None], sin[:, None]

    def turn(x: Tensor) -> Tensor:
        first, second = x.float().chunk(2, -1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(x.dtype)

    return turn(q), turn(k)


@triton.jit
def _turn(X, Y, cos, sin, HEADS: tl.constexpr, HALF: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    head, column = tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK)[None, :]
    inside = (head < HEADS) & (column < HALF)
    at = head * 2 * HALF + column
    first = tl.load(X + at, mask=inside).to(tl.float32)
    second = tl.load(X + at + HALF, mask=inside).to(tl.float32)
    tl.store(Y + at, first * cos - second * sin, mask=inside)
    tl.store(Y + at + HALF, second * cos + first * sin, mask=inside)


@triton.jit
def _rotate(
    Q, K, COS, SIN, Q_OUT, K_OUT, q_stride, k_stride,
    SIGN: tl.constexpr, Q_HEADS: tl.constexpr, K_HEADS: tl.constexpr, HALF: tl.constexpr,
    Q_ROWS: tl.constexpr, K_ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, BLOCK)[None, :]
    cos = tl.load(COS + token * HALF + column, mask=column < HALF)
    sin = tl.load(SIN + token * HALF + column, mask=column < HALF) * SIGN
    _turn(Q + token * q_stride, Q_OUT + token * Q_HEADS * 2 * HALF, cos, sin, Q_HEADS, HALF, Q_ROWS, BLOCK)
    _turn(K + token * k_stride, K_OUT + token * K_HEADS * 2 * HALF, cos, sin, K_HEADS, HALF, K_ROWS, BLOCK)


def dense_heads(x: Tensor) -> Tensor:
    """Kernels take any stride between tokens, so slices of a joined projection need no copy."""
    return x if x.stride(2) == 1 and x.stride(1) == x.shape[2] else x.contiguous()


def _launch(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, sign: int) -> tuple[Tensor, Tensor]:
    q, k = dense_heads(q), dense_heads(k)
    q_out, k_out = q.new_empty(q.shape), k.new_empty(k.shape)
    sizes = (q.shape[1], k.shape[1], q.shape[2] // 2)
    blocks = (1 << (size - 1).bit_length() for size in sizes)
    _rotate[(len(q),)](q, k, cos, sin, q_out, k_out, q.stride(0), k.stride(0), sign, *sizes, *blocks, num_warps=2)
    return q_out, k_out


class _Rope(Operation):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(cos, sin)
        return _launch(q, k, cos, sin, 1)

    @staticmethod
    def backward(ctx: Any, dq: Tensor, dk: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        return *_launch(dq, dk, cos, sin, -1), None, None


def _rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    return _Rope.run(q, k, cos, sin)


rope = Kernel(_rope, rope_reference)
