"""Products with frozen weights in 8-bit floats (e4m3), with one scale for each token and one for each output.

Only the frozen product is rounded to 8 bits. A LoRA update and its gradients stay in 16, since a small update would be
lost. A token's scale depends on that token alone, so no output depends on the rest of the batch.
"""

from __future__ import annotations

from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rmkit_kernels.backend import Kernel, Operation, dense_tokens, next_power_of_2, tl, triton
from rmkit_kernels.gated_activation import Activation, cdf_and_density, gated_activation, gated_activation_reference
from rmkit_kernels.lora import ExactProducts, FrozenWeight

FP8 = torch.float8_e4m3fn
ALIGNMENT = 16  # of both sides of a matrix that the tensor cores take


class Fp8Rows(NamedTuple):
    """A matrix as `values * scales`."""

    values: Tensor  # fp8 [rows, width]
    scales: Tensor  # fp32 [rows, 1]


def quantise_reference(x: Tensor) -> Fp8Rows:
    """Scale each row so that its largest value is fp8's largest, and round."""
    exact = x.float()
    scales = exact.abs().amax(1, keepdim=True).clamp_min(1e-30) / torch.finfo(FP8).max
    return Fp8Rows((exact / scales).to(FP8).contiguous(), scales)


@triton.jit
def _scale_of(largest):
    return tl.maximum(largest, 1e-30) / 448.0


@triton.jit
def _quantise_kernel(X, VALUES, SCALES, stride, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, BLOCK)
    x = tl.load(X + row * stride + column, mask=column < WIDTH, other=0.0).to(tl.float32)
    scale = _scale_of(tl.max(tl.abs(x)))
    tl.store(SCALES + row, scale)
    tl.store(VALUES + row * WIDTH + column, x * (1 / scale), mask=column < WIDTH)


def _empty_rows(like: Tensor, width: int) -> Fp8Rows:
    return Fp8Rows(like.new_empty(len(like), width, dtype=FP8), like.new_empty(len(like), 1, dtype=torch.float32))


