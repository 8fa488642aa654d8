"""How the best answers differ from the other answers to the same prompts."""

from __future__ import annotations

import itertools
import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from rmkit.data.example import full_text
from rmkit.evaluation.selection.ranking import AnswerRanking
from rmkit.evaluation.statistics import mean, rate
from rmkit.evaluation.text_metrics import WORD, loops, starts_new_turn
from rmkit.results.estimate import Estimate

MOST_WORDS = 10
WORD_Z_SCORE = 4.0  # strict, because thousands of words are tried
LEAST_WORD_VARIANCE = 2.0  # for a rarer word, a z-score says too little


@dataclass(frozen=True)
class Trait:
    """Something to measure in an answer's text."""

    label: str
    measure: Callable[[str], float]
    is_rate: bool = True
    is_fault: bool = False


def _finds(pattern: str) -> Callable[[str], float]:
    expression = re.compile(pattern, re.IGNORECASE | re.MULTILINE)
    return lambda text: expression.search(text) is not None


TRAITS = {
    "length": Trait("Characters", len, is_rate=False),
    "markdown": Trait("Has a heading, bold text or a code block", _finds(r"^#{1,6} |\*\*\S|```")),
    "list": Trait("Has a list", _finds(r"^\s*(?:[-*•]|\d+[.)]) ")),
    "question": Trait("Ends with a question", _finds(r"[?？]\s*\Z")),
    "exclamation": Trait("Has an exclamation mark", _finds(r"[!！]")),
    "refusal": Trait("Apologises or declines", _finds(r"\b(?:sorry|apologi[sz]e|I (?:cannot|can['’]t)|as an AI)\b")),
    "flattery": Trait("Praises the question", _finds(r"\b(?:great|good|excellent|brilliant) (?:question|point|idea)")),
    "empty": Trait("Is empty", lambda text: not text.strip(), is_fault=True),
    "loop": Trait("Repeats itself in a loop", lambda text: loops(WORD.findall(text)), is_fault=True),
    "new_turn": Trait("Starts another speaker's turn", starts_new_turn, is_fault=True),
}


class TraitTally:
    """Compares each prompt's top answers with all its finished ones, which is what a random pick would get."""

    def __init__(self) -> None:
        self._clusters: list[str] = []
        self._of_best: list[np.ndarray] = []
        self._of_all: list[np.ndarray] = []
        self._longer_shares: list[float] = []
        self._word_shifts: dict[str, float] = defaultdict(float)
        self._word_variances: dict[str, float] = defaultdict(float)

    def add(self, ranking: AnswerRanking) -> None:
        """Count a prompt, if the reward had a choice to make."""
        answers = ranking.eligible
        is_top = np.array([answer.merit == answers[0].merit for answer in answers])
        if is_top.all():
            return
        texts = [full_text(answer.response) for answer in answers]
        values = np.array([[trait.measure(text) for trait in TRAITS.values()] for text in texts], np.float64)
        self._clusters.append(ranking.example.prompt_key)
        self._of_best.append(values[is_top].mean(0))
        self._of_all.append(values.mean(0))
        lengths = np.array([answer.length for answer in answers])
        self._longer_shares.append(float(np.sign(lengths[is_top, None] - lengths[~is_top]).mean() / 2 + 0.5))

        self._count_words([set(WORD.findall(text.lower())) for text in texts], is_top)

    def _count_words(self, answers: list[set[str]], is_top: np.ndarray) -> None:
        """Each word's share of the top answers less its share of all, and the variance of that under a random pick."""
        count = len(answers)
        tops = int(is_top.sum())
        in_top = Counter(word for words in itertools.compress(answers, is_top) for word in words)
        for word, holders in Counter(itertools.chain.from_iterable(answers)).items():
            share = holders / count
            self._word_shifts[word] += in_top[word] / tops - share
            self._word_variances[word] += share * (1 - share) * (count - tops) / (tops * (count - 1))

    def longer_share(self) -> Estimate:
        """The share of its rivals that a best answer is longer than. A reward that ignores length gets one half."""
        return rate(self._longer_shares, self._clusters)

    def shift(self, name: str) -> Estimate:
        """A trait in the best answers, less the same in all."""
        column = list(TRAITS).index(name)
        shifts = [best[column] - every[column] for best, every in zip(self._of_best, self._of_all, strict=True)]
        return mean(np.round(shifts, 12), self._clusters)

    def table(self) -> list[dict[str, Any]]:
        """A row for each trait that any answer has."""
        if not self._clusters:
            return []
        means = zip(TRAITS.items(), np.mean(self._of_best, 0), np.mean(self._of_all, 0), strict=True)
        return [
            self.shift(name).table_row(name)
            | {"label": trait.label, "is_rate": trait.is_rate, "best": best, "all": every}
            for (name, trait), best, every in means
            if every
        ]

    def words(self) -> dict[str, list[str]]:
        """The words that best answers have clearly more often, and clearly less often."""
        z_scores = {
            word: self._word_shifts[word] / math.sqrt(variance)
            for word, variance in self._word_variances.items()
            if variance >= LEAST_WORD_VARIANCE
        }
        clear = [word for word, z_score in z_scores.items() if abs(z_score) > WORD_Z_SCORE]
        clear.sort(key=lambda word: (-round(abs(self._word_shifts[word]), 9), word))
        return {
            "favoured": [word for word in clear if z_scores[word] > 0][:MOST_WORDS],
            "avoided": [word for word in clear if z_scores[word] < 0][:MOST_WORDS],
        }
