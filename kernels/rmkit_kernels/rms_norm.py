"""Residual addition and RMSNorm in one pass over the row."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from rmkit_kernels.backend import Kernel, Operation, tl, triton


def add_rms_norm_reference(x: Tensor, delta: Tensor | None, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """Return the new residual `x + delta` and its normalised form, both [rows, width]."""
    total = x if delta is None else x + delta
    exact = total.float()
    return total, (exact * torch.rsqrt(exact.square().mean(-1, keepdim=True) + eps) * weight).to(x.dtype)


@triton.jit
def _forward(X, DELTA, W, TOTAL, Y, INVERSE, eps, WIDTH: tl.constexpr, BLOCK: tl.constexpr, ADD: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, BLOCK)
    inside = column < WIDTH
    at = row * WIDTH + column
    x = tl.load(X + at, mask=inside, other=0.0)
    if ADD:
        x = (x.to(tl.float32) + tl.load(DELTA + at, mask=inside, other=0.0).to(tl.float32)).to(x.dtype)
        tl.store(TOTAL + at, x, mask=inside)
    exact = x.to(tl.float32)
    inverse = tl.rsqrt(tl.sum(exact * exact) / WIDTH + eps)
    tl.store(INVERSE + row, inverse)
    tl.store(Y + at, exact * inverse * tl.load(W + column, mask=inside, other=0.0).to(tl.float32), mask=inside)


@triton.jit
def _backward(DY, DTOTAL, TOTAL, W, INVERSE, DX, WIDTH: tl.constexpr, BLOCK: tl.constexpr, ADD: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, BLOCK)
    inside = column < WIDTH
    at = row * WIDTH + column
    inverse = tl.load(INVERSE + row)
    unit = tl.load(TOTAL + at, mask=inside, other=0.0).to(tl.float32) * inverse
    slope = tl.load(DY + at, mask=inside, other=0.0).to(tl.float32)
    slope *= tl.load(W + column, mask=inside, other=0.0).to(tl.float32)
    dx = (slope - unit * (tl.sum(slope * unit) / WIDTH)) * inverse
    if ADD:
        dx += tl.load(DTOTAL + at, mask=inside, other=0.0).to(tl.float32)
    tl.store(DX + at, dx, mask=inside)


def _shape(width: int) -> dict[str, int]:
    block = 1 << (width - 1).bit_length()
    return {"WIDTH": width, "BLOCK": block, "num_warps": min(max(block // 512, 1), 16)}


class _AddRmsNorm(Operation):
    @staticmethod
    def forward(ctx: Any, x: Tensor, delta: Tensor | None, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        rows, width = x.shape
        ctx.adds = delta is not None
        total = torch.empty_like(x) if ctx.adds else x
        y, inverse = torch.empty_like(x), x.new_empty(rows, dtype=torch.float32)
        _forward[(rows,)](x, delta, weight, total, y, inverse, eps, ADD=ctx.adds, **_shape(width))
        ctx.save_for_backward(total, weight, inverse)
        ctx.set_materialize_grads(False)
        return total, y

    @staticmethod
    def backward(ctx: Any, dtotal: Tensor | None, dy: Tensor | None) -> tuple[Tensor | None, ...]:
        total, weight, inverse = ctx.saved_tensors
        dy = torch.zeros_like(total) if dy is None else dy.contiguous()
        dtotal = None if dtotal is None else dtotal.contiguous()
        dx, shape = torch.empty_like(total), _shape(total.shape[1])
        _backward[(len(total),)](dy, dtotal, total, weight, inverse, dx, ADD=dtotal is not None, **shape)
        dweight = (total * inverse[:, None] * dy).sum(0).to(weight.dtype) if ctx.needs_input_grad[2] else None
        return dx, dx if ctx.adds else None, dweight, None


def _add_rms_norm(x: Tensor, delta: Tensor | None, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    return _AddRmsNorm.run(x.contiguous(), None if delta is None else delta.contiguous(), weight, eps)


add_rms_norm = Kernel(_add_rms_norm, add_rms_norm_reference)
