"""A frozen projection and its LoRA update as one autograd node, on cuBLAS."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from rmkit_kernels.backend import Operation

# Called again in backward, so that a dequantised 4-bit matrix is never kept.
FrozenWeight = Callable[[], Tensor]


def lora_linear_reference(x: Tensor, weight: FrozenWeight, a: Tensor | None, b: Tensor | None) -> Tensor:
    """x [tokens, in] @ (weight [out, in] + b [out, rank] @ a [rank, in]).T, without merging."""
    y = F.linear(x, weight())
    return y if a is None or b is None else y + F.linear(F.linear(x, a), b)


class _LoraLinear(Operation):
    # The thin product goes first and the large one accumulates onto it: the wide result is then read back under cover
    # of arithmetic, and a small update meets the base in the fp32 accumulator, before any rounding.

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: FrozenWeight, a: Tensor | None, b: Tensor | None) -> Tensor:
        ctx.weight = weight
        if a is None or b is None:
            return x.mm(weight().t())
        low = x.mm(a.t())
        ctx.save_for_backward(x, a, b, low)
        return low.mm(b.t()).addmm_(x, weight().t())

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        if not saved:
            return dy.mm(ctx.weight()), None, None, None
        x, a, b, low = saved
        dlow = dy.mm(b)
        dx = dlow.mm(a).addmm_(dy, ctx.weight()) if ctx.needs_input_grad[0] else None
        return dx, None, dlow.t().mm(x), dy.t().mm(low)


def lora_linear(x: Tensor, weight: FrozenWeight, a: Tensor | None, b: Tensor | None) -> Tensor:
    return _LoraLinear.run(x, weight, a, b)
