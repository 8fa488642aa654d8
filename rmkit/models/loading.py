"""Load a model as a language model or a scorer, with any saved adapter, and make the right weights trainable.

Every stored tensor is used, every trained tensor is named, and every requested target matched, or the user is told.
"""

from __future__ import annotations

from typing import Any

import peft
import torch
from torch import Tensor

from rmkit.console import log
from rmkit.errors import InputError
from rmkit.hardware import DTYPES, Hardware
from rmkit.models.base_model import load_base, needlessly_stored
from rmkit.models.internals import Network, adapter_prefix, mark_untied, merge_adapter, pattern_value, unwrap
from rmkit.models.library_errors import loading, quietly
from rmkit.models.lora import add_adapter, check_adapter_coverage, describe_adapter, with_adapter
from rmkit.models.names import Towers, in_head, matches, without_wrappers
from rmkit.models.pretrained import Pretrained
from rmkit.models.quantised import dequantise, is_quantised
from rmkit.models.shares import Shares
from rmkit.models.token_rows import check_rows_train, count_rows, embedding_tables, is_tied_only_by_config, resize_rows
from rmkit.models.tuning import OnFinding, Tuning
from rmkit.models.witness import check_base, is_base_in_doubt, needs_witness
from rmkit.results import findings
from rmkit.results.findings import Finding

PEFT_PREFIX = "base_model.model."

__all__ = ["Tuning", "load_merged", "load_model", "unwrap"]

CPU = torch.device("cpu")


