"""The one way to write a file or a folder whole or not at all."""

from __future__ import annotations

import os
import shutil
import tempfile
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

DRAFT_PREFIX = ".rmkit-draft-"


def sync(*paths: Path) -> None:
    """Wait until these files or folders are on the disk."""
    if os.name != "posix":
        return
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _draft_prefix(final: Path) -> str:
    return f"{DRAFT_PREFIX}{zlib.crc32(os.fsencode(final.name)):08x}-"


@contextmanager
def staged(final: Path) -> Iterator[Path]:
    """Yield a path at which to make a file or a folder. It is renamed to `final` if the block ends without an error.

    An existing file is replaced. An existing folder that is not empty is an OSError: nothing is deleted here.
    """
    with tempfile.TemporaryDirectory(dir=final.parent, prefix=_draft_prefix(final)) as scratch:
        draft = Path(scratch, final.name)
        yield draft
        sync(*draft.rglob("*"), draft)
        draft.replace(final)
        sync(final.parent)


def remove_at_once(folder: Path) -> None:
    """Delete a folder. It is renamed to a draft first, so that a kill cannot leave half of it under its real name."""
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=_draft_prefix(folder)) as scratch:
        folder.rename(Path(scratch, folder.name))


def clear_drafts(folder: Path, *, older_than_seconds: float = 0) -> None:
    """Delete the drafts that killed processes left in `folder`.

    Without the folder's lock, pass an age that no live draft reaches.
    """
    for path in folder.glob(f"{DRAFT_PREFIX}*"):
        with suppress(OSError):  # another process may have cleared it first
            if older_than_seconds and time.time() - path.stat().st_mtime < older_than_seconds:
                continue
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()


def clear_drafts_of(final: Path) -> None:
    """Delete the drafts that killed processes left of this one path, and none of its neighbours'."""
    for path in final.parent.glob(f"{_draft_prefix(final)}*"):
        shutil.rmtree(path, ignore_errors=True)
