"""One episode: the policy takes a turn, its calls are answered, and it goes on until it calls nothing."""

from __future__ import annotations

import asyncio
import copy
import inspect
import itertools
import json
import math
import re
import sqlite3
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np

from rmkit.data.example import BadRow, Example, Message, ToolCall, as_turns, digest, words
from rmkit.data.tokenize.contexts import Contexts
from rmkit.errors import brief, clipped
from rmkit.options.tools import Tooling
from rmkit.policy.base import MALFORMED, UNREAD_CALL, Completion, Ending, Episode, Outcome, Policy, Sampler
from rmkit.policy.chat import RequestRefusedError
from rmkit.policy.dialogue import Script, TurnRequest, Wait
from rmkit.policy.sampling import Sampling
from rmkit.policy.tools import (
    ENVIRONMENT_COLUMN,
    GET_REWARD,
    REPLY_AS_USER,
    RESET,
    Environments,
    Function,
    Overdue,
    ProcessState,
    Worker,
)

CHARACTERS_PER_TOKEN = 4  # of a result that goes to a chat endpoint, whose tokenizer is not here
# What signal, sqlite3, asyncio and greenlet say to code that was written for the main thread.
WRONG_THREAD = re.compile(
    "signal only works in main thread|can only be used in that same thread|no current event loop in thread"
    "|This event loop is already running|[Cc]annot switch to a different thread"
)
USER_ERRORS = (Exception, SystemExit, Overdue, asyncio.CancelledError)


class _Broken(Exception):
    """The environment broke an episode, which then says nothing about the policy."""


class NeedsMainThread(BaseException):
    """The user's code cannot run on an episode's thread. It is no error of that code, so it is not caught as one."""


class Turns(Protocol):
    """One episode's turns, as one kind of policy takes them."""

    def take(self) -> Script[Completion]:
        """The next turn."""
        ...

    def shows(self, turn: Completion, reply: Message) -> bool:
        """Whether such a reply to that turn would reach the policy."""
        ...

    def hear(self, turn: Completion, replies: Sequence[Message]) -> bool:
        """Add the turn and the replies to it, and say whether the token limit leaves room for another."""
        ...


class TokenTurns:
    """A model whose tokens are known."""

    def __init__(
        self, model: Sampler, contexts: Contexts, sampling: Sampling, example: Example, key: list[Any]
    ) -> None:
        self._model = model
        self._contexts = contexts
        self._sampling = sampling
        self._example = example
        self._keys = (key + [turn] if turn else key for turn in itertools.count())  # the first is a plain sample's
        self._context = contexts.first(example)
        self._prompt_length = len(self._context.ids)
        self._used = 0
        if self._prompt_length > model.encoder.max_length:
            raise _Broken(
                f"its prompt is too long for --max-length or --max-prompt-length: with the tools and what reset() "
                f"returned it has {self._prompt_length} tokens, where {model.encoder.max_length} fit"
            )

    def take(self) -> Script[Completion]:
        key = np.array([int(digest(next(self._keys)), 16)], np.uint64).view(np.int32)
        sample = yield TurnRequest(self._context.ids, key, self._sampling.max_new_tokens - self._used)
        return self._model.read(self._example, self._context.ids, sample, self._sampling)

    def shows(self, turn: Completion, reply: Message) -> bool:
        return self._contexts.shows(self._context, turn.message, reply)

    def hear(self, turn: Completion, replies: Sequence[Message]) -> bool:
        before = len(self._context.ids)
        self._context = self._contexts.extended(self._context, turn.ids, turn.message, replies)
        after = len(self._context.ids)
        self._used += max(after - before, len(turn.ids))  # reasoning that a template has dropped still counts
        return self._used < self._sampling.max_new_tokens


