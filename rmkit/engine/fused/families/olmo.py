"""OLMo: the first is Llama with plain LayerNorms; OLMo 2 and 3 normalise each block's output, not its input."""

from __future__ import annotations

from functools import cached_property
from typing import ClassVar

import torch
from torch import Tensor

from rmkit.engine.fused.families.llama import Llama
from rmkit.engine.fused.family import Layer, Stream
from rmkit.models.internals import Network
from rmkit_kernels.rms_norm import add_rms_norm

LAYER_NORM_EPS = 1e-5  # fixed in transformers' OlmoLayerNorm


class Olmo(Llama):
    """Its norms have no weights, and it may clip queries, keys and values."""

    model_types: ClassVar[tuple[str, ...]] = ("olmo",)

    @cached_property
    def _ones(self) -> Tensor:
        return torch.ones(self.config.hidden_size, device=self.model.device)

    def add_and_norm(self, norm: Network, stream: Stream) -> tuple[Tensor, Tensor]:
        return add_rms_norm(stream.residual, stream.pending, self._ones, LAYER_NORM_EPS, centred=True)

    def attend(self, layer: Layer, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        limit = self.config.clip_qkv
        if limit is not None:
            q, k, v = (heads.clamp(-limit, limit) for heads in (q, k, v))
        return super().attend(layer, q, k, v)


class Olmo2(Llama):
    """Queries and keys are normalised across all heads at once."""

    model_types: ClassVar[tuple[str, ...]] = ("olmo2", "olmo3")
    activation_factor = 1.2

    def layer(self, layer: Layer, stream: Stream) -> Stream:
        x = stream.total()
        x = layer.kept(x) + self.norm(layer.module.post_attention_layernorm, self.attention(layer, x))
        return Stream(x, self.norm(layer.module.post_feedforward_layernorm, self.mlp(layer, x)))

    def attend(self, layer: Layer, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        attention = layer.module.self_attn
        normed_q = self.norm(attention.q_norm, q.flatten(1))
        normed_k = self.norm(attention.k_norm, k.flatten(1))
        return super().attend(layer, normed_q.view(q.shape), normed_k.view(k.shape), v)
