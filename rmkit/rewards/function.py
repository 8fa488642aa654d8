"""A Python function as a reward, sync or async, called as TRL or verl calls it."""

from __future__ import annotations

import asyncio
import atexit
import concurrent.futures
import copy
import dis
import inspect
import math
import os
import threading
import time
from collections.abc import Awaitable, Callable, Collection, Coroutine, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import asdict, replace
from functools import cache, partial
from typing import Any, TypeVar

import numpy as np

from rmkit.console import log
from rmkit.data.example import Example, words
from rmkit.data.layouts import cells
from rmkit.errors import InputError, RunError, brief
from rmkit.options.values import RewardSpec
from rmkit.policy.answers import written_responses
from rmkit.policy.tools import LOOP_THREAD, background_loop
from rmkit.rewards.base import Reward, SampledIds, TrainingProgress
from rmkit.rewards.calls import FlatRewards
from rmkit.rewards.in_memory import is_network
from rmkit.rewards.marks import function_identity, function_name
from rmkit.rewards.score import Scores, Values, by_example
from rmkit.rewards.settings import Loading, RewardKind
from rmkit.rewards.user_modules import RewardFile, describe_error, is_function_spec

T = TypeVar("T")
POLL_SECONDS = 0.2  # a signal that another thread received is handled only when the main thread wakes
LOG_EVERY_SECONDS = 10.0

_loop_lock = threading.Lock()

TRUTH_COLUMNS = ("ground_truth", "labels")  # where a row is not in verl's layout; OpenRLHF sends the second
WHERE_THE_TRUTH_IS = "ground_truth comes from the column reward_model.ground_truth, or ground_truth."

TRL_LOGGERS = ("log_metric", "log_extra")
OUTSIDE_TRAINING = TrainingProgress(max_steps=1)  # a schedule divides by it


def wait_for(work: Coroutine[Any, Any, T], what: str) -> T:
    """Run `work` and return its result. `what` completes "Waiting for ...".

    As in a script, it runs on the main thread, unless that is not the caller's or has a loop, as a notebook's has.
    """
    if threading.current_thread().name == LOOP_THREAD:
        work.close()
        raise RunError(f"An async reward cannot block on {what}. Call it through asyncio.to_thread.")
    if threading.current_thread() is threading.main_thread() and not _has_running_loop():
        return _run_here(work, what)
    with _loop_lock:
        loop = background_loop(os.getpid())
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
        with suppress(SystemExit):  # as on the background loop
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


@cache  # a loop outlives each call, since a client or a semaphore may be bound to it
def _main_loop(process_id: int) -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    atexit.register(loop.close)
    return loop


def takes_one_completion(parameters: Collection[str]) -> bool:
    """Whether a function with these parameters is written for the naive manager, which calls it for each completion."""
    return "solution_str" in parameters and "completions" not in parameters


def takes_a_batch(parameters: Collection[str]) -> bool:
    """Whether it is written for the batch manager, which passes lists, and adds an s to each name."""
    return "solution_strs" in parameters and "completions" not in parameters


def argument_lists(rows: Sequence[Example]) -> dict[str, list[Any]]:
    """A value of each argument for each row, which has one response. `ground_truth` is absent if no row has one."""
    lists = {
        "data_source": [row.columns.get("data_source", row.subset) for row in rows],
        "solution_str": [words(row.responses[0]) for row in rows],
        "extra_info": [cells.structure(row.columns.get("extra_info")) or {} for row in rows],
    }
    truths = [_truths(row.columns) for row in rows]
    if any(truths):
        lists["ground_truth"] = [next((truth for truth in found if truth is not None), None) for found in truths]
    return lists


def _truths(columns: Mapping[str, Any]) -> list[Any]:
    rule = cells.structure(columns.get("reward_model"))
    nested = [rule.get("ground_truth")] if isinstance(rule, Mapping) else []
    return nested + [columns[name] for name in TRUTH_COLUMNS if name in columns]


class FunctionError(RunError):
    """A reward function raised, or returned something that is no score, for the input that it was given."""


def _trainer_state(training: TrainingProgress) -> Any:
    from transformers import TrainerState  # slow to import, and only these rewards need it

    return TrainerState(**asdict(training))


