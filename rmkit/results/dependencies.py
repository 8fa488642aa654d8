"""Find a model's folder, and the folders that it depends on: an adapter's base and a policy's reference.

Nothing here needs torch or the network.
"""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any, Literal, NotRequired, TypedDict

from rmkit.errors import InputError
from rmkit.results.previous_runs import owner_of_kept_model
from rmkit.results.weight_files import weight_files, weights_signature

RECORD = "rmkit.json"
ADAPTER_CONFIG = "adapter_config.json"

Role = Literal["base", "reference"]
ROLES: tuple[Role, ...] = ("base", "reference")


class Link(TypedDict):
    """What rmkit.json holds, under `links`, about a local folder that the model depends on."""

    relative_path: str  # from the model's own folder, so it survives a move of the whole project
    signature: str  # of a sample of the weights, by which the folder is found again
    # From format 3 on, by `models/links.py`:
    config: NotRequired[str]  # as JSON text, which may hold Infinity
    tensors: NotRequired[dict[str, str]]
    code: NotRequired[dict[str, str]]


@dataclass(frozen=True)
class Dependency:
    """Where a base or reference is now."""

    spec: str  # a folder or a Hub id
    weights: Literal["same", "changed", "unknown"] = "unknown"  # against the recorded signature, if there is one
    moved_from: str | None = None
    change: str = "its weights have changed since"  # what is known of it, if they have


def model_folder(path: Path) -> Path | None:
    """`path` if it holds a model or an adapter, its `model` folder if it is a run, and otherwise None."""
    if (path / "config.json").is_file() or (path / ADAPTER_CONFIG).is_file():
        return path.resolve()
    if (path / "model").is_dir():
        return (path / "model").resolve()
    return None


def _read_json(file: Path) -> dict[str, Any]:
    """The object in a file, or nothing. A damaged file is reported when the model is loaded."""
    with suppress(OSError, ValueError):
        value = json.loads(file.read_text("utf-8"))
        if isinstance(value, dict):
            return value
    return {}


def link_to(target: Path, *, seen_from: Path) -> Link:
    """The part of a link by which a model saved in `seen_from` finds the folder `target`."""
    return Link(relative_path=os.path.relpath(target, seen_from.resolve()), signature=weights_signature(target))


def _places_after_a_move(folder: Path, old: Path) -> Iterator[Path]:
    """Where `old` would be if it had moved together with `folder`: the same last names, under a parent of `folder`."""
    for start in range(1, len(old.parts)):
        names = old.parts[start:]
        if names == ("model",):  # every run has a folder of this name
            continue
        for parent in folder.parents:
            yield parent.joinpath(*names)


def _models_among(paths: list[Path], *, other_than: Path) -> list[Path]:
    found = []
    for path in paths:
        with suppress(OSError):  # a parent folder may be unreadable
            if model_folder(path) == path.resolve() != other_than:
                found.append(path.resolve())
    return list(dict.fromkeys(found))


def locate(folder: Path, role: Role) -> Dependency | None:
    """The base or reference of the model in `folder`, or None if it has none."""
    record = _read_json(folder / RECORD)
    if role == "base":
        spec = _read_json(folder / ADAPTER_CONFIG).get("base_model_name_or_path")
    else:
        spec = record.get("reference")
    if not spec:
        return None
    old = Path(spec)
    if not record or not old.is_absolute():
        return Dependency(spec)

    link = record.get("links", {}).get(role)
    guesses = list(_places_after_a_move(folder, old))
    if link is None:  # an earlier release saved the model
        nearby = _models_among(guesses, other_than=folder)
        if old.exists() or not nearby:
            return Dependency(spec)
        return Dependency(str(nearby[0]), moved_from=spec)

    expected = _models_among([folder / link["relative_path"], model_folder(old) or old], other_than=folder)
    for candidate in [*expected, *_models_among(guesses, other_than=folder)]:
        with suppress(InputError):  # damaged weights are not the recorded ones
            if weights_signature(candidate) == link["signature"]:
                return Dependency(str(candidate), "same")
    if expected:
        return Dependency(str(expected[0]), "changed")
    return Dependency(spec)


def model_dependencies(folder: Path) -> list[Path]:
    """Every other local model folder that using the model in `folder` reads, however indirectly. Never raises."""
    found = [folder.resolve()]
    for model in found:  # the list grows as it is walked
        for role in ROLES:
            with suppress(OSError, ValueError, TypeError, KeyError):  # loading the model reports a damaged file
                dependency = locate(model, role)
                other = dependency and model_folder(Path(dependency.spec).expanduser())
                if other and other not in found:
                    found.append(other)
    return found[1:]


def _run_period(folder: Path) -> tuple[datetime, datetime] | None:
    """When the run that saved this model started and ended. Unlike a file's date, this survives copying."""
    run_folder = owner_of_kept_model(folder.parent) or folder.parent
    summary = _read_json(run_folder / "summary.json")
    if folder.name != "model" or not (folder / RECORD).is_file() or "started" not in summary:
        return None
    started = datetime.fromisoformat(summary["started"])
    return started, started + timedelta(seconds=summary.get("seconds") or 0)


def saved_by_a_later_run(dependency: Path, folder: Path) -> bool:
    """Whether the run that saved `dependency` started after the one that saved `folder`."""
    theirs = _run_period(dependency)
    ours = _run_period(folder)
    return theirs is not None and ours is not None and theirs[0] > ours[0]


def has_newer_weights(dependency: Path, folder: Path) -> bool:
    """Whether the weight files of `dependency` are dated after the record in `folder`. Copying can cause that too."""
    saved = (folder / RECORD).stat().st_mtime
    return any(file.stat().st_mtime > saved for file in weight_files(dependency))


def has_newer_config(dependency: Path, folder: Path) -> bool:
    """Like `has_newer_weights`, for the config.json of a whole model."""
    return (dependency / "config.json").stat().st_mtime > (folder / RECORD).stat().st_mtime


def has_original_dates(folder: Path) -> bool:
    """Whether the record in `folder` still has the date on which its run wrote it."""
    period = _run_period(folder)
    if period is None:
        return False
    return (folder / RECORD).stat().st_mtime <= period[1].timestamp() + 2  # the summary rounds its times
