"""The variables that a user's reward function reaches: its settings, and the state that calls to it change."""

from __future__ import annotations

import copy
import inspect
import operator
import random
import re
import sys
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from enum import Enum
from functools import partial
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch

from rmkit.data.example import digest
from rmkit.rewards.user_modules import INSTALLED

LIBRARY_FOLDERS = (*INSTALLED, Path(__file__).parents[1])
SCALARS = (str, bytes, int, float, type(None), Enum, re.Pattern, np.generic)
CONTAINERS = (list, dict, set, deque)
GENERATORS = (random.Random, np.random.Generator)
MOST_ITEMS = 64  # a longer container is data, and is known by its length
MOST_DEPTH = 6
MOST_VARIABLES = 2000
# Settings that say how scores are computed, and not which. Like rmkit's own such options, they may differ on resume.
NO_EFFECT_ON_SCORES = re.compile(
    r"api_?key|secret|password|(hf|auth|access)_token|timeout|retries|concurrency|workers|threads|device|batch_size"
    r"|cache|verbose|debug|log_(dir|file|path|level|every)|(^|_)(url|host|port)$",
    re.I,
)


@dataclass(frozen=True)
class Variable:
    """A global, a closure's cell, an attribute, an argument of a partial, or an item of one of these."""

    name: str
    value: Any
    assign: Callable[[Any], None] | None = None
    is_setting: bool = False  # it was passed to a constructor or a partial

    @property
    def mark(self) -> str:
        """Differs when the value does, as far as that is cheap to see. It is the same in every process."""
        value = self.value
        if isinstance(value, str) and value.startswith("/"):
            return "path"  # a project may move
        if isinstance(value, SCALARS):
            return digest(repr(value))
        if isinstance(value, np.ndarray) and value.size <= MOST_ITEMS and not value.dtype.hasobject:
            return digest(value.tolist())
        if isinstance(value, set | frozenset | dict) and len(value) <= MOST_ITEMS:
            return digest(sorted(Variable("", item).mark for item in value))
        if isinstance(value, (*CONTAINERS, tuple, frozenset)):
            return f"{len(value)} items"
        return value.__name__ if isinstance(value, FunctionType) else type(value).__name__

    def has_moved(self, earlier_mark: str) -> bool:
        """Whether calls have changed it. Loading something on first use does not count."""
        was_loaded = earlier_mark == Variable("", None).mark and not isinstance(self.value, SCALARS)
        return self.mark != earlier_mark and not was_loaded


def variables(function: Callable[..., Any]) -> list[Variable]:
    """All that the function reaches through the user's own code. Libraries' objects are not opened."""
    found: list[Variable] = []
    seen = set()
    waiting = deque([(Variable("", function), 0)])
    while waiting and len(found) < MOST_VARIABLES:
        variable, depth = waiting.popleft()
        found.append(variable)
        if depth < MOST_DEPTH and id(variable.value) not in seen:
            seen.add(id(variable.value))
            waiting.extend((inner, depth + 1) for inner in _inside(variable))
    return found[1:]


def _inside(outer: Variable) -> Iterator[Variable]:
    value = outer.value

    def inner(name: object, item: Any, assign: Any = None, is_setting: bool = outer.is_setting) -> Variable:
        is_setting = is_setting and not NO_EFFECT_ON_SCORES.search(str(name))
        return Variable(f"{outer.name}.{name}".lstrip("."), item, assign, is_setting)

    if isinstance(value, dict | list | tuple | deque):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        for key, item in list(items) if len(value) <= MOST_ITEMS else ():
            if isinstance(key, str | int):
                yield inner(key, item, None if isinstance(value, tuple) else partial(operator.setitem, value, key))
    elif isinstance(value, partial):
        yield Variable(outer.name, value.func)
        for key, item in [*enumerate(value.args), *value.keywords.items()]:
            yield inner(key, item, is_setting=True)
    elif inspect.ismethod(value):
        yield Variable(outer.name, value.__self__)
    elif isinstance(value, FunctionType):
        for name, item, assign in _of_function(value):
            yield inner(name, item, assign, is_setting=False)
    elif isinstance(value, ModuleType | type):
        if _is_users(value):
            for name, item in list(vars(value).items()):
                if name == "__call__" or not name.startswith("__"):
                    yield inner(name, item, partial(setattr, value, name), is_setting=False)
    elif _is_users(type(value)) and not isinstance(value, SCALARS):
        parameters = _constructor_parameters(type(value))
        is_the_reward = outer.is_setting or not outer.name
        for name, item in _attributes(value).items():
            is_setting = is_the_reward and name.lstrip("_") in parameters
            yield inner(name, item, partial(object.__setattr__, value, name), is_setting)
        for kind in type(value).__mro__:
            yield inner(kind.__name__, kind, is_setting=False)


