"""Sampled tokens back into a message: the final answer, the reasoning, and tool calls in the template's own format."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from tokenizers import Tokenizer

from rmkit.data.example import Example, Message, ToolCall, full_text
from rmkit.data.tokenize.chat_template import CALL, QUESTION, REPLY, TOOLS
from rmkit.data.tokenize.control_tokens import ControlTokens, any_of
from rmkit.data.tokenize.pieces import THINK_CLOSE, THINK_OPEN, TOOL_CALL, Chat, Piece
from rmkit.data.tokenize.turns import TurnFormat

JSON = json.JSONDecoder()
NAME = r"[\w.-]+"
PROBE_WORDS = ("kkk", "vvv", "lll", "www")
PROBE_ARGUMENTS = {"kkk": "vvv", "lll": "www"}
JSON_PIECES = re.findall(r'"\w+"|\S', json.dumps(PROBE_ARGUMENTS))
PROBE_CALL: ToolCall = {**CALL, "function": {**CALL["function"], "arguments": PROBE_ARGUMENTS}}
PROBE_REPLY: Message = {"role": "assistant", "content": "", "tool_calls": [PROBE_CALL]}

# The switches by which templates turn reasoning off.
THINKING_OFF = {"enable_thinking": False, "thinking": False}
CONTEXT_TOKENS = 48  # enough of a prompt's end to hold its generation prompt
CLOSING_TAG = re.compile(r"</(?!s>)[^<>]+>|\[/[^\[\]]+\]")  # </s> is SentencePiece's EOS
TAG = re.compile(r"<[^<>\s]+>|\[[A-Z_]+\]")
FIRST_TAG = re.compile(r"\s*(<[^<>]*>|\[[^\[\]]*\]|\S+)")


def loosely(text: str) -> str:
    """A pattern that matches this text with any whitespace where it has some."""
    return r"\s*".join(map(re.escape, text.split()))


def _call(name: Any, arguments: Any) -> ToolCall | None:
    if not isinstance(name, str) or not isinstance(arguments, dict):
        return None
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


class CallFrame:
    """The text that a template puts around a call's name and arguments, read from a made-up call.

    The arguments are either one JSON object, or names and values with fixed text between them.
    """

    def __init__(self, opening: str, after_name: str, plain_answer: str) -> None:
        self.opening = loosely(opening)
        self.tags = TAG.findall(opening)
        self._quote = ""
        self._argument: re.Pattern[str] | None = None
        as_json = re.search(r"\s*".join(map(re.escape, JSON_PIECES)), after_name)
        if as_json:
            head = after_name[: as_json.start()]
            closing = after_name[as_json.end() :]
        else:
            head, joint, separator, _, closing = re.split("|".join(PROBE_WORDS), after_name)
            # Only text values stand in quotes, and some formats say whether a value is text.
            endings = (joint[start:] for start in range(len(joint) + 1))
            self._quote = next(ending for ending in endings if separator.startswith(ending))
            joint = loosely(joint.removesuffix(self._quote)).replace("true", r"\w+")
            separator = loosely(separator.removeprefix(self._quote))
            closing = closing.removeprefix(self._quote)
            following = rf"{separator}\s*(?={NAME}\s*{joint})|(?={loosely(closing)})"
            self._argument = re.compile(rf"(?s)({NAME})\s*{joint}\s*(.*?)\s*(?:{following})")
        only_frames_turns = not TAG.sub("", opening).strip() and all(tag in plain_answer for tag in self.tags)
        if only_frames_turns and TAG.match(head):  # as in Inkling's, where only the tag after its name marks a call
            optional_tags = "".join(f"(?:{re.escape(tag)})?" for tag in self.tags)
            self.tags = TAG.findall(head)
            self.opening = rf"{optional_tags}(?<![\w.-])(?={NAME}{re.escape(self.tags[0])})"
        head = loosely(head).replace(CALL["function"]["name"], NAME)  # some formats repeat the name
        self._start = re.compile(rf"{self.opening}\s*({NAME})\s*{head}\s*")
        self._end = re.compile(rf"\s*{loosely(closing)}")

    @classmethod
    def of(cls, turn_format: TurnFormat) -> CallFrame | None:
        """None where the template shows no tool calls, or in no form that can be followed."""
        chat = Chat([QUESTION, PROBE_REPLY], TOOLS)
        located = turn_format.template.probe(chat)
        if Piece(1, TOOL_CALL) not in located.spans or Piece(1, TOOL_CALL) in located.lost:
            return None
        name_start, name_end = located.spans[Piece(1, TOOL_CALL)]
        start, end = turn_format.span(chat, located, 1)
        opening = located.text[start:name_start].rpartition(THINK_CLOSE)[2]
        after_name = located.text[name_end:end].partition(turn_format.call_end_token or "\0")[0]
        follows = opening.strip() and re.findall("|".join(PROBE_WORDS), after_name) == list(PROBE_WORDS)
        return cls(opening, after_name, turn_format.example_text) if follows else None

    def is_begun(self, text: str) -> bool:
        """Whether the text holds a call's opening, as far as its arguments."""
        return self._start.search(text) is not None

    def _value(self, text: str) -> Any:
        if self._quote.strip() and text.startswith(self._quote):
            return text.removeprefix(self._quote).removesuffix(self._quote)
        try:
            return json.loads(text)
        except ValueError:
            return text

    def _arguments(self, text: str, position: int) -> tuple[Any, int]:
        if self._argument is None:
            return JSON.raw_decode(text, position)
        arguments = {}
        while found := self._argument.match(text, position):
            arguments[found[1]] = self._value(found[2])
            position = found.end()
        return arguments, position

    def split(self, answer: str) -> tuple[str, list[ToolCall]]:
        """The text outside the calls, and the calls up to the first malformed one."""
        texts = []
        calls = []
        position = 0
        while found := self._start.search(answer, position):
            try:
                arguments, arguments_end = self._arguments(answer, found.end())
            except (ValueError, RecursionError):
                break
            closing = self._end.match(answer, arguments_end)
            call = _call(found[1], arguments)
            if closing is None or call is None:
                break
            texts.append(answer[position : found.start()])
            calls.append(call)
            position = closing.end()
        return ("".join([*texts, answer[position:]]).strip(), calls) if calls else (answer, [])


