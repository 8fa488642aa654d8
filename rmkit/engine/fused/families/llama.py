"""Llama's decoder layer, which most other families vary: pre-norm attention, then a gated MLP."""

from __future__ import annotations

from typing import ClassVar

from torch import Tensor

from rmkit.engine.fused.family import Family, Joins, Layer, Stream
from rmkit.engine.fused.projections import gated_mlp
from rmkit.engine.thresholds import sliding_window
from rmkit.models.internals import Network
from rmkit_kernels.rms_norm import add_normed_rms_norm, add_rms_norm
from rmkit_kernels.rope import norm_and_rope, rope

ATTENTION_JOINS = {
    "qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "out": ("self_attn.o_proj",),
}
MLP_JOINS = {"gate_up": ("mlp.gate_proj", "mlp.up_proj"), "down": ("mlp.down_proj",)}


class Llama(Family):
    """Also the families that differ only in their configs: windows, biases, and layers without rotary embeddings."""

    model_types: ClassVar[tuple[str, ...]] = ("llama", "mistral", "qwen2", "smollm3")
    norm_offset: ClassVar[float] = 0.0  # added to every norm's weight
    norms_each_head: ClassVar[bool] = False  # queries and keys pass `q_norm` and `k_norm` before they are rotated

    def joins(self, module: Network) -> Joins:
        return ATTENTION_JOINS | MLP_JOINS

    def embed(self, ids: Tensor) -> Tensor:
        return self.backbone.embed_tokens(ids).to(self.dtype)

    def layer(self, layer: Layer, stream: Stream) -> Stream:
        residual, x = self.add_and_norm(layer.module.input_layernorm, stream)
        stream = Stream(layer.kept(residual), self.attention(layer, x))
        residual, x = self.add_and_norm(layer.module.post_attention_layernorm, stream)
        return Stream(residual, self.mlp(layer, x))

    def final_norm(self, stream: Stream) -> Tensor:
        _, hidden = self.add_and_norm(self.backbone.norm, stream)
        return hidden

    def add_and_norm(self, norm: Network, stream: Stream) -> tuple[Tensor, Tensor]:
        """The residual stream with its pending addition made, and its RMSNorm."""
        residual, pending, pending_norm = stream
        eps = self.config.rms_norm_eps
        if pending is not None and pending_norm is not None:
            return add_normed_rms_norm(residual, pending, pending_norm, norm.weight, eps, self.norm_offset)
        return add_rms_norm(residual, pending, norm.weight, eps, self.norm_offset)

    def norm(self, norm: Network, x: Tensor) -> Tensor:
        """RMSNorm over the last dimension."""
        _, normed = self.add_and_norm(norm, Stream(x))
        return normed

    def attention(self, layer: Layer, x: Tensor) -> Tensor:
        """The attention block's output, for the kept tokens."""
        attention = layer.module.self_attn
        kv_heads = self.config.num_key_value_heads
        heads = layer.linears["qkv"](x).unflatten(1, (-1, attention.head_dim))
        q, k, v = heads.split([self.config.num_attention_heads, kv_heads, kv_heads], 1)
        return layer.linears["out"](layer.kept(self.attend(layer, q, k, v)))

    def attend(self, layer: Layer, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Rotate and attend: [tokens, heads, head_dim] to [tokens, heads * head_dim]."""
        attention = layer.module.self_attn
        if getattr(attention, "use_rope", True):
            q, k = self._rotated(layer, q, k)
        window = sliding_window(self.config, layer.index)
        return layer.row.attend(layer.index, q, k, v, attention.scaling, window, self.softcap).flatten(1)

    def _rotated(self, layer: Layer, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        if not self.norms_each_head:
            return rope(q, k, *layer.rotation)
        q_norm = layer.module.self_attn.q_norm
        k_norm = layer.module.self_attn.k_norm
        if layer.row.decoding:
            eps = self.config.rms_norm_eps
            return norm_and_rope(q, k, q_norm.weight, k_norm.weight, eps, self.norm_offset, *layer.rotation)
        return rope(self.norm(q_norm, q), self.norm(k_norm, k), *layer.rotation)

    @property
    def softcap(self) -> float:
        """The cap on attention scores, or 0."""
        return 0.0

    def mlp(self, layer: Layer, x: Tensor) -> Tensor:
        """The MLP block's output."""
        return gated_mlp(x, layer.linears["gate_up"], layer.linears["down"], self.activation)
