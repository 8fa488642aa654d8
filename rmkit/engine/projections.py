"""The matrix products of a fused layer: QKV and gate-up joined, each with its LoRA factors joined to match."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from rmkit.engine.base import Unsupported
from rmkit_kernels.four_bit import FEW_ROWS, FourBit, dequantise, four_bit_product
from rmkit_kernels.lora import FrozenWeight, lora_linear


@dataclass
class Product:
    """One layer's joined projection, ready to apply. A weight that trains is a tensor; a frozen one is a callable."""

    weight: Tensor | FrozenWeight
    bias: Tensor | None = None
    a: Tensor | None = None
    b: Tensor | None = None
    decodes: bool = False

    def __call__(self, x: Tensor) -> Tensor:
        if isinstance(self.weight, Tensor):
            return F.linear(x, self.weight, self.bias)
        if self.decodes and isinstance(self.weight, FourBit) and len(x) <= FEW_ROWS:
            y = four_bit_product(x, self.weight)
            y = y if self.a is None or self.b is None else y.addmm_(F.linear(x, self.a), self.b.T)
        else:
            y = lora_linear(x, self.weight, self.a, self.b)
        return y if self.bias is None else y + self.bias


def _adapter(module: Any) -> tuple[Tensor, Tensor, float] | None:
    if not hasattr(module, "base_layer"):
        return None
    names = [name for name in module.active_adapters if name in getattr(module, "lora_A", ())]
    if len(names) != 1 or module.lora_variant or module.lora_B[names[0]].bias is not None or module.merged:
        raise Unsupported("its adapter is not one plain LoRA")
    return module.lora_A[names[0]].weight, module.lora_B[names[0]].weight, module.scaling[names[0]]


def _joined(tensors: list[Tensor], dtype: torch.dtype) -> Tensor:
    return torch.cat([x.to(dtype) for x in tensors]) if len(tensors) > 1 else tensors[0].to(dtype)


def _end_to_end(weights: list[Tensor]) -> Tensor:
    """The weights as one tensor. The model's own parameters become views of it, so nothing is held twice."""
    joined, rows = weights[0].data, [len(weight) for weight in weights]
    storage = joined.untyped_storage()
    if all(w.untyped_storage().data_ptr() == storage.data_ptr() for w in weights) and storage.nbytes() == sum(
        w.nbytes for w in weights
    ):
        return joined.as_strided((sum(rows), joined.shape[1]), joined.stride())  # one matrix, or joined before
    if len(weights) > 1:
        joined = torch.cat([weight.data for weight in weights])
        for weight, view in zip(weights, joined.split(rows), strict=True):
            weight.data = view
    return joined