class ChatTurns:
    """A policy that takes messages, and renders them itself."""

    def __init__(
        self, policy: Policy, slots: threading.Semaphore, sampling: Sampling, example: Example, key: list[Any]
    ) -> None:
        self._policy = policy
        self._slots = slots
        self._sampling = sampling
        self._example = example
        self._key = key
        self._has_answered = False

    def _ask(self) -> Completion:
        seed = [*self._key, len(self._example.prompt)]
        try:
            with self._slots:
                ((turn,),) = self._policy.complete([self._example], self._sampling, seed)
        except RequestRefusedError as error:
            if not self._has_answered:
                raise
            return Completion([], "failed", 0, error=f"the server refused a later turn: {error}")
        self._has_answered = True
        return replace(turn, malformed_call=bool(self._example.tools and UNREAD_CALL.search(turn.text)))

    def take(self) -> Script[Completion]:
        with closing(Worker(math.inf, threaded=True)) as worker:
            future = worker.start(self._ask)
            yield Wait(future)
        return future.result()

    def shows(self, turn: Completion, reply: Message) -> bool:
        return False  # a server takes a tool's result only with the id of a call

    def hear(self, turn: Completion, replies: Sequence[Message]) -> bool:
        prompt = [*as_turns(self._example.prompt, "user"), turn.message, *replies]
        used = turn.length + 1 + sum(len(reply["content"]) for reply in replies) // CHARACTERS_PER_TOKEN
        self._example = replace(self._example, prompt=prompt)
        self._sampling = replace(self._sampling, max_new_tokens=self._sampling.max_new_tokens - used)
        return self._sampling.max_new_tokens > 0


class _Result(NamedTuple):
    """What goes back to the policy for one call."""

    outcome: Outcome
    content: str
    as_list: list[Any] | None = None  # what a reward function gets in its place, as in TRL


@dataclass
class Kept:
    """An instance that later episodes reset and use again, on the thread that made it."""

    instance: Any
    worker: Worker
    episode: weakref.ref[Episode]

    @property
    def is_idle(self) -> bool:
        """Whether no reward can still ask for it."""
        episode = self.episode()
        return episode is None or episode.instance is not self.instance


def _plain_list(value: Any) -> list[Any] | None:
    """A copy that a checkpoint can hold, if it is a list."""
    if type(value) is not list:
        return None
    try:
        json.dumps(value)
    except (TypeError, ValueError):
        return [str(item) for item in value]
    return copy.deepcopy(value)


def _error(outcome: Outcome, message: str) -> _Result:
    return _Result(outcome, str({"error": message}))  # as in TRL


def _as_text(value: Any, method: str = "") -> str:
    """As in TRL, it may be a list of content parts. A tool may return anything else too, and a `method` may not."""
    kinds = (
        {part.get("type") if isinstance(part, Mapping) else None for part in value} if type(value) is list else set()
    )
    if "image" in kinds and kinds <= {"image", "text"}:
        raise _Broken("it returned an image, and rmkit takes only text")
    is_parts = kinds == {"text"} and all(part.keys() == {"type", "text"} for part in value)
    if method and not (is_parts or isinstance(value, str)):  # such as Gymnasium's tuple, which may hold the solution
        raise _Broken(f"{method}() should return text or None, and returned: {brief(value)}")
    text = "".join(str(part["text"]) for part in value) if is_parts else str(value)
    return text.encode(errors="replace").decode()  # a tokenizer refuses half of a surrogate pair


def _with_call_ids(turn: Completion, number: int) -> Completion:
    """Nine letters or digits, as Mistral's templates demand."""
    calls = enumerate(turn.message.get("tool_calls", ()))
    named: list[ToolCall] = [{"id": f"c{number:05}{place:03}", **call} for place, call in calls]
    return replace(turn, messages=[{**turn.message, "tool_calls": named}]) if named else turn


