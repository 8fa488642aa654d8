"""Find the runs that differ only by seed."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rmkit.results.record import Run
from rmkit.results.safety.ownership import TRAINING_COMMANDS, run_in

NO_EFFECT_ON_RESULT = (
    "out",
    "overwrite",
    "resume",
    "config",
    "report_to",
    "save_steps",
    "fail_on",
    "reuse",
    "automatic",
)
MAX_NAMED_OPTIONS = 2
MAX_VALUE_CHARACTERS = 40


def seed_groups(runs: Mapping[str, Run]) -> dict[str, list[str]]:
    """The runs' names, by the name of their setting. A repeat with the same seed is no new sample: it stands alone."""
    groups: list[list[str]] = []
    described = {name: _settings_and_seeds(run) for name, run in runs.items()}
    for name, (settings, seeds) in described.items():
        for group in groups:
            is_new_seed = all(described[other][1] != seeds for other in group)
            if is_new_seed and described[group[0]][0] == settings:
                group.append(name)
                break
        else:
            groups.append([name])
    every_setting = [settings for settings, _ in described.values()]
    named: dict[str, list[str]] = {}
    for group in groups:
        name = group[0]
        if len(group) > 1:
            options = _what_differs(described[name][0], every_setting)
            by_options = f"{options} ({len(group)} seeds)"
            name = by_options if options and by_options not in named else f"the setting of {name} ({len(group)} seeds)"
        named[name] = group
    return named


def _what_differs(settings: Mapping[str, Any], every_setting: Sequence[Mapping[str, Any]]) -> str:
    """The options that tell a setting from the others, if they are few and short enough to be its name."""
    differing = {
        name.removeprefix("training "): str(value)
        for name, value in settings.items()
        if any(other.get(name) != value for other in every_setting)
    }
    if len(differing) > MAX_NAMED_OPTIONS or any(len(value) > MAX_VALUE_CHARACTERS for value in differing.values()):
        return ""
    return ", ".join(f"{name}={value}" for name, value in differing.items())


def _settings_and_seeds(run: Run) -> tuple[dict[str, Any], list[Any]]:
    """An evaluation of a model that rmkit trained has that training's settings and seed too."""
    settings = {name: value for name, value in run.config.items() if name not in NO_EFFECT_ON_RESULT}
    settings["command"] = run.command
    seeds = [settings.pop("seed", None)]
    training = None if run.command in TRAINING_COMMANDS else _training_of(settings.get("model"))
    if training:
        training_settings, training_seeds = _settings_and_seeds(training)
        del settings["model"]
        settings |= {f"training {name}": value for name, value in training_settings.items()}
        seeds += training_seeds
    return settings, seeds


def _training_of(model: object) -> Run | None:
    if not isinstance(model, str) or not Path(model).is_absolute():
        return None
    folder = Path(model)
    run = run_in(folder.parent if folder.name == "model" else folder)
    return run if run and run.command in TRAINING_COMMANDS else None