def _four_bit(weights: list[Any], dtype: torch.dtype) -> FrozenWeight:
    from bitsandbytes.functional import dequantize_4bit, dequantize_blockwise

    states = [weight.quant_state for weight in weights]
    width, run = states[0].shape[1], states[0].blocksize
    if not dequantise.serves(weights[0]) or width % run or len({(s.blocksize, s.quant_type) for s in states}) > 1:
        return lambda: _joined([dequantize_4bit(weight.data, weight.quant_state) for weight in weights], dtype)
    scales = torch.cat([dequantize_blockwise(s.absmax, s.state2) + s.offset if s.nested else s.absmax for s in states])
    for state, view in zip(states, scales.split([len(s.absmax) for s in states]), strict=True):
        state.absmax = state.absmax if state.nested else view
    codes = _end_to_end(weights).view(torch.uint8).view(-1, width // 2)
    return FourBit(codes, scales.float().view(len(codes), -1), states[0].code.float().to(codes.device), dtype)


def _frozen(linears: list[Any], dtype: torch.dtype) -> FrozenWeight:
    weights = [linear.weight for linear in linears]
    if all(hasattr(weight, "quant_state") for weight in weights):
        return _four_bit(weights, dtype)
    if any(type(linear) is not torch.nn.Linear for linear in linears):
        raise Unsupported("its linear layers are quantised in a form that the fused layer does not read")
    joined = _end_to_end(weights)
    return (lambda: joined) if joined.dtype == dtype else (lambda: joined.to(dtype))


class Projections:
    """One joined projection in every layer. The layers' factors are stacked, so that joining them is a few launches."""

    def __init__(self, layers: Sequence[Sequence[Any]], dtype: torch.dtype) -> None:
        self._dtype, self._modules = dtype, layers
        self._linears = [[getattr(module, "base_layer", module) for module in parts] for parts in layers]
        self._adapters = [[_adapter(module) for module in parts] for parts in layers]
        if len({tuple(found and (len(found[0]), found[2]) for found in parts) for parts in self._adapters}) > 1:
            raise Unsupported("its adapter differs from layer to layer")
        self.trains_weights = any(linear.weight.requires_grad for parts in self._linears for linear in parts)
        if self.trains_weights and any(self._adapters[0]):
            raise Unsupported("it trains both weights and an adapter")
        self.quantised = hasattr(self._linears[0][0].weight, "quant_state")
        self._frozen = [] if self.trains_weights else [_frozen(parts, dtype) for parts in self._linears]
        self._decoding: list[Product] = []
        self._merges = False

    def _factors(self) -> tuple[Tensor, Tensor] | None:
        """a [layers, ranks, in] and the block-diagonal b [layers, out, ranks], scaled."""
        ranks = [len(found[0]) if found else 0 for found in self._adapters[0]]
        if not any(ranks) or any(getattr(module, "disable_adapters", False) for module in self._modules[0]):
            return None
        a, b = [], []
        for part, linear in enumerate(self._linears[0]):
            if found := [adapter for parts in self._adapters if (adapter := parts[part])]:
                a.append(torch.stack([adapter[0] for adapter in found]).to(self._dtype))
                block = (torch.stack([adapter[1] for adapter in found]) * found[0][2]).to(self._dtype)
                b.append(F.pad(block, (sum(ranks[:part]), sum(ranks[part + 1 :]))))
            else:
                shape = (len(self._linears), linear.out_features, sum(ranks))
                b.append(torch.zeros(shape, dtype=self._dtype, device=linear.weight.device))
        return torch.cat(a, 1), torch.cat(b, 1)

    def products(self, adapters: bool = True) -> list[Product]:
        """From the weights as they are now, differentiable."""
        products = []
        for index, linears in enumerate(self._linears):
            weight = self._frozen[index] if self._frozen else _joined([x.weight for x in linears], self._dtype)
            products.append(
                Product(weight, None if linears[0].bias is None else _joined([x.bias for x in linears], self._dtype))
            )
        if factors := adapters and self._factors():
            for product, a, b in zip(products, factors[0].unbind(), factors[1].unbind(), strict=True):
                product.a, product.b = a, b
        return products

    def for_decoding(self, merge: bool) -> list[Product]:
        """The current weights at addresses that never change, as CUDA graphs need.

        A merged copy is rebuilt from the untouched base each time, since merging and unmerging in place would drift.
        """
        fresh = self.products()
        if not self._decoding:
            self._merges = merge and not self.quantised and fresh[0].a is not None
        for index, product in enumerate(fresh):
            kept = self._decoding[index] if index < len(self._decoding) else None
            if self._merges and not isinstance(product.weight, Tensor):
                out = kept.weight if kept and isinstance(kept.weight, Tensor) else torch.empty_like(product.weight())
                if product.a is None or product.b is None:
                    out.copy_(product.weight())
                else:
                    torch.addmm(product.weight(), product.b, product.a, out=out)
                product = Product(out, product.bias)
            if kept is None:
                self._decoding.append(replace(product, decodes=True))
                continue
            for old, new in zip(vars(kept).values(), vars(product).values(), strict=True):
                if isinstance(old, Tensor) and old is not new:
                    old.zero_() if new is None else old.copy_(new)
        return self._decoding
