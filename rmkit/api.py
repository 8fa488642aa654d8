"""Each command as a typed Python function."""

from __future__ import annotations

import inspect as signatures
import os
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from rmkit.commands.summaries import SUMMARIES
from rmkit.commands.table import COMMANDS, Command
from rmkit.options import online, policy_checks, reward_checks, reward_training, tools, training
from rmkit.options.audit import AuditOptions
from rmkit.options.base import Options
from rmkit.options.inspect import InspectOptions
from rmkit.options.sample import SampleOptions
from rmkit.options.serve import ServeOptions
from rmkit.results.record import Run

P = ParamSpec("P")
R = TypeVar("R")


def _signature(options: type[Options], returns: type) -> signatures.Signature:
    parameters = []
    for name, field in options.offered_fields().items():
        default = signatures.Parameter.empty if field.is_required() else field.default
        kind = signatures.Parameter.KEYWORD_ONLY
        parameters.append(signatures.Parameter(name, kind, default=default, annotation=field.annotation))
    return signatures.Signature(parameters, return_annotation=returns.__name__)


def _docstring(command: Command) -> str:
    lines = [f"{name}: {field.description}" for name, field in command.options.offered_fields().items()]
    return "\n".join([SUMMARIES[command.name], "", *lines])


def _function(name: str, options: Callable[P, Options], returns: type[R]) -> Callable[P, R]:
    """The function takes the options' own parameters, so that they are declared once and type checkers see them."""
    command = COMMANDS[name]
    function_name = name.replace("-", "_")

    def function(*positional: Any, **given: Any) -> Any:
        if not positional:
            return command.call(given)
        if not command.positional:
            raise TypeError(f"{function_name}() takes keyword arguments only")
        if command.positional in given:
            raise TypeError(f"{function_name}() got multiple values for argument {command.positional!r}")
        value = positional[0] if len(positional) == 1 else positional
        return command.call({command.positional: value} | given)

    function.__signature__ = _signature(command.options, returns)  # type: ignore[attr-defined]
    function.__name__ = function_name
    function.__qualname__ = function_name
    function.__doc__ = _docstring(command)
    return function


def _command(name: str, options: Callable[P, Options]) -> Callable[P, Run]:
    return _function(name, options, Run)


demo = _command("demo", tools.DemoOptions)
inspect = _command("inspect", InspectOptions)
train_rm = _command("train-rm", reward_training.TrainRmOptions)
eval_rm = _command("eval-rm", reward_checks.EvalRmOptions)
score = _command("score", reward_checks.ScoreOptions)
audit = _command("audit", AuditOptions)
serve = _function("serve", ServeOptions, str)  # it leaves no run, and returns its last message
train_sft = _command("train-sft", training.TrainSftOptions)
check_sft = _command("check-sft", policy_checks.CheckSftOptions)
dpo = _command("dpo", training.DpoOptions)
online_dpo = _command("online-dpo", online.OnlineDpoOptions)
grpo = _command("grpo", online.GrpoOptions)
sample = _command("sample", SampleOptions)
compare = _command("compare", policy_checks.CompareOptions)
nightly = _command("nightly", tools.NightlyOptions)
report = _command("report", tools.ReportOptions)
export = _command("export", tools.ExportOptions)


def from_trl(trainer: str, *arguments: str | os.PathLike[str]) -> Run | str:
    """Run a TRL command line, given as its words, with TRL's defaults. With `--dry-run`, return the native command."""
    from rmkit.integrations.trl.command import main

    return main(trainer, [os.fspath(argument) for argument in arguments])