class CallReader:
    """Uses transformers' parser where the tokenizer or TRL describes the format, and otherwise the call's frame."""

    def __init__(self, turn_format: TurnFormat) -> None:
        self._template = turn_format.template
        self._turn_format = turn_format

    @cached_property
    def _frame(self) -> CallFrame | None:
        if not self._template.reads("tool_calls"):
            return None
        own = CallFrame.of(self._turn_format)
        variant = None if own else self._template.training_variant
        return CallFrame.of(self._turn_format.of_variant(variant)) if variant else own

    @property
    def reads_calls(self) -> bool:
        """Whether the template's calls can be read back."""
        return self._frame is not None or self._described_tokenizer is not None

    def has_malformed_call(self, text: str) -> bool:
        """Whether the text that `split` left over tries to be a call."""
        if self._frame is None:
            return False
        in_answers = self._turn_format.example_text + self._turn_format.before_reasoning
        return self._frame.is_begun(text) or any(tag in text for tag in self._frame.tags if tag not in in_answers)

    def split(self, answer: str, whole: str, prompt_end: str, tools: list[Any] | None) -> tuple[str, list[ToolCall]]:
        """The text outside the calls, and the calls. A malformed call stays text.

        `answer` is what follows the reasoning, and `whole` the sample with its stop token.
        """
        opens_call = self._frame and re.search(self._frame.opening, answer)
        if not opens_call and not tools:
            return answer, []
        text, calls = self._by_description(whole, prompt_end, tools)
        if calls:
            return text, calls
        return self._frame.split(answer) if self._frame else (answer, [])

    @cached_property
    def _described_tokenizer(self) -> Any:
        tokenizer = self._template.own_tokenizer()
        if getattr(tokenizer, "response_template", None):
            return tokenizer
        from trl.chat_template_utils import add_response_schema

        try:
            return add_response_schema(tokenizer)
        except ValueError:  # TRL does not know this template
            return None

    def _by_description(self, whole: str, prompt_end: str, tools: list[Any] | None) -> tuple[str, list[ToolCall]]:
        if self._described_tokenizer is None:
            return "", []
        try:
            message = self._described_tokenizer.parse_response(whole, prefix=prompt_end, tools=tools)
            functions = [call["function"] for call in message.get("tool_calls") or ()]
            calls = [_call(function.get("name"), function.get("arguments") or {}) for function in functions]
        except (ValueError, TypeError, KeyError, AttributeError):  # a policy may write anything
            return "", []
        if None in calls:
            return "", []
        return (message.get("content") or "").strip(), [call for call in calls if call]


