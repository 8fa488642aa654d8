"""Read a judge's verdict from its reply. When in doubt there is none: a wrong verdict is worse than a tie."""

from __future__ import annotations

import re
from enum import Enum


class Verdict(Enum):
    """The answer that a judge chose, or why it chose none."""

    A = "A"
    B = "B"
    TIE = "a tie"
    UNREADABLE = "named neither answer"
    CUT_OFF = "cut off"
    REFUSED = "refused or filtered"
    TOO_LONG = "too long for the judge"

    @property
    def is_choice(self) -> bool:
        return self in (Verdict.A, Verdict.B)

    @property
    def is_given(self) -> bool:
        """Whether the judge decided, if only on a tie."""
        return self.is_choice or self == Verdict.TIE


# How models mark their reasoning when the server does not split it off.
_TAG = r"(?:\w+:)?(?:think|thinking|thought|reasoning|analysis|scratchpad)"
REASONING_START = re.compile(
    rf"<{_TAG}>|\[THINK\]|◁think▷|<\|channel\|?>(?:analysis|thought)|<\|(?:begin_of_thought|START_THINKING)\|>", re.I
)
REASONING_END = re.compile(
    rf"</{_TAG}>|\[/THINK\]|◁/think▷|<\|channel\|>final<\|message\|>|<channel\|>|assistantfinal"
    r"|<\|(?:end_of_thought|END_THINKING)\|>",
    re.I,
)

_SIDE = r"(?i:answer|assistant|response|option)"
_CHOICE = rf"(?:{_SIDE}\W+)?([AB])\b(?! (?:or|and) )"
_GOOD = r"(?:better|best|superior|preferable|preferred|stronger|winner|more (?:helpful|accurate|correct|faithful))"
_END = r"""(?=[ *_"'`]*(?:$|[.,;:!)}\n]|because|since))"""  # so that the article in "A cat" is no letter

# From the most to the least explicit. The first kind that occurs decides, and must name one answer only.
STATEMENTS = (
    re.compile(r"(?:\[\[|\\boxed\{(?:\\text\{)?|<(?:answer|verdict)>)\s*([AB])\s*[\]}<]"),
    re.compile(rf"(?i:verdict|final answer|winner|choice|decision|\banswer(?=\W*:))(?: is)?\W+{_CHOICE}{_END}"),
    re.compile(rf"(?:\A|\n)[^\w\n]*{_CHOICE}[^\w:]*\Z|\A\W*([AB])[^\w:\n]*\n\s*\n"),  # alone on the last or first line
    re.compile(
        rf"\b([AB])\W+is (?:the |clearly |much |far |slightly )*{_GOOD}"
        rf"|\b(?:{_GOOD}|good|correct|[Tt]he answer)[\w ,]{{0,50}}\bis\W+{_CHOICE}{_END}"
        rf"|\bI (?:would )?(?:choose|prefer|pick|select)\W+{_CHOICE}"
    ),
)
OPENING = re.compile(rf"\W*(?:{_SIDE}\W+)?([AB])(?:[.):\]*\n]| [-–—] |,? because)")
NEGATION = re.compile(r"\b(?:not|neither|nor|whether|if|less|least|worse|worst|false|wrong|incorrect)\b|n't", re.I)
MAX_CLAUSE_CHARACTERS = 200


def final_answer(reply: str) -> str | None:
    """What follows the reasoning, or None if the reasoning never ends."""
    answer = REASONING_END.split(reply)[-1]
    if REASONING_START.search(answer):
        return None
    return answer.strip()


def read_verdict(reply: str) -> Verdict:
    """The verdict in a complete reply."""
    answer = final_answer(reply)
    if answer is None:
        return Verdict.CUT_OFF
    alone = re.fullmatch(r"\W*(?:Answer\W+)?([AB])\W*", answer, re.I)
    if alone:
        return Verdict(alone[1].upper())
    for statement in STATEMENTS:
        letters = {"".join(found.groups("")) for found in statement.finditer(answer) if not _is_negated(found)}
        if letters:
            return Verdict(letters.pop()) if len(letters) == 1 else Verdict.UNREADABLE
    return _opening_letter(answer)


def _is_negated(found: re.Match[str]) -> bool:
    """Whether the clause up to the statement's end takes it back, as in "I cannot say whether A is better"."""
    before = found.string[max(found.start() - MAX_CLAUSE_CHARACTERS, 0) : found.start() + 1]
    clause = re.split(r"[.,;!?\n]", before)[-1]
    return bool(NEGATION.search(clause + found[0][1:]))


def _opening_letter(answer: str) -> Verdict:
    """A reply like "B. It is clearer." But one that goes through the answers in turn also opens with a letter."""
    opening = OPENING.match(answer)
    if not opening:
        return Verdict.UNREADABLE
    other = "B" if opening[1] == "A" else "A"
    if re.search(rf"(?:\n|[.!?] )[^\w\n.!?]*(?:{_SIDE}\W+)?{other}\**[.):\n]", answer):
        return Verdict.UNREADABLE
    return Verdict(opening[1])
