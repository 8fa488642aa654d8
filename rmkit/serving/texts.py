"""Whole texts from other trainers' clients, as examples. What looks wrong in them is counted."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

from rmkit.data.example import Example
from rmkit.errors import InputError
from rmkit.rewards.base import Reward
from rmkit.rewards.rendered import CONTROL_TOKEN, FOREIGN_TOKENS, NOT_RENDERED, RenderedExample, RenderedReader

FINAL_CONTROL_TOKEN = re.compile(rf"(?:{CONTROL_TOKEN.pattern})\s*\Z")
LONGEST_ENDING = 64  # characters in which to look for one


class TextReader:
    """Reads texts for one reward, which may hold several models or none."""

    def __init__(self, reward: Reward, *, refuses_foreign_tokens: bool) -> None:
        self._readers = [RenderedReader(encoder) for encoder in reward.encoders]
        self._refuses_foreign_tokens = refuses_foreign_tokens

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


def _without_final_tokens(answer: str) -> str:
    """A reward function gets words, as it does in TRL, and not the policy's EOS."""
    end = len(answer)
    while found := FINAL_CONTROL_TOKEN.search(answer, max(end - LONGEST_ENDING, 0), end):
        end = found.start()
    return answer[:end]
