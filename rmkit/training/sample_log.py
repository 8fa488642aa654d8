"""A few of the answers that were sampled during training, for the report."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NotRequired, TypedDict

from rmkit.data.example import ToolCall, words
from rmkit.evaluation.messages import answer_message
from rmkit.training.rollouts import RolloutGroup

MAX_SAMPLES = 60
PROMPT_TAIL = 600  # characters


class LoggedSample(TypedDict):
    """One answer, as the report's page reads it."""

    step: int
    prompt: str
    completion: str
    finished: bool
    reward: float
    reasoning: NotRequired[str]
    tool_calls: NotRequired[list[ToolCall]]


def _first_answer(step: int, group: RolloutGroup) -> LoggedSample:
    answer = group.answers[0]
    sample: LoggedSample = {
        "step": step,
        "prompt": words(group.example.prompt)[-PROMPT_TAIL:],
        "completion": answer.text,
        "finished": answer.sample.finished,
        "reward": float(group.rewards[0]),
    }
    if answer.reasoning:
        sample["reasoning"] = answer.reasoning
    message = answer_message(answer)
    if "tool_calls" in message:
        sample["tool_calls"] = message["tool_calls"]
    return sample


@dataclass(frozen=True)
class SampleLog:
    """One answer from every `every`-th batch. When it is full it drops every other one, so it spans the whole run."""

    samples: tuple[LoggedSample, ...] = ()
    every: int = 1

    def with_batch(self, earlier_batches: int, step: int, group: RolloutGroup) -> SampleLog:
        """The log after a batch, of which `group` is one."""
        if earlier_batches % self.every:
            return self
        samples = (*self.samples, _first_answer(step, group))
        if len(samples) > MAX_SAMPLES:
            return SampleLog(samples[::2], 2 * self.every)
        return SampleLog(samples, self.every)

    def as_json(self) -> dict[str, Any]:
        """As a checkpoint and summary.json hold it."""
        return {"samples": list(self.samples), "sample_every": self.every}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> SampleLog:
        """The inverse of `as_json`."""
        return cls(tuple(stored["samples"]), stored["sample_every"])
