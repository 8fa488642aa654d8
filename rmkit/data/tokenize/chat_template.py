"""One Jinja chat template, given each message in the form that it understands."""

from __future__ import annotations

import copy
import json
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property, lru_cache
from typing import Any, Literal

import jinja2

from rmkit.data.example import BadRow, Message, ToolCall, as_turns, begins_with_thought, is_open_thought
from rmkit.data.tokenize.pieces import (
    MARK,
    THINK_CLOSE,
    THINK_OPEN,
    Chat,
    Located,
    fill_frame,
    locate,
    mark,
    split_inline_reasoning,
)

# Made-up turns, from whose rendering a template's habits are read.
QUESTION: Message = {"role": "user", "content": "Qqq"}
REPLY: Message = {"role": "assistant", "content": "Aaa"}
REASONED_REPLY: Message = {"role": "assistant", "content": "Aaa", "reasoning_content": "Rrr"}
CALL: ToolCall = {"type": "function", "id": "a1b2c3d4e", "function": {"name": "fff", "arguments": {"kkk": "vvv"}}}
CALLING_REPLY: Message = {"role": "assistant", "content": "", "tool_calls": [CALL]}
TOOL_RESULT: Message = {"role": "tool", "content": "Ttt", "name": "fff", "tool_call_id": "a1b2c3d4e"}
PARAMETERS = {"type": "object", "properties": {"kkk": {"type": "string", "description": "Ppp"}}, "required": ["kkk"]}
TOOLS = [{"type": "function", "function": {"name": "fff", "description": "Ddd", "parameters": PARAMETERS}}]
CUT = "\ue002"  # a private-use character, which templates pass through
MOST_ERROR_CHARACTERS = 200


def with_fixed_date(source: str, date: str) -> str:
    """A template that prints this ISO date wherever it would print today's. It needs nothing from rmkit to run."""
    if not date or "strftime_now" not in source or "macro strftime_now" in source:
        return source
    day = datetime.fromisoformat(date)
    directives = sorted(set(re.findall(r"%-?[aAbBcdDeFHIjmMpRSTuwxXyYzZ]", source)))
    filters = "".join(f" | replace('{directive}', '{day.strftime(directive)}')" for directive in directives)
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}" + source


@dataclass(frozen=True)
class Dialect:
    """The form in which a template wants its messages. The defaults are transformers' convention."""

    content_as_parts: bool = False
    arguments_as_text: bool = False
    omits_empty_content: bool = False  # beside tool calls
    knows_developer: bool = True
    # "as given": the template takes both forms, or has no notion of reasoning. None is then invented for it.
    reasoning: Literal["as given", "field", "inline"] = "as given"

    def spell(self, message: Message) -> dict[str, Any]:
        """A message as the template gets it."""
        spelled: dict[str, Any] = dict(message)
        spelled.pop("loss", None)
        if message["role"] == "developer" and not self.knows_developer:
            spelled["role"] = "system"
        if message["role"] == "assistant":
            self._spell_reasoning(spelled)
        if self.arguments_as_text and "tool_calls" in message:
            spelled["tool_calls"] = [_with_text_arguments(call) for call in message["tool_calls"]]
        if self.omits_empty_content and "tool_calls" in message and not spelled["content"]:
            spelled["content"] = None
        elif self.content_as_parts:
            spelled["content"] = [{"type": "text", "text": spelled["content"]}]
        return spelled

    def _spell_reasoning(self, spelled: dict[str, Any]) -> None:
        if self.reasoning == "field" and "reasoning_content" not in spelled:
            reasoning, spelled["content"] = split_inline_reasoning(spelled["content"])
            if reasoning:
                spelled["reasoning_content"] = reasoning
        if "reasoning_content" not in spelled:
            return
        if self.reasoning == "inline":
            reasoning = spelled.pop("reasoning_content").strip()
            spelled["content"] = f"{THINK_OPEN}\n{reasoning}\n{THINK_CLOSE}\n\n{spelled['content']}"
        else:  # templates read it under three names
            spelled["thinking"] = spelled["reasoning"] = spelled["reasoning_content"]


def _with_text_arguments(call: ToolCall) -> dict[str, Any]:
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return {**call, "function": {**call["function"], "arguments": arguments}}


