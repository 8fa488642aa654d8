"""The protocol that every policy follows, and the one type of its answers."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, Protocol, cast

import numpy as np
from numpy.typing import NDArray

from rmkit.console import Advance, progress
from rmkit.data.example import THINK_CLOSE, THINK_OPEN, Example, Message, Text, full_text
from rmkit.data.tokenize.encoder import Encoder
from rmkit.data.tree import Ids
from rmkit.options.sampling import Generation, Stopping
from rmkit.policy.sampling import Generator, Sample, Sampling
from rmkit.results.lineage import Lineage

if TYPE_CHECKING:  # stored answers must not wait for torch
    from rmkit.distributed.processes import World
    from rmkit.models.pretrained import Pretrained

FINAL_ANSWER = "final_answer"
# stop: the policy ended it. length: the token limit did. unknown: it was stored without a reason.
# failed: something other than the policy broke, so it says nothing about the policy.
# An episode can also end at its limit of turns, on a reply for which the token limit has no room, or on a turn that
# the chat template refuses.
Ending = Literal["stop", "length", "unknown", "failed", "turn_limit", "long_reply", "unrenderable"]
STOPPED = ("stop", "eos", "eos_token", "stop_sequence", "tool_calls", "function_call")  # servers' words for stop
Outcome = Literal["ok", "malformed", "unknown_tool", "exception", "timeout"]  # of a tool call
MALFORMED = "The tool call could not be read. Write it again, in the exact format of a tool call."
UNREAD_CALL = re.compile(r"<tool_call>|\[TOOL_CALLS]|<function=")  # a server leaves a call that it cannot parse as text
# A response's own columns. The first is rmkit's, and a reward is called with the other two in its place.
EPISODE = "rmkit_episode"
ENVIRONMENTS = "environments"
ENVIRONMENT_REWARDS = "environment_rewards"


@dataclass(frozen=True)
class Turn:
    """Tokens that the policy sampled in one go, and all that it saw before them."""

    context: Ids
    ids: Ids  # with the token at which it stopped
    logps: NDArray[np.float32]  # the sampler's own, at temperature 1


@dataclass(frozen=True)
class Transcript:
    """Turns as one sequence of tokens. `mask` and `logps` have an entry for each of `ids`."""

    context: Ids
    ids: Ids
    mask: NDArray[np.bool_]  # True where the policy wrote the token
    logps: NDArray[np.float32]  # 0 elsewhere


@dataclass
class Episode:
    """What an environment adds to a completion."""

    prompt: list[Message]  # with what `reset` returned, so siblings may differ in it
    tools: list[Any] | None
    environment: str = ""  # its name
    outcomes: list[Outcome] = field(default_factory=list)  # of each call that was answered, in order
    shortened: int = 0  # replies that were cut to the limit
    reward: float | None = None  # from `get_reward`

    @property
    def instance(self) -> Any:
        """The live environment, or what stands in for it. No field, since it can be neither stored nor sent."""
        return vars(self).get("_instance")

    def hold(self, instance: Any) -> None:
        """Keep the environment for the reward functions."""
        vars(self)["_instance"] = instance

    @cached_property
    def early_scores(self) -> list[float | None]:
        """From the rewards that read its instance, once that is freed. No field, since checkpoints store those."""
        return []

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_instance": None}

    def asked(self, example: Example) -> Example:
        """The example as the policy got it."""
        return replace(example, prompt=self.prompt, tools=self.tools, may_be_rendered=False)


@dataclass(frozen=True)
class Completion:
    """All that follows a prompt: one answer, or the turns and tool results of an episode."""

    messages: list[Message]  # parsed: reasoning and tool calls stand apart from the content
    ending: Ending
    length: int  # the tokens that the policy wrote, without the last stop token
    turns: Sequence[Turn] = ()  # none where the tokens are not known
    # For a reward function, with all that the policy wrote as content. For one turn, that content alone will do.
    written: Text | None = None
    reasoning_unclosed: bool = False  # it ended inside its reasoning
    stray_token: int | None = None  # the first control token that has no place in an answer
    prompt_tokens: int | None = None  # as a server counted them
    error: str = ""  # why it failed
    malformed_call: bool = False  # its last turn holds what was meant as a tool call, and is none
    episode: Episode | None = None
    in_words: bool = False  # `length` counts words, since nobody counted tokens

    @property
    def finished(self) -> bool | None:
        """Whether the policy ended it, or None if that cannot be told."""
        if self.ending == "turn_limit":  # a dialogue may simply have no other end
            return "tool_calls" not in self.message and not self.malformed_call
        return None if self.ending in ("unknown", "failed") else self.ending == "stop"

    @property
    def cut_off(self) -> bool:
        """Whether a limit is known to have ended it."""
        return self.finished is False

    @property
    def message(self) -> Message:
        """The policy's last turn."""
        own = (message for message in reversed(self.messages) if message["role"] == "assistant")
        return next(own, Message(role="assistant", content=""))

    @property
    def text(self) -> str:
        """The final answer alone: no reasoning, tool call or control token."""
        return self.message["content"]

    @property
    def reasoning(self) -> str:
        """What came before the final answer."""
        return self.message.get("reasoning_content", "")

    @property
    def empty(self) -> bool:
        """Whether none of its turns has a final answer or a tool call."""
        return not any(final_answer(message).strip() for message in self.messages if message["role"] == "assistant")

    @property
    def characters(self) -> int:
        """Its length with reasoning and tool calls, in a unit that does not depend on the tokenizer."""
        return len(full_text([message for message in self.messages if message["role"] == "assistant"]))

    @cached_property
    def ids(self) -> Ids:
        """The tokens that the policy sampled, in all turns."""
        return np.concatenate([np.zeros(0, np.int32), *(turn.ids for turn in self.turns)])

    @cached_property
    def logps(self) -> NDArray[np.float32]:
        """The sampler's log-probs of `ids`."""
        return np.concatenate([np.zeros(0, np.float32), *(turn.logps for turn in self.turns)])

    def transcripts(self) -> list[Transcript]:
        """The fewest sequences in which each turn stands in the context that it was sampled in.

        That is one, unless a template rewrote an earlier turn.
        """
        found: list[Transcript] = []
        for turn in self.turns:
            own = Transcript(turn.context, turn.ids, np.ones(len(turn.ids), np.bool_), turn.logps)
            so_far = np.concatenate([found[-1].context, found[-1].ids]) if found else None
            if so_far is None or not np.array_equal(turn.context[: len(so_far)], so_far):
                found.append(own)
                continue
            last = found.pop()
            between = turn.context[len(so_far) :]
            ids = np.concatenate([last.ids, between, own.ids])
            mask = np.concatenate([last.mask, np.zeros(len(between), np.bool_), own.mask])
            logps = np.concatenate([last.logps, np.zeros(len(between), np.float32), own.logps])
            found.append(Transcript(last.context, ids, mask, logps))
        return found

    def response(self, example: Example) -> Text:
        """In the example's form, for a model, a judge or a file. A plain string has no place for reasoning."""
        return self.messages if example.is_chat or self.episode else final_answer(self.message)

    def written_response(self, example: Example) -> Text:
        """The same for a reward function."""
        if isinstance(self.written, str) and example.is_chat:
            return [with_text(self.message, self.written)]
        return self.written or as_written(self.response(example))