class Play:
    """One episode. `script` plays it, and leaves the outcome in `completion`."""

    def __init__(
        self,
        environments: Environments,
        options: Tooling,
        example: Example,
        open_turns: Callable[[Example], Turns],
        kept: dict[str, list[Kept]],
    ) -> None:
        self._environment = environments.of(example)
        self._kept = kept.setdefault(self._environment.name, [])
        self._process = ProcessState.now()
        self._control_column = ENVIRONMENT_COLUMN if environments.chosen_by_column else None
        self._options = options
        self._example = example
        self._open_turns = open_turns
        self._worker = Worker(options.tool_timeout, options.tool_threads)
        self._instance: Any = None
        self._turns: list[Completion] = []
        self._messages: list[Message] = []
        self._lists: dict[str, list[Any]] = {}  # results by the id of their call
        asked = environments.as_asked(example)
        self._episode = Episode(as_turns(asked.prompt, "user"), asked.tools, self._environment.name)
        self.completion: Completion

    def script(self) -> Script[None]:
        ending: Ending
        error = ""
        try:
            yield from self._reset()
            ending = yield from self._converse()
            if self._environment.has(GET_REWARD):
                self._episode.reward = _checked_reward((yield from self._ask(GET_REWARD)))
        except (_Broken, BadRow) as broken:
            ending, error = "failed", str(broken)
        finally:
            if self._worker.has_overrun:
                self._kept[:] = [kept for kept in self._kept if kept.worker is not self._worker]
            if not any(kept.worker is self._worker for kept in self._kept):
                self._worker.close()
        self.completion = Completion(
            self._messages,
            ending,
            length=sum(turn.length for turn in self._turns),
            turns=[part for turn in self._turns for part in turn.turns],
            written=list(map(self._for_functions, self._messages)),
            reasoning_unclosed=any(turn.reasoning_unclosed for turn in self._turns),
            stray_token=next((turn.stray_token for turn in self._turns if turn.stray_token is not None), None),
            error=error,
            malformed_call=bool(self._turns) and self._turns[-1].malformed_call,
            episode=self._episode,
        )

    def give_up(self) -> None:
        """Nobody will score it."""
        self._episode.hold(None)

    def _for_functions(self, message: Message) -> Any:
        """Parsed, and with a result that was a list as that list, as TRL gives a reward function an episode."""
        as_list = self._lists.get(message.get("tool_call_id", ""))
        return message if as_list is None else {**message, "content": as_list}

    def _watched(self, work: Callable[[], Any]) -> Any:
        """Code that redirects stdout or changes the folder would mix its output or files with another episode's."""
        is_disturbed = ProcessState.now() != self._process
        try:
            return work()
        finally:
            if self._options.tool_threads and (is_disturbed or ProcessState.now() != self._process):
                raise NeedsMainThread("they redirect stdout or stderr, or change the working folder")

    def _notice_thread(self, said: str) -> None:
        if self._options.tool_threads and WRONG_THREAD.search(said):
            raise NeedsMainThread(clipped(said))

    def _notice_connections(self) -> None:
        """A reward function will read the instance on this thread, where a database from another one refuses it."""
        for value in getattr(self._instance, "__dict__", {}).values():
            if isinstance(value, sqlite3.Connection):
                try:
                    value.cursor()
                except sqlite3.ProgrammingError as error:
                    self._notice_thread(str(error))

    def _run(self, name: str, work: Callable[[], Any]) -> Script[Any]:
        """Code of the environment that the policy did not call, and is not to blame for."""
        try:
            return (yield from self._worker.call(partial(self._watched, work)))
        except Overdue:
            raise _Broken(f"{name}() took longer than --tool-timeout ({self._options.tool_timeout:g} s)") from None
        except USER_ERRORS as error:
            self._notice_thread(str(error))
            raise _Broken(f"{name}() raised {type(error).__name__}: {clipped(str(error))}") from None

    def _ask(self, method: str, /, *arguments: Any, **keywords: Any) -> Script[Any]:
        return (yield from self._run(method, partial(getattr(self._instance, method), *arguments, **keywords)))

    def _instantiate(self, factory: Function) -> Script[None]:
        idle = next((kept for kept in self._kept if kept.is_idle), None)
        if idle:
            self._instance, self._worker, idle.episode = idle.instance, idle.worker, weakref.ref(self._episode)
        else:
            self._instance = yield from self._run(self._environment.name, factory)
            if self._options.reuse_environments:
                self._kept.append(Kept(self._instance, self._worker, weakref.ref(self._episode)))
        self._episode.hold(self._instance)

    def _reset(self) -> Script[None]:
        """What `reset` returns is appended to the prompt's last message."""
        if self._environment.factory is None:
            return
        yield from self._instantiate(self._environment.factory)
        example = self._example
        row = {"prompt": example.prompt, **({"subset": example.subset} if example.subset else {}), **example.columns}
        row.pop(self._control_column, None)  # type: ignore[arg-type]
        parameters = inspect.signature(self._instance.reset).parameters
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            row = {name: value for name, value in row.items() if name in parameters}
        observation = yield from self._ask(RESET, **copy.deepcopy(row))
        if not self._environment.has(GET_REWARD):
            self._notice_connections()
        if observation is not None:
            *earlier, last = self._episode.prompt or as_turns("", "user")
            self._episode.prompt = [*earlier, {**last, "content": last["content"] + _as_text(observation, RESET)}]
        if not words(self._episode.prompt).strip():
            raise _Broken("its prompt is empty: return one from reset(), or name it with --columns prompt=COLUMN")

    def _converse(self) -> Script[Ending]:
        turns = self._open_turns(self._episode.asked(self._example))
        while True:
            turn = _with_call_ids((yield from turns.take()), len(self._turns))
            self._turns.append(turn)
            self._messages.append(turn.message)
            if turn.ending == "failed":
                raise _Broken(turn.error)
            has_calls = "tool_calls" in turn.message or (turn.malformed_call and bool(self._episode.tools))
            if turn.cut_off:
                return turn.ending
            is_last = len(self._turns) - 1 == self._options.max_tool_calling_iterations
            if has_calls and is_last:  # as in TRL, these calls are not run
                return "turn_limit"
            replies = yield from (self._answer_calls(turns, turn) if has_calls else self._reply_as_user(turn))
            if not replies:
                return "stop"
            if is_last:
                return "turn_limit"
            try:
                if not turns.hear(turn, replies):
                    return "long_reply"
            except BadRow:  # as Llama 3's does several calls in one turn
                return "unrenderable"
            self._messages += replies

    def _reply_as_user(self, turn: Completion) -> Script[list[Message]]:
        reply = (yield from self._ask(REPLY_AS_USER, turn.text)) if self._environment.has(REPLY_AS_USER) else None
        return [] if reply is None else as_turns(self._shortened(_as_text(reply, REPLY_AS_USER)), "user")

    def _answer_calls(self, turns: Turns, turn: Completion) -> Script[list[Message]]:
        """A result for each call, in order. Sync tools run one after another, and async ones together."""
        calls = turn.message.get("tool_calls", [])
        tools = self._environment.tools(self._instance)
        begun = []
        for call in calls:
            begun.append((yield from self._begin(tools, call)))
        replies: list[Message] = []
        for call, pending in zip(calls, begun, strict=True):
            result = pending if isinstance(pending, _Result) else (yield from self._finish(pending))
            self._episode.outcomes.append(result.outcome)
            name = call["function"]["name"]
            content = self._shortened(result.content)
            if result.as_list is not None:
                self._lists[call["id"]] = result.as_list
            replies.append({"role": "tool", "name": name, "content": content, "tool_call_id": call["id"]})
        if turn.malformed_call:
            self._episode.outcomes.append("malformed")
            reply: Message = {"role": "tool", "name": "unknown", "content": _error("malformed", MALFORMED).content}
            replies.append(reply if turns.shows(turn, reply) else {"role": "user", "content": reply["content"]})
        return replies

    def _begin(self, tools: Mapping[str, Function], call: ToolCall) -> Script[Wait | _Result]:
        name = call["function"]["name"]
        arguments = call["function"]["arguments"]
        if name not in tools:
            return _error("unknown_tool", f"Tool {name} not found.")
        if arguments.keys() == {"unparsed"}:  # from a server
            return _error("malformed", MALFORMED)
        work = partial(tools[name], **copy.deepcopy(arguments))
        return (yield from self._worker.begin(partial(self._watched, work)))

    def _finish(self, pending: Wait) -> Script[_Result]:
        try:
            value = yield from self._worker.finish(pending)
            result = _Result("ok", _as_text(value), _plain_list(value))
        except Overdue:
            result = _error("timeout", f"The tool timed out after {self._options.tool_timeout:g} seconds.")
        except _Broken:
            raise
        except USER_ERRORS as error:
            result = _error("exception", str(error) or type(error).__name__)
        self._notice_thread(result.content)
        return result

    def _shortened(self, text: str) -> str:
        limit = self._options.max_tool_output
        if len(text) <= limit:
            return text
        self._episode.shortened += 1
        return f"{text[:limit]}\n[{len(text) - limit} more characters were cut]"


def _checked_reward(value: Any) -> float | None:
    """None does not apply, as from a reward function."""
    try:
        if value is None or math.isfinite(value):
            return None if value is None else float(value)
    except (TypeError, ValueError, OverflowError):
        pass
    raise _Broken(f"{GET_REWARD}() returned no finite number: {brief(value)}")
