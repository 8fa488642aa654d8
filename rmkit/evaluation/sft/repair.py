"""`check-sft --fix`: a copy of a model with the faults in its config files corrected."""

from __future__ import annotations

import os
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import huggingface_hub

from rmkit.data.example import Example
from rmkit.evaluation.sft.files import ConfigFaults, config_eos_tokens, end_tokens
from rmkit.models.library_errors import loading
from rmkit.models.pretrained import Pretrained
from rmkit.models.saving import agree_on_stops
from rmkit.results.findings.sft import FIXED_COPY
from rmkit.results.result import Result
from rmkit.results.safety import staged_model
from rmkit.runtime import Model


def repair(
    model: Model, examples: Sequence[Example], faults: ConfigFaults, folder: Path, *, new_template: bool
) -> Result:
    """Write the same weights with corrected stop tokens and template to `folder`, if there is anything to correct.

    `new_template` says that the user named the template, which is then saved with the copy.
    """
    corrections = faults.repairable()
    if new_template:
        corrections.insert(0, "chat template")
    if not corrections:
        return Result(findings=[FIXED_COPY("No fault lies in the config files, so --fix wrote nothing.")])
    _write_copy(model, examples, faults, folder)
    message = f"A corrected copy is in {folder} ({', '.join(corrections)})."
    return Result(
        findings=[FIXED_COPY(message, fix=f"Check it with --model {folder}.")],
        details={"fixed_copy": os.path.normpath(folder.absolute())},
    )


def _write_copy(model: Model, examples: Sequence[Example], faults: ConfigFaults, folder: Path) -> None:
    source = _local_folder(model.pretrained)
    with staged_model(folder) as draft:
        for file in source.iterdir():
            if file.is_file():
                shutil.copyfile(file, draft / file.name)
        agree_on_stops(draft, model.pretrained, _stop_tokens(model, examples, faults), _template(model, faults))


def _local_folder(pretrained: Pretrained) -> Path:
    if Path(pretrained.path).is_dir():
        return Path(pretrained.path)
    patterns = ["*.json", "*.safetensors", "*.model", "*.txt", "*.jinja", "*.py"]
    with loading(pretrained.path):
        if not pretrained.file("model.safetensors") and not pretrained.file("model.safetensors.index.json"):
            patterns.append("*model*.bin")
        snapshot = huggingface_hub.snapshot_download(
            pretrained.path, revision=pretrained.revision, allow_patterns=patterns
        )
    return Path(snapshot)


def _stop_tokens(model: Model, examples: Sequence[Example], faults: ConfigFaults) -> list[int]:
    listed = [*model.pretrained.shipped_stops, *config_eos_tokens(model)]
    listed_control_tokens = [token for token in listed if token in model.encoder.controls.tokens]
    return list(dict.fromkeys([*end_tokens(model, examples), *faults.missing_stops, *listed_control_tokens]))


def _template(model: Model, faults: ConfigFaults) -> str | dict[str, str] | None:
    rendering = model.encoder.rendering
    if rendering.name in ("fallback", "none"):
        return None
    if faults.double_bos:
        bos = repr(model.pretrained.tokenizer.bos_token)
        tool_template = rendering.tool_template and _with_one_bos(rendering.tool_template, bos)
        rendering = replace(rendering, template=_with_one_bos(rendering.template, bos), tool_template=tool_template)
    return rendering.chat_template


def _with_one_bos(template: str, bos: str) -> str:
    return f"{{% filter replace({bos} * 2, {bos}, 1) %}}{template}{{% endfilter %}}"
