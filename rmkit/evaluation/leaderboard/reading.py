"""Reads battles as LMArena, Arena-Hard, AlpacaEval and evalica store them, from any source that rmkit reads."""

from __future__ import annotations

import math
import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from itertools import chain, count, groupby, islice
from pathlib import Path
from typing import Any

import numpy as np

from rmkit.data.example import BadRow, digest
from rmkit.data.layouts import cells
from rmkit.data.reader import Source, Tally
from rmkit.data.remarks import brief_list
from rmkit.data.sources.containers import find_parts
from rmkit.data.sources.records import Hints, Part, Record, column_key
from rmkit.errors import InputError, brief, nearest
from rmkit.evaluation.leaderboard import arena_hard
from rmkit.evaluation.leaderboard.battles import Battles, Integers, Texts
from rmkit.evaluation.leaderboard.columns import ROLES, BattleColumns, Row
from rmkit.evaluation.leaderboard.verdicts import VerdictReader
from rmkit.options.tables import Table
from rmkit.results.files import FORMULA_START

BASELINE = "baseline"  # the name of one that the data does not name
BATCH_ROWS = 1024  # read column by column, which is several times faster than row by row

SYNONYMS = {"length": "length_a", "baseline_length": "length_b", "label": "winner"}

BESIDE_ANNOTATIONS = ("model_outputs.json", "reference_outputs.json", "leaderboard.csv")  # in AlpacaEval's results


def read_battles(
    source: Source, *, human_column: str | None = None, slice_by: Sequence[str] = (), baseline: str | None = None
) -> tuple[Battles, Tally]:
    """All battles of the source, also those without a verdict. The tally's `columns` are those that were not used.

    `baseline` names the opponent in rows that have only a `model`.
    """
    named = _named(source) | {f"slice {column}": column for column in slice_by}
    if human_column:
        named["human"] = human_column
    verdicts = VerdictReader(source.labels)
    read = _read(source, named, verdicts, slice_by, baseline)
    if by_side := verdicts.misread():
        return _read(source, named, VerdictReader(source.labels, by_side), slice_by, baseline)
    return read


def _read(
    source: Source, named: Mapping[str, str], verdicts: VerdictReader, slice_by: Sequence[str], baseline: str | None
) -> tuple[Battles, Tally]:
    collected = _Collected(slice_by)
    tally = Tally(source=source.name)
    shapes: dict[tuple[str, ...], BattleColumns] = {}

    def add(part: Part, names: tuple[str, ...], records: list[Record]) -> None:
        try:
            rows = [record.value for record in records]
            if not isinstance(rows[0], dict):
                raise rows[0] if isinstance(rows[0], BadRow) else BadRow(f"the row {brief(rows[0])} has no columns")
            if names not in shapes:
                shapes[names] = BattleColumns(names, named, verdicts, baseline or BASELINE)
            collected.add(rows, shapes[names], tally.read)
        except BadRow as error:
            if len(records) > 1:  # find the row that is at fault
                for record in records:
                    add(part, names, [record])
                return
            fault = f"{part.name}, {part.unit} {records[0].position}: {error}"
            if not source.skip_bad_rows:
                raise InputError(f"{fault}. To leave such rows out, pass --skip-bad-rows.") from None
            tally.drop("bad-row", fault)
        tally.read += len(records)
        for record in records:
            for remark in record.remarks:
                tally.remark(remark, f"{part.name}, {part.unit} {record.position}")

    for part in _parts(source, named, baseline):
        verdicts.file = part.name
        remaining = None if source.limit is None else source.limit - tally.read
        for names, alike in groupby(islice(part.records(), remaining), _column_names):
            while records := list(islice(alike, BATCH_ROWS if names else 1)):
                add(part, names, records)

    tally.check(source.max_drop_share)
    tally.layout = ", ".join(dict.fromkeys(shape.layout for shape in shapes.values()))
    tally.columns = list(dict.fromkeys(name for shape in shapes.values() for name in shape.unused))
    battles = collected.battles()
    _check(battles, source.name, named, list(shapes.values()))
    return battles, tally


def read_texts(source: Source, battles: Battles, baseline: str | None) -> Iterator[Texts]:
    """The texts of some battles, in the source's order. They are read again, because all may not fit in memory."""
    if not battles.answer.any():
        yield from [Texts()] * len(battles)
        return
    named = _named(source)
    columns_of = cache(lambda names: BattleColumns(names, named, VerdictReader({}), BASELINE))
    wanted = Counter(battles.row.tolist())
    records = chain.from_iterable(part.records() for part in _parts(source, named, baseline))
    for row, record in enumerate(islice(records, max(wanted) + 1)):
        if row in wanted:
            yield from [columns_of(_column_names(record)).texts(record.value)] * wanted[row]


def _named(source: Source) -> dict[str, str]:
    named = {SYNONYMS.get(role, role): column for role, column in source.columns.items()}
    for role in named.keys() - ROLES.keys():
        raise InputError(f"--columns has no role {role!r} in battles.{nearest(role, ROLES)} Roles: {', '.join(ROLES)}.")
    return named


def _column_names(record: Record) -> tuple[str, ...]:
    return tuple(record.value) if isinstance(record.value, dict) else ()


