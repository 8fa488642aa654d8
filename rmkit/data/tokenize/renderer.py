"""Examples to text, with the self-check: each piece of a row is in the text, or what was lost is known."""

from __future__ import annotations

import re
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from rmkit.data.example import BadRow, Example, Message, Text, as_turns
from rmkit.data.tokenize import notes
from rmkit.data.tokenize.chat_template import QUESTION, REPLY, ChatTemplate
from rmkit.data.tokenize.control_tokens import ControlTokens, any_of
from rmkit.data.tokenize.pieces import ANSWER, REASONING, THINK_CLOSE, THINK_OPEN, TOOL_CALL, Chat, Located, Piece, Span
from rmkit.data.tokenize.rendering import Purpose, Rendering, added_ends
from rmkit.data.tokenize.turns import TurnFormat

SYSTEM: Message = {"role": "system", "content": "Sss"}
# A prompt that ends in one of these, or in a letter or digit, gives no sign that the answer begins.
SENTENCE_ENDS = ".?!\"')。？！"


@dataclass
class Candidate:
    """A prompt with one response, as text. All spans count characters."""

    text: str
    prompt_spans: list[Span]  # the prompt's own words, which truncation may take
    response_spans: list[Span]
    loss_spans: list[Span] | None = None  # None: all that follows the generation prompt


@dataclass
class Draft:
    """An example that is ready to tokenise."""

    example: Example
    prompt: Candidate  # with no response; a template's generation prompt ends it
    candidates: list[Candidate]
    templated: bool
    masked: bool  # it spells control tokens, which were replaced by their stand-ins
    notes: set[str] = field(default_factory=set)
    lost_answer: str = ""  # the kind of piece without which a response is not what the row says


def _runs_together(prompt: str, response: str) -> bool:
    last = prompt[-1:]
    return bool(last) and (last.isalnum() or last in SENTENCE_ENDS) and response[:1].isalnum()


def _breaks_turn(located: Located, turn: int) -> str:
    """The kind of lost piece that makes this turn wrong to learn from, if any."""
    lost = {piece.kind for piece in located.lost if piece.turn == turn}
    if TOOL_CALL in lost:
        return TOOL_CALL
    keeps_a_call = Piece(turn, TOOL_CALL) in located.spans
    return ANSWER if ANSWER in lost and not keeps_a_call else ""


