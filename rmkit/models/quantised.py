"""Quantise a model on loading, load one that is stored quantised, and turn either back into floating point."""

from __future__ import annotations

import importlib.util
import re
from typing import Any

import torch
from transformers import BitsAndBytesConfig, PreTrainedConfig
from transformers.pytorch_utils import Conv1D

from rmkit.errors import InputError
from rmkit.models.internals import Network, forget_weight_conversions, was_conv1d
from rmkit.models.library_errors import quietly
from rmkit.models.names import HEAD_NAMES, WRAPPER_NAMES, in_head, without_wrappers
from rmkit.models.stored_tensors import Shapes

# transformers matches each entry of a skip list from the start of a layer's name, as a regular expression.
OUTPUT_LAYERS = ("lm_head", "embed_out")
HEAD_LAYERS = tuple(rf"(.*\.)?{name}" for name in HEAD_NAMES)
ANY_WRAPPERS = rf"(({'|'.join(WRAPPER_NAMES)})\.)*"


def _require_bitsandbytes(what: str) -> None:
    if importlib.util.find_spec("bitsandbytes") is None:
        raise InputError(f"{what} needs bitsandbytes. Run `pip install bitsandbytes`.")


def stored_quantisation(config: PreTrainedConfig) -> dict[str, Any] | None:
    """The quantisation settings of a model that is stored quantised, such as a `-bnb-4bit` upload."""
    for holder in (config, config.get_text_config()):
        settings = getattr(holder, "quantization_config", None)
        if settings:
            return settings
    return None


def four_bit_config(compute_dtype: torch.dtype) -> BitsAndBytesConfig:
    """What --load-in-4bit asks for: NF4 in every linear layer but the heads."""
    _require_bitsandbytes("--load-in-4bit")
    return BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_compute_dtype=compute_dtype,
        llm_int8_skip_modules=[*OUTPUT_LAYERS, *HEAD_LAYERS],
    )


def fit_stored_quantisation(settings: dict[str, Any], stored_shapes: Shapes, compute_dtype: torch.dtype) -> None:
    """Edit a stored model's bitsandbytes settings for the class and the precision in which it is about to run.

    Its own skip list knows nothing of a new score head, and names layers as the class that saved it did. So the list is
    rebuilt from the files: a layer is quantised if its quantisation state is stored.
    """
    if not (settings.get("load_in_4bit") or settings.get("load_in_8bit")):
        return
    _require_bitsandbytes("A model that is stored in 4 or 8 bits")
    state_suffixes = (".weight.absmax", ".SCB")
    quantised = {
        name.removesuffix(suffix) for name in stored_shapes for suffix in state_suffixes if name.endswith(suffix)
    }
    matrices = {
        name.removesuffix(".weight")
        for name, shape in stored_shapes.items()
        if name.endswith(".weight") and len(shape) == 2
    }
    skipped = [ANY_WRAPPERS + re.escape(without_wrappers(name)) for name in sorted(matrices - quantised)]
    skipped += [name for name in OUTPUT_LAYERS if name not in map(without_wrappers, quantised)]
    if not any(map(in_head, quantised)):
        skipped += HEAD_LAYERS
    settings["llm_int8_skip_modules"] = [*(settings.get("llm_int8_skip_modules") or ()), *skipped]
    settings["bnb_4bit_compute_dtype"] = str(compute_dtype).removeprefix("torch.")


def rounds_activations(config: PreTrainedConfig) -> bool:
    """Whether a stored model computes in 8 bits, so that no floating-point copy can give exactly its outputs."""
    settings = stored_quantisation(config) or {}
    return bool(settings.get("load_in_8bit") or settings.get("activation_scheme"))


def is_quantised(model: Network) -> bool:
    """Whether a loaded model holds quantised weights."""
    return bool(getattr(model, "is_quantized", False))


def dequantise(model: Network) -> Network:
    """The model on the CPU in fp32, with exactly the values that its quantised weights stand for."""
    transposed = [name for name, module in model.named_modules() if was_conv1d(module)]
    try:
        with quietly():
            model.to("cpu")
            model.dequantize(torch.float32)
    except NotImplementedError as error:
        raise InputError(
            f"transformers cannot turn the quantised weights of {model.name_or_path} back into floating point, "
            "so no adapter can be merged into them. Export with --no-merge."
        ) from error
    forget_weight_conversions(model)
    for name in transposed:  # transformers made them nn.Linear, which would be saved the wrong way round
        linear = model.get_submodule(name)
        conv = Conv1D(linear.out_features, linear.in_features)
        conv.weight.data = linear.weight.data.T.contiguous()
        conv.bias = linear.bias
        model.set_submodule(name, conv)
    return model.float()
