"""The one module that touches private or undocumented names of transformers, peft and bitsandbytes.

When an upgrade of one of them breaks rmkit, look here first.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

import peft
import torch
from peft.tuners.lora import LoraLayer
from peft.utils.other import get_pattern_key
from peft.utils.transformers_weight_conversion import convert_peft_config_for_transformers
from torch import Tensor, nn
from transformers import GenerationConfig, PreTrainedConfig
from transformers.core_model_loading import revert_weight_conversion
from transformers.modeling_utils import remove_tied_weights_from_state_dict
from transformers.pytorch_utils import Conv1D

# A transformers model, perhaps wrapped by peft. Its attributes depend on the architecture, so no class describes it.
Network: TypeAlias = Any


def unwrap(model: Network) -> Network:
    """The transformers model inside a peft one."""
    if isinstance(model, peft.PeftModel):
        return model.get_base_model()
    return model


def layer_class_names(model: Network) -> set[str]:
    """The classes of the blocks that must stay on one device, which are the units of sharding."""
    return set(unwrap(model)._no_split_modules or ())


def supports_attention_backend(model: Network) -> bool:
    """Whether the model's attention goes through `AttentionInterface`, where it can be replaced."""
    return bool(getattr(unwrap(model), "_supports_attention_backend", False))


def attention_implementation(config: PreTrainedConfig) -> str:
    """The name of the attention function that the layers with this config call."""
    return str(config._attn_implementation)


def set_attention_implementation(config: PreTrainedConfig, name: str) -> None:
    """Switch the attention function of this config alone. The public setter also changes every sub-config."""
    config._attn_implementation_internal = name


def enable_activation_checkpointing(model: Network, context_fn: Callable[[], object]) -> None:
    """Recompute each layer's activations in the backward pass, under `context_fn`, while dropout stays off."""
    inner = unwrap(model)
    enable = getattr(inner, "activation_checkpointing_enable", None)  # its name in later versions of transformers
    if enable is None:
        enable = inner.gradient_checkpointing_enable
    enable({"use_reentrant": False, "context_fn": context_fn})
    for module in inner.modules():
        if getattr(module, "gradient_checkpointing", False):
            module.training = True  # transformers recomputes only when training; the children stay in eval mode


def routers(model: Network) -> dict[nn.Module, int]:
    """The layers whose outputs transformers returns as `router_logits`, each with the index of that output."""
    inner = unwrap(model)
    recorders = []  # an OutputRecorder, or just a class
    for module in inner.modules():
        declared = (getattr(module, "_can_record_outputs", None) or {}).get("router_logits", [])
        recorders += declared if isinstance(declared, list) else [declared]
    found = {}
    for recorder, (name, module) in itertools.product(recorders, inner.named_modules()):
        place = getattr(recorder, "layer_name", None) or ""
        if isinstance(module, getattr(recorder, "target_class", recorder)) and place in name:
            with_adapter = inner.get_submodule(name.removesuffix(".base_layer"))
            found[with_adapter] = getattr(recorder, "index", 1)
    return found


def keep_4bit_layout(model: Network) -> None:
    """On some CPUs a 4-bit layer in eval mode would repack its weight into a form that has no backward pass."""
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False


def forget_weight_conversions(model: Network) -> None:
    """Keep `save_pretrained` from undoing the steps that loaded quantised weights, as transformers 5.17 tries to."""
    model._weight_conversions = None


def as_stored(model: Network, tensors: dict[str, Tensor], *, repeat_tied: bool = False) -> dict[str, Tensor]:
    """Some layers' tensors as `save_pretrained` writes them: tied ones once, and in the layout of the model's files."""
    return revert_weight_conversion(
        model, tensors if repeat_tied else remove_tied_weights_from_state_dict(tensors, model)
    )


def was_conv1d(module: nn.Module) -> bool:
    """Whether a quantised layer replaced a GPT-2 `Conv1D`, which stores its weight transposed."""
    return getattr(module, "source_cls", None) is Conv1D


def mark_as_edited(generation_config: GenerationConfig) -> None:
    """Keep transformers from rebuilding this generation config from the model's config."""
    generation_config._from_model_config = False


def mark_untied(model: Network) -> None:
    """Keep transformers from making the output layer and the embeddings one matrix."""
    model.config.tie_word_embeddings = False
    model.config.get_text_config().tie_word_embeddings = False


