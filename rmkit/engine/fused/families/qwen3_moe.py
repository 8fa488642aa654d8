"""Qwen3-MoE: Qwen3's attention, with a mixture of experts in place of most MLPs."""

from __future__ import annotations

from dataclasses import replace
from typing import ClassVar

import torch
from torch import Tensor

from rmkit.engine.fused.families.llama import ATTENTION_JOINS, MLP_JOINS
from rmkit.engine.fused.families.qwen3 import Qwen3
from rmkit.engine.fused.family import Joins, Layer, Stream
from rmkit.models import internals
from rmkit.models.internals import Network
from rmkit_kernels.experts import can_group, grouped_experts


class Qwen3Moe(Qwen3):
    """The router is the model's own. So are the experts in a decoding step, or if they have an adapter."""

    model_types: ClassVar[tuple[str, ...]] = ("qwen3_moe",)
    activation_factor = 2.0

    def joins(self, module: Network) -> Joins:
        if hasattr(module.mlp, "experts"):
            return ATTENTION_JOINS
        return ATTENTION_JOINS | MLP_JOINS

    def layer(self, layer: Layer, stream: Stream) -> Stream:
        """A router that trains sees every token in the last layer too, for its load-balancing loss."""
        router = getattr(layer.module.mlp, "gate", None)
        if layer.keep is None or router is None or not any(weight.requires_grad for weight in router.parameters()):
            return super().layer(layer, stream)
        return Stream(layer.kept(super().layer(replace(layer, keep=None), stream).total()))

    def mlp(self, layer: Layer, x: Tensor) -> Tensor:
        if "gate_up" in layer.linears:
            return super().mlp(layer, x)
        block = layer.module.mlp
        experts = block.experts
        has_adapter = internals.base_layer(experts) is not experts
        # The model's own modules may hold fp32 weights that train.
        with torch.autocast(x.device.type, self.dtype, enabled=self.dtype != torch.float32, cache_enabled=False):
            if has_adapter or layer.row.layout is None or not can_group(x, experts.down_proj):
                return block(x[None])[0].to(self.dtype)
            _, routing_weights, chosen = block.gate(x)
        gate_up = experts.gate_up_proj.to(self.dtype)
        down = experts.down_proj.to(self.dtype)
        return grouped_experts(x, gate_up, down, chosen, routing_weights.to(self.dtype), self.activation)