def _parts(source: Source, named: Mapping[str, str], baseline: str | None) -> list[Part]:
    columns = [*named.values(), *(name for names in ROLES.values() for name in names)]
    hints = Hints(frozenset(column_key(name.partition(".")[0]) for name in columns if name), source.encoding)
    given = [source.path] if isinstance(source.path, str | Path | Table) else source.path
    locations = [item if isinstance(item, Table) else os.fspath(item) for item in given]
    parts = find_parts(locations, hints, source.config, source.split, source.default_split)
    if any(Path(part.name).name == "annotations.json" for part in parts):
        parts = [part for part in parts if Path(part.name).name not in BESIDE_ANNOTATIONS]
    return arena_hard.joined(parts, baseline)


def _check(battles: Battles, name: str, named: Mapping[str, str], shapes: list[BattleColumns]) -> None:
    columns = list(dict.fromkeys(column for shape in shapes for column in shape.names))
    for role, column in named.items():
        if column and not any(role in shape.get for shape in shapes):
            raise InputError(
                f"{name} has no column {column!r}.{nearest(column, columns)} It has {brief_list(columns)}."
            )
    if not len(battles.judged()) and not len(battles.by_people()):
        raise InputError(
            f"No row of {name} has a verdict between two models. Its columns are {brief_list(columns)}. "
            "Name the one that says who won with --columns winner=COLUMN. If the rows are answers that are still to be "
            "judged, pass --judge or --reward-model."
        )
    if "human" in named and np.isnan(battles.human).all():
        raise InputError(f"The column {named['human']!r} of {name} holds no label. Fill some, or omit --human-column.")


class _Collected:
    """The battles so far, as batches of each column of `Battles`."""

    def __init__(self, slice_by: Sequence[str]) -> None:
        self._models: dict[str, int] = defaultdict(count().__next__)  # a new key gets the next number
        self._prompts: dict[str | int, int] = defaultdict(count().__next__)
        self._baselines: set[str | None] = set()
        self._judges: set[str] = set()
        self._weights: set[float] = set()
        self._batches: dict[str, list[np.ndarray]] = defaultdict(list)
        self._slices: dict[str, list[np.ndarray]] = {column: [] for column in slice_by}

    def add(self, rows: list[Row], columns: BattleColumns, first_row: int) -> None:
        """Add all the rows, or none if one of them is bad."""
        a = columns.models(rows, 0)
        b = columns.models(rows, 1)
        outcomes = columns.all_outcomes(rows, a, b)
        human = list(map(columns.human, rows, a, b)) if "human" in columns.get else [math.nan] * len(rows)
        weights = np.nan_to_num(columns.numbers(rows, "weight"), nan=1.0)
        style, hashes = columns.answers(rows)

        self._baselines.update(b if columns.has_baseline else [None])
        self._weights.update((weights.min(), weights.max()))
        self._judges.update(map(str, filter(None, columns.column(rows, "judge"))))
        keys = map(_prompt_key, columns.prompts(rows))
        prompts = _numbered([key or row for row, key in enumerate(keys, first_row)], self._prompts)
        row = np.repeat(np.arange(len(rows)), list(map(len, outcomes)))
        share, strength, both_bad = map(np.array, zip(*chain.from_iterable(outcomes), strict=True))
        batch = {
            "pair": np.column_stack([_numbered(a, self._models), _numbered(b, self._models)])[row],
            "outcome": share,
            "prompt": prompts[row],
            "weight": strength * weights[row],
            "human": np.array(human)[row],
            "style": style[row],
            "answer": hashes[row],
            "row": first_row + row,
            "both_bad": both_bad,
        }
        for name, values in batch.items():
            self._batches[name].append(values)
        for column, batches in self._slices.items():
            texts = ["" if cells.is_null(cell) else str(cell) for cell in columns.column(rows, f"slice {column}")]
            batches.append(np.array(texts, object)[row])

    def battles(self) -> Battles:
        arrays: dict[str, Any] = {name: np.concatenate(batches) for name, batches in self._batches.items()}
        weights = arrays["weight"]
        if weights.any():  # shares that add up to 1 would otherwise count as no win at all
            weights /= min(1, weights[weights > 0].mean())
        names = {name: name if _unguarded(name) in self._models else _unguarded(name) for name in self._models}
        return Battles(
            models=tuple(names.values()),
            **arrays,
            slices={column: np.concatenate(batches) for column, batches in self._slices.items()},
            prompt_ids=list(self._prompts),
            judges=sorted(self._judges),
            baseline=names.get(next(iter(self._baselines)) or "") if len(self._baselines) == 1 else None,
            has_weights=len(self._weights) > 1,
        )


def _unguarded(name: str) -> str:
    """In battles.csv, a name that looks like a formula has an apostrophe in front."""
    return name[1:] if name.startswith("'") and FORMULA_START.match(name, 1) else name


def _numbered(keys: Sequence[Any], numbers: dict[Any, int]) -> Integers:
    return np.fromiter(map(numbers.__getitem__, keys), np.int64, len(keys))


def _prompt_key(value: Any) -> str:
    """One spelling for 7, 7.0 and "7". It is empty if there is no prompt."""
    if type(value) is int:
        return str(value)
    if cells.is_null(value):
        return ""
    key = str(value).strip().removesuffix(".0")
    return key if len(key) < 64 else digest(key)
