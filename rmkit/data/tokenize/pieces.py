"""The pieces of a conversation, and where they lie in the text that a chat template made of it.

A template is a program, so nothing is assumed of it. The conversation is rendered a second time with a mark at the end
of each piece. A piece whose mark is missing, or whose words do not stand before its mark, was lost.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from rmkit.data.example import THINK_CLOSE, THINK_OPEN, Message, ToolCall, begins_with_thought

Span = tuple[int, int]

ANSWER = "answer"
REASONING = "reasoning"
TOOL_CALL = "tool call"
TOOL_DEFINITION = "tool definition"
CONTENT_KINDS = {"assistant": ANSWER, "tool": "tool result"}

MARK = re.compile("\ue000(\\d+)\ue001")  # private-use characters, which templates pass through


@dataclass(frozen=True)
class Chat:
    """All that a template is given."""

    messages: list[Message]
    tools: list[Any] | None = None
    kwargs: dict[str, Any] = field(default_factory=dict)
    generation_prompt: bool = False
    continues: bool = False  # the last turn is an answer that has only begun, and the text ends inside it
    inline_turn: int | None = None  # its reasoning stays in its content, even if the template has a field for that

    def before(self, turn: int) -> Chat:
        """What the model is shown when it is about to write this turn."""
        return replace(self, messages=self.messages[:turn], generation_prompt=True, continues=False)

    def through(self, turn: int) -> Chat:
        """The conversation, had it ended with this turn."""
        return replace(self, messages=self.messages[: turn + 1], generation_prompt=False)


class Piece(NamedTuple):
    """A part of a conversation that must reach the model."""

    turn: int  # -1 for a tool definition
    kind: str
    number: int = 0  # among a turn's tool calls, or among the tools


@dataclass(frozen=True)
class Located:
    """A rendered conversation. A piece that is partly lost has a span, and is in `lost` too."""

    text: str
    spans: dict[Piece, Span]
    lost: frozenset[Piece] = frozenset()

    def spans_of(self, turn: int) -> list[Span]:
        """The spans of one turn's pieces, in the text's order."""
        return sorted(span for piece, span in self.spans.items() if piece.turn == turn)

    def next_start(self, turn: int, position: int) -> int:
        """Where the first piece of a later turn begins, from `position` on."""
        starts = (start for piece, (start, _) in self.spans.items() if piece.turn > turn and start >= position)
        return min(starts, default=len(self.text))


def mark(number: int) -> str:
    """The text that `MARK` matches."""
    return f"\ue000{number}\ue001"


def content_piece(turn: int, message: Message) -> Piece:
    """The piece that a message's content is."""
    return Piece(turn, CONTENT_KINDS.get(message["role"], f"{message['role']} message"))


def split_inline_reasoning(content: str) -> tuple[str, str]:
    """The reasoning and the answer of `<think>...</think>...`. Other text is all answer."""
    if THINK_CLOSE not in content or not begins_with_thought(content):
        return "", content
    reasoning, _, answer = content.lstrip().removeprefix(THINK_OPEN).partition(THINK_CLOSE)
    return reasoning.strip(), answer.lstrip()


class _Marker:
    """Copies a conversation with a mark after each piece, and remembers the pieces' texts."""

    def __init__(self) -> None:
        self.pieces: list[Piece] = []
        self.texts: list[str] = []

    def chat(self, chat: Chat) -> Chat:
        tools = chat.tools and [self._tool(number, tool) for number, tool in enumerate(chat.tools)]
        messages = [self._message(turn, message) for turn, message in enumerate(chat.messages)]
        return replace(chat, messages=messages, tools=tools)

    def _text(self, piece: Piece, text: str) -> str:
        """The mark goes before trailing whitespace, which templates often trim."""
        core = text.rstrip()
        if not core:
            return text
        self.pieces.append(piece)
        self.texts.append(core.lstrip())
        return core + mark(len(self.pieces) - 1) + text[len(core) :]

    def _tool(self, number: int, tool: Any) -> Any:
        if not isinstance(tool, dict):
            return tool
        if "function" in tool:
            return tool | {"function": self._tool(number, tool["function"])}
        if not isinstance(tool.get("name"), str):
            return tool
        return tool | {"name": self._text(Piece(-1, TOOL_DEFINITION, number), tool["name"])}

    def _call(self, piece: Piece, call: ToolCall) -> ToolCall:
        name = self._text(piece, call["function"]["name"])
        return {**call, "function": {**call["function"], "name": name}}

    def _message(self, turn: int, message: Message) -> Message:
        marked = message.copy()
        content = message["content"]
        inline = ""
        if "reasoning_content" in message:
            marked["reasoning_content"] = self._text(Piece(turn, REASONING), message["reasoning_content"])
        elif message["role"] == "assistant" and THINK_CLOSE in content:
            reasoning, _, content = content.partition(THINK_CLOSE)
            opening = re.match(rf"\s*(?:{THINK_OPEN})?", reasoning)
            cut = opening.end() if opening else 0
            inline = reasoning[:cut] + self._text(Piece(turn, REASONING), reasoning[cut:]) + THINK_CLOSE
        marked["content"] = inline + self._text(content_piece(turn, message), content)
        if "tool_calls" in message:
            calls = enumerate(message["tool_calls"])
            marked["tool_calls"] = [self._call(Piece(turn, TOOL_CALL, number), call) for number, call in calls]
        return marked


