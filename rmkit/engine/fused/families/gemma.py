"""Gemma 2 and 3: Llama's layer with GeGLU, more norms, and norm weights that are stored as offsets from one."""

from __future__ import annotations

from typing import ClassVar

from torch import Tensor

from rmkit.engine.fused.families.llama import Llama
from rmkit.engine.fused.family import Layer, Stream
from rmkit.models.internals import Network


class Gemma2(Llama):
    """Each block's output is normalised too, and attention scores are soft-capped."""

    model_types: ClassVar[tuple[str, ...]] = ("gemma2",)
    activation_key = "hidden_activation"
    activation_factor = 1.2
    norm_offset = 1.0

    @property
    def softcap(self) -> float:
        return float(self.config.attn_logit_softcapping or 0)

    def layer(self, layer: Layer, stream: Stream) -> Stream:
        module = layer.module
        residual, x = self.add_and_norm(module.input_layernorm, stream)
        stream = self._adding(layer, layer.kept(residual), self.attention(layer, x), module.post_attention_layernorm)
        residual, x = self.add_and_norm(module.pre_feedforward_layernorm, stream)
        return self._adding(layer, residual, self.mlp(layer, x), module.post_feedforward_layernorm)

    def _adding(self, layer: Layer, residual: Tensor, output: Tensor, norm: Network) -> Stream:
        """The stream with a block's normalised output. Decoding leaves that norm to the kernel of the next."""
        if layer.row.decoding:
            return Stream(residual, output, norm.weight)
        return Stream(residual, self.norm(norm, output))


class Gemma3(Gemma2):
    """A norm on each head's queries and keys takes the place of the soft cap."""

    model_types: ClassVar[tuple[str, ...]] = ("gemma3_text",)
    norms_each_head = True

    @property
    def softcap(self) -> float:
        return 0.0