class Renderer:
    """Chooses for each example between plain text, the model's templates, and TRL's variants of them."""

    def __init__(self, tokenizer: Any, rendering: Rendering, purpose: Purpose) -> None:
        self._tokenizer = tokenizer
        self._rendering = rendering
        self._label = purpose.label
        self._generative = purpose.generative and not purpose.seq2seq
        added = tokenizer.added_tokens_decoder
        self._stops = {added[token].content for token in purpose.stop_ids if token in added}
        self._special = any_of(token.content for token in added.values() if token.special)
        self._formats: dict[ChatTemplate, TurnFormat] = {}
        self._default = ChatTemplate(tokenizer, rendering.template, rendering.kwargs, rendering.date)
        self.format = self._format_of(self._default)
        self.controls = ControlTokens(tokenizer, self._control_spellings())
        _, closing = added_ends(tokenizer)
        self.plain_end = "" if closing or not purpose.special_tokens else tokenizer.eos_token or ""
        ends = any_of(filter(None, [tokenizer.eos_token, self.format.end_token]))
        self._own_end = re.compile(rf"({ends.pattern})\s*\Z")  # with which the data itself may close an answer

    @cached_property
    def _for_tools(self) -> ChatTemplate:
        rendering = self._rendering
        if rendering.tool_template is None:
            return self._default
        return ChatTemplate(self._tokenizer, rendering.tool_template, rendering.kwargs, rendering.date)

    def _format_of(self, template: ChatTemplate) -> TurnFormat:
        if template not in self._formats:
            self._formats[template] = TurnFormat(template, self._special)
        return self._formats[template]

    def format_for(self, example: Example) -> TurnFormat:
        """The format of the template that this example goes through."""
        return self._format_of(self._for_tools) if example.tools else self.format

    def end_token(self, turn_format: TurnFormat, *, after_call: bool = False) -> str | None:
        """The token with which the model ends its turn, if the template has one."""
        if turn_format.end_token:
            return turn_format.call_end_token if after_call else turn_format.end_token
        next_speaker = turn_format.next_speaker(after_call)
        return next_speaker if next_speaker in self._stops else None

    def _control_spellings(self) -> set[str]:
        """The named tokens, such as EOS; the special ones in a template; and any that opens a speaker's turn."""
        tokenizer = self._tokenizer
        frames = self.format.example_text + self._default.probe_text(Chat([SYSTEM, QUESTION, REPLY]))
        sources = f"{frames} {self._rendering.chat_template} {tokenizer.chat_template}"
        named = {token for token in tokenizer.special_tokens_map.values() if isinstance(token, str)}
        question_end = frames.find(QUESTION["content"])
        headers = frames[max(question_end - 16, 0) : question_end] + self.format.header + self.format.after_answer
        spellings = {
            token.content
            for token in tokenizer.added_tokens_decoder.values()
            if token.content in (sources if token.special else headers) and token.content.strip()
        }
        stops = {stop for stop in self._stops if not stop.startswith("</")}  # a tag such as </answer> is also text
        return (spellings | named | stops) - {THINK_OPEN, THINK_CLOSE}

    def is_templated(self, example: Example) -> bool:
        """Whether the example goes through the chat template. Text that is already rendered does not."""
        prompt = self._in_trained_form(example).prompt
        if not isinstance(prompt, str):
            return True
        if not self._rendering.wraps_plain and not example.tools:
            return False
        first = self.controls.pattern.match(prompt.lstrip())
        opens_rendered = first is not None and first[0] in self.format.example_text
        generation_prompt = self.format.generation_prompt.strip()
        ends_rendered = bool(generation_prompt) and prompt.rstrip().endswith(generation_prompt)
        return not opens_rendered and not ends_rendered

    def _in_trained_form(self, example: Example) -> Example:
        """Messages as plain strings or the reverse, for a reward model that was trained on the other form."""
        trained_on = self._rendering.trained_on
        if trained_on == "messages" and not example.is_chat:
            responses: list[Text] = [as_turns(response, "assistant") for response in example.responses]
            return replace(example, prompt=as_turns(example.prompt, "user"), responses=responses)
        if trained_on == "plain" and example.is_chat and not example.tools:
            turns = [as_turns(text, "") for text in (example.prompt, *example.responses)]
            if all(len(turn) == 1 and len(turn[0]) == 2 for turn in turns):
                prompt, *answers = (turn[0]["content"] for turn in turns)
                return replace(example, prompt=prompt, responses=list(answers))
        return example

    def draft(self, example: Example) -> Draft:
        """Render and check an example. One that the template rejects is a BadRow."""
        given = self._in_trained_form(example)
        draft = self._chat_draft(given) if self.is_templated(given) else self._plain_draft(given)
        if draft.masked:
            draft.notes.add(notes.CONTROL_TOKENS)
        if given is not example:
            draft.notes.add(notes.CONVERTED)
        elif example.is_chat and self._rendering.trained_on in ("plain", "unknown"):
            draft.notes.add(notes.OTHER_FORM)
        return draft

    def _plain_draft(self, example: Example) -> Draft:
        prompt = str(example.prompt)
        draft = Draft(example, Candidate(prompt, [(0, len(prompt))], []), [], templated=False, masked=False)
        for response in map(str, example.responses):
            own_end = self._own_end.search(response)
            end = own_end[0] if own_end and self.plain_end else self.plain_end
            answer = response[: own_end.start()] if own_end else response
            draft.masked |= self.controls.spelled_in(answer)
            text = prompt + self.controls.mask(answer) + end
            draft.candidates.append(Candidate(text, [(0, len(prompt))], [(len(prompt), len(prompt) + len(answer))]))
            if _runs_together(prompt, answer):
                draft.notes.add(notes.NO_SEPARATOR)
        return draft

    def without_own_end(self, answer: str) -> str:
        """An answer without the end token that the data itself put after it."""
        return self._own_end.sub("", answer)

    def _as_turns(self, response: Text) -> list[Message]:
        *earlier, last = as_turns(response, "assistant")
        return [*earlier, {**last, "content": self.without_own_end(last["content"])}]

    def _chat_draft(self, example: Example) -> Draft:
        prompt = as_turns(example.prompt, "user")
        responses = [self._as_turns(response) for response in example.responses]
        tools = example.tools
        masked = self.controls.spelled_in([prompt, responses, tools])
        if masked:
            prompt = self.controls.mask(prompt)
            responses = self.controls.mask(responses)
            tools = self.controls.mask(tools)
        chat = Chat(prompt, tools, example.template_kwargs or {}, generation_prompt=True)
        draft = Draft(example, Candidate("", [], []), [], templated=True, masked=masked)
        own = self._for_tools if tools else self._default
        # With responses, each whole conversation is checked, and the prompt's rendering only shows where they begin.
        template, located = (own, own.probe(chat)) if responses else self._most_faithful(own, chat, draft)
        draft.prompt = Candidate(located.text, _spans(located, range(len(prompt))), [])
        for response in responses:
            whole = replace(chat, messages=prompt + response, generation_prompt=False)
            template, located = self._most_faithful(own, whole, draft)
            draft.candidates.append(self._candidate(template, whole, located, draft, is_own=template is own))
        return draft

    def _real_losses(self, template: ChatTemplate, chat: Chat, located: Located) -> frozenset[Piece]:
        """Reasoning models are meant to forget their earlier reasoning, so that is no loss."""
        if not located.lost or not template.knows_reasoning:
            return located.lost
        last = len(chat.messages) - (not chat.generation_prompt)
        return frozenset(piece for piece in located.lost if piece.kind != REASONING or piece.turn == last)

    def _most_faithful(self, own: ChatTemplate, chat: Chat, draft: Draft) -> tuple[ChatTemplate, Located]:
        """The template's own rendering, or that of TRL's variant if it loses less. The draft notes the outcome."""
        try:
            template, located = own, own.locate(chat)
            losses = self._real_losses(own, chat, located)
        except BadRow:
            if own.training_variant is None:
                raise
            template, located = own.training_variant, own.training_variant.locate(chat)
            losses = self._real_losses(template, chat, located)
        if losses and template is own and own.training_variant:
            other = own.training_variant.probe(chat)
            other_losses = self._real_losses(own.training_variant, chat, other)
            if other_losses < losses and other.lost < located.lost:
                template, located, losses = own.training_variant, other, other_losses
        if template is not own:
            draft.notes.add(notes.about_template(notes.TRAINING_VARIANT, self._label))
        if losses != located.lost:
            draft.notes.add(notes.about_template(notes.EARLIER_REASONING, self._label))
        draft.notes.update(notes.about_template(notes.LOST, self._label, piece.kind) for piece in losses)
        return template, located

    def _candidate(self, template: ChatTemplate, chat: Chat, located: Located, draft: Draft, is_own: bool) -> Candidate:
        asked = len(as_turns(draft.example.prompt, "user"))
        turns = len(chat.messages)
        candidate = Candidate(located.text, _spans(located, range(asked)), _spans(located, range(asked, turns)))
        first = 0 if draft.example.all_turns and self._generative else asked
        turn_format = self._format_of(template)
        spans = []
        for turn in range(first, turns):
            if chat.messages[turn]["role"] != "assistant" or "loss" in chat.messages[turn]:
                continue
            broken = _breaks_turn(located, turn)
            if broken and turn >= asked:
                draft.lost_answer = broken
            if broken or not self._generative:
                continue
            prompt = draft.prompt.text if turn == asked and is_own else None
            start, end = turn_format.span(chat, located, turn, prompt)
            if turn == turns - 1:
                missing = self._missing_end(turn_format, chat.messages[turn], located.text[start:end])
                if missing:
                    candidate.text = located.text[:end] + missing
                    end = len(candidate.text)
                    draft.notes.add(notes.about_template(notes.END_ADDED, self._label))
            spans.append((start, end))
        follows_prompt = spans == [(len(draft.prompt.text), len(candidate.text))]
        if self._generative and not (follows_prompt and candidate.text.startswith(draft.prompt.text)):
            candidate.loss_spans = spans
        return candidate

    def _missing_end(self, turn_format: TurnFormat, message: Message, written: str) -> str:
        """The end token to add where the template leaves a last turn open. A model must learn to stop."""
        end_token = self.end_token(turn_format, after_call="tool_calls" in message) or self._tokenizer.eos_token
        ends = filter(None, [end_token, self._tokenizer.eos_token, *self._stops])
        return "" if any(end in written for end in ends) else end_token or ""


def _spans(located: Located, turns: range) -> list[Span]:
    """The words of these turns. A tool's name is part of its call's frame."""
    return [span for piece, span in located.spans.items() if piece.turn in turns and piece.kind != TOOL_CALL]