class StoredAdapter:
    """An adapter's config and tensors, renamed for the model that they are about to join."""

    def __init__(self, pretrained: Pretrained, model: Network) -> None:
        self._pretrained = pretrained
        self._model = model
        self._towers = Towers.of(model, pretrained.config)
        self._layers = dict(model.named_modules())
        self._layer_names = {without_wrappers(name): name for name in self._layers}
        with loading(pretrained.path):
            self._config: Any = peft.PeftConfig.from_pretrained(pretrained.path, revision=pretrained.revision)
            stored = peft.load_peft_weights(pretrained.path, device="cpu", revision=pretrained.revision)
        if self._config.is_prompt_learning:
            raise InputError(f"{pretrained.path} is a prompt-tuning adapter, which rmkit cannot run. Use LoRA.")
        self._stored_names = [key.removeprefix(PEFT_PREFIX) for key in stored]
        self._tensors = {self._renamed_key(key): tensor for key, tensor in stored.items()}

    def _renamed(self, name: str) -> str:
        """This model's name for a layer or tensor. Text and multimodal classes nest the same layers differently."""
        parts = without_wrappers(name).split(".")
        for length in range(len(parts), 0, -1):
            layer = self._layer_names.get(".".join(parts[:length]))
            if layer:
                return ".".join([layer, *parts[length:]])
        return name

    def _renamed_key(self, key: str) -> str:
        if not key.startswith(PEFT_PREFIX):
            return key
        return PEFT_PREFIX + self._renamed(key.removeprefix(PEFT_PREFIX))

    def _renamed_target(self, target: str) -> str:
        """A target that is only the end of a name means the same in every class."""
        return target if without_wrappers(target) == target else self._renamed(target)

    def embedding_rows(self) -> int | None:
        """The size of the vocabulary that the adapter's tensors were saved with, if any of them shows it."""
        prefixes = tuple(f"{PEFT_PREFIX}{name}." for name in embedding_tables(self._model))
        for key, tensor in self._tensors.items():
            if not key.startswith(prefixes) or tensor.ndim != 2:
                continue
            if "lora_embedding_A" in key:
                return tensor.shape[1]
            if key.endswith(".weight") and "lora_A" not in key:
                return tensor.shape[0]
        return None

    def _target_stored_layers(self) -> None:
        """Name exactly the layers that have tensors: the stored targets may mean other layers in this class."""
        config = self._config
        stored_layers = {name.partition(".lora_")[0] for name in self._stored_names if ".lora_" in name}
        layers = {}
        for old in stored_layers:
            new = self._renamed(old)
            is_parameter = any(matches(f"{new}.weight", target) for target in config.target_parameters or ())
            if hasattr(self._layers.get(new), "weight") and not is_parameter:
                layers[old] = new
        if not layers:
            return
        config.target_modules = set(layers.values())
        config.exclude_modules = None
        config.layers_to_transform = None
        config.layers_pattern = None
        for attribute in ("rank_pattern", "alpha_pattern"):
            patterns = getattr(config, attribute) or {}
            by_layer = {new: pattern_value(patterns, old) for old, new in layers.items()}
            for_parameters = {
                pattern: value
                for pattern, value in patterns.items()
                if all(pattern_value({pattern: value}, old) is None for old in layers)
            }
            setattr(config, attribute, {name: value for name, value in by_layer.items() if value} | for_parameters)

    def _fit_config(self, task: str, trainable: bool) -> None:
        config = self._config
        config.task_type = task
        config.inference_mode = not trainable
        config.base_model_name_or_path = self._pretrained.base.path
        config.revision = self._pretrained.base.commit
        for attribute in ("modules_to_save", "target_parameters"):
            if getattr(config, attribute, None):
                setattr(config, attribute, [self._renamed_target(name) for name in getattr(config, attribute)])
        if isinstance(getattr(config, "trainable_token_indices", None), dict):
            tables = {self._renamed_target(name): rows for name, rows in config.trainable_token_indices.items()}
            config.trainable_token_indices = {  # a scorer has no output rows
                table: rows for table, rows in tables.items() if any(matches(name, table) for name in self._layers)
            } or None
        is_renamed = any(self._renamed(name) != name for name in self._stored_names)
        if isinstance(config, peft.LoraConfig) and (is_renamed or self._towers.is_multimodal):
            self._target_stored_layers()

    def _with_heads(self, model: Network, trainable: bool, report: OnFinding) -> dict[str, Tensor]:
        """The stored tensors, and the model's own score head where the adapter has none that fits."""
        tensors = dict(self._tensors)
        current = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
        for key, tensor in current.items():
            if adapter_prefix(model) in key:
                continue
            if key not in tensors and not in_head(key) and key not in self._towers:
                raise self._misfit(key)
            if trainable and in_head(key) and key in tensors and tensors[key].shape != tensor.shape:
                if tensor.ndim == 2:
                    message = f"The head of {self._pretrained.path} has several outputs, so a new one is trained."
                    report(findings.models.HEAD_REPLACED(message))
                del tensors[key]
            tensors.setdefault(key, tensor)
        return tensors

    def _misfit(self, key: str) -> InputError:
        return InputError(
            f"{self._pretrained.path} does not fit its base model {self._pretrained.base.path}: it has no weight for "
            f"{key.removeprefix(PEFT_PREFIX)}. Check base_model_name_or_path in its adapter_config.json."
        )

    def attach(self, task: str, *, trainable: bool, report: OnFinding) -> Network:
        """The peft model. Adapters on image and audio towers are kept, and stay frozen."""
        path = self._pretrained.path
        self._fit_config(task, trainable)
        with loading(path):
            model = with_adapter(self._model, self._config)
            for name, parameter in model.named_parameters():
                if name in self._towers:
                    parameter.requires_grad_(False)
                if parameter.requires_grad:  # before loading, or fp32 heads would be rounded on the way in
                    parameter.data = parameter.data.float()
            outcome = peft.set_peft_model_state_dict(model, self._with_heads(model, trainable, report))

        own = {name for name, _ in model.named_parameters() if adapter_prefix(model) in name}
        lacking = sorted(name for name in own.intersection(outcome.missing_keys) if name not in self._towers)
        if lacking:
            raise self._misfit(lacking[0])
        unused = [
            key.removeprefix(PEFT_PREFIX)
            for key in outcome.unexpected_keys
            if not needlessly_stored(key, self._towers, scorer=task == "SEQ_CLS")
            and ".modules_to_save." not in key  # peft stores a second copy of a resized table
        ]
        if unused:
            message = f"The adapter {path} stores {len(unused)} tensors that have no place in its base"
            report(findings.models.UNUSED_WEIGHTS(f"{message}, such as {min(unused)}."))
        return model


def _log_finding(finding: Finding) -> None:
    if finding.severity == "info":
        log.info(finding.message)
    else:
        log.warning(f"{finding.message} {finding.fix}")


def _peft_task(model: Network, scorer: bool) -> str:
    if scorer:
        return "SEQ_CLS"
    return "SEQ_2_SEQ_LM" if model.config.is_encoder_decoder else "CAUSAL_LM"


def _rows_needed(rows: int, pretrained: Pretrained, tuning: Tuning | None) -> int:
    """`rows`, or more if the data has a token beyond them."""
    if tuning and any(token >= rows for token in (*tuning.token_rows, *tuning.new_tokens)):
        return len(pretrained.tokenizer)
    return max(rows, pretrained.min_embedding_rows)


def _grow_tables(model: Network, pretrained: Pretrained, tuning: Tuning | None) -> None:
    """Add the rows that are needed, and keep an output layer that the config wrongly calls tied."""
    rows = _rows_needed(count_rows(model), pretrained, tuning)
    if rows != count_rows(model) and is_tied_only_by_config(model):
        if tuning and tuning.lora:  # whoever loads the adapter would resize the base by its config
            raise InputError(
                f"{pretrained.path} has an output layer of its own, which adding rows for new tokens would replace "
                "with the embeddings. Set tie_word_embeddings to false in its config.json."
            )
        mark_untied(model)
    resize_rows(model, rows)