@dataclass
class ParsedSample:
    """What a sample says."""

    text: str
    written: str  # all of it as one text, with the tags of its reasoning and tool calls
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    reasoning_unclosed: bool = False
    stray_token: int | None = None  # the first special token that has no place in an answer
    malformed_call: bool = False  # where there are tools, the text holds what was meant as a call


def stays_in_text(controls: ControlTokens, stop: int) -> bool:
    """Whether the token that ended a sample is a part of what it says, as a word or </answer> is, and EOS is not."""
    return stop not in controls.tokens or bool(CLOSING_TAG.fullmatch(controls.tokens[stop].content))


def opened_thought(prompt: str) -> str:
    """The <think> with which a rendered prompt ends, if it does. That tag belongs to the assistant's turn."""
    return prompt[prompt.rindex(THINK_OPEN) :] if prompt.rstrip().endswith(THINK_OPEN) else ""


def lead_to_answer(turn_format: TurnFormat) -> str:
    """What stands between the generation prompt and the final answer, with thinking off."""
    prompt = turn_format.template.probe_text(Chat([QUESTION], kwargs=THINKING_OFF, generation_prompt=True))
    whole = turn_format.template.probe_text(Chat([QUESTION, REPLY], kwargs=THINKING_OFF))
    before_answer = whole.rpartition(REPLY["content"])[0]
    if before_answer.startswith(prompt):
        return before_answer[len(prompt) :].rstrip(" ")  # a space belongs to the first word's token
    return f"\n{THINK_CLOSE}\n\n" if prompt.rstrip().endswith(THINK_OPEN) else ""


def _skip(text: str, frame: str) -> str | None:
    """The text after `frame`, if it starts with it, give or take whitespace."""
    found = re.match(rf"\s*{loosely(frame)}\s*", text) if frame.strip() else None
    return text[found.end() :] if found else None


def _without(text: str, frame: str) -> str:
    """The text, less `frame` at its start, or less the whitespace with which `frame` ends."""
    rest = _skip(text, frame)
    return text.removeprefix(frame[len(frame.rstrip()) :]) if rest is None else rest


def _split_reasoning(turn_format: TurnFormat, prompt: str, raw: str) -> tuple[str, str | None]:
    """The reasoning, and what follows it. Nothing follows reasoning that never closes."""
    opening = turn_format.before_reasoning
    closing = FIRST_TAG.match(turn_format.after_reasoning)
    if not opening.strip() or closing is None:
        return "", raw
    inside = _skip(raw, opening)
    if inside is None and prompt.rstrip().endswith(opening.strip()):
        inside = raw
    if inside is None and closing[1] == THINK_CLOSE and THINK_CLOSE in raw:  # as these templates read it
        inside = raw.replace(THINK_OPEN, "", 1)
    if inside is None:
        return "", raw
    reasoning, closed, rest = inside.partition(closing[1])
    if not closed:
        return reasoning, None
    answer = _skip(closed + rest, turn_format.after_reasoning)
    return reasoning, rest if answer is None else answer


