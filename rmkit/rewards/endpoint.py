"""A judge behind an OpenAI-compatible endpoint: concurrent, retried and cached."""

from __future__ import annotations

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from rmkit.endpoint import JUDGE, Endpoint, HttpResponse, Request
from rmkit.errors import InputError, RunError
from rmkit.options.rewards import Judging
from rmkit.rewards.judge import REUSED, Judge
from rmkit.rewards.question import question_template
from rmkit.rewards.settings import base_url
from rmkit.rewards.verdict_cache import Keep, Ruling, VerdictCache
from rmkit.rewards.verdicts import Verdict, read_verdict

# Errors that are about one question, not about the endpoint, as OpenAI, Azure, vLLM and llama.cpp word them.
FILTERED = re.compile(r"content.?(filter|policy|management)|invalid_prompt|moderation|flagged|ResponsibleAI", re.I)
TOO_LONG = re.compile(r"context.(length|size|window)|prompt is too long|max_model_len", re.I)
CUT_OFF_REASONS = ("length", "model_length", "max_tokens", "abort", "error")


def completion_verdict(completion: Any) -> Verdict:
    """The verdict in the JSON of a chat completion. Reasoning is never read, whichever field holds it."""
    choice = completion["choices"][0]
    if choice.get("finish_reason") == "content_filter" or choice["message"].get("refusal"):
        return Verdict.REFUSED
    if choice.get("finish_reason") in CUT_OFF_REASONS:
        return Verdict.CUT_OFF
    content = choice["message"].get("content") or ""
    if isinstance(content, list):
        content = "".join(part["text"] for part in content if part.get("type") in ("text", "output_text"))
    return read_verdict(content)


class EndpointJudge(Judge):
    """Asks through `/chat/completions`."""

    def __init__(self, options: Judging) -> None:
        url = base_url(options.judge)
        self._endpoint = Endpoint(url, JUDGE, options.judge_key_variable, options.judge_timeout)
        if not options.judge_model:
            raise InputError(f"The judge at {url} needs --judge-model: the model's name at that endpoint.")
        super().__init__(f"{options.judge_model} at {url}", question_template(options.judge_prompt))
        self._options = options
        self._cache = VerdictCache([url, self._request("").body], self._send, reuse=options.reuse)
        self._accepted_any = False

    def ask(self, questions: list[str]) -> list[Verdict]:
        verdicts, reused = self._cache.verdicts(questions)
        if reused:
            self._notes[REUSED] += reused
        self._accepted_any = self._accepted_any or any(verdict != Verdict.TOO_LONG for verdict in verdicts.values())
        if not self._accepted_any:
            raise InputError(
                f"{self._endpoint.name} says that every question is too long for its context, which must also hold "
                f"a reply of {self._options.judge_max_tokens} tokens. Lower --judge-max-tokens, or shorten the rubric."
            )
        return [verdicts[question] for question in questions]

    def _request(self, question: str) -> Request:
        """Reasoning models refuse `max_tokens`, and any temperature but their own."""
        body: dict[str, Any] = {
            "model": self._options.judge_model,
            "messages": [{"role": "user", "content": question}],
            "max_completion_tokens": self._options.judge_max_tokens,
        }
        if self._options.judge_temperature is not None:
            body["temperature"] = self._options.judge_temperature
        return Request("/chat/completions", body)

    def _send(self, questions: Sequence[str], keep: Keep) -> None:
        def read(response: HttpResponse) -> None:
            (message,) = (response.request.body or {})["messages"]
            keep(message["content"], Ruling(self._verdict(response), response.model))

        self._endpoint.send([self._request(question) for question in questions], read, self._options.judge_concurrency)

    def _verdict(self, response: HttpResponse) -> Verdict:
        """An error that would repeat for every question is raised."""
        if response.status in (400, 403, 422) and FILTERED.search(response.text):
            return Verdict.REFUSED
        if response.status == 413 or (response.status in (400, 422) and TOO_LONG.search(response.text)):
            return Verdict.TOO_LONG
        if not response.is_success:
            advice = "Check --judge, which usually ends in /v1, and the other --judge options."
            raise self._endpoint.error(response, advice)
        with suppress(ValueError, LookupError, TypeError, AttributeError):
            return completion_verdict(response.json())
        raise self._endpoint.error(response, "That is not a chat completion.", RunError)
