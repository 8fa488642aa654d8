"""Nothing of the user's is destroyed. Every command that writes or deletes goes through this package.

The rule has three parts:

1. An output never overlaps anything that the command reads (`inputs.py`, `destinations.py`).
2. Only what rmkit recorded as its own is deleted (`ownership.py`).
3. It is deleted only once its replacement exists (`replacement.py`).
"""

from rmkit.results.safety.destinations import (
    check_model_destination,
    check_nightly_destination,
    check_page_destination,
    check_run_destination,
    claimed_model_folder,
)
from rmkit.results.safety.inputs import Input, inputs_of, is_read
from rmkit.results.safety.ownership import discard_checkpoint, own_checkpoints, remove_run, vacate
from rmkit.results.safety.replacement import run_of_model, staged_model

__all__ = [
    "Input",
    "check_model_destination",
    "check_nightly_destination",
    "check_page_destination",
    "check_run_destination",
    "claimed_model_folder",
    "discard_checkpoint",
    "inputs_of",
    "is_read",
    "own_checkpoints",
    "remove_run",
    "run_of_model",
    "staged_model",
    "vacate",
]
