"""SwiGLU over a joined gate and up projection."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from rmkit_kernels.backend import Kernel, Operation, tl, triton

BLOCK = 2048


def swiglu_reference(gate_up: Tensor) -> Tensor:
    """[tokens, 2 * width] to [tokens, width]: silu(gate) * up."""
    gate, up = gate_up.chunk(2, -1)
    return F.silu(gate) * up


@triton.jit
def _swiglu(X, Y, DX, WIDTH: tl.constexpr, BLOCK: tl.constexpr, BACKWARD: tl.constexpr):
    program = tl.program_id(0).to(tl.int64)
    row = program // tl.cdiv(WIDTH, BLOCK)
    column = program % tl.cdiv(WIDTH, BLOCK) * BLOCK + tl.arange(0, BLOCK)
    inside = column < WIDTH
    at = row * 2 * WIDTH + column
    gate = tl.load(X + at, mask=inside).to(tl.float32)
    up = tl.load(X + at + WIDTH, mask=inside).to(tl.float32)
    sigmoid = tl.sigmoid(gate)
    if BACKWARD:
        dy = tl.load(Y + row * WIDTH + column, mask=inside).to(tl.float32)
        tl.store(DX + at, dy * up * sigmoid * (1 + gate * (1 - sigmoid)), mask=inside)
        tl.store(DX + at + WIDTH, dy * gate * sigmoid, mask=inside)
    else:
        tl.store(Y + row * WIDTH + column, gate * sigmoid * up, mask=inside)


def _launch(gate_up: Tensor, y: Tensor, dx: Tensor | None) -> None:
    rows, width = y.shape
    _swiglu[(rows * -(-width // BLOCK),)](gate_up, y, dx, width, BLOCK, dx is not None)


class _SwiGlu(Operation):
    @staticmethod
    def forward(ctx: Any, gate_up: Tensor) -> Tensor:
        ctx.save_for_backward(gate_up)
        y = gate_up.new_empty(len(gate_up), gate_up.shape[1] // 2)
        _launch(gate_up, y, None)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Tensor:
        (gate_up,) = ctx.saved_tensors
        dx = torch.empty_like(gate_up)
        _launch(gate_up, dy.contiguous(), dx)
        return dx


def _apply(gate_up: Tensor) -> Tensor:
    return _SwiGlu.run(gate_up.contiguous())


swiglu = Kernel(_apply, swiglu_reference)
