"""rmkit from-trl"""

from __future__ import annotations

from collections.abc import Sequence

from rmkit.commands.table import COMMANDS
from rmkit.console import is_main_process, log
from rmkit.integrations.trl.arguments import parse
from rmkit.integrations.trl.rules import Translation
from rmkit.integrations.trl.translation import translate
from rmkit.integrations.trl.trl_rules import ONLINE_DEFAULTS
from rmkit.options.describe import command_line
from rmkit.results.record import Run

PRINTED_FIRST = ("model", "data", "out")


def native_command(translation: Translation) -> str:
    """The command line that runs the same thing without `from-trl`."""
    first = {name: value for name, value in translation.options.items() if name in PRINTED_FIRST}
    return command_line(translation.command, first | translation.options)


def main(trainer: str, words: Sequence[str]) -> Run | str:
    """Run a TRL command line. With `--dry-run`, only return the native command."""
    given = parse(words)
    dry_run = given.pop("dry_run", False)
    translation = translate(trainer, given)
    command = COMMANDS[translation.command]
    # A dry run refuses bad values too. TRL accepts options that have no effect, so those are only left out.
    for name, notice in command.options.layered(translation.options, unasked=translation.options).left_out.items():
        translation.options.pop(name, None)
        if name in given or name not in ONLINE_DEFAULTS:
            translation.notices.append(notice)
    for notice in translation.notices:
        log.warning(f"Notice: {notice}")
    if dry_run:
        return native_command(translation)

    if is_main_process():
        print(native_command(translation), flush=True)
    run = command.call(translation.options)
    if translation.push_to_hub and run.status == "passed" and is_main_process():
        export = {"run": run.path, "out": run.path / "export", "overwrite": True}
        COMMANDS["export"].call(export | translation.push_to_hub)
    return run
