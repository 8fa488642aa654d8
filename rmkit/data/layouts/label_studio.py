"""Label Studio's export of pairwise comparisons."""

from __future__ import annotations

from typing import Any

from rmkit.data.example import BadRow, Example
from rmkit.data.layouts import cells
from rmkit.data.layouts.building import build
from rmkit.data.layouts.fields import Fields
from rmkit.data.layouts.labels import SIDES
from rmkit.data.layouts.row import InputRow, Layout
from rmkit.data.layouts.verdicts import take_both
from rmkit.data.layouts.votes import VOTE_VALUES, Ballot

VOTES = "label_studio_votes"


def _flatten(task: Fields) -> dict[str, Any]:
    votes = []
    for annotation in cells.structure(task.column("annotations")) or []:
        if not annotation.get("was_cancelled"):
            values = [result.get("value", {}) for result in annotation.get("result", [])]
            annotator = annotation.get("completed_by")
            if isinstance(annotator, dict):
                annotator = annotator.get("id")
            votes += [(annotator, value["selected"]) for value in values if "selected" in value]
    return {"id": task.column("id"), **cells.structure(task.column("data")), VOTES: votes}


def _read(row: InputRow) -> Example:
    for role, path in row.mapped.items():
        row.assign(role, path.removeprefix("data."))
    votes = row.record[row.names.pop(VOTES)]
    if not votes:
        raise BadRow("the task has no pairwise annotation")
    row.ranked_by = "the votes in annotations"
    annotators = [str(annotator) for annotator, _ in votes if annotator is not None]
    values = [VOTE_VALUES[SIDES.get(selected, "tie")] for _, selected in votes]
    ballot = Ballot.of(values, row.ranked_by, annotators if len(annotators) == len(votes) else None)
    example = build(row, take_both(row, "response_a", "response_b"), ballot.merit)
    return example if row.mapped.get("votes") == "" or len(votes) == 1 else ballot.attach(example, ballot.merit)


LABEL_STUDIO = Layout(
    "Label Studio pairwise export",
    lambda row: {"annotations", "data"} <= row.names.keys(),
    _read,
    ranked=True,
    flatten=_flatten,
)
