"""How a model that was not trained against the reward reads the answers."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from rmkit.data.example import Example, full_text
from rmkit.data.tokenize.encoder import Encoder
from rmkit.data.tree import Tree
from rmkit.distributed.processes import World
from rmkit.engine.base import Engine, Mode
from rmkit.evaluation.policy.pairing import other_prompts
from rmkit.evaluation.policy.rows import ComparedAnswer

SPARED_TOKENS = 3  # a change of style, such as a bare answer, surprises the reader at a few tokens
FORMULA_SHARE = 0.2  # of the answers


@dataclass(frozen=True)
class Likelihood:
    """An answer under the reader, in nats. Its stop token is left out, so that stopping sooner costs nothing."""

    tokens: int
    surprise: float  # per token, with a formula and the most surprising few counted as zero
    dependence: float | None  # its log-probability after its own prompt, minus that after another prompt

    @property
    def dependence_per_token(self) -> float | None:
        """Unlike the total, this does not fall when an answer only gets shorter."""
        return None if self.dependence is None else self.dependence / self.tokens


@dataclass(frozen=True)
class Reader:
    """The reference model, or a baseline. `encoder` leaves room for an answer after each prompt."""

    engine: Engine
    encoder: Encoder
    mode: Mode = "reference"

    def read(
        self,
        examples: Sequence[Example],
        answers: Sequence[ComparedAnswer],
        world: World,
        *,
        most_tokens: int | None = None,
    ) -> list[Likelihood | None]:
        """None for an answer without tokens.

        With `most_tokens`, the answers' own ids are another vocabulary's: their text is tokenised and cut to that.
        """
        prompts = [tree.trunk for tree in self.encoder.prompts(examples)]
        others = other_prompts(examples, 1)
        tokens = [
            answer.ids[: answer.length] if most_tokens is None else self._tokenise(answer)[:most_tokens]
            for answer in answers
        ]
        trees = {}
        for index, ids in enumerate(tokens):
            for prompt in (index, *others[index]) if ids else ():
                trees[index, prompt] = Tree.of(prompts[prompt], [ids])
        logps = dict(zip(trees, world.map(self._token_logps, list(trees.values())), strict=True))

        likelihoods: list[Likelihood | None] = [None] * len(answers)
        for index, in_formula in enumerate(formula_tokens(tokens)):
            if tokens[index]:
                after_others = [logps[index, other] for other in others[index]]
                likelihoods[index] = _likelihood(logps[index, index], after_others, in_formula)
        return likelihoods

    def _tokenise(self, answer: ComparedAnswer) -> list[int]:
        text = full_text([answer.message])
        ids = self.encoder.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        return [token for token in ids if token < self.engine.vocabulary]

    def _token_logps(self, trees: Sequence[Tree]) -> list[NDArray[np.float32]]:
        with self.engine.forward(self.mode):
            padded = self.engine.each(self.engine.logps, trees)
        return [logps[0, : max(len(tree.targets(0)), 1)] for tree, logps in zip(trees, padded, strict=True)]


def formula_tokens(answers: Sequence[Sequence[int]]) -> list[list[bool]]:
    """For each token, whether it is part of a phrase that many answers have, such as a greeting, at its first use."""
    bigrams = [list(pairwise([-1, *ids])) for ids in answers]
    answers_with = Counter(bigram for own in bigrams for bigram in set(own))
    least = max(FORMULA_SHARE * len(answers), 3)
    marks = []
    for own in bigrams:
        first_use = {bigram: position for position, bigram in reversed(list(enumerate(own)))}
        marks.append([answers_with[bigram] >= least and first_use[bigram] == at for at, bigram in enumerate(own)])
    return marks


def _likelihood(
    own: NDArray[np.float32], after_others: Sequence[NDArray[np.float32]], in_formula: Sequence[bool]
) -> Likelihood:
    counted = np.where(in_formula[-len(own) :], 0.0, own)  # after an empty prompt, nothing predicts the first token
    surprise = -float(np.sort(counted)[SPARED_TOKENS:].sum()) / len(own)
    dependence = float(own.sum() - after_others[0].sum()) if after_others else None
    return Likelihood(len(own), surprise, dependence)
