"""What a data set looks like once encoded, and its faults: duplicates, contradictions, overlap and length bias."""

from __future__ import annotations

import math
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rmkit.data.example import Example, Text, digest, full_text, words
from rmkit.data.tokenize.corpus import Corpus
from rmkit.data.tree import Tree
from rmkit.results.findings import Finding, Severity
from rmkit.results.findings import data as codes
from rmkit.results.result import Result

BINS = 30
BARS = " ▁▂▃▄▅▆▇█"
MANY_DUPLICATES = 0.05
LENGTH_BIAS = 0.65
UNLIKELY_Z_SCORE = 3.09  # one in a thousand
LENGTH_SAMPLE = 5000
PROMPT, WHOLE = 0, 1  # the columns of `Corpus.hashes`


@dataclass(frozen=True)
class InspectedRow:
    """A kept row as it was read, with its token counts."""

    example: Example
    tokens: dict[str, int]  # of the prompt, and of each side

    def as_record(self) -> dict[str, Any]:
        example = self.example
        fields: dict[str, Any] = {name: example.responses[index] for name, index in _sides(example).items()}
        is_tie = len(example.responses) == 2 and example.ranks[-1] == 0
        if len(example.responses) > 2 or is_tie:
            fields["responses"] = example.responses
            fields["ranks"] = example.ranks
        for name, count in self.tokens.items():
            fields[f"{name}_tokens"] = count
        return example.record(**fields)


class Histogram(NamedTuple):
    counts: NDArray[np.int64]
    edges: NDArray[np.float64]


class PairStatistics:
    """Compares each example's best response with its worst. It holds two hashes per pair."""

    def __init__(self, examples: Iterable[Example] = ()) -> None:
        self._as_given = array("Q")
        self._swapped = array("Q")
        self._longer_wins = 0
        self._shorter_wins = 0
        for example in examples:
            self.add(example)

    def add(self, example: Example) -> None:
        """Count an example, if it prefers one response to another."""
        if not any(example.pairs()):
            return
        chosen = example.responses[0]
        rejected = example.responses[-1]
        length_gap = len(full_text(chosen)) - len(full_text(rejected))
        self._longer_wins += length_gap > 0
        self._shorter_wins += length_gap < 0
        self._as_given.append(_pair_hash(example, chosen, rejected))
        self._swapped.append(_pair_hash(example, rejected, chosen))

    def metrics(self) -> dict[str, float]:
        """`pairs`, `longer_wins`, `shorter_wins` and `contradictions`, or nothing if there were no pairs."""
        if not self._as_given:
            return {}
        return {
            "pairs": len(self._as_given),
            "longer_wins": self._longer_wins / len(self._as_given),
            "shorter_wins": self._shorter_wins / len(self._as_given),
            "contradictions": int(np.isin(self._as_given, self._swapped).sum()),
        }


class Profile:
    """Everything that `inspect` measures, in one pass that holds a few numbers per row."""

    def __init__(self, corpus: Corpus, held_out: Corpus | None, audit_command: str = "") -> None:
        self._audit_command = audit_command
        self._corpus = corpus
        self._held_out = held_out
        self._lengths = {name: array("i") for name in ("prompt", "chosen", "rejected", "completion")}
        self._pairs = PairStatistics()
        self._tokens = 0
        self._tokens_without_sharing = 0

    def rows(self) -> Iterator[InspectedRow]:
        """The pass over the data. The other methods need it to have finished."""
        for example, tree in self._corpus:
            tokens = _token_counts(example, tree)
            for name, count in tokens.items():
                self._lengths[name].append(count)
            repeated_prompts = max(len(tree.branches) - 1, 0)
            self._tokens += tree.size
            self._tokens_without_sharing += tree.size + repeated_prompts * len(tree.trunk)
            self._pairs.add(example)
            yield InspectedRow(example, tokens)

    def result(self) -> Result:
        """The metrics, their findings, and the histograms of lengths."""
        metrics = self._metrics()
        lengths = {name: histogram._asdict() for name, histogram in self._histograms().items()}
        return Result(
            metrics=metrics, findings=list(_findings(metrics, self._audit_command)), details={"lengths": lengths}
        )

    def summary(self) -> str:
        """A few lines for the terminal."""
        metrics = self._metrics()
        lines = []
        for name, histogram in self._histograms().items():
            heights = np.ceil((len(BARS) - 1) * histogram.counts / histogram.counts.max()).astype(int)
            bars = "".join(BARS[height] for height in heights)
            median = metrics[f"{name}_tokens/median"]
            longest = metrics[f"{name}_tokens/max"]
            lines.append(f"{name + ' tokens':>18} {bars:{BINS}} median {median:.0f}, longest {longest}")
        lines.append(f"{metrics['n_clusters']} different prompts, {metrics['duplicates']} duplicate rows.")
        if "longer_wins" in metrics:
            lines.append(
                f"The longer answer wins {metrics['longer_wins']:.1%} of pairs, and the shorter "
                f"{metrics['shorter_wins']:.1%}. "
                f"Sharing prompts saves {metrics['sharing_saves']:.0%} of tokens."
            )
        return "\n".join(lines)

    def _metrics(self) -> dict[str, float]:
        metrics = _hash_metrics(self._corpus, self._held_out) | self._pairs.metrics()
        metrics["tokens"] = self._tokens
        metrics["sharing_saves"] = 1 - self._tokens / self._tokens_without_sharing
        for name, counts in self._lengths.items():
            if counts:
                metrics[f"{name}_tokens/median"] = float(np.median(counts))
                metrics[f"{name}_tokens/max"] = max(counts)
        return metrics

    def _histograms(self) -> dict[str, Histogram]:
        histograms = {}
        for name, counts in self._lengths.items():
            if counts:
                bins = min(BINS, max(counts) - min(counts) + 1)
                histograms[name] = Histogram(*np.histogram(counts, bins))
        return histograms


