"""Residual addition and RMSNorm in one pass. With the mean taken out first, it is LayerNorm without a bias."""

from __future__ import annotations

from typing import Any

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

TILE = 1024  # values per program: narrow rows, such as attention heads, are taken several at a time
WEIGHT_GRAD_TILES = 16  # a program sums the weight's gradient over this many tiles


def add_rms_norm_reference(
    x: Tensor, delta: Tensor | None, weight: Tensor, eps: float, offset: float = 0.0, centred: bool = False
) -> tuple[Tensor, Tensor]:
    """The new residual `x + delta`, and its norm over the last dimension times `offset + weight`.

    `x` is [tokens, width] or [tokens, heads, width].
    """
    total = x if delta is None else x + delta
    exact = total.float()
    if centred:
        exact = exact - exact.mean(-1, keepdim=True)
    unit = exact * torch.rsqrt(exact.square().mean(-1, keepdim=True) + eps)
    return total, (unit * (offset + weight.float())).to(x.dtype)


def add_normed_rms_norm_reference(
    x: Tensor, delta: Tensor, delta_weight: Tensor, weight: Tensor, eps: float, offset: float
) -> tuple[Tensor, Tensor]:
    """`add_rms_norm` of a `delta` that is first normalised itself. The fast form has no gradient."""
    _, normed = add_rms_norm_reference(delta, None, delta_weight, eps, offset)
    return add_rms_norm_reference(x, normed, weight, eps, offset)


@triton.jit
def _centre(x, inside, WIDTH: tl.constexpr, CENTRED: tl.constexpr):
    if CENTRED:
        x = tl.where(inside, x - tl.sum(x, 1)[:, None] / WIDTH, 0.0)
    return x