def _ignores(function: Callable[..., Any], parameter: str) -> bool:
    """Whether a plain function's body never mentions it. Of any other callable, that cannot be told."""
    if not inspect.isfunction(function) or hasattr(function, "__wrapped__"):
        return False
    operands = [step.argval for step in dis.get_instructions(function)]
    mentioned = [name for operand in operands for name in (operand if isinstance(operand, tuple) else [operand])]
    return parameter not in mentioned and "locals" not in mentioned


class FunctionReward(Reward):
    """The function gets the keyword arguments that it names, or all of them if it takes `**kwargs`."""

    uses_columns = True
    is_learned = False

    def __init__(
        self, function: Callable[..., Any], context: Callable[[], AbstractContextManager[None]] = nullcontext
    ) -> None:
        self.function: Callable[..., Any] = function
        self.name = function_name(function)
        self._context = context
        self._signature = inspect.signature(function)
        self._dropped_logs: set[str] = set()

    @classmethod
    def from_file(cls, spec: str) -> FunctionReward:
        """Import `file.py:function`."""
        file = RewardFile(spec)
        return cls(file.import_function(), file.neighbours_importable)

    def may_read(self, argument: str) -> bool:
        """Most functions take `**kwargs` only because TRL demands it."""
        parameters = self._signature.parameters
        rest = [name for name, parameter in parameters.items() if parameter.kind is parameter.VAR_KEYWORD]
        return argument in parameters or any(not _ignores(self.function, name) for name in rest)

    def score(
        self, examples: Sequence[Example], ids: SampledIds = None, training: TrainingProgress | None = None
    ) -> list[Scores]:
        if not examples:
            return []
        rows = one_row_each(examples)
        returned = self._call(self._calls(rows, ids, training))
        if isinstance(returned, FlatRewards) and returned.is_unedited and len(returned) == len(rows):
            return self.counted(by_example(returned.scores, examples))
        scores = self._checked(returned, rows)
        ends = np.cumsum([len(example.responses) for example in examples])
        return list(map(Scores, np.split(scores, ends[:-1])))

    def _calls(self, rows: list[Example], ids: SampledIds, training: TrainingProgress | None) -> list[dict[str, Any]]:
        """The arguments of each call. There is one call, unless the function takes one completion at a time."""
        parameters = self._signature.parameters
        columns = column_lists(rows)
        if takes_one_completion(parameters) or takes_a_batch(parameters):
            named = {name: values for name, values in columns.items() if name in parameters}
            lists = argument_lists(rows)
            if takes_a_batch(parameters):
                return [self._accepted(named | {f"{name}s": values for name, values in lists.items()})]
            lists = named | lists
            return [self._accepted(dict(zip(lists, row, strict=True))) for row in zip(*lists.values(), strict=True)]
        given = {
            "prompts": [row.prompt for row in rows],
            "completions": [row.responses[0] for row in rows],
            "completion_ids": [list(tokens) for group in ids for tokens in group] if ids else None,
            "trainer_state": _trainer_state(training or OUTSIDE_TRAINING),
        }
        return [self._accepted(columns | given | {name: partial(self._drop_log, name) for name in TRL_LOGGERS})]

    def _drop_log(self, logger: str, *arguments: Any, **keywords: Any) -> None:
        if logger not in self._dropped_logs:
            self._dropped_logs.add(logger)
            log.info(f"The reward {self.name} calls TRL's {logger}, whose values rmkit does not record.")

    def _accepted(self, offered: dict[str, Any]) -> dict[str, Any]:
        parameters = self._signature.parameters
        takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        arguments = {name: value for name, value in offered.items() if takes_all or name in parameters}
        try:
            self._signature.bind(**arguments)
        except TypeError as error:
            hint = f" {WHERE_THE_TRUTH_IS}" if "'ground_truth" in str(error) else ""
            raise InputError(
                f"The reward {self.name} cannot be called: {error}. It is given {', '.join(offered)}.{hint}"
            ) from error
        return _copied(arguments)

    def _call(self, calls: list[dict[str, Any]]) -> Any:
        """What the function gives for all completions."""
        with self._context():
            try:
                results = [self.function(**arguments) for arguments in calls]
                if any(map(inspect.isawaitable, results)):
                    results = wait_for(self._awaited(results), f"the reward {self.name}")
                if takes_one_completion(self._signature.parameters):
                    return results
                return list(results[0]) if isinstance(results[0], Iterator) else results[0]
            except FunctionError:
                raise
            except (Exception, SystemExit) as error:
                raise self._failure(error) from error

    async def _awaited(self, results: list[Awaitable[Any]]) -> list[Any]:
        try:
            return await asyncio.gather(*results)
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            raise self._failure(error) from error

    def _failure(self, error: BaseException) -> FunctionError:
        if isinstance(error, SystemExit):
            return FunctionError(
                f"The reward {self.name} called sys.exit() and gave no scores: {describe_error(error)}. "
                "If it runs generated code, run that in a subprocess."
            )
        hint = ""
        if "completion_ids" in self._signature.parameters and "'NoneType' object is not iterable" in str(error):
            hint = ". completion_ids is None for answers that were not sampled here."
        if "thread" in str(error) and "environments" in self._signature.parameters:
            hint = ". Each environment was made on a thread of its own: pass --no-tool-threads."
        return FunctionError(f"The reward {self.name} raised {describe_error(error)}{hint}")

    def _checked(self, values: Any, rows: list[Example]) -> Values:
        """One finite number or None per completion, as an array with NaN for None."""
        if hasattr(values, "tolist"):
            values = values.tolist()
        is_list = isinstance(values, list | tuple)
        if not is_list or len(values) != len(rows):
            got = f"a list of length {len(values)}" if is_list else f"a {type(values).__name__}"
            raise FunctionError(
                f"The reward {self.name} returned {got} for {len(rows)} completions. Return one number for each."
            )
        return np.array([self._number(value, row) for value, row in zip(values, rows, strict=True)])

    def _number(self, value: Any, row: Example) -> float:
        if isinstance(value, Mapping) and "score" in value:  # verl logs its other keys
            value = value["score"]
        if value is None:
            return math.nan
        try:
            if math.isfinite(value):
                return float(value)
            shown = "NaN" if math.isnan(value) else str(float(value))
        except (TypeError, ValueError, OverflowError):
            shown = brief(value)
        raise FunctionError(
            f"The reward {self.name} returned {shown} for {row.where or 'a row'}. "
            "Return a finite number, or None where it does not apply."
        )


