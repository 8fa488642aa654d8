"""The table of commands. A command's own module is imported only when it runs."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rmkit.console import log
from rmkit.errors import InputError, RunError
from rmkit.heap import imported
from rmkit.options import online, policy_checks, reward_checks, reward_training, tools, training
from rmkit.options.audit import AuditOptions
from rmkit.options.base import Options
from rmkit.options.compute import Compute
from rmkit.options.deciding import Deciding
from rmkit.options.inspect import InspectOptions
from rmkit.options.rates import Learning
from rmkit.options.sample import SampleOptions
from rmkit.options.serve import ServeOptions
from rmkit.results.failures import as_run_error
from rmkit.results.record import Run
from rmkit.rewards.user_modules import forget_user_modules
from rmkit.training.signals import ending_on_sigterm


@dataclass(frozen=True)
class Command:
    """A command's name and options. Its code is `main` in the module of that name under rmkit.commands."""

    name: str
    options: type[Options]
    positional: str = ""  # the option that is given without a flag
    on_bad_options: Callable[[Mapping[str, Any], InputError], None] | None = None

    @ending_on_sigterm()
    def call(self, given: Mapping[str, Any]) -> Run:
        """Run the command. Apart from Ctrl-C, every failure leaves it as an InputError or a RunError."""
        try:
            options = self.options.layered(given)
        except InputError as error:
            if self.on_bad_options:
                self.on_bad_options(given, error)
            raise
        forget_user_modules()
        try:
            with imported("rmkit.commands." + self.name.replace("-", "_")) as module:
                for notice in options.left_out.values():
                    log.warning(notice)
                run = module.main(_fitted(self.name, options))
        except (InputError, RunError, KeyboardInterrupt):
            raise
        except BaseException as error:  # a stray sys.exit(0) must not pass for success
            raise as_run_error(error, options) from error
        return replace(run, fail_on=options.fail_on) if isinstance(options, Deciding) else run


def _fitted(command: str, options: Options) -> Options:
    if not isinstance(options, Compute):  # it runs no model, and must not wait for torch
        return options
    from rmkit.commands.claiming import check_early
    from rmkit.commands.fitting import fitted

    if isinstance(options, Learning):
        check_early(command, options)
    return fitted(options)


def _mark_history_broken(given: Mapping[str, Any], error: InputError) -> None:
    """A nightly that cannot start must not leave the last night's passing result for CI to read."""
    if given.get("config") and not given.get("out"):  # the file may name another folder
        return
    out = given.get("out") or tools.NightlyOptions.model_fields["out"].default
    from rmkit.reporting.latest_night import report_failed_start  # drawing pages is slow to import

    report_failed_start(Path(str(out)).expanduser(), error)


COMMANDS = {
    command.name: command
    for command in (
        Command("demo", tools.DemoOptions),
        Command("inspect", InspectOptions),
        Command("train-rm", reward_training.TrainRmOptions),
        Command("eval-rm", reward_checks.EvalRmOptions),
        Command("score", reward_checks.ScoreOptions),
        Command("audit", AuditOptions),
        Command("serve", ServeOptions),
        Command("train-sft", training.TrainSftOptions),
        Command("check-sft", policy_checks.CheckSftOptions),
        Command("dpo", training.DpoOptions),
        Command("online-dpo", online.OnlineDpoOptions),
        Command("grpo", online.GrpoOptions),
        Command("sample", SampleOptions),
        Command("compare", policy_checks.CompareOptions),
        Command("nightly", tools.NightlyOptions, "suite", _mark_history_broken),
        Command("report", tools.ReportOptions, "runs"),
        Command("export", tools.ExportOptions, "run"),
    )
}
