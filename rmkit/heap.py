"""Keep the garbage collector off the many lasting objects of torch and transformers."""

from __future__ import annotations

import gc
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from types import ModuleType

_FROZEN = threading.Lock()  # held while the heap is frozen


@contextmanager
def _not_collecting() -> Iterator[None]:
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_collecting:
            gc.enable()


@contextmanager
def frozen_heap(*, collect: bool = True) -> Iterator[None]:
    """During the block, collect only among newer objects. Inside another such block, it does nothing."""
    if not _FROZEN.acquire(blocking=False):
        yield
        return
    try:
        if collect:
            gc.collect()
        gc.freeze()
        yield
    finally:
        gc.unfreeze()
        _FROZEN.release()


@contextmanager
def imported(name: str) -> Iterator[ModuleType]:
    """Import a module with the collector off. If that brings torch in, the heap stays frozen during the block.

    Where torch was there before, the caller's garbage may hold GPU memory, so it must stay within reach.
    """
    had_torch = "torch" in sys.modules
    with ExitStack() as stack:
        with _not_collecting():
            module = import_module(name)
            if not had_torch:
                stack.enter_context(frozen_heap(collect=False))
        yield module
