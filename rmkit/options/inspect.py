"""Options of inspect."""

from __future__ import annotations

from typing import Literal

from pydantic import Field

from rmkit.options.base import DATA, PathValue
from rmkit.options.online import Online
from rmkit.options.reading import DataPaths, Reading
from rmkit.options.rendering import Overlong


class InspectOptions(Overlong, Reading):
    """rmkit inspect"""

    model: PathValue = Field(description="The model whose tokenizer to use. No weights are loaded.")
    data: DataPaths = Field(description=DATA)
    eval_data: DataPaths | None = Field(default=None, description="Held-out data, to check for overlap with --data.")
    for_command: Literal["train-rm", "train-sft", "dpo", "online-dpo", "grpo"] | None = Field(
        default=None,
        description="Show the rows as this command feeds them. By default train-rm for a reward model or an encoder; "
        "for other models dpo on pairs, train-sft on answers and grpo on prompts.",
    )
    max_new_tokens: int = Field(
        default=Online.model_fields["max_new_tokens"].default,
        gt=0,
        description="For online-dpo and grpo: the tokens that a prompt leaves free for its answer.",
    )
    max_prompt_length: int | None = Field(
        default=None, ge=2, description="For online-dpo and grpo: the maximum number of tokens in a prompt."
    )
    keep_ties: bool = Field(default=False, description="Keep tied pairs, as `train-rm --keep-ties` does.")
    max_drop_share: float = Field(default=1.0, ge=0, le=1, description="Stop if a larger share of rows would be lost.")