class Sampler(Protocol):
    """A policy that can continue any tokens."""

    encoder: Encoder
    generator: Generator

    def read(self, example: Example, context: Ids, sample: Sample, sampling: Sampling) -> Completion:
        """Parse a sample that was drawn after `context`."""
        ...


class Policy(ABC):
    """Anything that answers: a model on this machine, a server, or a file of stored answers."""

    samples = True  # it writes answers when asked, and so follows the options of sampling

    @abstractmethod
    def complete(
        self,
        prompts: Sequence[Example],
        sampling: Sampling,
        seed: object = 0,
        count: int = 1,
        *,
        advance: Advance | None = None,
        encoded: Sequence[Ids] | None = None,
    ) -> list[list[Completion]]:
        """`count` answers to each prompt, on this process alone. A file may hold fewer, but at least one.

        An answer depends on the seed and its example, and never on the other prompts. `advance` is told as prompts
        finish. `encoded` are the prompts' tokens, where the caller has them from this policy's encoder.
        """

    @property
    def files(self) -> Pretrained | None:
        """Its weights, tokenizer and record of training, if they are on this machine."""
        return None

    @property
    def lineage(self) -> Lineage:
        """The rewards that are known to have shaped its answers."""
        return Lineage()

    @property
    def sampler(self) -> Sampler | None:
        """Itself at the level of tokens, unless it takes only messages."""
        return None

    def expect(self, examples: Sequence[Example]) -> None:
        """Hear of the prompts before any model is loaded, so that the run's memory can be estimated from them."""
        return None

    def accepted(self, examples: Sequence[Example], count: int = 1) -> list[Example]:
        """The examples that it can answer, `count` times each. It records in the run why it leaves any out."""
        return list(examples)

    def sampling(self, generation: Generation, stopping: Stopping) -> Sampling:
        """How the options say to sample from this policy."""
        return Sampling(stopping.max_new_tokens, (), generation.temperature, generation.top_k, generation.top_p)

    def is_templated(self, example: Example) -> bool:
        """Whether it takes this prompt as a chat."""
        return example.is_chat

    def fingerprints(self) -> dict[str, str]:
        """What must be the same when a run resumes, by the name that an error gives it."""
        return {}

    def release(self) -> None:  # noqa: B027
        """Give back its memory until it is asked again."""

    def complete_all(
        self, prompts: Sequence[Example], sampling: Sampling, seed: object, world: World, label: str, count: int = 1
    ) -> list[list[Completion]]:
        """`complete`, shared between the processes. `label` names the progress bar."""

        def complete_share(share: Sequence[Example]) -> list[list[Completion]]:
            with progress(label, len(share)) as advance:
                return self.complete(share, sampling, seed, count, advance=advance)

        return world.map(complete_share, prompts)

    def complete_once(
        self, prompts: Sequence[Example], sampling: Sampling, seed: object, world: World, label: str
    ) -> list[Completion]:
        """`complete_all`, with one answer to each prompt."""
        return [group[0] for group in self.complete_all(prompts, sampling, seed, world, label)]


