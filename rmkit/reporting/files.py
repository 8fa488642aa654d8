"""The files that a run made, as its page links them."""

from __future__ import annotations

import os
from pathlib import Path
from typing import NamedTuple

from rmkit.results.record import Run
from rmkit.results.safety.ownership import own_run_files
from rmkit.results.safety.replacement import has_own_model

# What the run was made for. These stand at the top of the page.
PRODUCTS = {
    "best.jsonl": "Each prompt's best answer, for `rmkit train-sft`.",
    "pairs.jsonl": "A better and a worse answer to each prompt, for `rmkit dpo` or `rmkit train-rm`.",
    "ranked.jsonl": "Every answer with its reward, the best first.",
    "kept.jsonl": "The input's own rows that pass the filters.",
    "clean.jsonl": "The input without the removed rows, to train on.",
}
MODEL = "The trained model, with its model card. Pass this run's folder as --model to use it."
FIXED_COPY = "The copy of the model that --fix corrected. Check it with `rmkit check-sft`."
RECORD_FOLDERS = ("checkpoints", "tensorboard", "inputs")  # their contents come and go while a run trains
NOT_FOR_READING = ("report.html", "progress.jsonl")


class Product(NamedTuple):
    """A file or folder, and what to do with it."""

    path: Path
    description: str


def products(run: Run) -> list[Product]:
    """The model or the data that the run made."""
    made = [Product(run.path / "model", MODEL)] if has_own_model(run) else []
    made += [Product(path, FIXED_COPY) for path in _fixed_copy(run)]
    return made + [Product(path, PRODUCTS[path.name]) for path in own_run_files(run) if path.name in PRODUCTS]


def _fixed_copy(run: Run) -> list[Path]:
    """It lies outside the run's folder, and may have moved with it."""
    stored = run.summary.get("details", {}).get("fixed_copy")
    if not stored:
        return []
    moved = os.path.normpath(run.path.absolute() / os.path.relpath(stored, run.summary["folder"]))
    return [path for path in map(Path, (moved, stored)) if path.is_dir()][:1]


def records(run: Run) -> list[Path]:
    """Its other files."""
    files = [path for path in own_run_files(run) if path.parent == run.path]
    folders = [run.path / name for name in RECORD_FOLDERS]
    found = [*files, run.path / "summary.json", *folders]
    return [path for path in found if path.exists() and path.name not in (*PRODUCTS, *NOT_FOR_READING)]