def _with_stored_adapter(
    model: Network, pretrained: Pretrained, scorer: bool, tuning: Tuning | None, report: OnFinding
) -> Network:
    adapter = StoredAdapter(pretrained, model)
    rows = adapter.embedding_rows()
    if rows is None:
        # Without a record, as peft does: a tokenizer that has grown extends the matrices.
        rows = pretrained.record.embedding_rows or max(count_rows(model), len(pretrained.tokenizer))
        rows = _rows_needed(rows, pretrained, tuning)
    with loading(pretrained.path):
        resize_rows(model, rows)
    return adapter.attach(_peft_task(model, scorer), trainable=tuning is not None, report=report).eval()


def _use_tokenizer_padding(model: Network, pretrained: Pretrained) -> None:
    """A scorer reads the last token that is not padding, and an adapter has no config.json to say which that is."""
    if pretrained.tokenizer.pad_token_id is not None:
        model.config.get_text_config().pad_token_id = pretrained.tokenizer.pad_token_id


def _merged(model: Network, shares: Shares | None) -> Network:
    with quietly():
        if shares:
            shares.merge_adapter(model)
        return merge_adapter(model)


def _make_trainable(
    model: Network, pretrained: Pretrained, scorer: bool, tuning: Tuning, report: OnFinding, shares: Shares | None
) -> Network:
    if pretrained.adapter and tuning.lora:
        log.info(f"{pretrained.path} is an adapter: training continues it, with its own rank and layers.")
    else:
        with loading(pretrained.path):
            if pretrained.adapter:
                model = _merged(model, shares)
            _grow_tables(model, pretrained, tuning)
        if tuning.lora:
            model = add_adapter(model, pretrained, tuning, _peft_task(model, scorer))

    if tuning.lora:
        log.info(describe_adapter(model))
        check_adapter_coverage(model, pretrained, tuning, report)
        check_rows_train(model, pretrained.tokenizer, tuning, report)
    else:
        model.requires_grad_(True)
        log.info(f"Training all {model.num_parameters():,} weights.")
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.float()
    return model


def load_model(
    pretrained: Pretrained,
    hardware: Hardware,
    *,
    scorer: bool,
    tuning: Tuning | None = None,
    in_4bit: bool = False,
    on_finding: OnFinding | None = None,
    shares: Shares | None = None,
) -> Network:
    """The model in eval mode, so without dropout. Without `tuning` it is frozen; with it, what trains is fp32.

    A model that is stored quantised stays so, whatever `in_4bit` says. Findings go to `on_finding`, or to the log.
    With `shares`, it cannot run until it is sharded.
    """
    report = on_finding or _log_finding
    for caveat in pretrained.caveats:
        report(caveat)
    checks_witness = needs_witness(pretrained) and not shares
    if checks_witness and (scorer, in_4bit) != (pretrained.record.scorer, pretrained.trained_in_4bit):
        checks_witness = False  # this load cannot give the recorded outputs, so a doubt costs a load of its own
        if is_base_in_doubt(pretrained):
            load_model(
                pretrained,
                hardware,
                scorer=pretrained.record.scorer,
                in_4bit=pretrained.trained_in_4bit,
                on_finding=report,
            )

    model = load_base(pretrained, hardware, scorer, tuning, in_4bit, report, shares)
    if scorer and (tuning or pretrained.adapter):
        _use_tokenizer_padding(model, pretrained)
    if pretrained.adapter:
        model = _with_stored_adapter(model, pretrained, scorer, tuning, report)
    if checks_witness:
        check_base(pretrained, model, hardware, report)

    if tuning:
        return _make_trainable(model, pretrained, scorer, tuning, report, shares).eval()
    if not pretrained.adapter:
        _grow_tables(model, pretrained, None)
    return model.requires_grad_(False).eval()


def load_merged(pretrained: Pretrained, device: torch.device, shares: Shares | None = None) -> Network:
    """A model that rmkit trained, on the CPU in fp32, where merging an adapter does not round a small update away.

    An adapter that learned against quantised weights is merged into exactly those values. `device` quantises them.
    """
    scorer = pretrained.record.scorer
    in_4bit = pretrained.trained_in_4bit
    in_fp32 = Hardware(CPU, torch.float32)
    hardware = Hardware(device, DTYPES[pretrained.record.dtype]) if in_4bit else in_fp32
    model = load_base(pretrained, hardware, scorer, None, in_4bit, _log_finding, shares)
    if not pretrained.adapter:
        return model
    if is_quantised(model):
        model = dequantise(model)
    if scorer:
        _use_tokenizer_padding(model, pretrained)
    model = _with_stored_adapter(model, pretrained, scorer, None, _log_finding)
    if shares:
        shares.set_tables_aside(model)
    elif needs_witness(pretrained):
        check_base(pretrained, model, in_fp32, _log_finding)
    return _merged(model, shares)