def answered_by(example: Example, answers: Sequence[Completion]) -> Example:
    """The example with these answers in place of its own responses."""
    responses = [answer.response(example) for answer in answers]
    written = [answer.written_response(example) for answer in answers]
    is_plain = not any(answer.episode or answer.ending == "failed" for answer in answers)
    columns = None if is_plain else [{EPISODE: answer} for answer in answers]
    return replace(example, responses=responses, written=written, response_columns=columns, all_turns=False)


def _answers_in(example: Example) -> list[Completion | None]:
    columns = example.response_columns or []
    return [own.get(EPISODE) for own in columns] if columns else [None] * len(example.responses)


def failed_answers(example: Example) -> list[tuple[int, Completion]]:
    """Among the responses of `answered_by`: each that failed, with its position."""
    answers = enumerate(_answers_in(example))
    return [(position, answer) for position, answer in answers if answer and answer.ending == "failed"]


def split_episodes(example: Example) -> list[tuple[list[int], Example]]:
    """The other responses as a reward gets them: an example for each prompt that they had, with their positions."""
    answers = _answers_in(example)
    episodes = [answer.episode if answer else None for answer in answers]
    by_prompt: dict[str, list[int]] = {}
    for position, (answer, episode) in enumerate(zip(answers, episodes, strict=True)):
        if not answer or answer.ending != "failed":
            by_prompt.setdefault(repr(episode and episode.prompt), []).append(position)
    parts = []
    for positions in by_prompt.values():
        first = episodes[positions[0]]
        part = replace(
            first.asked(example) if first else example,
            responses=[example.responses[position] for position in positions],
            written=example.written and [example.written[position] for position in positions],
            response_columns=[_reward_columns(episodes[position]) for position in positions],
        )
        parts.append((positions, part))
    return parts


def _reward_columns(episode: Episode | None) -> dict[str, Any]:
    if episode is None or not episode.environment:
        return {}
    return {ENVIRONMENTS: episode.instance, ENVIRONMENT_REWARDS: episode.reward}


def with_answers(
    examples: Sequence[Example], groups: Sequence[Sequence[Completion]]
) -> tuple[list[Example], list[list[list[int]]] | None]:
    """What a reward is called with: the examples with the answers as their responses, and any sampled token ids."""
    answered = [answered_by(example, group) for example, group in zip(examples, groups, strict=True)]
    if not all(answer.turns or answer.ending == "failed" for group in groups for answer in group):
        return answered, None
    return answered, [[_completion_ids(answer) for answer in group] for group in groups]


def _completion_ids(answer: Completion) -> list[int]:
    """As in TRL, with the results between an episode's turns."""
    return [token for part in answer.transcripts() for token in part.ids.tolist()]


def final_answer(message: Message) -> str:
    """The text by which answers are compared: the content and any tool calls, without the reasoning."""
    visible = message.copy()
    visible.pop("reasoning_content", None)
    return full_text([visible])


def with_text(message: Message, written: str) -> Message:
    """A parsed message whose content is all that was written. Where that is more, the final answer gets its own key."""
    has_more = written.strip() != message["content"].strip()
    return cast(Message, {**message, "content": written} | ({FINAL_ANSWER: message["content"]} if has_more else {}))


def as_written(response: Text) -> Text:
    """A stored response in the form of a sampled one: its content holds its reasoning too, in tags."""
    if isinstance(response, str):
        return response
    return [_with_reasoning(message) for message in response]


def _with_reasoning(message: Message) -> Message:
    content = message["content"]
    if not message.get("reasoning_content") or THINK_CLOSE in content or FINAL_ANSWER in message:
        return message
    return with_text(message, f"{THINK_OPEN}\n{message['reasoning_content']}\n{THINK_CLOSE}\n\n{content}")
