"""A notebook or a scheduler may run many nights in one process, and Python never imports a library twice."""

from __future__ import annotations

import importlib.util
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from rmkit.console import log
from rmkit.errors import RunError
from rmkit.results.files import plain

_first_seen: dict[tuple[int, str], tuple[int, int]] = {}  # each loaded module's file, with its size and ctime


def outdated_modules() -> list[str]:
    """The files of loaded modules that have been written since an earlier call saw them."""
    now = {}
    for module in list(sys.modules.values()):
        with suppress(OSError, KeyError, TypeError):  # not every module has a file
            file = vars(module)["__file__"]  # getattr would make a lazy module load
            status = Path(file).stat()
            now[id(module), file] = (status.st_size, status.st_ctime_ns)
    still_loaded = {key: _first_seen.get(key, written) for key, written in now.items()}
    _first_seen.clear()
    _first_seen.update(still_loaded)
    return [file for (identity, file), written in now.items() if written != still_loaded[identity, file]]


def run_in_fresh_process(command: str, options: Mapping[str, Any], folder: Path, outdated: list[str]) -> None:
    """Run a command into `folder`, with this process's import path and with the `outdated` files as they are now."""
    for file in outdated:
        with suppress(OSError):  # bytecode passes for current after an edit of the same size in the same second
            Path(importlib.util.cache_from_source(file)).unlink()
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    with tempfile.TemporaryDirectory() as scratch:
        config = Path(scratch, "config.yaml")
        config.write_text(yaml.safe_dump(plain(options)), "utf-8")
        words = [sys.executable, "-P", "-m", "rmkit", command, "--config", str(config), "--out", str(folder)]
        done = subprocess.run(words, env=environment, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode not in (0, 1) or not (folder / "summary.json").is_file():
        raise RunError(f"\n{done.stderr}".rpartition("\nError: ")[2].strip() or f"Its exit code was {done.returncode}.")
    log.info(done.stderr.rstrip())
