"""SwiGLU and GeGLU over a joined gate and up projection."""

from __future__ import annotations

from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from rmkit_kernels.backend import Kernel, Operation, await_inputs, ceil_div, early_launch, tl, triton

Activation = Literal["silu", "gelu", "gelu_tanh"]
BLOCK = 2048


def gated_activation_reference(gate_up: Tensor, activation: Activation) -> Tensor:
    """[tokens, 2 * width] to [tokens, width]: activation(gate) * up."""
    gate, up = gate_up.chunk(2, -1)
    if activation == "silu":
        return F.silu(gate) * up
    return F.gelu(gate, approximate="tanh" if activation == "gelu_tanh" else "none") * up


@triton.jit
def cdf_and_density(x, ACTIVATION: tl.constexpr):
    """Each activation is x * cdf(x) for some distribution, so its derivative is cdf + x * density."""
    if ACTIVATION == "silu":
        cdf = tl.sigmoid(x)
        density = cdf * (1 - cdf)
    elif ACTIVATION == "gelu_tanh":  # (1 + tanh(y)) / 2 is sigmoid(2 * y), and 1.5957... is 2 * sqrt(2 / pi)
        cdf = tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
        density = cdf * (1 - cdf) * 1.5957691216057308 * (1 + 3 * 0.044715 * x * x)
    else:  # the standard normal
        cdf = 0.5 * (1 + tl.erf(x * 0.7071067811865476))
        density = 0.3989422804014327 * tl.exp(-0.5 * x * x)
    return cdf, density


@triton.jit
def _gated_kernel(
    GATE_UP, Y, GRAD_GATE_UP, WIDTH: tl.constexpr, BLOCK: tl.constexpr, ACTIVATION: tl.constexpr, EARLY: tl.constexpr
):
    """Forward writes Y. Given GRAD_GATE_UP it is backward, and reads the output's gradient from Y."""
    await_inputs(EARLY)
    program = tl.program_id(0).to(tl.int64)
    row = program // tl.cdiv(WIDTH, BLOCK)
    column = program % tl.cdiv(WIDTH, BLOCK) * BLOCK + tl.arange(0, BLOCK)
    inside = column < WIDTH
    gate_offset = row * 2 * WIDTH + column
    gate = tl.load(GATE_UP + gate_offset, mask=inside).to(tl.float32)
    up = tl.load(GATE_UP + gate_offset + WIDTH, mask=inside).to(tl.float32)
    cdf, density = cdf_and_density(gate, ACTIVATION)
    if GRAD_GATE_UP is None:
        tl.store(Y + row * WIDTH + column, gate * cdf * up, mask=inside)
    else:
        grad_y = tl.load(Y + row * WIDTH + column, mask=inside).to(tl.float32)
        tl.store(GRAD_GATE_UP + gate_offset, grad_y * up * (cdf + gate * density), mask=inside)
        tl.store(GRAD_GATE_UP + gate_offset + WIDTH, grad_y * gate * cdf, mask=inside)


def _launch(gate_up: Tensor, y: Tensor, grad_gate_up: Tensor | None, activation: Activation) -> None:
    rows, width = y.shape
    programs = rows * ceil_div(width, BLOCK)
    _gated_kernel[(programs,)](gate_up, y, grad_gate_up, width, BLOCK, activation, **early_launch(y))


class _GatedActivation(Operation):
    @staticmethod
    def forward(ctx: Any, gate_up: Tensor, activation: Activation) -> Tensor:
        ctx.save_for_backward(gate_up)
        ctx.activation = activation
        y = gate_up.new_empty(len(gate_up), gate_up.shape[1] // 2)
        _launch(gate_up, y, None, activation)
        return y

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor, None]:
        (gate_up,) = ctx.saved_tensors
        grad_gate_up = torch.empty_like(gate_up)
        _launch(gate_up, grad_y.contiguous(), grad_gate_up, ctx.activation)
        return grad_gate_up, None


def _gated_activation(gate_up: Tensor, activation: Activation) -> Tensor:
    return _GatedActivation.run(gate_up.contiguous(), activation)


gated_activation = Kernel(_gated_activation, gated_activation_reference)