def _attributes(instance: Any) -> dict[str, Any]:
    """Those in its `__dict__` and in its slots. No property is run."""
    members = [member for kind in type(instance).__mro__ for member in vars(kind).values()]
    slots = [member.__name__ for member in members if inspect.ismemberdescriptor(member)]
    filled = {name: getattr(instance, name) for name in slots if hasattr(instance, name) and not name.startswith("__")}
    return filled | getattr(instance, "__dict__", {})


def _of_function(function: FunctionType) -> Iterator[tuple[str, Any, Callable[[Any], None] | None]]:
    """A library's decorator leads to the user's function through its closure."""
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # it has no value yet
            yield name, cell.cell_contents, partial(setattr, cell, "cell_contents")
    if _is_library_file(function.__code__.co_filename):
        return
    for name in sorted(_names(function.__code__) & function.__globals__.keys()):
        yield name, function.__globals__[name], partial(function.__globals__.__setitem__, name)
    yield "defaults", (function.__defaults__, function.__kwdefaults__), None
    yield "attributes", vars(function), None


def _names(code: CodeType) -> set[str]:
    nested = [_names(constant) for constant in code.co_consts if isinstance(constant, CodeType)]
    return set(code.co_names).union(*nested)


def _constructor_parameters(kind: type) -> set[str]:
    """With those of its bases, to which it may pass `**kwargs`."""
    constructors = [vars(base).get("__init__") for base in kind.__mro__]
    named = [inspect.signature(made).parameters for made in constructors if isinstance(made, FunctionType)]
    return set().union(*named, getattr(kind, "model_fields", ()))


def _is_library_file(file: str) -> bool:
    return file.startswith("<frozen") or any(map(Path(file).is_relative_to, LIBRARY_FOLDERS))


def _is_users(definition: ModuleType | type) -> bool:
    name = definition.__name__ if isinstance(definition, ModuleType) else str(definition.__module__)
    module = definition if isinstance(definition, ModuleType) else sys.modules.get(name)
    is_standard = name.partition(".")[0] in sys.stdlib_module_names
    return not is_standard and not _is_library_file(getattr(module, "__file__", None) or "")


def marks(found: list[Variable]) -> Mapping[str, str]:
    """Each variable's mark, by name."""
    return {variable.name: variable.mark for variable in found}


@contextmanager
def state_kept(found: list[Variable], names: Collection[str]) -> Iterator[None]:
    """Undo what calls in this block do to random generators, and to the counters and collections of these names.

    Any other variable keeps its new value, because the calls may have loaded something into it.
    """
    kept = [variable for variable in found if variable.name in names or isinstance(variable.value, GENERATORS)]
    saved = [(variable, _saved(variable.value)) for variable in kept]
    generators = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        random.setstate(generators[0])
        np.random.set_state(generators[1])
        for variable, before in saved:
            _restore(variable, before)


def _saved(value: Any) -> Any:
    if type(value) is random.Random:
        return value.getstate()
    if isinstance(value, np.random.Generator):
        return value.bit_generator.state
    return copy.copy(value) if isinstance(value, CONTAINERS) else value


def _restore(variable: Variable, before: Any) -> None:
    value = variable.value
    if type(value) is random.Random:
        value.setstate(before)
    elif isinstance(value, np.random.Generator):
        value.bit_generator.state = before
    elif isinstance(value, dict | set):
        value.clear()
        value.update(before)
    elif isinstance(value, list | deque):
        value.clear()
        value.extend(before)
    elif variable.assign and isinstance(value, SCALARS):
        variable.assign(before)
