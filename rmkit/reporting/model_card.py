"""The README of a saved model: its data, method and results, and how to load it."""

from __future__ import annotations

import re
from pathlib import Path

import yaml

from rmkit.reporting.layouts import headlines_of
from rmkit.reporting.outcome import first_line
from rmkit.reporting.subjects import probe_notes, shapers
from rmkit.reporting.usage import read_json, usage_code
from rmkit.results.decision import LABELS, Decision
from rmkit.results.dependencies import ADAPTER_CONFIG, RECORD
from rmkit.results.files import replacing
from rmkit.results.record import Run

METHODS = {
    "train-rm": "A reward model",
    "train-sft": "A model fine-tuned on answers",
    "dpo": "A policy trained with DPO",
    "online-dpo": "A policy trained with online DPO",
    "grpo": "A policy trained with GRPO",
}
SETTINGS = ("loss_type", "beta", "batch_size", "learning_rate", "lora", "load_in_4bit", "seed")
LOCAL_FOLDERS = re.compile(r"(?<![\w:/<.])/(?:[^\s/]+/)+")


def _public_name(source: object) -> str:
    """A card may be published, so a local path shows only its last part."""
    if isinstance(source, list):
        return ", ".join(dict.fromkeys(map(_public_name, source)))
    if not isinstance(source, str):
        return "rows passed in Python"
    return Path(source).name if Path(source).is_absolute() else source


def _public_text(text: str) -> str:
    """Without local folders, and with nothing that Markdown would make into a tag or a link."""
    without_folders = LOCAL_FOLDERS.sub("", " ".join(text.split()))
    return re.sub(r"([<\[\\])", r"\\\1", without_folders)


def _usage(folder: Path, scorer: bool) -> list[str]:
    code = usage_code(folder, scorer=scorer)
    return ["## Use", "", "```python", *code, "```", "", "`rmkit.json` records exactly how its text is rendered."]


def _front_matter(folder: Path, run: Run, base: str) -> list[str]:
    library = "peft" if (folder / ADAPTER_CONFIG).is_file() else "transformers"
    fields = {"library_name": library, "tags": ["rmkit", run.command]}
    if "/" in base:  # a Hub id
        fields["base_model"] = base.partition("@")[0]
    return ["---", yaml.safe_dump(fields).rstrip(), "---"]


def _data(run: Run) -> list[str]:
    tally = run.summary["data"]
    source = _public_name(run.config["data"])
    return ["## Data", "", f"`{source}` ({tally['layout']}): {tally['kept']} of {tally['read']} rows kept."]


def _method(run: Run) -> list[str]:
    config = run.config  # each access reads the file
    settings = ", ".join(f"{name} `{config[name]}`" for name in SETTINGS if config.get(name) is not None)
    return ["## Method", "", f"`rmkit {run.command}` for {run.metrics.get('steps')} steps, with {settings}."]


def _origins(folder: Path) -> list[str]:
    """What follows the model wherever it is used."""
    record = read_json(folder / RECORD)
    lines = [f"- {_public_text(note[0].upper() + note[1:])}." for note in probe_notes(record)]
    rewards = shapers(record)
    if rewards:
        lines.append(f"- {_public_text('Shaped by: ' + ', '.join(rewards))}. None of these can certify it.")
    return lines


def _decision(verdict: str, decision: Decision | None) -> list[str]:
    if decision is None:
        return [_public_text(verdict)]
    return [f"**Decision: {LABELS[decision]}**", "", _public_text(verdict)]


def _results(run: Run) -> list[str]:
    lines = ["## Results"]
    rows = [
        f"| {line.label} | {line.value} | {line.interval} | {line.baseline} |"
        for line in headlines_of(run.command, run.metrics)
    ]
    if rows:
        measured_on = "Not all held out" if run.metrics.get("prompt_overlap") else "Held out"
        lines += ["", f"| {measured_on} | Value | 95% interval | Baseline |", "|---|---|---|---|", *rows]
    warnings = dict.fromkeys(finding.code for finding in run.findings if finding.severity != "info")
    if warnings:
        lines += ["", *(f"- Warning: `{code}`" for code in warnings)]
    return lines if rows or warnings else []


def write_model_card(folder: Path, run: Run, verdict: str, decision: Decision | None = None) -> None:
    """Write README.md for the model in `folder`, which `run` trained.

    A run that is still going has not stored its outcome yet, so it passes its `verdict` and `decision`.
    """
    if run.summary.get("finished", True):
        verdict = first_line(run)
    base = _public_name(run.config["model"])
    sections = [
        _front_matter(folder, run, base),
        [f"# {METHODS[run.command]}, from `{base}`"],
        _decision(verdict, decision or run.decision),
        _origins(folder),
        _data(run),
        _method(run),
        _results(run),
        _usage(folder, scorer=run.command == "train-rm"),
    ]
    with replacing(folder / "README.md") as file:
        file.write("\n\n".join("\n".join(lines) for lines in sections if lines) + "\n")
