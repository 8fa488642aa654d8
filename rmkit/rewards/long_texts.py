"""Leave out what truncation would remove anyway, so that a huge text costs a model no more than a long one."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

from tokenizers import Tokenizer

from rmkit.data.example import THINK_CLOSE, Example, Message, Text
from rmkit.data.tokenize.control_tokens import private_copy
from rmkit.data.tokenize.encoder import Encoder
from rmkit.rewards.rendered import RenderedExample

CHARACTERS_PER_TOKEN = 6  # a first guess, which is checked
SPARE_TOKENS = 64  # a cut changes the tokens next to it


class Abridger:
    """A model reads the start or the end of a text, and never more than `max_length` tokens. So the middle can go."""

    def __init__(self, encoder: Encoder) -> None:
        self._controls = encoder.controls
        self._tokenizer = encoder.tokenizer
        self._needed = encoder.max_length + SPARE_TOKENS
        self._end_size = CHARACTERS_PER_TOKEN * self._needed

    @cached_property
    def _backend(self) -> Tokenizer:
        return private_copy(self._tokenizer.backend_tokenizer)

    def example(self, example: Example) -> Example:
        """An example that is truncated to the same tokens."""
        if isinstance(example, RenderedExample):
            prompt, *responses = (self._rendered(str(text)) for text in (example.prompt, *example.responses))
        else:
            prompt, *responses = map(self._text, (example.prompt, *example.responses))
        prompt = prompt if isinstance(prompt, str) else self._latest_turns(prompt)
        if prompt == example.prompt and responses == example.responses:
            return example
        return replace(example, prompt=prompt, responses=responses)

    def _rendered(self, text: str) -> Text:
        """Its control tokens do not count: they may be padding, which is taken off."""
        return self._ends(text, lambda end: self._tokens(self._controls.pattern.sub("", end)))

    def _text(self, text: Text) -> Text:
        return self._string(text) if isinstance(text, str) else [self._message(message) for message in text]

    def _message(self, message: Message) -> Message:
        shorter = message.copy()
        shorter["content"] = self._string(message["content"])
        if "reasoning_content" in message:
            shorter["reasoning_content"] = self._string(message["reasoning_content"])
        return shorter

    def _string(self, text: str) -> str:
        """Reasoning and answer each keep their ends, since a template may drop the one or the other."""
        if len(text) <= 4 * self._end_size:
            return text
        reasoning, tag, answer = text.partition(THINK_CLOSE)
        return self._ends(reasoning, self._tokens) + tag + self._ends(answer, self._tokens)

    def _ends(self, text: str, count: Callable[[str], int]) -> str:
        size = self._end_size
        while 4 * size < len(text):
            start = text[:size]
            end = text[-size:]
            if min(count(start), count(end)) >= self._needed:
                return start + end
            size *= 4
        return text

    def _latest_turns(self, turns: list[Message]) -> list[Message]:
        """Without old exchanges, behind later ones that are too long by themselves. What precedes them all stays."""
        if len(turns) <= self._needed and sum(len(turn["content"]) for turn in turns) <= 4 * self._end_size:
            return turns
        questions = [index for index, turn in enumerate(turns) if turn["role"] == "user"]
        tokens = 0
        for index in reversed(range(len(turns))):
            turn = turns[index]
            if turn["role"] in ("user", "assistant"):
                tokens += self._tokens(turn["content"].rpartition(THINK_CLOSE)[2]) or 1
            if tokens >= self._needed and turn["role"] == "user":
                return turns[: questions[0]] + turns[index:]
        return turns

    def _tokens(self, text: str) -> int:
        return len(self._backend.encode_batch_fast([text], add_special_tokens=False)[0])
