"""Load a model as a language model or a scorer, and make the right weights trainable.

Every stored tensor is used, every trained tensor is named, and every requested target matched, or the user is told.
"""

from __future__ import annotations

import copy

import torch

from rmkit.console import log
from rmkit.hardware import DTYPES, Hardware
from rmkit.models import unrecorded_base
from rmkit.models.base_model import auto_class, load_base
from rmkit.models.internals import Network, merge_adapter, unwrap
from rmkit.models.library_errors import loading, quietly
from rmkit.models.lora import add_adapter, check_adapter_coverage, describe_adapter
from rmkit.models.pretrained import Pretrained
from rmkit.models.quantised import dequantise, is_quantised
from rmkit.models.stored_adapter import StoredAdapter
from rmkit.models.token_rows import check_rows_train, count_rows, resize_rows
from rmkit.models.tuning import OnFinding, Tuning
from rmkit.results.findings import Finding

__all__ = ["Tuning", "count_weights", "load_merged", "load_model", "unwrap"]

CPU = torch.device("cpu")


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


def _with_stored_adapter(
    model: Network, pretrained: Pretrained, scorer: bool, tuning: Tuning | None, report: OnFinding
) -> Network:
    adapter = StoredAdapter(pretrained, model)
    rows = adapter.embedding_rows()
    if rows is None:
        # Without a record, as peft does: a tokenizer that has grown extends the matrices.
        rows = pretrained.record.get("embedding_rows") or max(count_rows(model), len(pretrained.tokenizer))
        rows = _rows_needed(rows, pretrained, tuning)
    with loading(pretrained.path):
        resize_rows(model, rows)
    return adapter.attach(_peft_task(model, scorer), trainable=tuning is not None, report=report).eval()


def _use_tokenizer_padding(model: Network, pretrained: Pretrained) -> None:
    """A scorer reads the last token that is not padding, and an adapter has no config.json to say which that is."""
    if pretrained.tokenizer.pad_token_id is not None:
        model.config.get_text_config().pad_token_id = pretrained.tokenizer.pad_token_id


def _make_trainable(model: Network, pretrained: Pretrained, scorer: bool, tuning: Tuning, report: OnFinding) -> Network:
    if pretrained.adapter and tuning.lora:
        log.info(f"{pretrained.path} is an adapter: training continues it, with its own rank and layers.")
    else:
        with loading(pretrained.path):
            if pretrained.adapter:
                model = merge_adapter(model)
            resize_rows(model, _rows_needed(count_rows(model), pretrained, tuning))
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
) -> Network:
    """The model in eval mode, so without dropout. Without `tuning` it is frozen; with it, what trains is fp32.

    A model that is stored quantised stays so, whatever `in_4bit` says. Findings go to `on_finding`, or to the log.
    """
    report = on_finding or _log_finding
    for caveat in pretrained.caveats:
        report(caveat)
    checks_witness = unrecorded_base.needs_witness(pretrained)
    if checks_witness and (scorer, in_4bit) != (pretrained.record["scorer"], pretrained.trained_in_4bit):
        checks_witness = False  # this load cannot give the recorded outputs, so a doubt costs a load of its own
        if unrecorded_base.is_in_doubt(pretrained):
            as_trained = {"scorer": pretrained.record["scorer"], "in_4bit": pretrained.trained_in_4bit}
            load_model(pretrained, hardware, **as_trained, on_finding=report)

    model = load_base(pretrained, hardware, scorer, tuning, in_4bit, report)
    if scorer and (tuning or pretrained.adapter):
        _use_tokenizer_padding(model, pretrained)
    if pretrained.adapter:
        model = _with_stored_adapter(model, pretrained, scorer, tuning, report)
    if checks_witness:
        unrecorded_base.check_witness(pretrained, model, hardware, report)

    if tuning:
        return _make_trainable(model, pretrained, scorer, tuning, report).eval()
    if not pretrained.adapter:
        resize_rows(model, _rows_needed(count_rows(model), pretrained, None))
    return model.requires_grad_(False).eval()


def count_weights(pretrained: Pretrained, scorer: bool) -> int:
    """The size of the model that `load_model` gives, without any adapter. It is built empty, from the config alone."""
    auto = auto_class(pretrained, scorer)
    with loading(pretrained.base.path), torch.device("meta"):
        model = auto.from_config(copy.deepcopy(pretrained.config), trust_remote_code=pretrained.trust_remote_code)
    return int(model.num_parameters())


def load_merged(pretrained: Pretrained, device: torch.device) -> Network:
    """A model that rmkit trained, on the CPU in fp32, where merging an adapter does not round a small update away.

    An adapter that learned against quantised weights is merged into exactly those values. `device` quantises them.
    """
    scorer = pretrained.record["scorer"]
    in_4bit = pretrained.trained_in_4bit
    in_fp32 = Hardware(CPU, torch.float32)
    hardware = Hardware(device, DTYPES[pretrained.record["dtype"]]) if in_4bit else in_fp32
    model = load_base(pretrained, hardware, scorer, None, in_4bit, _log_finding)
    if not pretrained.adapter:
        return model
    if is_quantised(model):
        model = dequantise(model)
    if scorer:
        _use_tokenizer_padding(model, pretrained)
    model = _with_stored_adapter(model, pretrained, scorer, None, _log_finding)
    if unrecorded_base.needs_witness(pretrained):
        unrecorded_base.check_witness(pretrained, model, in_fp32, _log_finding)
    with quietly():
        return merge_adapter(model)
