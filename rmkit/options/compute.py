"""How a model runs and samples."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from rmkit.options.base import Commas, Options, Several
from rmkit.options.reading import Reading

SHORT_DTYPES = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}


def _short_dtype(value: object) -> object:
    """Accept torch's names for the dtypes, and the dtypes themselves."""
    return SHORT_DTYPES.get(str(value).removeprefix("torch."), value)


class Compute(Reading):
    """How a model runs."""

    engine: Literal["auto", "fused", "packed", "stock"] = Field(
        default="auto",
        description="How the model runs. auto takes the fastest engine that agrees with the stock forward.",
    )
    device: str = Field(default="auto", description="auto, cpu, cuda or cuda:N.")
    dtype: Annotated[Literal["auto", "bf16", "fp16", "fp32"], BeforeValidator(_short_dtype)] = Field(
        default="auto", description="auto is bf16 on recent GPUs, fp16 on older ones and fp32 on a CPU."
    )
    load_in_4bit: bool = Field(default=False, description="Hold the model's weights in 4 bits (NF4).")
    max_batch_tokens: int | None = Field(
        default=None,
        gt=0,
        description="Tokens per micro-batch; changes memory use, not results. By default, from free memory.",
    )
    seed: int = Field(default=42, ge=0, lt=2**32, description="Seeds initial weights, data order and sampling.")


class TrainingCompute(Compute):
    """How the models of a training run compute."""

    fp8: bool = Field(
        default=False,
        description="Multiply by frozen weights in 8-bit floats: in a reward model, and in a policy's backward pass. "
        "Needs LoRA, the fused engine and an Ada, Hopper or later GPU.",
    )


class Generation(Options):
    """How tokens are sampled."""

    temperature: float = Field(default=0.7, ge=0, le=10, description="Sampling temperature; 0 is greedy.")
    top_k: int = Field(default=0, ge=0, description="Sample only among the k most likely tokens; 0 keeps all.")
    top_p: float = Field(
        default=1.0, gt=0, le=1, description="Nucleus sampling: keep the top tokens up to this probability."
    )


class Stopping(Generation):
    """How tokens are sampled, and where an answer ends."""

    max_new_tokens: int = Field(default=128, gt=0, description="Maximum number of tokens in a sampled answer.")
    stop_token: Annotated[Sequence[str], Several] = Field(
        default=(),
        description="Any text that ends an answer, such as </answer>. It stays in the answer, unless it is a control "
        "token or opens the next turn, as User: does. Can be repeated.",
    )
    stop_token_id: Annotated[Sequence[int] | int, Commas] = Field(
        default=(), description="Extra tokens that end an answer, by id."
    )

    @property
    def stop_strings(self) -> tuple[str, ...]:
        """The texts of `--stop-token`, in which a backslash and an n stand for a line break."""
        return tuple(text.replace("\\n", "\n") for text in self.stop_token)

    @model_validator(mode="after")
    def _stop_strings_are_not_empty(self) -> Self:
        if "" in self.stop_token:
            raise ValueError("--stop-token is empty, which would end every answer at once.")
        return self
