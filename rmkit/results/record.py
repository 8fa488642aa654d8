"""A run as it is read back: everything that a table or a page shows comes from here."""

from __future__ import annotations

import csv
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rmkit.errors import InputError
from rmkit.options.yaml_files import read_yaml
from rmkit.results.decision import Decision, findings_in, reaches
from rmkit.results.files import flat
from rmkit.results.findings import Finding
from rmkit.results.migrate import upgraded_summary

if TYPE_CHECKING:
    import pandas as pd

FORMAT = 3
EXIT_CODES = {"passed": 0, "failed": 1, "broken": 3}
REQUIRED_KEYS = {"command": str, "status": str, "verdict": str, "metrics": dict, "findings": list}


def _read_summary(file: Path) -> dict[str, Any]:
    summary = json.loads(file.read_text("utf-8"))
    if int(summary["format"]) > FORMAT:  # a later format may have other keys
        return summary
    for key, kind in REQUIRED_KEYS.items():
        if not isinstance(summary[key], kind):
            raise TypeError(f"{key} is not a {kind.__name__}")
    return upgraded_summary(summary)


@dataclass(frozen=True)
class Run:
    """A run folder, and its summary.json."""

    path: Path
    summary: dict[str, Any]
    fail_on: Decision | None = field(default=None, compare=False)  # of the call that returned this run

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> Run:
        """Read a run folder.

        The InputError for a missing or damaged summary has a `__cause__`. The one for a newer format has none.
        """
        folder = Path(path).expanduser()
        try:
            summary = _read_summary(folder / "summary.json")
        except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise InputError(f"{path} is not a run folder: it has no readable summary.json from rmkit.") from error
        version = int(summary["format"])
        if version > FORMAT:
            raise InputError(f"{path} has format {version}, and this rmkit reads up to {FORMAT}. Upgrade rmkit.")
        return cls(folder, summary)

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r}, {self.decision or self.status}: {self.summary['verdict']})"

    def _repr_html_(self) -> str:
        """Jupyter shows this. The pages are built on `Run`, so they are imported only when one is asked for."""
        return import_module("rmkit.reporting.notebook").summary_html(self)

    def __fspath__(self) -> str:
        """A run is accepted wherever the path of its folder is, and so as any `model`."""
        return str(self.path)

    @property
    def command(self) -> str:
        """The command that made the run, such as `train-rm`."""
        return self.summary["command"]

    @property
    def status(self) -> str:
        """`passed`, `failed` or `broken`."""
        return self.summary["status"]

    @property
    def decision(self) -> Decision | None:
        """`ship`, `unproven` or `do-not-ship`; None if the command judges nothing."""
        return self.summary.get("decision")

    @property
    def exit_code(self) -> int:
        """The exit code for its status, or 1 if it passed with the decision that --fail-on names or a worse one."""
        return EXIT_CODES[self.status] or int(reaches(self.decision, self.fail_on))

    @property
    def metrics(self) -> dict[str, Any]:
        """The final metrics. An interval is `NAME_low` and `NAME_high`, and what is undefined is None."""
        return self.summary["metrics"]

    @property
    def findings(self) -> list[Finding]:
        """What the run found, errors first."""
        return findings_in(self.summary)

    @property
    def report(self) -> Path:
        """The run's HTML page."""
        if self.command == "nightly":
            return self.path / "index.html"
        return self.path / "report.html"

    @property
    def config(self) -> dict[str, Any]:
        """The options, as config.yaml holds them."""
        file = self.path / "config.yaml"
        if not file.is_file():
            return {}
        return read_yaml(file)

    def examples(self) -> Iterator[dict[str, Any]]:
        """The rows of examples.jsonl, read one at a time."""
        file = self.path / "examples.jsonl"
        if file.is_file():
            with file.open(encoding="utf-8") as lines:
                yield from map(json.loads, lines)

    def steps(self) -> list[dict[str, float]]:
        """The rows of metrics.csv, without their empty cells."""
        file = self.path / "metrics.csv"
        if not file.is_file():
            return []
        with file.open(newline="", encoding="utf-8") as lines:
            whole_lines = (line for line in lines if line.endswith("\n"))  # a kill may have cut the last one
            return [{name: float(cell) for name, cell in row.items() if cell} for row in csv.DictReader(whole_lines)]

    def examples_frame(self) -> pd.DataFrame:
        """The evaluated examples, with the columns of examples.csv. Messages and lists stay Python objects."""
        import pandas as pd

        return pd.DataFrame(map(flat, self.examples()))

    def steps_frame(self) -> pd.DataFrame:
        """One row per training step. A metric that a step lacks is NaN."""
        import pandas as pd

        frame = pd.DataFrame(self.steps())
        return frame.astype({"step": int}) if "step" in frame else frame
