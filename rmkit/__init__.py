"""Reward modelling and preference evaluation. Each command is a function here, with the same options."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rmkit.api import (
        audit,
        check_sft,
        compare,
        demo,
        dpo,
        eval_rm,
        export,
        from_trl,
        grpo,
        inspect,
        nightly,
        online_dpo,
        report,
        sample,
        score,
        serve,
        train_rm,
        train_sft,
    )
    from rmkit.errors import InputError, RunError
    from rmkit.integrations.trl.speed_up import speed_up
    from rmkit.results.findings import Finding
    from rmkit.results.record import Run
    from rmkit.scorer import Scorer

__all__ = [
    "Finding",
    "InputError",
    "Run",
    "RunError",
    "Scorer",
    "audit",
    "check_sft",
    "compare",
    "demo",
    "dpo",
    "eval_rm",
    "export",
    "from_trl",
    "grpo",
    "inspect",
    "nightly",
    "online_dpo",
    "report",
    "sample",
    "score",
    "serve",
    "speed_up",
    "train_rm",
    "train_sft",
]
# The module of each public name that is not in rmkit.api.
_MODULES = {
    "Finding": "rmkit.results.findings",
    "InputError": "rmkit.errors",
    "Run": "rmkit.results.record",
    "RunError": "rmkit.errors",
    "Scorer": "rmkit.scorer",
    "speed_up": "rmkit.integrations.trl.speed_up",
}


def __getattr__(name: str) -> Any:
    """Names load on first use, so that importing rmkit does not import torch."""
    from importlib import import_module, metadata

    if name == "__version__":
        return metadata.version("rmkit")
    if name not in __all__:
        raise AttributeError(f"module 'rmkit' has no attribute {name!r}")
    return getattr(import_module(_MODULES.get(name, "rmkit.api")), name)


def __dir__() -> list[str]:
    return __all__
