"""The groups of options that say how rows are read, what their labels mean, and how they become tokens."""

from __future__ import annotations

import io
import json
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, cast

from pydantic import (
    BeforeValidator,
    Field,
    TypeAdapter,
    field_validator,
)

from rmkit.errors import brief, nearest
from rmkit.options.base import Group, Heading, Options
from rmkit.options.effects import NO_SPLITS, Need, has_splits, is_whole_split, items_of, may_be_on_hub
from rmkit.options.values import Commas, Names, Pairs, PathValue

# rmkit passes these to the template itself.
RESERVED = ("messages", "conversation", "tools", "chat_template", "add_generation_prompt", "tokenize")


class Reading(Group):
    """How rows are read."""

    heading = Heading.DATA

    limit: int | None = Field(default=None, gt=0, description="Use only the first N rows of --data.")
    columns: Pairs = Field(default={}, description="Name columns by role: prompt=a,chosen=b.text,rejected=c.")
    labels: Pairs = Field(
        default={},
        description="What each label of two responses means: 0=a,1=b,2=tie. For thumbs: 1=down,2=up. "
        "In battles, A=name reads A as the name of the model that won.",
    )
    encoding: str | None = Field(
        default=None, description="The encoding of text files, such as gbk or cp1251. By default it is detected."
    )
    dataset_config: str | None = Field(default=None, description="The config of a Hub data set.")
    dataset_split: str | None = Field(default=None, description="The split of --data, on the Hub or saved to disk.")
    skip_bad_rows: bool = Field(default=False, description="Count broken rows and continue without them.")
    max_drop_share: float = Field(default=0.25, ge=0, le=1, description="Stop if a larger share of rows would be lost.")

    needs = (
        Need(
            "dataset_split",
            lambda data, dataset_split: has_splits(data) or is_whole_split(data, dataset_split),
            NO_SPLITS,
        ),
        Need(
            "dataset_config",
            lambda data, eval_data=None: not data or any(map(may_be_on_hub, items_of(data, eval_data))),
            "here: no data comes from the Hub",
        ),
    )

    @field_validator("labels")
    @classmethod
    def _labels_name_sides(cls, labels: Mapping[str, str]) -> Mapping[str, str]:
        if not set(labels.values()) <= {"a", "b", "tie", "up", "down", "name"}:
            raise ValueError("--labels maps each label to a, b or tie, as in 0=a,1=b; or for thumbs to up or down")
        return labels

    @field_validator("encoding")
    @classmethod
    def _encoding_exists(cls, encoding: str | None) -> str | None:
        try:
            io.TextIOWrapper(io.BytesIO(), encoding or "utf-8")
        except LookupError:
            raise ValueError("no text encoding has that name. Examples: utf-8, cp1252, gbk, shift_jis") from None
        return encoding


def _template_variables(value: Any) -> dict[str, Any]:
    """A mapping, a JSON object as text, or several of those from a repeated flag."""
    variables: dict[str, Any] = {}
    for item in value if isinstance(value, list | tuple) else [value]:
        try:
            given = json.loads(item) if isinstance(item, str) else item
        except (ValueError, RecursionError):
            given = None
        if not isinstance(given, Mapping):
            raise ValueError("""write a JSON object, such as '{"enable_thinking": false}'""")
        for name, setting in given.items():
            if name in RESERVED:
                raise ValueError(f"rmkit sets {name} itself")
            if variables.setdefault(name, setting) != setting:
                raise ValueError(f"it gives {name} two values")
    return variables


class Templating(Group):
    """How rows become tokens."""

    heading = Heading.RENDERING

    chat_template: PathValue = Field(
        default="auto",
        description="auto (the model's own), tools (the same, taught to show tools), none, plain, chatml, "
        "simple_concat_with_space or a Jinja file.",
    )
    chat_template_kwargs: Annotated[Mapping[str, Any] | str, BeforeValidator(_template_variables)] = Field(
        default={}, description="""Variables for the chat template, as JSON: '{"enable_thinking": false}'."""
    )
    text_pair: bool | None = Field(
        default=None,
        description="Give a reward model the prompt and the answer as the tokenizer's two texts. "
        "By default, on for encoders without a chat template.",
    )
    max_length: int | None = Field(
        default=None,
        ge=4,
        description="The maximum number of tokens in a prompt and its response. By default, the model's, up to 8192.",
    )


class Overlong(Group):
    """What becomes of a row that is too long."""

    heading = Heading.RENDERING

    overlong: Literal["truncate", "drop", "error"] = Field(
        default="truncate", description="What to do with rows above --max-length. truncate removes the prompt's start."
    )


def _weights(value: Any) -> dict[str, float]:
    named: Any = value if isinstance(value, Mapping) else TypeAdapter(Pairs).validate_python(value)
    weights = {}
    for name, weight in named.items():
        try:
            weights[str(name)] = float(weight)
        except (TypeError, ValueError):
            raise ValueError(f"the weight of {brief(name)} should be a number, as in a=1,b=-0.5") from None
    if weights and not any(weights.values()):
        raise ValueError("at least one weight must differ from 0")
    return weights


class AttributeWeighting(Group):
    """How a model's attributes become one reward."""

    heading = Heading.METHOD

    attribute_weights: Annotated[Mapping[str, float] | str, BeforeValidator(_weights)] = Field(
        default={},
        description="For a model with several attributes, the weight of each, as in helpfulness=1,verbosity=-0.5. "
        "One that is left out gets 0. By default, the weights given in training, or else the mean.",
    )

    @property
    def given_weights(self) -> Mapping[str, float]:
        """`attribute_weights`, which validation has made a mapping."""
        return cast(Mapping[str, float], self.attribute_weights)


class Labels(Group):
    """What a reward model learns from or is measured against, beyond pairs."""

    heading = Heading.METHOD

    attributes: Names = Field(
        default=(),
        description="Columns that rate each response, such as helpfulness,coherence. A model has one output for each.",
    )
    ignore_annotators: Annotated[Sequence[str | int], Commas] = Field(
        default=(), description="Leave out the votes of these annotators, in data that says who cast each vote."
    )

    def check_with(self, options: Options) -> None:
        if not all(self.attributes) or len(set(self.attributes)) < len(self.attributes):
            raise ValueError("--attributes should name each attribute once.")
        for name in options[AttributeWeighting].given_weights:
            if self.attributes and name not in self.attributes:
                raise ValueError(
                    f"--attribute-weights names {brief(name)}, which is not in --attributes."
                    + nearest(name, self.attributes)
                )


def weights_by_attribute(options: Options) -> dict[str, float]:
    """A weight for each of --attributes, in their order. Empty for a command without that option."""
    labels = options.get(Labels)
    if not labels:
        return {}
    given = options[AttributeWeighting].given_weights
    return {name: given.get(name, 0.0) if given else 1 / len(labels.attributes) for name in labels.attributes}