def _copied(value: Any) -> Any:
    """A copy that the function may edit, and in which no two rows share anything. A live object is passed as it is."""
    if type(value) is list:
        return [item if type(item) in (int, float, str) else _copied(item) for item in value]
    if type(value) is dict:
        return {key: _copied(item) for key, item in value.items()}
    return copy.deepcopy(value) if isinstance(value, dict | list | tuple | set | bytearray | np.ndarray) else value


def one_row_each(examples: Sequence[Example]) -> list[Example]:
    """An example for each response, as a function gets it: as it was written, and with its own columns."""
    rows = []
    for example in examples:
        own_columns = example.response_columns or []
        if len(own_columns) != len(example.responses):
            own_columns = [{}] * len(example.responses)
        for response, own in zip(written_responses(example), own_columns, strict=True):
            rows.append(replace(example, responses=[response], written=None, columns=example.columns | own))
    return rows


def column_lists(rows: Sequence[Example]) -> dict[str, Any]:
    """The data's other columns, each as a list with one value per completion."""
    columns: dict[str, Any] = {}
    if any(row.subset for row in rows):
        columns["subset"] = [row.subset for row in rows]
    if any(row.tools for row in rows):
        columns["tools"] = [row.tools for row in rows]
    if any(row.template_kwargs for row in rows):
        columns["chat_template_kwargs"] = [row.template_kwargs for row in rows]
    for name in dict.fromkeys(name for row in rows for name in row.columns):
        columns[name] = [row.columns.get(name) for row in rows]
    return columns


def _load(spec: RewardSpec, loading: Loading) -> Reward:
    if is_network(spec):
        raise InputError("A loaded model needs its tokenizer. Pass rmkit.Scorer(model, tokenizer) in its place.")
    return FunctionReward(spec) if callable(spec) else FunctionReward.from_file(str(spec))


FUNCTION = RewardKind(
    lambda spec: callable(spec) or is_function_spec(str(spec)), _load, lambda spec, *_: function_identity(spec)
)
