"""Where an async reward function runs. A loop outlives each call, since a client or a semaphore may be bound to it."""

from __future__ import annotations

import asyncio
import atexit
import concurrent.futures
import os
import threading
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from functools import cache
from typing import Any, TypeVar

from rmkit.console import log
from rmkit.errors import RunError

T = TypeVar("T")
POLL_SECONDS = 0.2  # a signal that another thread received is handled only when the main thread wakes
LOG_EVERY_SECONDS = 10.0
THREAD_NAME = "rmkit-rewards"

_loop_lock = threading.Lock()


def wait_for(work: Coroutine[Any, Any, T], what: str) -> T:
    """Run `work` and return its result. `what` completes "Waiting for ...".

    As in a script, it runs on the main thread, unless that is not the caller's or has a loop, as a notebook's has.
    """
    if threading.current_thread().name == THREAD_NAME:
        work.close()
        raise RunError(f"An async reward cannot block on {what}. Call it through asyncio.to_thread.")
    if threading.current_thread() is threading.main_thread() and not _has_running_loop():
        return _run_here(work, what)
    with _loop_lock:
        loop = _background_loop(os.getpid())
    future = asyncio.run_coroutine_threadsafe(work, loop)
    try:
        _poll(future.done, lambda: concurrent.futures.wait([future], POLL_SECONDS), what)
        return future.result()
    finally:
        future.cancel()


def _has_running_loop() -> bool:
    with suppress(RuntimeError):
        return asyncio.get_running_loop().is_running()
    return False


def _run_here(work: Coroutine[Any, Any, T], what: str) -> T:
    loop = _main_loop(os.getpid())
    task = loop.create_task(work)

    def run_briefly() -> None:
        with suppress(SystemExit):  # see `_run_forever`
            loop.run_until_complete(asyncio.wait([task], timeout=POLL_SECONDS))

    try:
        _poll(task.done, run_briefly, what)
    finally:
        if task.cancel():  # a signal ended the wait
            run_briefly()
    return task.result()


def _poll(is_done: Callable[[], bool], wait_briefly: Callable[[], object], what: str) -> None:
    started = time.monotonic()
    next_log = LOG_EVERY_SECONDS
    while not is_done():
        wait_briefly()
        waited = time.monotonic() - started
        if waited >= next_log:
            log.info(f"Waiting for {what} ({waited:.0f} s so far).")
            next_log += max(LOG_EVERY_SECONDS, waited / 4)


@cache
def _main_loop(process_id: int) -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    atexit.register(loop.close)
    return loop


@cache
def _background_loop(process_id: int) -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=_run_forever, args=[loop], name=THREAD_NAME, daemon=True).start()
    return loop


def _run_forever(loop: asyncio.AbstractEventLoop) -> None:
    """sys.exit() in a task stops the loop as well as failing the task. Whoever awaits that task must still hear."""
    while True:
        with suppress(SystemExit, KeyboardInterrupt):
            loop.run_forever()
