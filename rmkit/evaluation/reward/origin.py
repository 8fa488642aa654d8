"""How a reward was made, and the commands that would make a better one."""

from __future__ import annotations

import math
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

MORE_EPOCHS = 3  # the factor by which advice lengthens training


def command(*words: object) -> str:
    """An rmkit command as a finding shows it, ready to paste into a shell."""
    return f"`{shlex.join(['rmkit', *map(str, words)])}`"


@dataclass(frozen=True)
class Origin:
    """What an evaluation knows of a reward beside its scores. By default, nothing."""

    model: str | None = None  # if the reward is a single classifier: what --model takes to train or export it
    train_arguments: Sequence[object] = ()  # those of a train-rm run that would make it again, or train it further
    training: Mapping[str, Any] = field(default_factory=dict)  # the options that it was trained with
    evaluation_config: Path | None = None  # repeats this evaluation with eval-rm
    data_arguments: Sequence[object] = ()  # read the evaluation's data again
    hardened_against: Sequence[str] = ()  # families of probes
    learns_margins: bool = False  # its loss makes sigmoid(margin) a probability, if training goes on long enough
    failed_probes: Sequence[str] = ()  # in the evaluation that its record holds

    def retrain(self, advice: str, *flags: object) -> str:
        """Advice that ends in a train-rm command with these flags. What cannot be trained is evaluated again."""
        if not self.train_arguments:
            return self.evaluate_again("Change the reward")
        if not self.training:
            advice += " (on pairs other than the test set, if you have them)"
        return f"{advice}: {command('train-rm', *self.train_arguments, *flags)}"

    def train_longer(self, advice: str) -> str:
        """Advice that ends in a train-rm command with more steps."""
        steps = self.training.get("max_steps")
        if steps:
            return self.retrain(advice, "--max-steps", MORE_EPOCHS * steps)
        epochs = self.training.get("num_train_epochs", 1)
        return self.retrain(advice, "--num-train-epochs", math.ceil(MORE_EPOCHS * epochs))

    def harden(self) -> str:
        """Advice that ends in a train-rm command with hardening, or with more of it."""
        if not self.train_arguments:
            return self.evaluate_again("Change the reward so that such edits earn nothing")
        if self.training.get("attributes"):  # some attributes should rise with padding, so these cannot be hardened
            return self.evaluate_again("Give the attributes that pay for it less of --attribute-weights")
        if not self.training.get("harden"):
            return self.retrain("Train against such edits", "--harden")
        strength = min(2 * self.training.get("harden_strength", 1), 100)
        return self.retrain("Harden it more, at some cost in accuracy", "--harden-strength", f"{strength:g}")

    def evaluate_again(self, advice: str, *flags: object) -> str:
        """Advice that ends in an eval-rm command with these flags. Empty if no command repeats the evaluation."""
        if self.evaluation_config:
            return f"{advice}, and check again: {command('eval-rm', '--config', self.evaluation_config, *flags)}"
        if self.model and (flags or self.data_arguments):
            words = flags or self.data_arguments
            return f"{advice}, and check again: {command('eval-rm', '--model', self.model, *words)}"
        return ""
