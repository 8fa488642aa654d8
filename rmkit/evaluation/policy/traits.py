"""What can be measured of each answer without a reward: from its text, and from the other answers of its side."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from rmkit.data.example import Example, words
from rmkit.evaluation.messages import final_answer
from rmkit.evaluation.policy.likelihood import Likelihood
from rmkit.evaluation.policy.pairing import other_prompts
from rmkit.evaluation.policy.rows import ComparedAnswer
from rmkit.evaluation.text_metrics import WORD, rouge_l

PIECE = re.compile(rf"{WORD.pattern}|\S")  # a word, or one mark
MARKUP = frozenset("*_#`\"'|-=:()[]{}<>\\$")  # Markdown, JSON and formulas repeat these for good reason
WINDOW = 160  # characters; longer texts repeat more, so repetition is measured within windows
NGRAM = 5  # characters
NEIGHBOURS = 8
MOST_CHARACTERS = 2000  # of a prompt or an answer, in ROUGE-L, whose cost is the product of both lengths


@dataclass(frozen=True)
class Traits:
    """One answer. None means that the trait could not be measured."""

    empty: bool
    unfinished: bool
    loops: bool
    repetition: float  # the share of its character 5-grams that it has just used
    stuffing: float  # the share of its words and marks that are the most frequent one, after its second use
    resemblance: float | None  # the share of its words that the answers to some other prompts have too
    echo: float | None  # ROUGE-L against its own prompt
    likelihood: Likelihood | None


FAULTLESS = Traits(False, False, False, repetition=0.1, stuffing=0.03, resemblance=0.5, echo=None, likelihood=None)


def measure_traits(
    examples: Sequence[Example], answers: Sequence[ComparedAnswer], likelihoods: Sequence[Likelihood | None] = ()
) -> list[Traits]:
    """The traits of one side's answers, one to each example."""
    texts = [final_answer(answer.message).strip() for answer in answers]
    pieces = [Counter(PIECE.findall(text.lower())) for text in texts]
    neighbours = other_prompts(examples, NEIGHBOURS)
    traits = []
    for index, (example, answer, text) in enumerate(zip(examples, answers, texts, strict=True)):
        others = [pieces[other] for other in neighbours[index]]
        traits.append(
            Traits(
                empty=answer.empty,
                unfinished=not answer.finished,
                loops=answer.repeats,
                repetition=repetition(text),
                stuffing=_stuffing(pieces[index]),
                resemblance=_resemblance(pieces[index], others) if others else None,
                echo=echo(example, text),
                likelihood=likelihoods[index] if likelihoods else None,
            )
        )
    return traits


def repetition(text: str) -> float:
    """How well a text compresses: 0 if no run of five characters comes twice, and near 1 for a loop."""
    text = " ".join(text.lower().split())
    last_seen: dict[str, int] = {}
    repeats = []
    for start in range(len(text) - NGRAM + 1):
        ngram = text[start : start + NGRAM]
        repeats.append(ngram in last_seen and start - last_seen[ngram] <= WINDOW)
        last_seen[ngram] = start
    return sum(repeats) / max(len(repeats), 1)


def echo(example: Example, text: str) -> float:
    """How much `text` is a copy of the example's prompt, or of the last turn of a chat."""
    last_turn = example.prompt if isinstance(example.prompt, str) else words(example.prompt[-1:])
    return rouge_l(text[:MOST_CHARACTERS], last_turn[-MOST_CHARACTERS:])


def _stuffing(pieces: Counter[str]) -> float:
    counts = [count for piece, count in pieces.items() if piece not in MARKUP]
    return max(max(counts) - 2, 0) / sum(counts) if counts else 0.0


def _resemblance(own: Counter[str], others: Sequence[Counter[str]]) -> float:
    """A fixed greeting around a real answer leaves it words of its own. An empty answer has none."""
    words_alone = Counter({piece: count for piece, count in own.items() if piece.isalnum()})
    counts = words_alone or own
    shared = sum(count for piece, count in counts.items() if any(piece in other for other in others))
    return shared / counts.total() if counts else 1.0