def _find_words(said: str, text: str, start: int, end: int) -> Span | None:
    """Where all the words of `said` stand in order. Templates escape, indent and change the case of a piece."""
    words = re.findall(r"\w+", said)
    first = None
    for word in words:
        spellings = f"{re.escape(word)}|{re.escape(json.dumps(word)[1:-1])}"
        at = text.find(word, start, end)
        if at >= 0:
            found = (at, at + len(word))
        elif match := re.compile(spellings, re.IGNORECASE).search(text, start, end):
            found = match.span()
        else:
            return None
        first = found[0] if first is None else first
        start = found[1]
    return None if first is None else (first, start)


def _argument_texts(value: Any) -> Iterator[str]:
    """The names and values in a call's arguments. Templates spell true, false and null in their own ways."""
    if isinstance(value, dict):
        for name, item in value.items():
            if item is not None:
                yield name
                yield from _argument_texts(item)
    elif isinstance(value, list):
        for item in value:
            yield from _argument_texts(item)
    elif isinstance(value, str | int | float) and not isinstance(value, bool):
        yield str(value) if not isinstance(value, float) else repr(float(value))


def _calls_without_arguments(chat: Chat, located: Located) -> Iterator[Piece]:
    for piece, (_, name_end) in located.spans.items():
        if piece.kind != TOOL_CALL:
            continue
        start = max((end for _, end in located.spans.values() if end < name_end), default=0)
        end = located.next_start(piece.turn, name_end)
        arguments = chat.messages[piece.turn]["tool_calls"][piece.number]["function"]["arguments"]
        texts = [text for text in _argument_texts(arguments) if re.search(r"\w", text)]
        if not all(_find_words(text, located.text, start, end) for text in texts):
            yield piece


def _read_marks(marker: _Marker, text: str, parts: list[str]) -> Located:
    """`parts` alternates between stretches of `text` and the numbers of the marks that end them."""
    spans: dict[Piece, Span] = {}
    lost = set(marker.pieces)
    end = 0
    for stretch, number in zip(parts[::2], parts[1::2], strict=False):
        start = end
        end += len(stretch)
        piece = marker.pieces[int(number)]
        said = marker.texts[int(number)]
        if piece in spans:  # a tool's name is often printed again, with its result
            continue
        escaped = json.dumps(said, ensure_ascii=False)[1:-1]
        shown = next((form for form in (said, escaped) if stretch.endswith(form)), None)
        found = (end - len(shown), end) if shown else _find_words(said, text, start, end)
        spans[piece] = (found[0] if found else end, end)
        if found:
            lost.remove(piece)
    return Located(text, spans, frozenset(lost))


def _search(marker: _Marker, text: str) -> Located:
    """For a template that the marks disturb: look for each piece after the one before it."""
    spans: dict[Piece, Span] = {}
    position = 0
    for piece, said in zip(marker.pieces, marker.texts, strict=True):
        in_order = piece.kind not in (TOOL_DEFINITION, "system message")  # templates move these
        start = position if in_order else 0
        at = text.find(said, start)
        found = (at, at + len(said)) if at >= 0 else _find_words(said, text, start, len(text))
        if found:
            spans[piece] = found
            position = found[1] if in_order else position
    return Located(text, spans, frozenset(marker.pieces - spans.keys()))


def locate(chat: Chat, text: str, render: Callable[[Chat], str]) -> Located:
    """Find the pieces of `chat` in `text`, its rendering. `render` returns "" for a conversation that it rejects."""
    marker = _Marker()
    parts = MARK.split(render(marker.chat(chat)))
    undisturbed = "".join(parts[::2]) == text
    located = _read_marks(marker, text, parts) if undisturbed else _search(marker, text)
    return replace(located, lost=located.lost.union(_calls_without_arguments(chat, located)))


def fill_frame(frame: list[str], chat: Chat, text: str) -> Located | None:
    """Locate a plain chat without rendering it again, if `text` is exactly its contents inside the known frame.

    `frame` is `MARK.split` of the rendering of the same roles, with each content replaced by its turn's mark.
    """
    spans = {}
    position = 0
    for fixed, number in zip(frame[::2], frame[1::2], strict=False):
        message = chat.messages[int(number)]
        content = message["content"]
        core = content.strip()
        if not text.startswith(fixed, position):
            return None
        position += len(fixed)
        shown = content if text.startswith(content, position) else core
        if not core or not text.startswith(shown, position):
            return None
        start = position + shown.index(core)
        spans[content_piece(int(number), message)] = (start, start + len(core))
        position += len(shown)
    whole = len(spans) == len(chat.messages) and text[position:] == frame[-1]
    return Located(text, spans) if whole else None
