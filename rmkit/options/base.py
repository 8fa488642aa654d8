"""How options are layered, checked and stored, and the value types that they share."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError
from pydantic.fields import FieldInfo

from rmkit.errors import InputError, brief, clipped, nearest
from rmkit.options.keys import without_old_defaults
from rmkit.options.paths import OBJECT_OPTIONS, anchored_option, follow_move, lived_in_memory
from rmkit.options.yaml_files import read_yaml as read_yaml

# These say how to start a run, not what it computes, so they must not carry over to a repeat or a resume.
NOT_STORED = ("config", "out", "overwrite", "resume", "allow_reward_change")
# What other tools call an option, where the spelling is too far off for `nearest` to find it.
OTHER_NAMES = {
    "lr": "learning_rate",
    "epochs": "num_train_epochs",
    "steps": "max_steps",
    "bs": "batch_size",
    "per_device_train_batch_size": "batch_size",
    "gradient_accumulation_steps": "batch_size",
    "model_name_or_path": "model",
    "dataset": "data",
    "dataset_name": "data",
    "output": "out",
    "output_dir": "out",
    "max_completion_length": "max_new_tokens",
    "max_seq_length": "max_length",
    "rank": "lora_r",
    "use_peft": "lora",
    "bf16": "dtype",
    "fp16": "dtype",
    "wd": "weight_decay",
}

DATA = "A file, folder, glob or Hub data set. Repeat it to read several."
MODEL = "A Hub id, a model folder, a peft adapter or a run folder."


def _path_as_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _listed(value: Any) -> list[Any]:
    items = value if isinstance(value, list | tuple) else [value]
    return [_path_as_text(item) for item in items]


def _split_at_commas(value: Any) -> list[Any]:
    parts: list[Any] = []
    for item in _listed(value):
        parts += item.split(",") if isinstance(item, str) else [item]
    return parts


def _pair(text: Any) -> tuple[str, str]:
    if not isinstance(text, str) or "=" not in text:
        raise ValueError("write it as name=value,name=value")
    name, _, value = text.partition("=")
    return name.strip(), value.strip()


def _mapping(value: Any) -> dict[str, Any]:
    if isinstance(value, Mapping):
        pairs = [(str(name), item or "") for name, item in value.items()]
    else:
        pairs = [_pair(text) for text in _split_at_commas(value)]
    mapping: dict[str, Any] = {}
    for name, item in pairs:
        if name in mapping:
            raise ValueError(f"{brief(name)} is given twice")
        mapping[name] = item
    return mapping


PathValue = Annotated[str | Path, BeforeValidator(_path_as_text)]
Several = BeforeValidator(_listed)  # a repeated flag, or one value
Commas = BeforeValidator(_split_at_commas)  # the same, or values joined by commas
RewardSpec = str | Path | Callable[..., Any]
Rewards = Annotated[Sequence[RewardSpec] | RewardSpec, Several]
Numbers = Annotated[Sequence[float] | float, Commas]
Names = Annotated[Sequence[str], Commas]
Pairs = Annotated[Mapping[str, str] | str, BeforeValidator(_mapping)]


def as_list(value: Any) -> list[Any]:
    """A validated `Rewards` or `Numbers` is always a list. Its type is wider so that callers may pass one value."""
    return list(value)


def flag(name: str) -> str:
    """An option's name as it is typed on the command line."""
    return "--" + name.replace("_", "-")


def stored_form(name: str, value: Any) -> Any:
    """One option's value as config.yaml holds it."""
    if isinstance(value, tuple):
        value = list(value)
    value = anchored_option(name, value, Path())
    if isinstance(value, list) and len(value) == 1:
        return value[0]
    return value


def _read_config(path: Any) -> dict[str, Any]:
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"--config is {brief(path)}: it should be the path of a YAML file.")
    values = read_yaml(os.fspath(path))
    if "config" in values:
        raise InputError(f"{path} has the key `config`, but one file cannot include another. Merge the two.")
    values = without_old_defaults(values, Path(path).expanduser())
    return follow_move(values, Path(path).expanduser().parent)


def _config_of_resumed_run(values: Mapping[str, Any]) -> dict[str, Any]:
    out = values.get("out")
    if values.get("resume") is not True or not isinstance(out, str | os.PathLike):
        return {}
    config = Path(out).expanduser() / "config.yaml"
    return _read_config(config) if config.is_file() else {}


def _explain(error: ValidationError, values: Mapping[str, Any]) -> str:
    """One sentence for each option that is wrong."""
    sentences: dict[str, str] = {}
    for problem in error.errors(include_input=False):
        name = str(problem["loc"][0]) if problem["loc"] else ""
        message = clipped(problem["msg"].removeprefix("Value error, "), 400)
        if not name:  # a rule about several options, which names them itself
            sentence = message
        elif problem["type"] == "missing":
            sentence = f"{flag(name)} is required."
        else:
            sentence = f"{flag(name)} is {brief(values.get(name))}: {message.removesuffix('.')}."
        sentences.setdefault(name, sentence)
    return " ".join(sentences.values())


class Options(BaseModel):
    """The base of every group of options. Each field is a flag, a YAML key and a Python keyword."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True, allow_inf_nan=False, validate_default=True)

    not_offered: ClassVar[frozenset[str]] = frozenset()  # inherited options that this command does not have

    config: PathValue | None = Field(default=None, description="A YAML file of options. Flags override it.")

    @classmethod
    def layered(cls, given: Mapping[str, Any]) -> Self:
        """Defaults, then the run being resumed, then YAML, then what was typed. Bad values raise InputError."""
        values = dict(given)
        if given.get("config"):
            values = _read_config(given["config"]) | values
        values = _config_of_resumed_run(values) | values
        for name in values:
            if name not in cls.model_fields:
                raise InputError(f"There is no option {brief(name)} here.{cls._suggestion(name)}")
            if name in OBJECT_OPTIONS and name not in given and lived_in_memory(values[name]):
                raise InputError(
                    f"{flag(name)} was the Python object {values[name]}, which config.yaml cannot hold. Pass it again."
                )
        try:
            return cls(**values)
        except ValidationError as error:
            raise InputError(_explain(error, values)) from None

    @classmethod
    def offered_fields(cls) -> dict[str, FieldInfo]:
        """The options that `--help`, the manual and the Python function list."""
        return {name: field for name, field in cls.model_fields.items() if name not in cls.not_offered}

    @classmethod
    def _suggestion(cls, name: str) -> str:
        if OTHER_NAMES.get(name) in cls.model_fields:
            return f" Did you mean {OTHER_NAMES[name]!r}?"
        return nearest(name, cls.model_fields)

    @classmethod
    def default_texts(cls) -> dict[str, str]:
        """What `--help` shows as the default of each option whose default depends on other options."""
        return {}

    def automatic_values(self) -> dict[str, Any]:
        """The value that each such option takes in this run if it is not given. config.yaml records it."""
        return {}

    def stored(self) -> dict[str, Any]:
        """What config.yaml holds: enough to repeat the run from any folder."""
        automatic = self.automatic_values()
        values = {}
        for name, value in self:
            if name not in NOT_STORED:
                values[name] = stored_form(name, automatic.get(name) if value is None else value)
        return values


class Output(Options):
    """Where a run is written."""

    out: PathValue | None = Field(default=None, description="The run folder. By default, a dated one under reports/.")
    overwrite: bool = Field(
        default=False, description="Replace the run in --out once this one has finished. Your own files there stay."
    )