def _whole_row(width: int) -> dict[str, int]:
    """A program holds its whole row, since the scale must be known before the first value is written."""
    block = next_power_of_2(width)
    return {"WIDTH": width, "BLOCK": block, "num_warps": min(max(block // 512, 1), 16)}


def _quantise(x: Tensor) -> Fp8Rows:
    x = dense_tokens(x)
    rows = _empty_rows(x, x.shape[1])
    _quantise_kernel[(len(x),)](x, *rows, x.stride(0), **_whole_row(x.shape[1]))
    return rows


quantise = Kernel(_quantise, quantise_reference)


class Both(NamedTuple):
    """A matrix in 8 bits for the frozen product and, where a LoRA needs it, in 16."""

    exact: Tensor | None
    rounded: Fp8Rows


def quantised_gating_reference(gate_up: Tensor, grad_y: Tensor | None, activation: Activation, exact: bool) -> Both:
    """The gated activation's output or, given its gradient `grad_y`, the gradient of `gate_up`."""
    with torch.enable_grad():
        leaf = gate_up.detach().float().requires_grad_(grad_y is not None)
        result = gated_activation_reference(leaf, activation)
        if grad_y is not None:
            (result,) = torch.autograd.grad(result, leaf, grad_y.float())
    return Both(result.to(gate_up.dtype) if exact else None, quantise_reference(result))


@triton.jit
def _gating_kernel(
    GATE_UP, GRAD_Y, EXACT, VALUES, SCALES, ACTIVATION: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr
):
    row = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, BLOCK)
    inside = column < WIDTH
    narrow = row * WIDTH + column
    wide = row * 2 * WIDTH + column
    gate = tl.load(GATE_UP + wide, mask=inside, other=0.0).to(tl.float32)
    up = tl.load(GATE_UP + wide + WIDTH, mask=inside, other=0.0).to(tl.float32)
    cdf, density = cdf_and_density(gate, ACTIVATION)
    if GRAD_Y is None:
        y = gate * cdf * up
        if EXACT is not None:
            tl.store(EXACT + narrow, y, mask=inside)
        scale = _scale_of(tl.max(tl.abs(y)))
        tl.store(VALUES + narrow, y * (1 / scale), mask=inside)
    else:
        grad_y = tl.load(GRAD_Y + narrow, mask=inside, other=0.0).to(tl.float32)
        grad_gate = grad_y * up * (cdf + gate * density)
        grad_up = grad_y * gate * cdf
        if EXACT is not None:
            tl.store(EXACT + wide, grad_gate, mask=inside)
            tl.store(EXACT + wide + WIDTH, grad_up, mask=inside)
        scale = _scale_of(tl.max(tl.maximum(tl.abs(grad_gate), tl.abs(grad_up))))
        tl.store(VALUES + wide, grad_gate * (1 / scale), mask=inside)
        tl.store(VALUES + wide + WIDTH, grad_up * (1 / scale), mask=inside)
    tl.store(SCALES + row, scale)


def _quantised_gating(gate_up: Tensor, grad_y: Tensor | None, activation: Activation, exact: bool) -> Both:
    width = gate_up.shape[1] // 2
    rounded = _empty_rows(gate_up, width if grad_y is None else 2 * width)
    unrounded = gate_up.new_empty(rounded.values.shape) if exact else None
    _gating_kernel[(len(gate_up),)](gate_up, grad_y, unrounded, *rounded, activation, **_whole_row(width))
    return Both(unrounded, rounded)


quantised_gating = Kernel(_quantised_gating, quantised_gating_reference)


def scaled_product(x: Fp8Rows, weight: Fp8Rows, dtype: torch.dtype) -> Tensor:
    """x [tokens, in] @ weight [out, in].T. A CPU gives the same product without 8-bit arithmetic."""
    if x.values.is_cpu:
        return (x.values.float() @ weight.values.float().T * x.scales * weight.scales.T).to(dtype)
    return torch._scaled_mm(x.values, weight.values.T, x.scales, weight.scales.T, out_dtype=dtype, use_fast_accum=True)


class Fp8Weight:
    """8-bit copies of a frozen matrix, each made when it is first needed. Backward always uses them."""

    def __init__(self, exact: FrozenWeight, in_forward: bool = True) -> None:
        self.exact = exact
        self.in_forward = in_forward

    @cached_property
    def forward(self) -> Fp8Rows:
        """[out, in]."""
        return quantise_reference(self.exact())

    @cached_property
    def backward(self) -> Fp8Rows:
        """[in, out]: the tensor cores need the summed dimension last, and scales that are constant along it."""
        return quantise_reference(self.exact().T)

    def output(self, x: Tensor, onto: Tensor | None = None) -> Tensor:
        """See `FrozenProducts`."""
        if not self.in_forward:
            return ExactProducts(self.exact).output(x, onto)
        y = scaled_product(quantise(x), self.forward, x.dtype)
        return y if onto is None else onto.add_(y)

    def input_grad(self, grad_y: Tensor, onto: Tensor | None = None) -> Tensor:
        """See `FrozenProducts`."""
        grad_x = scaled_product(quantise(grad_y), self.backward, grad_y.dtype)
        return grad_x if onto is None else onto.add_(grad_x)


def _forward(
    x: Tensor | Both, weight: Fp8Weight, a: Tensor | None, b: Tensor | None, dtype: torch.dtype
) -> tuple[Tensor, Tensor | None]:
    """A linear layer's output, and its LoRA's low-rank activations."""
    if isinstance(x, Tensor):
        if not weight.in_forward:
            return _exact_forward(x, weight.exact(), a, b)
        x = Both(x, quantise(x))
    y = scaled_product(x.rounded, weight.forward, dtype)
    if x.exact is None or a is None or b is None:
        return y, None
    low_rank = x.exact.mm(a.t())
    return y.addmm_(low_rank, b.t()), low_rank


def _exact_forward(x: Tensor, weight: Tensor, a: Tensor | None, b: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """With the very products of `lora_linear`, so that the two round alike."""
    if a is None or b is None:
        return x.mm(weight.t()), None
    low_rank = x.mm(a.t())
    return low_rank.mm(b.t()).addmm_(x, weight.t()), low_rank


def _backward(
    grad_y: Both, weight: Fp8Weight, saved: tuple[Tensor, ...], dtype: torch.dtype
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The gradients of a linear layer's input and of its LoRA's two factors."""
    x, a, b, low_rank = saved
    grad_x = scaled_product(grad_y.rounded, weight.backward, dtype)
    if grad_y.exact is None or a is None:
        return grad_x, None, None
    grad_low_rank = grad_y.exact.mm(b)
    return grad_x.addmm_(grad_low_rank, a), grad_low_rank.t().mm(x), grad_y.exact.t().mm(low_rank)


class _Fp8Linear(Operation):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Fp8Weight, a: Tensor | None, b: Tensor | None) -> Tensor:
        y, low_rank = _forward(x, weight, a, b, x.dtype)
        ctx.weight = weight
        ctx.save_for_backward(None if a is None else x, a, b, low_rank)
        return y

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor | None, ...]:
        grad_x, grad_a, grad_b = _backward(Both(grad_y, quantise(grad_y)), ctx.weight, ctx.saved_tensors, grad_y.dtype)
        return grad_x, None, grad_a, grad_b


def fp8_linear(x: Tensor, weight: Fp8Weight, a: Tensor | None, b: Tensor | None) -> Tensor:
    """`lora_linear`, with its frozen products in 8 bits."""
    return _Fp8Linear.run(x, weight, a, b)


class _Fp8Mlp(Operation):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        activation: Activation,
        gate_up_weight: Fp8Weight,
        gate_up_a: Tensor | None,
        gate_up_b: Tensor | None,
        down_weight: Fp8Weight,
        down_a: Tensor | None,
        down_b: Tensor | None,
    ) -> Tensor:
        gate_up, gate_up_low_rank = _forward(x, gate_up_weight, gate_up_a, gate_up_b, x.dtype)
        if down_weight.in_forward:
            both = quantised_gating(gate_up, None, activation, down_a is not None)
            inner = both.exact
            y, down_low_rank = _forward(both, down_weight, down_a, down_b, x.dtype)
        else:
            inner = gated_activation(gate_up, activation)
            y, down_low_rank = _forward(inner, down_weight, down_a, down_b, x.dtype)
        ctx.activation = activation
        ctx.weights = (gate_up_weight, down_weight)
        ctx.save_for_backward(gate_up, x, gate_up_a, gate_up_b, gate_up_low_rank, inner, down_a, down_b, down_low_rank)
        return y

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        gate_up_weight, down_weight = ctx.weights
        gate_up, _, gate_up_a, *_ = saved
        grad_inner, *down_grads = _backward(Both(grad_y, quantise(grad_y)), down_weight, saved[5:], grad_y.dtype)
        grad_gate_up = quantised_gating(gate_up, grad_inner, ctx.activation, gate_up_a is not None)
        grad_x, *gate_up_grads = _backward(grad_gate_up, gate_up_weight, saved[1:5], grad_y.dtype)
        return grad_x, None, None, *gate_up_grads, None, *down_grads


Fp8Layer = tuple[Fp8Weight, Tensor | None, Tensor | None]  # with its LoRA's A and B


def fp8_mlp(x: Tensor, gate_up: Fp8Layer, down: Fp8Layer, activation: Activation) -> Tensor:
    """A gated MLP as one autograd node, so that the gating kernel quantises the widest tensors in both directions."""
    return _Fp8Mlp.run(x, activation, *gate_up, *down)
