"""Sampled tokens back into a message: the final answer, with reasoning and tool calls apart."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from tokenizers import Tokenizer

from rmkit.data.example import Example, ToolCall, full_text
from rmkit.data.tokenize.chat_template import QUESTION, REPLY
from rmkit.data.tokenize.control_tokens import ControlTokens, any_of
from rmkit.data.tokenize.pieces import THINK_CLOSE, THINK_OPEN, Chat
from rmkit.data.tokenize.tool_calls import CallReader, loosely
from rmkit.data.tokenize.turns import TurnFormat

# The switches by which templates turn reasoning off.
THINKING_OFF = {"enable_thinking": False, "thinking": False}
CONTEXT_TOKENS = 48  # enough of a prompt's end to hold its generation prompt
CLOSING_TAG = re.compile(r"</(?!s>)[^<>]+>|\[/[^\[\]]+\]")  # </s> is SentencePiece's EOS
FIRST_TAG = re.compile(r"\s*(<[^<>]*>|\[[^\[\]]*\]|\S+)")


@dataclass
class ParsedSample:
    """What a sample says."""

    text: str
    written: str  # all of it as one text, with the tags of its reasoning and tool calls
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    reasoning_unclosed: bool = False
    stray_token: int | None = None  # the first special token that has no place in an answer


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
        written = self._continuation(prompt, self._written(sample))
        return ParsedSample(self._words(raw), written, stray_token=self._stray(example, raw, sample))

    def templated(
        self, turn_format: TurnFormat, example: Example, prompt: list[int], sample: Sequence[int], stop: int | None
    ) -> ParsedSample:
        """A sample that follows a template's generation prompt."""
        raw = self._decode(sample)
        prompt_end = self._decode(prompt[-CONTEXT_TOKENS:])
        written = opened_thought(prompt_end) + self._decode(self._written(sample))
        reasoning, rest = _split_reasoning(turn_format, prompt_end, raw)
        if rest is None:
            stray = self._stray(example, reasoning, sample)
            return ParsedSample("", written, self._words(reasoning).strip(), reasoning_unclosed=True, stray_token=stray)
        ending = "" if stop is None else self._decode([stop])
        if turn_format not in self._call_readers:
            self._call_readers[turn_format] = CallReader(turn_format)
        rest = _without(rest, turn_format.header)
        rest, calls = self._call_readers[turn_format].split(rest, raw + ending, prompt_end, example.tools)
        rest = _without(rest, turn_format.before_answer)
        if stop is not None:  # the template may close an answer with more than its stop token
            rest = rest.removesuffix(turn_format.after_answer.partition(ending)[0])
        stray = self._stray(example, reasoning + rest, sample)
        return ParsedSample(self._words(rest), written, self._words(reasoning).strip(), calls, stray_token=stray)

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
