"""The code on a model card: how to load the model with stock libraries and give it text as rmkit does."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rmkit.results.dependencies import ADAPTER_CONFIG, RECORD


def read_json(file: Path) -> dict[str, Any]:
    """Empty if there is no such file."""
    return json.loads(file.read_text("utf-8")) if file.is_file() else {}


def usage_code(folder: Path, *, scorer: bool) -> list[str]:
    """Lines of Python that use `PATH`, `prompt` and, for a reward model, `answer`."""
    record = read_json(folder / RECORD)
    config = read_json(folder / "config.json")
    adapter = read_json(folder / ADAPTER_CONFIG)
    rendering = record.get("rendering", {})
    is_seq2seq = bool(config.get("is_encoder_decoder")) or adapter.get("task_type") == "SEQ_2_SEQ_LM"
    if scorer:
        attributes = record.get("attributes") or []
        loading = _loading("SequenceClassification", config, adapter, labels=len(attributes) or 1)
        return [*loading, "", *_scoring_inputs(folder, rendering), *_scoring(attributes)]
    loading = _loading("Seq2SeqLM" if is_seq2seq else "CausalLM", config, adapter)
    return [*loading, "", *_prompt_inputs(rendering), *_generating(is_seq2seq)]


def _loading(kind: str, config: Mapping[str, Any], adapter: Mapping[str, Any], labels: int = 0) -> list[str]:
    auto = f"AutoPeftModelFor{kind}" if adapter else f"AutoModelFor{kind}"
    imports = [f"from transformers import {auto}, AutoTokenizer"]
    arguments = ["PATH"]
    if adapter:
        imports = [f"from peft import {auto}", "from transformers import AutoTokenizer"]
    if adapter and labels:
        arguments += [f"num_labels={labels}", "pad_token_id=tokenizer.pad_token_id"]
    if "auto_map" in config:
        arguments.append("trust_remote_code=True")
    return [
        *imports,
        "",
        "tokenizer = AutoTokenizer.from_pretrained(PATH)",
        f"model = {auto}.from_pretrained({', '.join(arguments)})",
    ]


def _is_templated(rendering: Mapping[str, Any]) -> bool:
    return bool(rendering.get("wraps_plain")) or rendering.get("trained_on") == "messages"


def _templated(chat: str, rendering: Mapping[str, Any], *arguments: str) -> list[str]:
    """A template usually writes the special tokens itself, and the tokenizer must then not add them again."""
    given = ["chat", "tokenize=False", *arguments]
    if rendering.get("kwargs"):
        given.append(f"**{rendering['kwargs']!r}")
    adds_special_tokens = rendering.get("adds_special_tokens", False)
    return [
        f"chat = {chat}",
        f"text = tokenizer.apply_chat_template({', '.join(given)})",
        f'inputs = tokenizer(text, add_special_tokens={adds_special_tokens}, return_tensors="pt")',
    ]


def _scoring_inputs(folder: Path, rendering: Mapping[str, Any]) -> list[str]:
    if rendering.get("text_pair"):
        return ['inputs = tokenizer(prompt, answer, return_tensors="pt")  # two texts, and no chat template']
    if _is_templated(rendering):
        chat = '[{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]'
        return _templated(chat, rendering)
    end = " + tokenizer.eos_token" if _needs_eos(folder) else ""
    return [f'inputs = tokenizer(prompt + answer{end}, return_tensors="pt")  # plain text, and no chat template']


def _needs_eos(folder: Path) -> bool:
    """Whether the tokenizer has an EOS token, and does not close a text by itself."""
    from tokenizers import Tokenizer

    if not read_json(folder / "tokenizer_config.json").get("eos_token"):
        return False
    file = folder / "tokenizer.json"
    return not (file.is_file() and Tokenizer.from_file(str(file)).encode("a").special_tokens_mask[-1])


def _scoring(attributes: list[str]) -> list[str]:
    if len(attributes) < 2:
        return ["score = model(**inputs).logits[0, 0]"]
    return [f"scores = dict(zip({attributes!r}, model(**inputs).logits[0].tolist()))"]


def _prompt_inputs(rendering: Mapping[str, Any]) -> list[str]:
    if _is_templated(rendering):
        return _templated('[{"role": "user", "content": prompt}]', rendering, "add_generation_prompt=True")
    return ['inputs = tokenizer(prompt, return_tensors="pt")  # plain text, and no chat template']


def _generating(is_seq2seq: bool) -> list[str]:
    new_tokens = "output[0]" if is_seq2seq else "output[0, inputs.input_ids.shape[1] :]"
    return [
        "output = model.generate(input_ids=inputs.input_ids, attention_mask=inputs.attention_mask, max_new_tokens=256)",
        f"answer = tokenizer.decode({new_tokens}, skip_special_tokens=True)",
    ]
