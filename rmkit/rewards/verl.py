"""The arguments with which verl's reward managers call `compute_score`."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from rmkit.data.example import Example, words
from rmkit.data.layouts import cells

TRUTH_COLUMNS = ("ground_truth", "labels")  # where a row is not in verl's layout; OpenRLHF sends the second
WHERE_THE_TRUTH_IS = "ground_truth comes from the column reward_model.ground_truth, or ground_truth."


def takes_one_completion(parameters: Collection[str]) -> bool:
    """Whether a function with these parameters is written for the naive manager, which calls it for each completion."""
    return "solution_str" in parameters and "completions" not in parameters


def takes_a_batch(parameters: Collection[str]) -> bool:
    """Whether it is written for the batch manager, which passes lists, and adds an s to each name."""
    return "solution_strs" in parameters and "completions" not in parameters


def argument_lists(rows: Sequence[Example]) -> dict[str, list[Any]]:
    """A value of each argument for each row, which has one response. `ground_truth` is absent if no row has one."""
    lists = {
        "data_source": [row.columns.get("data_source", row.subset) for row in rows],
        "solution_str": [words(row.responses[0]) for row in rows],
        "extra_info": [cells.structure(row.columns.get("extra_info")) or {} for row in rows],
    }
    truths = [_truths(row.columns) for row in rows]
    if any(truths):
        lists["ground_truth"] = [next((truth for truth in found if truth is not None), None) for found in truths]
    return lists


def _truths(columns: Mapping[str, Any]) -> list[Any]:
    rule = cells.structure(columns.get("reward_model"))
    nested = [rule.get("ground_truth")] if isinstance(rule, Mapping) else []
    return nested + [columns[name] for name in TRUTH_COLUMNS if name in columns]
