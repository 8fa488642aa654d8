"""Examples to text, with the self-check: each piece of a row is in the text, or what was lost is known."""

from __future__ import annotations

import re
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from rmkit.data.example import BadRow, Example, Message, Text, as_turns, begins_with_thought
from rmkit.data.rendered_chats import as_conversation, rendered_turns, sole_question
from rmkit.data.tokenize import notes
from rmkit.data.tokenize.chat_template import QUESTION, REPLY, ChatTemplate
from rmkit.data.tokenize.control_tokens import ControlTokens, any_of
from rmkit.data.tokenize.pieces import ANSWER, REASONING, THINK_CLOSE, THINK_OPEN, TOOL_CALL, Chat, Located, Piece, Span
from rmkit.data.tokenize.rendering import Purpose, Rendering, added_ends
from rmkit.data.tokenize.turns import TurnFormat

SYSTEM: Message = {"role": "system", "content": "Sss"}
# A prompt that ends in one of these, or in a letter or digit, gives no sign that the answer begins.
SENTENCE_ENDS = ".?!\"')。？！"
LONG_BLANK = re.compile(r"(?<!\s)\s{64,}")  # longer than any in a template's own text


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
    begun: Message | None = None  # the opening of the answer, with which the prompt's text ends
    answer_start: int = 0  # where that opening starts in the prompt's text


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
        self._continues_answers = purpose.generative  # a reward model only reads whole ones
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
        return self._is_templated(self.as_fed(example))

    def _is_templated(self, example: Example) -> bool:
        if not isinstance(example.prompt, str):
            return True
        return (self._rendering.wraps_plain or bool(example.tools)) and not self._is_rendered(example.prompt)

    def _is_rendered(self, prompt: str) -> bool:
        """Whether a text is in this template's format from its very start. One that only spells its tokens is not."""
        first, *later = self.controls.pattern.findall(prompt) or [""]
        opens = bool(first) and prompt.lstrip().startswith(first) and first in self._opening_tokens
        if opens and first == self._tokenizer.bos_token:  # which other formats may have too
            return self._answer_header in prompt or rendered_turns(prompt) is None
        if opens and later:
            return True
        generation_prompt = self.format.generation_prompt.strip()
        return self._may_open_with_text and bool(generation_prompt) and prompt.rstrip().endswith(generation_prompt)

    @cached_property
    def _openings(self) -> list[str]:
        """What stands before the first message, without and with a system message."""
        chats = [self._default.probe(Chat(turns)) for turns in ([QUESTION], [SYSTEM, QUESTION])]
        return [chat.text[: min(chat.spans.values())[0]] for chat in chats if chat.spans]

    @cached_property
    def _opening_tokens(self) -> set[str]:
        found = {token for opening in self._openings for token in self.controls.pattern.findall(opening)}
        return (found - {self.format.end_token}) | {self._tokenizer.bos_token}

    @cached_property
    def _may_open_with_text(self) -> bool:
        bos = self._tokenizer.bos_token or ""
        return not all(self.controls.pattern.match(text.removeprefix(bos).lstrip()) for text in self._openings)

    def as_fed(self, example: Example) -> Example:
        """The example in the form in which this model gets it."""
        return self._in_trained_form(self._rendered_once(example))

    def _rendered_once(self, example: Example) -> Example:
        """A rendered chat stays as it is if it is in this model's format. In another it is read back as turns."""
        if isinstance(example.prompt, str):
            return as_conversation(example) if self._is_templated(example) else example
        text = sole_question(example.prompt) if example.may_be_rendered else None
        if text is None:
            return example
        turns = [as_turns(side, "") for side in (example.prompt, *example.responses)]
        is_bare = not example.begun and all(len(side) == 1 and len(side[0]) == 2 for side in turns)
        if is_bare and self._is_rendered(text) and self._awaits_answer(text):
            return replace(example, prompt=text, responses=[side[0]["content"] for side in turns[1:]])
        return as_conversation(example)

    @property
    def _answer_header(self) -> str:
        return self.format.header.strip() or self.format.generation_prompt.strip()

    def _awaits_answer(self, text: str) -> bool:
        header = self._answer_header
        _, found, answer = text.rpartition(header) if header else ("", "", "")
        return bool(found) and not (self.format.end_token and self.format.end_token in answer)

    def _in_trained_form(self, example: Example) -> Example:
        """Messages as plain strings or the reverse, for a reward model that was trained on the other form."""
        trained_on = self._rendering.trained_on
        if trained_on == "messages" and not example.is_chat and not self._is_rendered(str(example.prompt)):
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
        unwrapped = self._rendered_once(example)
        given = self._in_trained_form(unwrapped)
        draft = self._chat_draft(given) if self._is_templated(given) else self._plain_draft(given)
        if unwrapped is not example:
            draft.notes.add(notes.ALREADY_RENDERED)
        if draft.masked:
            draft.notes.add(notes.CONTROL_TOKENS)
        if given is not unwrapped:
            draft.notes.add(notes.CONVERTED)
        elif given.is_chat and self._rendering.trained_on in ("plain", "unknown"):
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
        begun = [example.begun] if example.begun and self._continues_answers else []
        masked = self.controls.spelled_in([prompt, begun, responses, tools])
        if masked:
            prompt = self.controls.mask(prompt)
            begun = self.controls.mask(begun)
            responses = self.controls.mask(responses)
            tools = self.controls.mask(tools)
        chat = Chat(prompt, tools, example.template_kwargs or {}, generation_prompt=True)
        draft = Draft(example, Candidate("", [], []), [], templated=True, masked=masked)
        own = self._for_tools if tools else self._default
        draft.begun = begun[0] if begun else None
        # With responses, each whole conversation is checked, and the prompt's rendering only shows where they begin.
        template, located = (own, own.probe(chat)) if responses else self._most_faithful(own, chat, draft)
        draft.prompt = Candidate(located.text, _spans(located, range(len(prompt))), [])
        prompted = located.text
        if begun:
            self._continue(own, replace(chat, messages=prompt + begun, generation_prompt=False, continues=True), draft)
        for response in responses:
            whole = replace(chat, messages=prompt + response, generation_prompt=False)
            if begun and self._drops_begun_thought(own, whole, draft):
                whole = replace(whole, inline_turn=len(prompt))
            template, located = self._most_faithful(own, whole, draft)
            own_prompt = prompted if template is own else None
            draft.candidates.append(self._candidate(template, whole, located, draft, own_prompt))
        return draft

    def _continue(self, own: ChatTemplate, chat: Chat, draft: Draft) -> None:
        """Let the draft's prompt end inside the begun answer, which truncation then spares."""
        template, located = self._most_faithful(own, chat, draft)
        turn = len(chat.messages) - 1
        draft.prompt = Candidate(located.text, _spans(located, range(turn)), [])
        begun = chat.messages[turn]
        if "reasoning_content" in begun or begins_with_thought(begun["content"]):
            draft.answer_start, _ = self._format_of(template).span(chat, located, turn)
        else:
            draft.answer_start = min(located.spans_of(turn), default=(len(located.text), 0))[0]

    def _drops_begun_thought(self, own: ChatTemplate, chat: Chat, draft: Draft) -> bool:
        """The prompt then has it as a part of the answer's text, and so must the whole turn."""
        if not draft.begun or not begins_with_thought(draft.begun["content"]):
            return False
        _, located = self._most_faithful(own, chat, replace(draft, notes=set()))
        return Piece(len(draft.example.prompt), REASONING) in located.lost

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

    def _candidate(
        self, template: ChatTemplate, chat: Chat, located: Located, draft: Draft, prompted: str | None
    ) -> Candidate:
        """`prompted` is this template's text up to its generation prompt, where that is at hand."""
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
            start, end = turn_format.span(chat, located, turn, prompted if turn == asked else None)
            if turn == asked and draft.begun:
                start = _after_opening(draft.begun, draft.prompt.text, located.text, start)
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


def _after_opening(begun: Message, prompt: str, text: str, turn_start: int) -> int:
    """Where the assistant's own writing starts in a turn that was begun for it."""
    if text.startswith(prompt):
        return len(prompt)
    last_words = begun["content"].rpartition(THINK_CLOSE)[2].strip().removeprefix(THINK_OPEN).strip()
    found = text.find(last_words, turn_start)
    return turn_start if found < 0 else found + len(last_words)


def _spans(located: Located, turns: range) -> list[Span]:
    """The words of the prompt's turns, or of those after it. A tool's name is part of its call's frame."""
    spans = [span for piece, span in located.spans.items() if piece.turn in turns and piece.kind != TOOL_CALL]
    # A piece leaves out the whitespace around it, of which a model that degenerates writes any amount.
    asked = turns.start or turns.stop
    prompt_end = max((end for piece, (_, end) in located.spans.items() if piece.turn < asked), default=0)
    blanks = [found.span() for found in LONG_BLANK.finditer(located.text)]
    return spans + [blank for blank in blanks if (blank[0] > prompt_end) == (turns.start > 0)]
