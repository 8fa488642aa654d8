"""What a model family must say about itself to run on the fused engine."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from rmkit.engine.base import Unsupported
from rmkit.engine.fused.projections import FusedLinear
from rmkit.engine.row import Row
from rmkit.engine.tree_engine import ATTENTION_LAYERS
from rmkit.models import internals
from rmkit.models.internals import Network
from rmkit_kernels.gated_activation import Activation
from rmkit_kernels.rope import Rotation, rotation

# transformers' names for the activations that the gated kernel has.
ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
}

Joins = Mapping[str, Sequence[str]]  # each fused linear's name, and the modules of a layer that it joins


class Stream(NamedTuple):
    """The residual stream is `residual + pending`. The next norm makes the addition, in the same pass."""

    residual: Tensor
    pending: Tensor | None = None
    pending_norm: Tensor | None = None  # only in decoding: the weight of a norm that `pending` has yet to pass

    def total(self) -> Tensor:
        """With the addition made now."""
        return self.residual if self.pending is None else self.residual + self.pending


@dataclass(frozen=True)
class Layer:
    """One layer, in one forward."""

    index: int
    module: Network  # the model's own layer, for its norms and whatever else is not a fused linear
    linears: Mapping[str, FusedLinear]
    rotation: Rotation
    row: Row
    keep: Tensor | None  # set in the last layer: once tokens have mixed, only these need go on

    def kept(self, x: Tensor) -> Tensor:
        """The rows of `x` that need go on."""
        return x if self.keep is None else x.index_select(0, self.keep)


class Family(ABC):
    """The forward of one architecture, on [tokens, width] tensors.

    To add one, put a subclass in a new file in `families/`. Most subclass `Llama`, and override what differs.
    """

    model_types: ClassVar[tuple[str, ...]] = ()  # of the text config
    layer_types: ClassVar[frozenset[str]] = ATTENTION_LAYERS
    activation_key: ClassVar[str] = "hidden_act"  # where the config names the MLP's activation
    activation_factor: ClassVar[float] = 1.0  # memory per token in training, relative to Llama's

    def __init__(self, model: Network, dtype: torch.dtype) -> None:
        self.model = model
        self.dtype = dtype
        self.config = model.config.get_text_config()
        self.backbone = getattr(model.base_model, "language_model", model.base_model)
        if not type(self.backbone).__module__.startswith("transformers.models."):
            raise Unsupported("its layers are its own code")
        activation = getattr(self.config, self.activation_key)
        if activation not in ACTIVATIONS:
            raise Unsupported(f"its activation, {activation}, has no fused kernel")
        self.activation = ACTIVATIONS[activation]

    @abstractmethod
    def joins(self, module: Network) -> Joins:
        """The fused linears of one of the model's layers."""

    @abstractmethod
    def embed(self, ids: Tensor) -> Tensor:
        """The input of the first layer."""

    @abstractmethod
    def layer(self, layer: Layer, stream: Stream) -> Stream:
        """Run one layer."""

    @abstractmethod
    def final_norm(self, stream: Stream) -> Tensor:
        """The final hidden states."""

    def recurrent_memory(self) -> dict[int, Sequence[Tensor]]:
        """By recurrent layer, tensors shaped as what it remembers of one sample."""
        return {}

    def rotations(self, positions: Tensor) -> list[Rotation]:
        """Each layer's rotary cosines and sines, computed once for each set of frequencies."""
        layer_types = getattr(self.config, "layer_types", None) or [""] * len(self.backbone.layers)
        by_frequencies: dict[int, Rotation] = {}
        by_layer = []
        for layer_type in layer_types:
            frequencies, scale = internals.rope_frequencies(self.backbone.rotary_emb, layer_type)
            if id(frequencies) not in by_frequencies:
                by_frequencies[id(frequencies)] = rotation(positions, frequencies, scale)
            by_layer.append(by_frequencies[id(frequencies)])
        return by_layer


class EncoderFamily(Family):
    """A family whose tokens see both ways. It has no token types: an encoder that takes them runs on `packed`."""

    @abstractmethod
    def classify(self, hidden: Tensor, lengths: Sequence[int]) -> Tensor:
        """The classifier's outputs [sequences, labels], from the hidden states of sequences that lie end to end."""
