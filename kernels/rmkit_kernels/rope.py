"""Rotary embeddings at explicit positions, which restart for each response of a tree."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from rmkit_kernels.backend import (
    Kernel,
    Operation,
    await_inputs,
    ceil_div,
    dense_tokens,
    early_launch,
    next_power_of_2,
    tl,
    triton,
)
from rmkit_kernels.rms_norm import add_rms_norm_reference

HEADS_PER_PROGRAM = 4  # of `norm_and_rope`, which serves few tokens


class Rotation(NamedTuple):
    """fp32 [tokens, rotary width / 2]. The rotary width may be less than a head's: the rest is not rotated."""

    cos: Tensor
    sin: Tensor


def rotation(positions: Tensor, frequencies: Tensor, scale: float = 1.0) -> Rotation:
    """The cosines and sines that the layers share."""
    angles = positions[:, None].float() * frequencies.float()
    return Rotation(angles.cos() * scale, angles.sin() * scale)


def rope_reference(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Rotate queries and keys [tokens, heads, head_dim], pairing the rotary part's first half with its second."""
    half = cos.shape[1]
    cos = cos[:, None]
    sin = sin[:, None]

    def rotate(x: Tensor) -> Tensor:
        first, second, rest = x.float().split([half, half, x.shape[2] - 2 * half], -1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], -1).to(x.dtype)

    return rotate(q), rotate(k)


@triton.jit
def _rotate(
    X, Y, cos, sin, HEADS: tl.constexpr, DIM: tl.constexpr, HALF: tl.constexpr,
    BLOCK_HEADS: tl.constexpr, BLOCK_HALF: tl.constexpr,
):  # fmt: skip
    head = tl.arange(0, BLOCK_HEADS)[:, None]
    column = tl.arange(0, BLOCK_HALF)[None, :]
    inside = (head < HEADS) & (column < HALF)
    cell = head * DIM + column
    first = tl.load(X + cell, mask=inside).to(tl.float32)
    second = tl.load(X + cell + HALF, mask=inside).to(tl.float32)
    tl.store(Y + cell, first * cos - second * sin, mask=inside)
    tl.store(Y + cell + HALF, second * cos + first * sin, mask=inside)
    for start in tl.static_range(2 * HALF, DIM, BLOCK_HALF):
        unrotated = (head < HEADS) & (start + column < DIM)
        tl.store(Y + cell + start, tl.load(X + cell + start, mask=unrotated), mask=unrotated)


@triton.jit
def _rope_kernel(
    Q, K, COS, SIN, Q_OUT, K_OUT, q_stride, k_stride, SIGN: tl.constexpr, DIM: tl.constexpr,
    Q_HEADS: tl.constexpr, K_HEADS: tl.constexpr, HALF: tl.constexpr,
    BLOCK_Q: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_HALF: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    await_inputs(EARLY)
    token = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, BLOCK_HALF)[None, :]
    cos = tl.load(COS + token * HALF + column, mask=column < HALF)
    sin = tl.load(SIN + token * HALF + column, mask=column < HALF) * SIGN
    _rotate(Q + token * q_stride, Q_OUT + token * Q_HEADS * DIM, cos, sin, Q_HEADS, DIM, HALF, BLOCK_Q, BLOCK_HALF)
    _rotate(K + token * k_stride, K_OUT + token * K_HEADS * DIM, cos, sin, K_HEADS, DIM, HALF, BLOCK_K, BLOCK_HALF)


def _launch(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, sign: int) -> tuple[Tensor, Tensor]:
    q = dense_tokens(q)
    k = dense_tokens(k)
    q_out = q.new_empty(q.shape)
    k_out = k.new_empty(k.shape)
    sizes = (q.shape[1], k.shape[1], cos.shape[1])
    _rope_kernel[(len(q),)](
        q, k, cos, sin, q_out, k_out, q.stride(0), k.stride(0), sign, q.shape[2], *sizes, *map(next_power_of_2, sizes),
        num_warps=2, **early_launch(q),
    )  # fmt: skip
    return q_out, k_out


