"""Token ids to a tree within the length limit, for each of the three ways in which a model takes its text."""

from __future__ import annotations

from dataclasses import dataclass, replace

from rmkit.data.example import BadRow, Example, full_text
from rmkit.data.tokenize import notes
from rmkit.data.tokenize.limits import ANSWER_TOO_LONG, TOO_LONG, Dropped, Limit, rejected_row
from rmkit.data.tokenize.renderer import Draft, Renderer
from rmkit.data.tokenize.text_pair import PairFormat, pair_texts
from rmkit.data.tokenize.text_tokenizer import DraftIds, TextTokenizer
from rmkit.data.tokenize.truncation import tokens_to_remove
from rmkit.data.tree import Tree


def _longest(ids: DraftIds) -> int:
    return max(map(len, ids[1:] or ids))


def _has_loss_masks(draft: Draft) -> bool:
    return any(candidate.loss_spans is not None for candidate in draft.candidates)


@dataclass(frozen=True)
class TreeBuilder:
    """Each method adds what it had to do to the row's notes."""

    renderer: Renderer
    tokenizer: TextTokenizer
    limit: Limit

    def one_text(self, draft: Draft, ids: DraftIds) -> Tree | Dropped:
        """The prompt and a response form one sequence, as for a decoder."""
        refusal = self.limit.refusal(draft.example, _longest(ids))
        if refusal:
            return refusal
        found = draft.notes
        if _longest(ids) > self.limit.max_length:
            found.add(notes.TRUNCATED)
            draft, ids = self._without_oldest_turns(draft, ids)
        if _longest(ids) <= self.limit.max_length and not _has_loss_masks(draft):
            return Tree.sharing(ids[0], ids[1:])
        return self._by_offsets(draft, len(ids[0]), found)

    def text_pair(self, pair: PairFormat, example: Example, found: set[str]) -> Tree | Dropped:
        """The prompt and a response are the tokenizer's two texts."""
        max_length = self.limit.max_length
        first, seconds = pair_texts(example)
        prompt = self.tokenizer.user_text(first, False, found)
        answers = [self.tokenizer.user_text(second, False, found) for second in seconds]
        self.tokenizer.note_unknown([prompt, *answers], found)
        length = pair.size + len(prompt) + max(map(len, answers), default=0)
        refusal = self.limit.refusal(example, length)
        if refusal:
            return refusal
        if length > max_length:
            found.add(notes.TRUNCATED)
            removed, cuts_answers = tokens_to_remove(length - max_length, len(prompt), max_length)
            prompt = prompt[removed:]
            room = max_length - pair.size - len(prompt)
            if cuts_answers and (not self.limit.may_cut_answers or room < 0):
                return Dropped(ANSWER_TOO_LONG)
            if cuts_answers:
                found.add(notes.ANSWER_CUT)
                answers = [answer[:room] for answer in answers]
        if not first.strip():  # one text alone has no second segment
            return Tree.of(pair.opening, [answer + self.tokenizer.closing_ids for answer in answers])
        return pair.tree(prompt, answers)

    def seq2seq(self, draft: Draft) -> Tree | Dropped:
        """The trunk is the encoder's input, and each branch a target of its own."""
        max_length = self.limit.max_length
        draft.notes.discard(notes.NO_SEPARATOR)
        prompt = self.tokenizer.with_offsets(draft.prompt.text, draft.masked, not draft.templated).ids
        if draft.templated:
            prompt += self.tokenizer.closing_ids
        texts = [self.renderer.without_own_end(full_text(response)) for response in draft.example.responses]
        if draft.example.begun:  # the encoder reads the opening, and the decoder writes the rest
            texts = [text.removeprefix(full_text([draft.example.begun])) for text in texts]
        answers = [self.tokenizer.user_text(text, True, draft.notes, self.renderer.plain_end) for text in texts]
        refusal = self.limit.refusal(draft.example, max(map(len, [prompt, *answers])))
        if refusal:
            return refusal
        if not self.limit.may_cut_answers and any(len(answer) > max_length for answer in answers):
            return Dropped(ANSWER_TOO_LONG)
        if len(prompt) > max_length:
            draft.notes.add(notes.TRUNCATED)
            start = 1 if self.tokenizer.opening_text else 0
            del prompt[start : start + len(prompt) - max_length]
        return Tree.of(prompt, [answer[:max_length] for answer in answers])

    def _without_oldest_turns(self, draft: Draft, ids: DraftIds) -> tuple[Draft, DraftIds]:
        """Drop the fewest whole exchanges that make it fit. The system turn and the last question stay."""
        example = draft.example
        turns = example.prompt
        if isinstance(turns, str):
            return draft, ids
        questions = [index for index, turn in enumerate(turns) if turn["role"] == "user"]
        low = 1
        high = len(questions) - 1
        while low <= high:
            middle = (low + high) // 2
            try:
                shorter = self.renderer.draft(
                    replace(example, prompt=turns[: questions[0]] + turns[questions[middle] :])
                )
            except BadRow as error:
                raise rejected_row(example, error) from None
            shorter_ids = self.tokenizer.drafts([shorter])[0]
            fits = max(map(len, shorter_ids)) <= self.limit.max_length
            if fits or middle == len(questions) - 1:
                draft, ids = shorter, shorter_ids
            if fits:
                high = middle - 1
            else:
                low = middle + 1
        return draft, ids

    def _by_offsets(self, draft: Draft, prompt_length: int, found: set[str]) -> Tree | Dropped:
        """The slow path: truncation, and loss masks."""
        max_length = self.limit.max_length
        marked = self.tokenizer.marked(draft, prompt_length)
        prompt, *candidates = marked
        excess = max(max(len(side.ids) for side in candidates or [prompt]) - max_length, 0)
        prompt_words = min(len(side.prompt_words) for side in marked)
        removed, cuts_answers = tokens_to_remove(excess, prompt_words, max_length)
        if cuts_answers and not candidates:
            return Dropped(TOO_LONG)
        if cuts_answers and not self.limit.may_cut_answers:
            return Dropped(ANSWER_TOO_LONG)
        if cuts_answers:
            found.add(notes.ANSWER_CUT)
        shortened = []
        for side in candidates:
            over = max(len(side.ids) - removed - max_length, 0)
            if over > len(side.response_words):
                return Dropped(TOO_LONG)
            shortened.append(side.without(removed, over))
        trunk = prompt.without(removed, 0).ids
        if not _has_loss_masks(draft):
            return Tree.sharing(trunk, [side.ids for side in shortened])
        first_scored = min(int(side.scored.argmax()) for side in shortened)
        tree = Tree.sharing(trunk[:first_scored], [side.ids for side in shortened])
        masks = [side.scored[len(tree.trunk) :] for side in shortened]
        tree.scored = None if all(mask.all() for mask in masks) else masks
        return tree
