"""Make a night, or a failure, the latest result of a history.

The pages and the files for CI are replaced before a night starts, so that no failure, not even a kill, leaves an
earlier night's result there.
"""

from __future__ import annotations

import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from rmkit.errors import InputError
from rmkit.reporting.ci_summaries import CI_FILES, write_ci_failure, write_ci_summaries
from rmkit.reporting.nightly import write_history
from rmkit.results.decision import UNPROVEN, Decision, FirstLine
from rmkit.results.failures import as_run_error
from rmkit.results.files import locked
from rmkit.results.findings.run import RUN_BROKE
from rmkit.results.history import Night
from rmkit.results.record import NextStep, Run, Summary
from rmkit.results.safety import Input, check_nightly_destination, is_read
from rmkit.results.safety.destinations import NIGHTLY_FILES

UNFINISHED = "The nightly has not finished: it is still running, or it was killed."


def publish(night: Night, out: Path, fail_on: Decision | None) -> Run:
    """Make `night` the latest result of the history in `out`."""
    latest = Run(out, night.run.stored)
    write_history(latest, latest.report)
    latest.save()
    write_ci_summaries(night, out, fail_on)
    return latest


@contextmanager
def unfinished_until_published(out: Path) -> Iterator[None]:
    """Mark the locked history as unfinished, and as broken if the block raises."""
    _write_no_result(out, UNFINISHED, error=None)
    try:
        yield
    except BaseException as error:
        with suppress(OSError, InputError):  # a full disk must not hide the first error
            _write_failure(out, error)
        raise


def report_failed_start(out: Path, error: BaseException, inputs: Sequence[Input] = ()) -> None:
    """Mark an existing history as broken. Any other folder, and a history that is in use, are left alone."""
    has_result = any((out / name).is_file() for name in (*CI_FILES, "summary.json"))
    if not has_result or any(is_read(out / name, inputs) for name in NIGHTLY_FILES):
        return
    with suppress(OSError, InputError):
        check_nightly_destination(out, [])
        with locked(out):
            _write_failure(out, error)


def _write_failure(out: Path, error: BaseException) -> None:
    message = str(error if isinstance(error, InputError) else as_run_error(error))
    _write_no_result(out, f"The nightly broke. {message}", error=message)


def _write_no_result(out: Path, verdict: str, error: str | None) -> None:
    for name in CI_FILES:
        (out / name).unlink(missing_ok=True)  # this works on a full disk too
    findings = [RUN_BROKE(error, fix="Remove the cause and run the nightly again.")] if error else []
    again = shlex.join(["rmkit", "nightly", "SUITE", "--out", str(out.absolute())])
    summary = Summary(
        command="nightly",
        status="broken",
        decision=UNPROVEN,
        finished=error is not None,
        verdict=verdict,
        first_line=FirstLine.of(verdict),
        metrics={},
        findings=findings,
        to_settle=[NextStep("Remove whatever stopped it, and run it again.", again, ["SUITE"])],
        details={},
    )
    latest = Run(out, summary)
    latest.save()
    write_ci_failure(verdict, out)
    write_history(latest, latest.report)