class _Rope(Operation):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(cos, sin)
        return _launch(q, k, cos, sin, sign=1)

    @staticmethod
    def backward(ctx: Any, grad_q: Tensor, grad_k: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        return *_launch(grad_q, grad_k, cos, sin, sign=-1), None, None  # a rotation's transpose turns the other way


def _rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    return _Rope.run(q, k, cos, sin)


def norm_and_rope_reference(
    q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, eps: float, offset: float, cos: Tensor, sin: Tensor
) -> tuple[Tensor, Tensor]:
    """An RMSNorm on each head, and then `rope`. The fast form has no gradient."""
    _, q = add_rms_norm_reference(q, None, q_weight, eps, offset)
    _, k = add_rms_norm_reference(k, None, k_weight, eps, offset)
    return rope_reference(q, k, cos, sin)


@triton.jit
def _norm_and_rotate(
    X, WEIGHT, COS, SIN, Y, first_head, head_stride, eps, offset,
    HEADS: tl.constexpr, DIM: tl.constexpr, HALF: tl.constexpr, BLOCK_HEADS: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    head = first_head + tl.arange(0, BLOCK_HEADS)[:, None]
    column = tl.arange(0, BLOCK_D)[None, :]
    inside = (head < HEADS) & (column < DIM)
    is_rotated = column < 2 * HALF
    partner = (column + HALF) % (2 * HALF)
    x = tl.load(X + head * head_stride + column, mask=inside, other=0.0).to(tl.float32)
    paired = tl.load(X + head * head_stride + partner, mask=inside, other=0.0).to(tl.float32)
    weight = offset + tl.load(WEIGHT + column, mask=column < DIM, other=0.0).to(tl.float32)
    paired_weight = offset + tl.load(WEIGHT + partner).to(tl.float32)
    cos = tl.load(COS + column % HALF, mask=is_rotated, other=1.0)
    sin = tl.load(SIN + column % HALF, mask=is_rotated, other=0.0) * tl.where(column < HALF, -1.0, 1.0)
    inverse_rms = tl.rsqrt(tl.sum(x * x, 1)[:, None] / DIM + eps)
    # Rounded between the two steps, as in training.
    x = (x * inverse_rms * weight).to(Y.dtype.element_ty).to(tl.float32)
    paired = (paired * inverse_rms * paired_weight).to(Y.dtype.element_ty).to(tl.float32)
    tl.store(Y + head * DIM + column, x * cos + paired * sin, mask=inside)


@triton.jit
def _norm_and_rope_kernel(
    Q, K, Q_WEIGHT, K_WEIGHT, COS, SIN, Q_OUT, K_OUT, q_stride, q_head_stride, k_stride, k_head_stride, eps, offset,
    Q_HEADS: tl.constexpr, K_HEADS: tl.constexpr, DIM: tl.constexpr, HALF: tl.constexpr,
    BLOCK_HEADS: tl.constexpr, BLOCK_D: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """A few heads of one token: first come the programs for its queries, and then those for its keys."""
    await_inputs(EARLY)
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * BLOCK_HEADS
    COS += token * HALF
    SIN += token * HALF
    if head < Q_HEADS:
        _norm_and_rotate(
            Q + token * q_stride, Q_WEIGHT, COS, SIN, Q_OUT + token * Q_HEADS * DIM, head, q_head_stride, eps, offset,
            Q_HEADS, DIM, HALF, BLOCK_HEADS, BLOCK_D,
        )  # fmt: skip
    else:
        _norm_and_rotate(
            K + token * k_stride, K_WEIGHT, COS, SIN, K_OUT + token * K_HEADS * DIM,
            head - tl.cdiv(Q_HEADS, BLOCK_HEADS) * BLOCK_HEADS, k_head_stride, eps, offset,
            K_HEADS, DIM, HALF, BLOCK_HEADS, BLOCK_D,
        )  # fmt: skip


def _norm_and_rope(
    q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, eps: float, offset: float, cos: Tensor, sin: Tensor
) -> tuple[Tensor, Tensor]:
    q, k = (x if x.stride(2) == 1 else x.contiguous() for x in (q, k))
    tokens, q_heads, dim = q.shape
    k_heads = k.shape[1]
    q_out = q.new_empty(q.shape)
    k_out = k.new_empty(k.shape)
    _norm_and_rope_kernel[(tokens, ceil_div(q_heads, HEADS_PER_PROGRAM) + ceil_div(k_heads, HEADS_PER_PROGRAM))](
        q, k, q_weight, k_weight, cos, sin, q_out, k_out, *q.stride()[:2], *k.stride()[:2], eps, offset,
        q_heads, k_heads, dim, cos.shape[1], HEADS_PER_PROGRAM, next_power_of_2(dim), **early_launch(q),
    )  # fmt: skip
    return q_out, k_out


rope = Kernel(_rope, rope_reference)
norm_and_rope = Kernel(_norm_and_rope, norm_and_rope_reference)