@triton.jit(do_not_specialize=["rows"])
def _forward_kernel(
    X, DELTA, DELTA_WEIGHT, WEIGHT, TOTAL, Y, INVERSE_RMS, rows, token_stride, eps, offset,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, CENTRED: tl.constexpr,
    EARLY: tl.constexpr,
):  # fmt: skip
    await_inputs(EARLY)
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, BLOCK)[None, :]
    inside = (row < rows) & (column < WIDTH)
    cell = row * WIDTH + column
    x = tl.load(X + row // HEADS * token_stride + row % HEADS * WIDTH + column, mask=inside, other=0.0)
    weight = offset + tl.load(WEIGHT + column, mask=column < WIDTH, other=0.0).to(tl.float32)
    if DELTA is not None:
        delta = tl.load(DELTA + cell, mask=inside, other=0.0).to(tl.float32)
        if DELTA_WEIGHT is not None:
            delta_weight = offset + tl.load(DELTA_WEIGHT + column, mask=column < WIDTH, other=0.0).to(tl.float32)
            unit = delta * tl.rsqrt(tl.sum(delta * delta, 1)[:, None] / WIDTH + eps)
            delta = (unit * delta_weight).to(x.dtype).to(tl.float32)
        x = (x.to(tl.float32) + delta).to(x.dtype)
        tl.store(TOTAL + cell, x, mask=inside)
    exact = _centre(x.to(tl.float32), inside, WIDTH, CENTRED)
    inverse_rms = tl.rsqrt(tl.sum(exact * exact, 1)[:, None] / WIDTH + eps)
    tl.store(INVERSE_RMS + row, inverse_rms, mask=row < rows)
    tl.store(Y + cell, exact * inverse_rms * weight, mask=inside)


@triton.jit(do_not_specialize=["rows"])
def _backward_kernel(
    GRAD_Y, GRAD_TOTAL, TOTAL, WEIGHT, INVERSE_RMS, GRAD_X, GRAD_WEIGHT, rows, token_stride, offset,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, CENTRED: tl.constexpr,
    TILES: tl.constexpr,
):  # fmt: skip
    program = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, BLOCK)[None, :]
    weight = offset + tl.load(WEIGHT + column, mask=column < WIDTH, other=0.0).to(tl.float32)
    grad_weight = tl.zeros([ROWS, BLOCK], tl.float32)
    for tile in range(TILES):
        row = (program * TILES + tile) * ROWS + tl.arange(0, ROWS)[:, None]
        inside = (row < rows) & (column < WIDTH)
        cell = row * WIDTH + column
        inverse_rms = tl.load(INVERSE_RMS + row, mask=row < rows, other=0.0)
        total = tl.load(TOTAL + row // HEADS * token_stride + row % HEADS * WIDTH + column, mask=inside, other=0.0)
        unit = _centre(total.to(tl.float32), inside, WIDTH, CENTRED) * inverse_rms
        grad_y = tl.load(GRAD_Y + cell, mask=inside, other=0.0).to(tl.float32)
        grad_weight += grad_y * unit
        grad_unit = _centre(grad_y * weight, inside, WIDTH, CENTRED)
        grad_x = (grad_unit - unit * (tl.sum(grad_unit * unit, 1)[:, None] / WIDTH)) * inverse_rms
        if GRAD_TOTAL is not None:
            grad_x += tl.load(GRAD_TOTAL + cell, mask=inside, other=0.0).to(tl.float32)
        tl.store(GRAD_X + cell, grad_x, mask=inside)
    if GRAD_WEIGHT is not None:
        tl.store(GRAD_WEIGHT + program * WIDTH + column, tl.sum(grad_weight, 0)[None, :], mask=column < WIDTH)


def _tiling(x: Tensor) -> dict[str, int]:
    block = next_power_of_2(x.shape[-1])
    return {
        "HEADS": x.shape[1] if x.ndim == 3 else 1,
        "WIDTH": x.shape[-1],
        "ROWS": max(TILE // block, 1),
        "BLOCK": block,
        "num_warps": min(max(block, TILE) // 512, 16),
    }


def _forward(
    x: Tensor,
    delta: Tensor | None,
    delta_weight: Tensor | None,
    weight: Tensor,
    eps: float,
    offset: float,
    centred: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    tiling = _tiling(x)
    rows = len(x) * tiling["HEADS"]
    total = x if delta is None else x.new_empty(x.shape)
    y = x.new_empty(x.shape)
    inverse_rms = x.new_empty(rows, dtype=torch.float32)
    _forward_kernel[(ceil_div(rows, tiling["ROWS"]),)](
        x, delta, delta_weight, weight, total, y, inverse_rms, rows, x.stride(0), eps, offset,
        CENTRED=centred, **tiling, **early_launch(x),
    )  # fmt: skip
    return total, y, inverse_rms


class _AddRmsNorm(Operation):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, delta: Tensor | None, weight: Tensor, eps: float, offset: float, centred: bool
    ) -> tuple[Tensor, Tensor]:
        total, y, inverse_rms = _forward(x, delta, None, weight, eps, offset, centred)
        ctx.save_for_backward(total, weight, inverse_rms)
        ctx.set_materialize_grads(False)
        ctx.has_delta = delta is not None
        ctx.offset = offset
        ctx.centred = centred
        return total, y

    @staticmethod
    def backward(ctx: Any, grad_total: Tensor | None, grad_y: Tensor | None) -> tuple[Tensor | None, ...]:
        total, weight, inverse_rms = ctx.saved_tensors
        grad_y = total.new_zeros(total.shape) if grad_y is None else grad_y.contiguous()
        if grad_total is not None:
            grad_total = grad_total.contiguous()
        tiling = _tiling(total)
        rows = len(inverse_rms)
        trains_weight = ctx.needs_input_grad[2]
        tiles = WEIGHT_GRAD_TILES if trains_weight else 1
        programs = ceil_div(rows, tiling["ROWS"] * tiles)
        grad_x = total.new_empty(total.shape)
        partial_sums = inverse_rms.new_empty(programs, len(weight)) if trains_weight else None
        _backward_kernel[(programs,)](
            grad_y, grad_total, total, weight, inverse_rms, grad_x, partial_sums, rows, total.stride(0), ctx.offset,
            CENTRED=ctx.centred, TILES=tiles, **tiling,
        )  # fmt: skip
        grad_weight = None if partial_sums is None else partial_sums.sum(0).to(weight.dtype)
        return grad_x, grad_x if ctx.has_delta else None, grad_weight, None, None, None


def _add_rms_norm(
    x: Tensor, delta: Tensor | None, weight: Tensor, eps: float, offset: float = 0.0, centred: bool = False
) -> tuple[Tensor, Tensor]:
    if delta is not None:
        delta = delta.contiguous()
    return _AddRmsNorm.run(dense_tokens(x), delta, weight, eps, offset, centred)


def _add_normed_rms_norm(
    x: Tensor, delta: Tensor, delta_weight: Tensor, weight: Tensor, eps: float, offset: float
) -> tuple[Tensor, Tensor]:
    total, y, _ = _forward(dense_tokens(x), delta.contiguous(), delta_weight, weight, eps, offset, centred=False)
    return total, y


add_rms_norm = Kernel(_add_rms_norm, add_rms_norm_reference)
add_normed_rms_norm = Kernel(_add_normed_rms_norm, add_normed_rms_norm_reference)
