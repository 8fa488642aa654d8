"""Options of serve."""

from __future__ import annotations

from typing import ClassVar, Self

from pydantic import Field, model_validator

from rmkit.options.base import Rewards, as_list, flag
from rmkit.options.keys import VARIABLE_NAME
from rmkit.options.reading import Reading
from rmkit.options.rendering import Templating
from rmkit.options.reward_checks import SCORER, Scoring
from rmkit.options.rewards import Judging


class ServeOptions(Judging, Scoring):
    """rmkit serve"""

    model: Rewards = Field(default=(), description=SCORER)
    host: str = Field(
        default="127.0.0.1", min_length=1, description="The address to listen on. Any but loopback needs a key."
    )
    port: int = Field(default=8000, ge=0, le=65535, description="The port to listen on. 0 takes a free one.")
    api_key_variable: str = Field(
        default="RMKIT_API_KEY",
        pattern=VARIABLE_NAME,
        description="The environment variable that holds the key which clients must send. If it is unset, none is.",
    )
    allow_no_key: bool = Field(default=False, description="Listen on any --host without a key.")
    max_request_bytes: int = Field(default=8 * 2**20, gt=0, description="A larger request gets the status 413.")
    max_queue: int = Field(
        default=4096, gt=0, description="Answers that may wait to be scored. Beyond them, requests get the status 429."
    )
    refuse_foreign_tokens: bool = Field(
        default=False, description="Refuse text with another model's control tokens, instead of warning of it."
    )

    # A server loads its reward as `score` does, but reads no data and leaves no run.
    not_offered: ClassVar[frozenset[str]] = frozenset(
        Reading.model_fields.keys() - Templating.model_fields.keys() - {"trust_remote_code"}
    )

    @model_validator(mode="after")
    def _reads_no_data(self) -> Self:
        for name in self.model_fields_set & self.not_offered:
            raise ValueError(f"{flag(name)} does not apply: a server reads no data and leaves no run.")
        return self

    @model_validator(mode="after")
    def _has_reward(self) -> Self:
        if not as_list(self.model) and not self.judge:
            raise ValueError("--model is required, or --judge.")
        return self
