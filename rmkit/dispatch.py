"""Call a command by its name. Its module, and with it torch, is imported only once its options are right."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rmkit.commands.calling import explaining_failures, run_command
from rmkit.errors import InputError
from rmkit.heap import imported
from rmkit.options.commands import COMMANDS
from rmkit.options.commands.runs import NightlyOptions
from rmkit.results.config import layered
from rmkit.results.record import Run
from rmkit.training.signals import ending_on_sigterm


def _mark_history_broken(given: Mapping[str, Any], error: InputError) -> None:
    """A nightly that cannot start must not leave the last night's passing result for CI to read."""
    if given.get("config") and not given.get("out"):  # the file may name another folder
        return
    out = given.get("out") or NightlyOptions.model_fields["out"].default
    from rmkit.reporting.latest_night import report_failed_start  # drawing pages is slow to import

    report_failed_start(Path(str(out)).expanduser(), error)


@ending_on_sigterm()
def call(name: str, given: Mapping[str, Any]) -> Run:
    """Run a command. Apart from Ctrl-C, every failure leaves it as an InputError or a RunError."""
    try:
        options = layered(COMMANDS[name], given)
    except InputError as error:
        if COMMANDS[name] is NightlyOptions:
            _mark_history_broken(given, error)
        raise
    with explaining_failures(options), imported(f"rmkit.commands.{options.command.python_name}") as module:
        return run_command(module.main, options)