def check_data(corpus: Corpus, held_out: Corpus | None = None, audit_command: str = "") -> Result:
    """The findings of `inspect`, without a pass over all rows. The length bias of large data is taken from a sample.

    `audit_command` is the one that cleans this data.
    """
    metrics = _hash_metrics(corpus, held_out)
    size = min(len(corpus), LENGTH_SAMPLE)
    positions = np.sort(np.random.default_rng(0).choice(len(corpus), size, replace=False))
    metrics |= PairStatistics(_examples_at(corpus, positions)).metrics()
    if size < len(corpus) and "contradictions" in metrics:
        candidates = PairStatistics(_examples_at(corpus, _possible_contradictions(corpus)))
        metrics["contradictions"] = candidates.metrics().get("contradictions", 0)
    return Result(findings=list(_findings(metrics, audit_command)))


def _examples_at(corpus: Corpus, positions: NDArray[np.int64]) -> Iterator[Example]:
    return (example for example, _ in replace(corpus, index=corpus.index[positions]))


def _possible_contradictions(corpus: Corpus) -> NDArray[np.int64]:
    """Only rows that share a prompt can contradict each other. Rows without a prompt have no hash to show that."""
    first_example, _ = corpus[0]
    if corpus.tally.notes["no-prompt"] or not words(first_example.prompt).strip():
        return np.arange(len(corpus))
    _, group, sizes = np.unique(corpus.hashes[:, PROMPT], return_inverse=True, return_counts=True)
    return np.flatnonzero(sizes[group] > 1)


def _sides(example: Example) -> dict[str, int]:
    """The names under which an example's responses are shown, with their indices."""
    if len(example.responses) > 1:
        return {"chosen": 0, "rejected": -1}
    return {"completion": 0} if example.responses else {}


def _token_counts(example: Example, tree: Tree) -> dict[str, int]:
    sides = {name: len(tree.branches[index]) for name, index in _sides(example).items() if tree.branches}
    return {"prompt": len(tree.trunk)} | sides


def _pair_hash(example: Example, first: Text, second: Text) -> int:
    return int(digest([example.begun_prompt, first, second, example.tools, example.template_kwargs]), 16)


def _hash_metrics(corpus: Corpus, held_out: Corpus | None) -> dict[str, float]:
    hashes = corpus.hashes
    metrics: dict[str, float] = {
        "n": len(hashes),
        "n_clusters": len(np.unique(hashes[:, PROMPT])),
        "duplicates": len(hashes) - len(np.unique(hashes[:, WHOLE])),
    }
    if held_out:
        metrics["prompt_overlap"] = float(np.isin(held_out.hashes[:, PROMPT], hashes[:, PROMPT]).mean())
        metrics["pair_overlap"] = float(np.isin(held_out.hashes[:, WHOLE], hashes[:, WHOLE]).mean())
    return metrics


def _length_predicts_label(wins: float, pairs: float) -> bool:
    """A handful of pairs shows nothing."""
    z_score = (2 * wins - 1) * math.sqrt(pairs)
    return wins > LENGTH_BIAS and z_score > UNLIKELY_Z_SCORE


def _findings(metrics: dict[str, float], audit_command: str) -> Iterator[Finding]:
    fix = f"List them, and write the data without them: {audit_command}" if audit_command else None
    if "pairs" not in metrics:  # there is nothing to audit
        fix = "Remove them, unless they are meant to weigh more."
    duplicates = metrics["duplicates"]
    if duplicates:
        is_many = duplicates > MANY_DUPLICATES * metrics["n"]
        severity: Severity = "warning" if is_many else "info"
        yield codes.DUPLICATES(f"{duplicates} rows repeat an earlier row.", severity=severity, fix=fix)
    if metrics.get("contradictions"):
        message = f"{metrics['contradictions']} pairs also appear with chosen and rejected swapped."
        yield codes.CONTRADICTIONS(message, fix=fix)
    if metrics.get("prompt_overlap"):
        yield codes.TRAIN_OVERLAP(
            f"{metrics['prompt_overlap']:.1%} of the evaluation rows have a prompt that is in --data, and "
            f"{metrics['pair_overlap']:.1%} are in it whole."
        )
    for rule in ("longer", "shorter"):
        wins = metrics.get(f"{rule}_wins", 0)
        if _length_predicts_label(wins, metrics.get("pairs", 0)):
            yield codes.LENGTH_PREDICTS_LABEL(
                f"The {rule} answer wins {wins:.1%} of pairs, so a model can do well by counting characters."
            )
