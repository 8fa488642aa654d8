"""A frozen linear layer and its LoRA update as one autograd node, on cuBLAS."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch.nn.functional as F
from torch import Tensor

from rmkit_kernels.backend import Operation

# Called again in backward, so that a dequantised 4-bit matrix is never kept.
FrozenWeight = Callable[[], Tensor]


class FrozenProducts(Protocol):
    """A frozen linear layer's two products. Given `onto`, each adds its result to that tensor in place."""

    def output(self, x: Tensor, onto: Tensor | None = None) -> Tensor: ...

    def input_grad(self, grad_y: Tensor, onto: Tensor | None = None) -> Tensor: ...


class ExactProducts(NamedTuple):
    """`FrozenProducts` in the precision of the input."""

    weight: FrozenWeight

    def output(self, x: Tensor, onto: Tensor | None = None) -> Tensor:
        return x.mm(self.weight().t()) if onto is None else onto.addmm_(x, self.weight().t())

    def input_grad(self, grad_y: Tensor, onto: Tensor | None = None) -> Tensor:
        return grad_y.mm(self.weight()) if onto is None else onto.addmm_(grad_y, self.weight())


def lora_linear_reference(x: Tensor, weight: FrozenWeight, a: Tensor | None, b: Tensor | None) -> Tensor:
    """x [tokens, in] @ (weight [out, in] + b [out, rank] @ a [rank, in]).T, without merging."""
    y = F.linear(x, weight())
    if a is None or b is None:
        return y
    return y + F.linear(F.linear(x, a), b)


class _FrozenLinear(Operation):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: FrozenWeight) -> Tensor:
        ctx.weight = weight
        return x.mm(weight().t())

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor, None]:
        return grad_y.mm(ctx.weight()), None


class _LoraLinear(Operation):
    """Its forward is the update alone, to which `lora_linear` adds the frozen product. Its backward is of the sum."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: FrozenWeight, a: Tensor, b: Tensor) -> Tensor:
        ctx.weight = weight
        low_rank = x.mm(a.t())
        ctx.save_for_backward(x, a, b, low_rank)
        return low_rank.mm(b.t())

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor | None, ...]:
        x, a, b, low_rank = ctx.saved_tensors
        grad_low_rank = grad_y.mm(b)
        grad_x = None
        if ctx.needs_input_grad[0]:
            grad_x = grad_low_rank.mm(a).addmm_(grad_y, ctx.weight())
        grad_a = grad_low_rank.t().mm(x)
        grad_b = grad_y.t().mm(low_rank)
        return grad_x, None, grad_a, grad_b


def lora_linear(x: Tensor, weight: FrozenWeight, a: Tensor | None, b: Tensor | None) -> Tensor:
    """The same as `lora_linear_reference`, with fewer passes over the output."""
    if a is None or b is None:
        return _FrozenLinear.run(x, weight)
    # The low-rank product goes first and the large one accumulates onto it. The wide result is then read back while
    # the arithmetic runs, and a small update meets the base in the fp32 accumulator, before any rounding.
    y = _LoraLinear.run(x, weight, a, b)
    # This comes after the node has saved its tensors. Activation checkpointing stops recomputing at the last saved
    # tensor, and so never repeats a layer's last large product.
    y.detach().addmm_(x.detach(), weight().t())
    return y
