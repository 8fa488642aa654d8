"""Qwen3: Llama's layer, with an RMSNorm on each head's queries and keys."""

from __future__ import annotations

from typing import ClassVar

from rmkit.engine.fused.families.llama import Llama


class Qwen3(Llama):
    model_types: ClassVar[tuple[str, ...]] = ("qwen3",)
    norms_each_head = True
