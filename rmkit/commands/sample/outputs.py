"""best.jsonl, pairs.jsonl, ranked.jsonl and kept.jsonl: data to train on, here or in TRL."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from rmkit.commands.sample.journal import Journal
from rmkit.data.example import Example
from rmkit.data.layouts.unused import METADATA
from rmkit.data.reader import Source
from rmkit.data.sources.records import column_key
from rmkit.data.subset import all_rows, write_rows
from rmkit.evaluation.malformed_calls import without_loss_on_malformed
from rmkit.evaluation.selection import AnswerRanking, Filters, RankedAnswer, failing_rewards, least_kept_reward
from rmkit.options.commands.policies import SampleOptions
from rmkit.results.lineage import LINEAGE_COLUMN, Lineage

Row = dict[str, Any]


class Rankings:
    """Each saved prompt's ranking. Every pass reads them from disk again."""

    def __init__(self, prompts: Sequence[Example], journal: Journal, options: SampleOptions) -> None:
        self._prompts = prompts
        self._journal = journal
        min_reward = -math.inf if options.min_reward is None else options.min_reward
        if options.keep_share < 1:
            min_reward = max(min_reward, least_kept_reward(journal.groups(), options.keep_share))
        # With --min-reward the user has said which scores are good enough.
        failing = failing_rewards(journal.groups()) if options.min_reward is None else frozenset()
        self._filters = Filters(min_reward, options.min_gap, options.max_length_ratio, failing)

    def __iter__(self) -> Iterator[AnswerRanking]:
        for example, candidates in zip(self._prompts, self._journal.groups(), strict=False):  # a run may be unfinished
            yield AnswerRanking.of(example, candidates, self._filters)


class OutputFiles:
    """The data files of one run. Every row says which rewards had a part in it."""

    def __init__(self, folder: Path, lineage: Lineage) -> None:
        self._folder = folder
        self._stamp = {LINEAGE_COLUMN: lineage.as_text()}

    def _write(self, name: str, rows: Iterable[Row]) -> int:
        return write_rows(self._folder / name, (row | self._stamp for row in rows))

    def write_pairs(self, rankings: Rankings) -> None:
        """pairs.jsonl, for DPO or a reward model."""
        self._write("pairs.jsonl", (_pair_row(ranking, *ranking.pair) for ranking in rankings if ranking.pair))

    def write_best_and_ranked(self, rankings: Rankings) -> None:
        """best.jsonl and ranked.jsonl, with a row for each prompt."""
        self._write("best.jsonl", (_best_row(ranking) for ranking in rankings if ranking.best))
        self._write("ranked.jsonl", (_ranked_row(part) for ranking in rankings for part in _comparable(ranking)))

    def write_input_rows(self, rankings: Rankings, source: Source, *, has_one_per_row: bool) -> int:
        """kept.jsonl, and its number of rows: the input's own rows that have an answer which passes the filters.

        Where each row is one answer, best.jsonl and ranked.jsonl are input rows too.
        """
        kept = set()
        best = set()
        candidates = []
        for ranking in rankings:
            kept |= {candidate.row_number for candidate in ranking.candidates if ranking.filters.accepts(candidate)}
            if has_one_per_row:
                best |= {ranking.best.row_number} if ranking.best else set()
                candidates += [(-answer.merit, answer.row_number, answer.score) for answer in ranking.candidates]
        count = self._write("kept.jsonl", (row.fields or {} for row in all_rows(source) if row.number in kept))
        if has_one_per_row:
            rows: dict[int | None, Row] = {row.number: row.fields or {} for row in all_rows(source)}
            self._write("best.jsonl", (fields for number, fields in rows.items() if number in best))
            column = "rmkit_reward" if any("reward" in fields for fields in rows.values()) else "reward"
            scored = [(number, score) for _, number, score in sorted(candidates) if score is not None]
            self._write("ranked.jsonl", (rows[number] | {column: score} for number, score in scored))
        return count


def _row(example: Example, answer: RankedAnswer, **answers: Any) -> Row:
    """Of the input's other columns, only ids, sources and the like come along. Others may describe other answers."""
    row = {"prompt": answer.prompt or example.prompt, **answers}
    context = {"tools": example.tools, "chat_template_kwargs": example.template_kwargs, "subset": example.subset}
    row |= {name: value for name, value in context.items() if value}
    for name, value in example.columns.items():
        key = column_key(name)
        if METADATA.search(key) and "model" not in key and isinstance(value, str | int):
            row.setdefault(name, value)
    return row


def _best_row(ranking: AnswerRanking) -> Row:
    best = ranking.candidates[0]
    completion = without_loss_on_malformed(best.response, ranking.example.tools)
    return _row(ranking.example, best, completion=completion, reward_score=best.score)


def _pair_row(ranking: AnswerRanking, better: int, worse: int) -> Row:
    chosen = ranking.candidates[better]
    rejected = ranking.candidates[worse]
    scores = {"chosen_score": chosen.score, "rejected_score": rejected.score}
    taught = without_loss_on_malformed(chosen.response, ranking.example.tools)
    return _row(ranking.example, chosen, chosen=taught, rejected=rejected.response, **scores)


def _comparable(ranking: AnswerRanking) -> list[AnswerRanking]:
    """A ranking for each prompt that its episodes had.

    An answer that the reward failed on would be ranked last, and a model would learn that it is the worst.
    """
    by_prompt: dict[str, list[RankedAnswer]] = {}
    for answer in ranking.candidates:
        if not answer.reward_failed:
            by_prompt.setdefault(repr(answer.prompt), []).append(answer)
    return [replace(ranking, candidates=answers) for answers in by_prompt.values()]


def _ranked_row(ranking: AnswerRanking) -> Row:
    """A column named `scores` would overrule `ranks`, and put an unfinished answer with a high reward first."""
    return _row(
        ranking.example,
        ranking.candidates[0],
        responses=[candidate.response for candidate in ranking.candidates],
        ranks=ranking.ranks,
        reward_scores=[candidate.score for candidate in ranking.candidates],
        finished=[candidate.finished for candidate in ranking.candidates],
    )
