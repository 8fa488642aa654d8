"""Qwen3.5: a hybrid, whose layers are mostly Gated DeltaNets, with gated attention in between.

A DeltaNet's state after the prompt is handed to each response, so the prompt is computed once here too, in
training and in decoding.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from rmkit.engine.base import Unsupported
from rmkit.engine.fused.families.llama import ATTENTION_JOINS, MLP_JOINS, Llama
from rmkit.engine.fused.family import Joins, Layer
from rmkit.models import internals
from rmkit.models.internals import Network
from rmkit_kernels.delta_rule import gated_delta_rule
from rmkit_kernels.delta_step import DeltaMemory, DeltaNet, delta_step, last_inputs
from rmkit_kernels.fla_delta_rule import Heads, choose_delta_rule
from rmkit_kernels.rms_norm import add_rms_norm
from rmkit_kernels.tree_conv import tree_conv_silu

DELTA_NET_JOINS = {
    "delta_in": tuple(f"linear_attn.in_proj_{name}" for name in ("qkv", "z", "b", "a")),
    "delta_out": ("linear_attn.out_proj",),
}


class Qwen35(Llama):
    model_types: ClassVar[tuple[str, ...]] = ("qwen3_5_text",)
    layer_types = frozenset({"full_attention", "linear_attention"})
    activation_factor = 2.5
    norm_offset = 1.0
    norms_each_head = True

    def __init__(self, model: Network, dtype: torch.dtype) -> None:
        super().__init__(model, dtype)
        self._heads = Heads(
            keys=self.config.linear_num_key_heads,
            key_dim=self.config.linear_key_head_dim,
            values=self.config.linear_num_value_heads,
            value_dim=self.config.linear_value_head_dim,
        )
        self._delta_rule = choose_delta_rule(self._heads, model.device, dtype)

    def joins(self, module: Network) -> Joins:
        if not hasattr(module, "linear_attn"):
            return ATTENTION_JOINS | MLP_JOINS
        convolution = module.linear_attn.conv1d
        if internals.base_layer(convolution) is not convolution:
            raise Unsupported("its convolutions have an adapter")
        return DELTA_NET_JOINS | MLP_JOINS

    def recurrent_memory(self) -> dict[int, Sequence[Tensor]]:
        heads = self._heads
        channels = 2 * heads.keys * heads.key_dim + heads.values * heads.value_dim
        memory = DeltaMemory(
            inputs=torch.empty(self.config.linear_conv_kernel_dim, channels, dtype=self.dtype, device="meta"),
            states=torch.empty(heads.values, heads.key_dim, heads.value_dim, dtype=torch.float32, device="meta"),
        )
        return {index: memory for index, module in enumerate(self.backbone.layers) if hasattr(module, "linear_attn")}

    def attention(self, layer: Layer, x: Tensor) -> Tensor:
        if "delta_in" in layer.linears:
            mix = self._delta_step if layer.row.layout is None else self._delta_net
            return layer.linears["delta_out"](layer.kept(mix(layer, layer.linears["delta_in"](x))))
        return layer.linears["out"](layer.kept(self._gated_attention(layer, x)))

    def _gated_attention(self, layer: Layer, x: Tensor) -> Tensor:
        attention = layer.module.self_attn
        heads = self.config.num_attention_heads
        kv_heads = self.config.num_key_value_heads
        projected = layer.linears["qkv"](x).unflatten(1, (-1, attention.head_dim))
        q_and_gate, k, v = projected.split([2 * heads, kv_heads, kv_heads], 1)
        q, gate = q_and_gate.unflatten(1, (heads, 2)).unbind(2)
        return self.attend(layer, q, k, v) * gate.sigmoid().flatten(1)

    def _delta_net(self, layer: Layer, projected: Tensor) -> Tensor:
        net = layer.module.linear_attn
        layout = layer.row.layout
        assert layout is not None
        widths = [2 * net.key_dim + net.value_dim, net.value_dim, net.num_v_heads, net.num_v_heads]
        inputs, gate, write_logits, decay_logits = projected.split(widths, 1)

        qkv = tree_conv_silu(inputs, net.conv1d.weight[:, 0], layout)
        q, k, v = qkv.split([net.key_dim, net.key_dim, net.value_dim], 1)
        q = q.unflatten(1, (-1, net.head_k_dim))
        k = k.unflatten(1, (-1, net.head_k_dim))
        v = v.unflatten(1, (-1, net.head_v_dim))
        log_decay = -net.A_log.float().exp() * F.softplus(decay_logits.float() + net.dt_bias)
        beta = write_logits.float().sigmoid()

        recurrence = layer.row.recurrence
        if recurrence is None:
            output = self._delta_rule(q, k, v, log_decay, beta, layout)
        else:  # a prefill, which hands each prompt's memory to its samples
            memory = DeltaMemory(*recurrence.memory[layer.index])
            states = memory.states.new_empty(len(layout.sizes), *memory.states.shape[1:])
            output = gated_delta_rule(q, k, v, log_decay, beta, layout, states)
            remembered = last_inputs(inputs, layout.upload(torch.tensor(layout.sizes)), memory.inputs.shape[1])
            memory.inputs[recurrence.slots] = remembered[recurrence.trees]
            memory.states[recurrence.slots] = states[recurrence.trees]

        _, normed = add_rms_norm(output, None, net.norm.weight, self.config.rms_norm_eps)  # this one has no offset
        return normed.flatten(1) * F.silu(gate)

    def _delta_step(self, layer: Layer, projected: Tensor) -> Tensor:
        net = layer.module.linear_attn
        recurrence = layer.row.recurrence
        assert recurrence is not None
        weights = DeltaNet(net.conv1d.weight[:, 0], net.A_log, net.dt_bias, net.norm.weight, self.config.rms_norm_eps)
        memory = DeltaMemory(*recurrence.memory[layer.index])
        return delta_step(projected, weights, memory, recurrence.slots, layer.row.positions)
