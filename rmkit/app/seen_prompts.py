"""The prompts that a policy or its ancestors were trained on. None of them is held out."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from rmkit.app.lineage import TRAINING_PROMPTS, earlier_config, earlier_run, stored_list, unrecorded_ancestors
from rmkit.data.example import Example
from rmkit.data.reader import Source
from rmkit.errors import InputError
from rmkit.models.pretrained import Pretrained
from rmkit.results.lineage import LINEAGE

Hashes = NDArray[np.uint64]  # each distinct `Example.prompt_key` once


def prompt_hashes(examples: Iterable[Example]) -> Hashes:
    """Of the prompts that training on these examples teaches an answer to."""
    return np.unique(np.fromiter((int(key, 16) for example in examples for key in _keys(example)), np.uint64))


def _keys(example: Example) -> Iterator[str]:
    yield example.prompt_key
    if example.all_turns and not isinstance(example.prompt, str):
        for end, turn in enumerate(example.prompt):
            if end and turn["role"] == "assistant":
                yield replace(example, prompt=example.prompt[:end]).prompt_key


def trained_prompts(model: Pretrained, descendants: Sequence[str] = ()) -> Hashes:
    """As far as they are known. `descendants` are the models on whose behalf this is asked."""
    known = [np.zeros(0, np.uint64)]
    if model.path in descendants:
        return known[0]
    file = model.file(TRAINING_PROMPTS) if TRAINING_PROMPTS in model.record.get("files", ()) else None
    if file:
        try:
            return np.load(file, allow_pickle=False)
        except (OSError, ValueError, EOFError):
            raise InputError(f"{file} is damaged. Copy or download it again.") from None
    if LINEAGE not in model.record:
        known += [trained_prompts(ancestor, [*descendants, model.path]) for ancestor in unrecorded_ancestors(model)]
        with suppress(InputError):  # its data is gone
            known.append(_read_again(model))
    return np.unique(np.concatenate(known))


def _read_again(model: Pretrained) -> Hashes:
    """A release without a lineage left only the names of the data files, and the held-out rows."""
    config = earlier_config(model)
    files = [name for name in stored_list(config.get("data")) if isinstance(name, str) and Path(name).is_absolute()]
    run = earlier_run(model)
    if not run or not files:
        return np.zeros(0, np.uint64)
    settings = {name: config[name] for name in ("columns", "labels", "limit", "encoding") if config.get(name)}
    examples, _ = Source(files, "prompts", skip_bad_rows=True, max_drop_share=1, **settings).load()
    if config.get("eval_data") or config.get("eval_split"):
        return prompt_hashes(examples)
    held_out = [Example(row["prompt"]) for row in run.examples()]
    return np.setdiff1d(prompt_hashes(examples), prompt_hashes(held_out))


def keep_trained_prompts(model: Pretrained, export: Path) -> None:
    """Write them into the folder of an export, which will not have the run to find them from."""
    if not model.record["scorer"]:
        np.save(export / TRAINING_PROMPTS, trained_prompts(model))


def seen_among(examples: Sequence[Example], trained: Hashes) -> frozenset[str]:
    """The `prompt_key` of each example whose prompt is among the `trained` ones."""
    keys = [example.prompt_key for example in examples]
    is_seen = np.isin(np.array([int(key, 16) for key in keys], np.uint64), trained)
    return frozenset(key for key, seen in zip(keys, is_seen, strict=True) if seen)
