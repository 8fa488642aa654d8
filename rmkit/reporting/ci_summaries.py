"""A night as CI shows it: junit.xml and summary.md."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal
from xml.etree import ElementTree

from rmkit.reporting.nightly import Cell, cells_of
from rmkit.results.decision import DO_NOT_SHIP, LABELS, SHIP, UNPROVEN, Decision, FirstLine, reaches, worst_first
from rmkit.results.files import replacing
from rmkit.results.history import Night

CI_FILES = ("junit.xml", "summary.md")
MARKDOWN_SYNTAX = re.compile(r"([\\`*_\[\]<>|&~@#!$])")
NOT_IN_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


@dataclass(frozen=True)
class _TestCase:
    name: str
    command: str
    seconds: float
    decision: Decision | None
    problem_tag: Literal["error", "failure"] | None
    problems: Sequence[str]


def write_ci_summaries(night: Night, folder: Path, fail_on: Decision | None = None) -> None:
    """A test case and a table row for each check. `do-not-ship` fails its case, and `unproven` does with `fail_on`."""
    cells = cells_of(night)
    cases = [_test_case(name, cell, fail_on or DO_NOT_SHIP) for name, cell in cells.items()]
    lines = [
        _heading(night.run.stored.first_line),
        "",
        "| Check | Status | Result | 95% interval | Decision |",
        "|---|---|---|---|---|",
        *(_table_row(name, cell) for name, cell in cells.items()),
        "",
        *_finding_lines(night),
        *(f"- **To settle it:** {markdown_text(f'{step.advice} {step.command}')}" for step in night.run.to_settle),
        "",
        "### What was checked",
        "",
        *(_subject_line(name, cell) for name, cell in cells.items()),
    ]
    _write(folder, _junit(cases, night.run.decision or UNPROVEN), "\n".join(lines))


def write_ci_failure(verdict: str, folder: Path) -> None:
    """For a nightly that has no result: one test case, which is an error."""
    case = _TestCase("nightly", "nightly", 0.0, UNPROVEN, "error", [verdict])
    _write(folder, _junit([case], UNPROVEN), _heading(FirstLine.of(verdict)))


def _heading(line: FirstLine) -> str:
    return f"## {markdown_text(line.heading)}\n\n{markdown_text(line.rest)}".rstrip()


def _subject_line(name: str, cell: Cell) -> str:
    return f"- **{markdown_text(name)}**. {markdown_text('; '.join(map(str, cell.subjects)))}"


def _write(folder: Path, junit: str, markdown: str) -> None:
    with replacing(folder / "junit.xml") as file:
        file.write(junit + "\n")
    with replacing(folder / "summary.md") as file:
        file.write(markdown + "\n")


def _test_case(name: str, cell: Cell, fail_on: Decision) -> _TestCase:
    entry = cell.entry
    tag: Literal["error", "failure"] | None = None
    if entry.status == "broken":
        tag = "error"
    elif entry.status == "failed" or reaches(cell.decision, fail_on):
        tag = "failure"
    return _TestCase(name, entry.command, entry.seconds, cell.decision, tag, entry.problems or [entry.verdict])


def _junit(cases: Sequence[_TestCase], decision: Decision) -> str:
    tags = [case.problem_tag for case in cases]
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(
        root,
        "testsuite",
        name="rmkit nightly",
        tests=str(len(cases)),
        failures=str(tags.count("failure")),
        errors=str(tags.count("error")),
    )
    properties = ElementTree.SubElement(suite, "properties")
    ElementTree.SubElement(properties, "property", name="decision", value=decision)
    for case in cases:
        if case.decision:
            ElementTree.SubElement(properties, "property", name=_xml(f"decision/{case.name}"), value=case.decision)
        element = ElementTree.SubElement(
            suite, "testcase", name=_xml(case.name), classname=case.command, time=str(case.seconds)
        )
        if case.problem_tag:
            problem = ElementTree.SubElement(
                element, case.problem_tag, message=_xml(case.problems[0]), type=case.decision or UNPROVEN
            )
            problem.text = _xml("\n".join(case.problems))
    return ElementTree.tostring(root, "unicode")


def _table_row(name: str, cell: Cell) -> str:
    status: str = cell.entry.status
    if status == "passed" and cell.decision != SHIP:
        status = "no regression"  # "passed" would read as a second, kinder answer
    headline = cell.headline
    result = f"{headline.label} {headline.value}" if headline else ""
    interval = headline.interval if headline else ""
    decision = LABELS[cell.decision] if cell.decision else ""
    return f"| {markdown_text(name)} | {status} | {result} | {interval} | {decision} |"


def _finding_lines(night: Night) -> Iterator[str]:
    """The night's findings and each check's own warnings, the worst first."""
    findings = night.run.findings
    for name, entry in night.checks.items():
        findings += [replace(finding, message=f"{name}: {finding.message}") for finding in entry.warnings]
    for finding in worst_first(findings):
        yield f"- {finding.severity} **{finding.code}**: {markdown_text(finding.message)}"


def markdown_text(text: str) -> str:
    """`text` on one line, with nothing in it that Markdown would read as markup."""
    return MARKDOWN_SYNTAX.sub(r"\\\1", " ".join(text.split()))


def _xml(text: str) -> str:
    return NOT_IN_XML.sub("\ufffd", text)