class ChatTemplate:
    """Renders conversations through the stock `apply_chat_template`, and finds their pieces in the result."""

    def __init__(self, tokenizer: Any, source: str, kwargs: dict[str, Any], date: str) -> None:
        self.source = source
        self._tokenizer = tokenizer
        self._kwargs = kwargs
        self._date = date
        self._dated_source = with_fixed_date(source, date)
        self._frame = lru_cache(256)(self._render_frame)
        self._dialect = self._learn_dialect()

    def render(self, chat: Chat) -> str:
        """The conversation as text. A conversation that the template rejects is a BadRow."""
        return self._render(chat, self._dialect)

    def locate(self, chat: Chat) -> Located:
        """The conversation as text, with the place of each piece and the pieces that were lost."""
        return self._locate(chat, self.render(chat))

    def probe(self, chat: Chat) -> Located:
        """`locate`, with an empty text if the template rejects the conversation."""
        return self._locate(chat, self.probe_text(chat))

    def probe_text(self, chat: Chat) -> str:
        """`render`, with an empty text if the template rejects the conversation."""
        return self._renderer(self._dialect)(chat)

    @property
    def uses_think_tags(self) -> bool:
        """Whether reasoning stands between <think> and </think> for this template."""
        return THINK_OPEN in self.source or THINK_CLOSE in self.source

    @property
    def knows_reasoning(self) -> bool:
        """Whether the template has any notion of reasoning."""
        return self.uses_think_tags or self._dialect.reasoning == "field"

    def reads(self, name: str) -> bool:
        """Whether the template mentions this variable."""
        return re.search(rf"\b{re.escape(name)}\b", self.source) is not None

    @cached_property
    def training_variant(self) -> ChatTemplate | None:
        """TRL's variant of this template for training, which often keeps what the original drops."""
        from trl.chat_template_utils import get_training_chat_template

        try:
            source = get_training_chat_template(self.own_tokenizer(), require_prefix_preservation=False)
        except ValueError:  # TRL has none
            return None
        return ChatTemplate(self._tokenizer, source, self._kwargs, self._date) if source else None

    def own_tokenizer(self) -> Any:
        """A shallow copy of the tokenizer that has this template, which is how TRL recognises one."""
        tokenizer = copy.copy(self._tokenizer)
        tokenizer.chat_template = self.source
        return tokenizer

    def _locate(self, chat: Chat, text: str) -> Located:
        is_plain = all(len(message) == 2 and THINK_CLOSE not in message["content"] for message in chat.messages)
        if is_plain and not chat.tools and not chat.kwargs and not chat.continues:
            roles = tuple(message["role"] for message in chat.messages)
            located = fill_frame(self._frame(roles, chat.generation_prompt), chat, text)
            if located:
                return located
        return locate(chat, text, self._renderer(self._dialect))

    def _render(self, chat: Chat, dialect: Dialect) -> str:
        messages = chat.messages or as_turns("", "user")
        if chat.continues and begins_with_thought(messages[-1]["content"]):
            text = self._render_begun_thought(chat, dialect)
            if text:
                return text
        spelled = [dialect.spell(message) for message in messages]
        if chat.inline_turn is not None and chat.inline_turn < len(messages):
            spelled[chat.inline_turn] = replace(dialect, reasoning="inline").spell(messages[chat.inline_turn])
        try:
            return self._tokenizer.apply_chat_template(
                spelled,
                tools=chat.tools,
                chat_template=self._dated_source,
                add_generation_prompt=chat.generation_prompt,
                continue_final_message=chat.continues,
                tokenize=False,
                **(self._kwargs | chat.kwargs),
            )
        except (jinja2.TemplateError, TypeError, ValueError, LookupError, AttributeError) as error:
            roles = ", ".join(message["role"] for message in messages[:8])
            cause = str(error)[:MOST_ERROR_CHARACTERS].rstrip(".")
            raise BadRow(f"the chat template refuses a conversation of {roles}: {cause}") from error

    def _render_begun_thought(self, chat: Chat, dialect: Dialect) -> str:
        """The answer is finished, rendered and cut again. The text is empty if the template drops reasoning.

        `continue_final_message` fails where a template rewrites the tags. And a template takes reasoning that has not
        closed for the answer, so it may put empty reasoning before it.
        """
        *earlier, begun = chat.messages
        ending = THINK_CLOSE + REPLY["content"] if is_open_thought(begun["content"]) else ""
        finished: Message = {**begun, "content": begun["content"] + CUT + ending}
        return self._renderer(dialect)(replace(chat, messages=[*earlier, finished], continues=False)).rpartition(CUT)[0]

    def _renderer(self, dialect: Dialect) -> Callable[[Chat], str]:
        def render_or_empty(chat: Chat) -> str:
            try:
                return self._render(chat, dialect)
            except BadRow:
                return ""

        return render_or_empty

    def _render_frame(self, roles: tuple[str, ...], generation_prompt: bool) -> list[str]:
        messages: list[Message] = [{"role": role, "content": mark(turn)} for turn, role in enumerate(roles)]
        return MARK.split(self._renderer(self._dialect)(Chat(messages, generation_prompt=generation_prompt)))

    def _probe(self, chat: Chat, dialect: Dialect) -> Located:
        render = self._renderer(dialect)
        return locate(chat, render(chat), render)

    def _keeps(self, reply: Message, dialect: Dialect) -> bool:
        return not self._probe(Chat([QUESTION, reply]), dialect).lost

    def _learn_dialect(self) -> Dialect:
        dialect = Dialect(knows_developer=self.reads("developer"))
        with_parts = replace(dialect, content_as_parts=True)
        if not self._keeps(REPLY, dialect) and self._keeps(REPLY, with_parts):
            dialect = with_parts
        if self.reads("tool_calls"):
            forms = [
                replace(dialect, arguments_as_text=as_text, omits_empty_content=omits)
                for omits in (False, True)
                for as_text in (False, True)
            ]
            dialect = next((form for form in forms if self._shows_call(form)), dialect)
        return replace(dialect, reasoning=self._reasoning_form(dialect))

    def _shows_call(self, dialect: Dialect) -> bool:
        """A template that expects text prints an object as Python would, which is not the model's format."""
        located = self._probe(Chat([QUESTION, CALLING_REPLY], TOOLS), dialect)
        call_is_lost = any(piece.turn == 1 for piece in located.lost)
        return not call_is_lost and repr(CALL["function"]["arguments"]) not in located.text

    def _reasoning_form(self, dialect: Dialect) -> Literal["as given", "field", "inline"]:
        has_field = any(map(self.reads, ("reasoning_content", "message.thinking", "message.reasoning")))
        if not has_field and not self._keeps(REASONED_REPLY, dialect):
            return "inline" if self.uses_think_tags else "as given"
        chat = Chat([QUESTION, REASONED_REPLY])
        from_field = self._renderer(dialect)(chat)
        from_inline = self._renderer(replace(dialect, reasoning="inline"))(chat)
        return "as given" if from_field.split() == from_inline.split() else "field"