def _untie_adapted_tables(model: Network) -> None:
    """peft would add the adapter of one tied table into the weight that both share, and so change the other."""
    tables = (model.get_input_embeddings(), model.get_output_embeddings())
    if tables[1] is None or not any(isinstance(table, LoraLayer) for table in tables):
        return
    embeddings, output = (getattr(table, "base_layer", table) for table in tables)
    if output.weight is embeddings.weight:
        output.weight = nn.Parameter(output.weight.detach().clone(), requires_grad=False)
        mark_untied(model)


def merge_adapter(model: Network) -> Network:
    """The transformers model with the adapter added into its weights, and no trace of peft."""
    _untie_adapted_tables(unwrap(model))
    merged = model.merge_and_unload()
    vars(merged).pop("peft_config", None)
    return merged


def adapter_prefix(model: Network) -> str:
    """What the names of an adapter's own tensors contain, such as `lora_`."""
    return str(model.base_model.prefix)


def adapted_names(model: Network) -> list[str]:
    """The layers and parameters that have an adapter, by their names in the transformers model."""
    return [*model.base_model.targeted_module_names, *model.base_model.targeted_parameter_names]


def convert_expert_targets(config: peft.LoraConfig, model: Network) -> None:
    """Do now what peft does when it adds an adapter: turn the old names of some families' experts into parameters."""
    convert_peft_config_for_transformers(config, model, None)


def pattern_value(patterns: Mapping[str, int], layer: str) -> int | None:
    """What a `rank_pattern` or `alpha_pattern` gives this layer, if anything."""
    return patterns.get(get_pattern_key(list(patterns), layer))


class LoraFactors(NamedTuple):
    """A layer's LoRA: its update is `scaling * b @ a`."""

    a: Tensor
    b: Tensor
    scaling: float


def base_layer(module: nn.Module) -> Network:
    """The layer inside one of peft's wrappers, or the module itself."""
    return getattr(module, "base_layer", module)


def own_weight(table: Network) -> Any:
    """A token table's parameter, or None. With trainable rows, peft's `weight` would build the whole matrix anew."""
    wrapped: Network = getattr(table, "token_adapter", table)
    return getattr(base_layer(wrapped), "weight", None)


def has_lora(module: object) -> bool:
    """Whether peft has put a LoRA on this layer."""
    return hasattr(module, "lora_A")


def plain_lora(module: Network) -> LoraFactors | None:
    """The factors of a wrapped layer, if exactly one unmerged LoRA is active, without a bias or a variant like DoRA."""
    active = [name for name in getattr(module, "active_adapters", ()) if name in getattr(module, "lora_A", ())]
    if len(active) != 1 or module.lora_variant or module.merged:
        return None
    (name,) = active
    if module.lora_B[name].bias is not None:
        return None
    return LoraFactors(module.lora_A[name].weight, module.lora_B[name].weight, module.scaling[name])


def adapters_disabled(module: nn.Module) -> bool:
    """Whether peft's `disable_adapter` has switched this layer's adapter off."""
    return bool(getattr(module, "disable_adapters", False))


def lora_dropouts(model: Network) -> list[nn.Module]:
    """The dropout layers in front of the model's LoRAs."""
    in_loras = [module for name, module in model.named_modules() if "lora_dropout" in name]
    return [module for module in in_loras if isinstance(module, nn.Dropout) and module.p > 0]


def rope_frequencies(rotary: nn.Module, layer_type: str) -> tuple[Tensor, float]:
    """The inverse frequencies of a rotary embedding for one type of layer, and the scale on its cosines and sines."""
    prefix = f"{layer_type}_" if hasattr(rotary, f"{layer_type}_inv_freq") else ""
    return getattr(rotary, f"{prefix}inv_freq"), getattr(rotary, f"{prefix}attention_scaling")


def reset_dynamic_rope(model: Network) -> None:
    """Dynamic rotary embeddings keep the frequencies of the longest sequence so far, until they see a short one."""
    for module in model.modules():
        if not hasattr(module, "original_max_seq_len"):
            continue
        start = torch.zeros(1, 1, dtype=torch.long, device=model.device)
        if isinstance(module.rope_type, dict):
            for layer_type in module.rope_type:
                module(start.float(), start, layer_type)
        else:
            module(start.float(), start)
