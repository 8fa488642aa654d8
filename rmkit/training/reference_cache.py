"""The reference's log-probs, computed before training and kept on disk."""

from __future__ import annotations

import hashlib
import sqlite3
from collections.abc import Sequence
from contextlib import closing

import numpy as np
from numpy.typing import NDArray

from rmkit.console import is_main_process, log
from rmkit.data.example import digest
from rmkit.data.tree import Tree
from rmkit.distributed.processes import World
from rmkit.engine.base import Engine
from rmkit.results.cache import cache_folder
from rmkit.results.folder import versions

LOCK_TIMEOUT_SECONDS = 600


def summed_logps(engine: Engine, trees: Sequence[Tree], world: World) -> list[NDArray[np.float32]]:
    """For each tree, the log-prob of each of its responses. The processes share the work."""

    def compute(share: Sequence[Tree]) -> list[NDArray[np.float32]]:
        return engine.each(lambda batch: engine.logps(batch).sum(dim=1), share)

    return world.map(compute, trees)


def _tree_key(tree: Tree) -> bytes:
    parts = [tree.trunk, *tree.branches, *(tree.scored or [])]
    sizes = np.array([len(part) for part in parts])
    return hashlib.blake2b(b"".join(part.tobytes() for part in (sizes, *parts)), digest_size=16).digest()


class ReferenceCache:
    """Log-probs by tokens. `key` must cover the reference's weights, precision and engine."""

    def __init__(self, key: str) -> None:
        self._path = cache_folder("reference") / f"{digest([key, versions()])}.sqlite"
        self._logps: dict[bytes, NDArray[np.float32]] = {}

    def __getitem__(self, tree: Tree) -> NDArray[np.float32]:
        return self._logps[_tree_key(tree)]

    def fill(self, reference: Engine, trees: Sequence[Tree], world: World) -> None:
        """Make these trees known: read what is on disk, and compute and store the rest."""
        by_key = {_tree_key(tree): tree for tree in trees}
        stored = self._read(by_key) if is_main_process() else {}
        stored = world.gather(stored)[0]  # all must see the same entries, or their shares of the rest would differ
        missing = [key for key in by_key if key not in stored]
        if stored:
            log.info(f"The reference's log-probs of {len(stored)} rows come from the cache: its files are the same.")
        with reference.forward("reference"):
            logps = summed_logps(reference, [by_key[key] for key in missing], world)
        computed = {key: values.tobytes() for key, values in zip(missing, logps, strict=True)}
        if is_main_process():
            with closing(self._connect()) as database, database:
                database.executemany("insert or replace into logps values (?, ?)", computed.items())
        for key, value in (stored | computed).items():
            self._logps[key] = np.frombuffer(value, np.float32)

    def _connect(self) -> sqlite3.Connection:
        database = sqlite3.connect(self._path, timeout=LOCK_TIMEOUT_SECONDS)
        database.execute("create table if not exists logps (tree blob primary key, value blob)")
        return database

    def _read(self, trees: dict[bytes, Tree]) -> dict[bytes, bytes]:
        """The sound entries for these trees. A damaged file is dropped, and so is built again."""
        found = {}
        try:
            with closing(self._connect()) as database:
                for key, tree in trees.items():
                    row = database.execute("select value from logps where tree = ?", [key]).fetchone()
                    if row and len(row[0]) == np.float32().nbytes * len(tree.branches):
                        found[key] = row[0]
        except sqlite3.DatabaseError as error:
            if error.sqlite_errorcode not in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
                raise
            self._path.unlink()
            return {}
        return found