class SampleParser:
    """Reads samples as their template defines an assistant's turn."""

    def __init__(self, backend: Tokenizer, controls: ControlTokens) -> None:
        self._backend = backend
        self._controls = controls
        spellings = {token.content for token in controls.tokens.values()}
        # A pair such as <answer> and </answer> is markup, and no attempt to stop.
        markup = {text for closing in spellings if closing.startswith("</") for text in (closing, "<" + closing[2:])}
        held = {token.content for token in controls.held.values()}
        self._strays = any_of((spellings - markup) | held)
        tags = {text for tag in filter(CLOSING_TAG.fullmatch, spellings) for text in (tag, tag.replace("/", "", 1))}
        self._unwritten = {i for i, token in controls.tokens.items() if token.special and token.content not in tags}
        self._call_readers: dict[TurnFormat, CallReader] = {}

    def plain(self, example: Example, prompt: list[int], sample: Sequence[int]) -> ParsedSample:
        """A sample that continues a text."""
        raw = self._continuation(prompt, sample)
        written = raw if self._unwritten.isdisjoint(sample) else self._continuation(prompt, self._written(sample))
        return ParsedSample(self._words(raw), written, stray_token=self._stray(example, raw, sample))

    def templated(
        self, turn_format: TurnFormat, example: Example, prompt: list[int], sample: Sequence[int], stop: int | None
    ) -> ParsedSample:
        """A sample that follows a template's generation prompt."""
        raw = self._decode(sample)
        prompt_end = self._decode(prompt[-CONTEXT_TOKENS:])
        written = raw if self._unwritten.isdisjoint(sample) else self._decode(self._written(sample))
        written = opened_thought(prompt_end) + written
        reasoning, rest = _split_reasoning(turn_format, prompt_end, raw)
        if rest is None:
            stray = self._stray(example, reasoning, sample)
            return ParsedSample("", written, self._words(reasoning).strip(), reasoning_unclosed=True, stray_token=stray)
        ending = "" if stop is None else self._decode([stop])
        if turn_format not in self._call_readers:
            self._call_readers[turn_format] = CallReader(turn_format)
        rest = _without(rest, turn_format.header)
        rest, calls = self._call_readers[turn_format].split(rest, raw + ending, prompt_end, example.tools)
        is_malformed = bool(example.tools) and self._call_readers[turn_format].has_malformed_call(rest)
        rest = _without(rest, turn_format.before_answer)
        if stop is not None:  # the template may close an answer with more than its stop token
            rest = rest.removesuffix(turn_format.after_answer.partition(ending)[0])
        stray = self._stray(example, reasoning + rest, sample)
        reasoning = self._words(reasoning).strip()
        return ParsedSample(
            self._words(rest), written, reasoning, calls, stray_token=stray, malformed_call=is_malformed
        )

    def _written(self, sample: Sequence[int]) -> list[int]:
        """As TRL decodes a completion, without its special tokens. But tags stay, even if they are special."""
        return [token for token in sample if token not in self._unwritten]

    def _continuation(self, prompt: list[int], sample: Sequence[int]) -> str:
        """Decoded in context, or SentencePiece would lose its first space."""
        context = prompt[-4:]
        before = self._decode(context)
        whole = self._decode([*context, *sample])
        return whole[len(before) :] if whole.startswith(before) else self._decode(sample)

    def _decode(self, ids: Sequence[int]) -> str:
        return self._backend.decode(list(ids), skip_special_tokens=False)

    def _words(self, text: str) -> str:
        return self._controls.pattern.sub("", text)

    def _stray(self, example: Example, text: str, sample: Sequence[int]) -> int | None:
        for spelling in self._strays.findall(text):
            token = self._backend.token_to_id(spelling)
            in_data = any(spelling in full_text(given) for given in (example.prompt, *example.responses))
            if token in sample and (token in self._controls.held or not in_data):
                return token
        return None
