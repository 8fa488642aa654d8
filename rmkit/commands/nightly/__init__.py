"""rmkit nightly"""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from rmkit.commands.lifecycle import announce
from rmkit.commands.nightly.checks import run_check, with_run_moved
from rmkit.console import log
from rmkit.errors import InputError
from rmkit.evaluation.nightly.gate import Gate, GatedCheck, night_result
from rmkit.evaluation.nightly.regression import Archive, PastCheck
from rmkit.evaluation.nightly.suite import OPTIONS, Check, read_suite
from rmkit.options.commands.runs import NightlyOptions
from rmkit.reporting.ci_summaries import write_ci_summaries
from rmkit.reporting.latest_night import publish, report_failed_start, unfinished_until_published
from rmkit.reporting.page import write_report
from rmkit.results.config import layered
from rmkit.results.files import locked, staged
from rmkit.results.folder import RunFolder, dated_folder
from rmkit.results.history import MOST_TESTS, History, Night
from rmkit.results.record import Run
from rmkit.results.safety import Input, check_nightly_destination, inputs_of, is_read, remove_run


def run_night(checks: Sequence[Check], options: NightlyOptions, out: Path, inputs: Sequence[Input]) -> Night:
    """Add a night to the history in `out`, which the caller has locked. It appears whole or not at all."""
    history = History.read(out)
    archive = Archive(history)
    gated_metrics = sum(MOST_TESTS[check.command] for check in checks)
    gate = Gate(archive, _pinned_night(options.pin, history, out), options.false_alarm_rate / gated_metrics)

    final = dated_folder(Path(os.path.normpath(out.absolute())))  # so that a fix's command works from any folder
    gated: dict[str, GatedCheck] = {}
    with staged(final) as draft:
        draft.mkdir()
        folder = RunFolder(draft, "nightly", options.stored())
        for number, check in enumerate(checks, 1):
            log.info(f"\n[{number}/{len(checks)}] {check.name}", extra={"style": "bold"})
            ran = run_check(check, draft, final, archive, reuse=options.reuse)
            gated[check.name] = gate.judge(check, ran.entry, ran.run)
        for run in (check.run for check in gated.values() if check.run):
            run.save()
        folder.record(night_result(final.name, history.next_number, gated, archive))
        folder.write_summary()
        for file in draft.rglob("summary.json"):  # the night's own, and those of broken checks, still name the draft
            with_run_moved(Run.open(file.parent), draft, final).save()
        write_ci_summaries(Night.of(Run.open(draft)), draft, options.deciding.fail_on)

    for check in checks:
        if (final / check.folder / "summary.json").is_file():
            write_report(Run.open(final / check.folder))  # again, now that it has a night to show
    night = Night.of(Run.open(final))
    if options.keep:
        needed = {past for check in gated.values() for past in check.needed}
        _prune([*history.nights, night][: -options.keep], needed, inputs)
    return night


def _pinned_night(pin: str | None, history: History, out: Path) -> str | None:
    if not pin:
        return None
    name = Path(pin).name
    if name not in history.damaged and not any(night.name == name for night in history.nights):
        raise InputError(f"--pin {pin} is not a night in {out}. Name one of its dated folders.")
    return name


def _prune(old_nights: Sequence[Night], needed: set[PastCheck], inputs: Sequence[Input]) -> None:
    """Delete the checks' own files. A night's numbers stay, and so do baselines and whatever the user put there."""
    spared = {past.folder for past in needed}
    for night in old_nights:
        for entry in night.checks.values():
            folder = night.run.path / entry.folder
            if folder not in spared and not is_read(folder, inputs):
                remove_run(folder)


def main(options: NightlyOptions) -> Run:
    """Run a suite of checks, test each against earlier nights, and add the night to the history."""
    out = Path(options.out).expanduser()
    inputs = inputs_of(options)
    try:
        checks = read_suite(Path(options.suite).expanduser())
        for check in checks:
            inputs += inputs_of(layered(OPTIONS[check.command], check.options))
        check_nightly_destination(out, inputs)
    except BaseException as error:
        report_failed_start(out, error, inputs)
        raise

    with locked(out), unfinished_until_published(out):
        latest = publish(run_night(checks, options, out, inputs), out, options.deciding.fail_on)
    return announce(latest)
