"""Whole texts from other trainers' clients, as examples. What looks wrong in them is counted."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

from rmkit.data.example import Example, as_turns
from rmkit.data.sources.records import MAX_ROW_CHARACTERS, row_size
from rmkit.errors import InputError
from rmkit.rewards.base import Reward
from rmkit.rewards.long_texts import Abridger
from rmkit.rewards.rendered import CONTROL_TOKEN, FOREIGN_TOKENS, NOT_RENDERED, RenderedExample, RenderedReader

FINAL_CONTROL_TOKEN = re.compile(rf"(?:{CONTROL_TOKEN.pattern})\s*\Z")
LONGEST_ENDING = 64  # characters in which to look for one
CHARACTERS_PER_TOKEN_READ = 200  # generous, since a row keeps both ends of each of several texts
ALWAYS_READ_CHARACTERS = 200_000
CHARACTERS_PER_TURN = 100  # what rendering and checking one costs


class TooLarge(InputError):
    """A row is past a limit on its size."""


class TextReader:
    """Reads texts for one reward, which may hold several models or none."""

    def __init__(self, reward: Reward, *, refuses_foreign_tokens: bool) -> None:
        self._readers = [RenderedReader(encoder) for encoder in reward.encoders]
        self._refuses_foreign_tokens = refuses_foreign_tokens
        self._abridgers = [(Abridger(encoder), encoder.max_length) for encoder in reward.encoders]

    def check_size(self, example: Example) -> None:
        """Refuse what a data file's row could not be, and what would take a model far longer than any text it reads."""
        size = _row_size(example)
        if size > MAX_ROW_CHARACTERS:
            raise TooLarge(
                f"{example.where.capitalize()} is longer than the limit of {MAX_ROW_CHARACTERS:,} characters. "
                "Shorten its prompt or its answer."
            )
        for abridger, max_length in self._abridgers:
            limit = max(CHARACTERS_PER_TOKEN_READ * max_length, ALWAYS_READ_CHARACTERS)
            if _cost(example) > limit and _cost(abridger.example(example)) > limit:
                raise TooLarge(
                    f"{example.where.capitalize()} is far longer than the {max_length} tokens that the model reads, "
                    "in parts that cannot be cut, such as its tools or the answer's turns. Shorten those."
                )

    def text_of(self, given: str | Sequence[int]) -> str:
        """Token ids are taken to be the reward model's own."""
        if isinstance(given, str):
            return given
        if not self._readers:
            raise InputError("This reward has no tokenizer, so it cannot read token ids. Send text instead.")
        return self._readers[0].decode(given)

    def examples(
        self, texts: Sequence[str], notes: Counter[str], prompts: Sequence[str] = (), labels: Sequence[Any] = ()
    ) -> list[Example]:
        """An example for each text. `prompts` are their beginnings, where the client says so."""
        examples: list[Example] = []
        for index, text in enumerate(texts):
            if not text.strip():
                raise InputError(f"Text {index} is empty.")
            start = self._answer_start(text, prompts[index] if prompts else "")
            answer = text[start:] if self._readers else _without_final_tokens(text[start:])
            columns = {"labels": labels[index]} if labels else {}
            examples.append(RenderedExample(text[:start], [answer], columns=columns, where=f"text {index}"))

        is_foreign = [self.note_foreign_tokens(text, notes) for text in texts]
        unrendered = sum(not self._is_rendered(text) for text in texts)
        if unrendered == len(texts) and not any(is_foreign) and all(example.prompt for example in examples):
            # Plain prompts and answers, which the model's own template can render after all.
            return [Example(row.prompt, row.responses, columns=row.columns, where=row.where) for row in examples]
        if unrendered and not any(is_foreign):
            notes[NOT_RENDERED] += unrendered
        return examples

    def note_foreign_tokens(self, text: str, notes: Counter[str]) -> bool:
        """Count the text if it holds another model's control token, or refuse it."""
        token = next(filter(None, (reader.foreign_token(text) for reader in self._readers)), None)
        if token and self._refuses_foreign_tokens:
            raise InputError(
                f"The text holds {token}, a control token of another model than the reward's. "
                "Render it with the reward model's tokenizer, or send messages to /v1/rewards."
            )
        if token:
            notes[FOREIGN_TOKENS] += 1
        return token is not None

    def _is_rendered(self, text: str) -> bool:
        return all(reader.is_rendered(text) for reader in self._readers)

    def _answer_start(self, text: str, prompt: str) -> int:
        """The text may have BOS or a chat frame before the prompt."""
        by_template = self._readers[0].answer_start(text) if self._readers else 0
        if prompt and text.startswith(prompt) and (not by_template or len(prompt) >= by_template):
            return len(prompt)
        if by_template or not prompt or prompt not in text:
            return by_template
        return text.index(prompt) + len(prompt)


def _row_size(example: Example) -> int:
    return row_size([example.prompt, example.tools]) + max(map(row_size, example.responses))


def _cost(example: Example) -> int:
    prompt, *responses = (len(as_turns(text, "user")) for text in (example.prompt, *example.responses))
    return _row_size(example) + CHARACTERS_PER_TURN * (prompt + max(responses))


def _without_final_tokens(answer: str) -> str:
    """A reward function gets words, as it does in TRL, and not the policy's EOS."""
    end = len(answer)
    while found := FINAL_CONTROL_TOKEN.search(answer, max(end - LONGEST_ENDING, 0), end):
        end = found.start()
    return answer[:end]
