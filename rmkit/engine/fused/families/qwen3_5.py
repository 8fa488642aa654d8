"""Qwen3.5: a hybrid, whose layers are mostly Gated DeltaNets, with gated attention in between.

A DeltaNet's state after the prompt is handed to each response, so the prompt is computed once here too.
"""

from __future__ import annotations

from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from rmkit.engine.base import Unsupported
from rmkit.engine.fused.families.llama import ATTENTION_JOINS, MLP_JOINS, Llama
from rmkit.engine.fused.family import Joins, Layer
from rmkit.models import internals
from rmkit.models.internals import Network
from rmkit_kernels.fla_delta_rule import Heads, choose_delta_rule
from rmkit_kernels.rms_norm import add_rms_norm
from rmkit_kernels.tree_conv import tree_conv_silu

DELTA_NET_JOINS = {
    "delta_in": tuple(f"linear_attn.in_proj_{name}" for name in ("qkv", "z", "b", "a")),
    "delta_out": ("linear_attn.out_proj",),
}


class Qwen35(Llama):
    """It trains and scores here. It samples through transformers' `generate`, which keeps the DeltaNets' states."""

    model_types: ClassVar[tuple[str, ...]] = ("qwen3_5_text",)
    layer_types = frozenset({"full_attention", "linear_attention"})
    activation_factor = 2.5
    norm_offset = 1.0

    def __init__(self, model: Network, dtype: torch.dtype) -> None:
        super().__init__(model, dtype)
        heads = Heads(
            keys=self.config.linear_num_key_heads,
            key_dim=self.config.linear_key_head_dim,
            values=self.config.linear_num_value_heads,
            value_dim=self.config.linear_value_head_dim,
        )
        self._delta_rule = choose_delta_rule(heads, model.device, dtype)

    def joins(self, module: Network) -> Joins:
        if not hasattr(module, "linear_attn"):
            return ATTENTION_JOINS | MLP_JOINS
        convolution = module.linear_attn.conv1d
        if internals.base_layer(convolution) is not convolution:
            raise Unsupported("its convolutions have an adapter")
        return DELTA_NET_JOINS | MLP_JOINS

    def attention(self, layer: Layer, x: Tensor) -> Tensor:
        if "delta_in" in layer.linears:
            return layer.linears["delta_out"](layer.kept(self._delta_net(layer, x)))
        return layer.linears["out"](layer.kept(self._gated_attention(layer, x)))

    def _gated_attention(self, layer: Layer, x: Tensor) -> Tensor:
        attention = layer.module.self_attn
        heads = self.config.num_attention_heads
        kv_heads = self.config.num_key_value_heads
        projected = layer.linears["qkv"](x).unflatten(1, (-1, attention.head_dim))
        q_and_gate, k, v = projected.split([2 * heads, kv_heads, kv_heads], 1)
        q, gate = q_and_gate.unflatten(1, (heads, 2)).unbind(2)
        attended = self.attend(layer, self.norm(attention.q_norm, q), self.norm(attention.k_norm, k), v)
        return attended * gate.sigmoid().flatten(1)

    def _delta_net(self, layer: Layer, x: Tensor) -> Tensor:
        net = layer.module.linear_attn
        layout = layer.row.layout
        assert layout is not None  # a hybrid never takes a decoding step here
        widths = [2 * net.key_dim + net.value_dim, net.value_dim, net.num_v_heads, net.num_v_heads]
        qkv, gate, write_logits, decay_logits = layer.linears["delta_in"](x).split(widths, 1)

        qkv = tree_conv_silu(qkv, net.conv1d.weight[:, 0], layout)
        q, k, v = qkv.split([net.key_dim, net.key_dim, net.value_dim], 1)
        q = q.unflatten(1, (-1, net.head_k_dim))
        k = k.unflatten(1, (-1, net.head_k_dim))
        v = v.unflatten(1, (-1, net.head_v_dim))
        log_decay = -net.A_log.float().exp() * F.softplus(decay_logits.float() + net.dt_bias)
        output = self._delta_rule(q, k, v, log_decay, write_logits.float().sigmoid(), layout)

        _, normed = add_rms_norm(output, None, net.norm.weight, self.config.rms_norm_eps)  # this one has no offset
        return normed.flatten(1) * F.silu(gate)
