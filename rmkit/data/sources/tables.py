"""Rows of cells to records, for CSV files and spreadsheets alike."""

from __future__ import annotations

import re
from collections import Counter
from itertools import chain, islice
from pathlib import Path

from rmkit.data.example import BadRow
from rmkit.data.sources.records import Hints, Record, Records, column_key
from rmkit.errors import InputError, brief

HEADER_SEARCH_ROWS = 20
NUMBERED_COLUMN = re.compile(r"column_\d+")
# A sentence or a number, which no column is named.
DATA_CELL = re.compile(r"\S+(\s+\S+){4}.*|.*[.?!。？！]|.{60,}|[-+]?\d+([.,]\d+)?", re.DOTALL)
HEADER_FIX = (
    "add a first row that names the columns, such as prompt,chosen,rejected, or name them by their place, "
    "as in --columns prompt=column_1,chosen=column_2,rejected=column_3."
)


def table_records(rows: Records, path: Path, hints: Hints) -> Records:
    """Name each row's cells by the header: the early row that has most known columns. A title may precede it."""
    rows = (row for row in rows if isinstance(row.value, BadRow) or _has_text(row.value))
    head = list(islice(rows, HEADER_SEARCH_ROWS))
    readable = [row for row in head if not isinstance(row.value, BadRow)]
    if not readable:
        yield from head
        return
    header = max(readable, key=lambda row: (hints.count_known(row.value), sum(map(bool, row.value))))
    is_numbered = any(map(NUMBERED_COLUMN.fullmatch, hints.known_columns))
    is_data = _is_data(header, readable, hints)
    if is_numbered and (is_data or not hints.count_known(header.value)):
        for row in chain(head, rows):
            yield row if isinstance(row.value, BadRow) else row._replace(value=_numbered_cells(row.value))
        return
    if is_data:
        first = ", ".join(brief(cell[:40]) for cell in readable[0].value[:4])
        raise InputError(
            f"{path} seems to have no header, as its first row holds {first}. To read it, {HEADER_FIX} "
            "If those are the columns' names, give --columns these names."
        )
    names = _column_names(header, path)
    for row in chain(head[head.index(header) + 1 :], rows):
        if isinstance(row.value, BadRow):
            yield row
        elif row.value != header.value:  # files that were joined repeat their header
            yield row._replace(value=_named_cells(names, row.value))


def _is_data(header: Record, head: list[Record], hints: Hints) -> bool:
    """Whether the row that is most like a header is data. A label such as `positive` is also a column's name."""
    cells = [cell.strip() for cell in header.value]
    known = [index for index, cell in enumerate(cells) if hints.count_known([cell])]
    has_data = any(DATA_CELL.fullmatch(cell) for cell in cells)
    if not known:
        return has_data or any(cell and cells.count(cell) > 1 for cell in cells)
    others = [row.value for row in head if row.value != header.value]
    recurs = all(any(row[index : index + 1] == [header.value[index]] for row in others) for index in known)
    is_as_wide = sum(map(bool, head[0].value)) >= sum(map(bool, cells))  # a title is narrower, or only names things
    follows_data = head[0] is not header and is_as_wide and any(map(DATA_CELL.fullmatch, head[0].value))
    return has_data and (recurs or (follows_data and len(known) == 1))


def _numbered_cells(cells: list[str]) -> dict[str, str]:
    return {f"column_{number}": cell for number, cell in enumerate(cells, 1)}


def _has_text(cells: list[str]) -> bool:
    return any(cell.strip() for cell in cells)


def _column_names(header: Record, path: Path) -> list[str]:
    names = [cell.strip() for cell in header.value]
    for key, count in Counter(column_key(name) for name in names if name).items():
        if count > 1:
            raise InputError(f"{path}, line {header.position}: two columns are named {brief(key)}. Rename one of them.")
    return names


def _named_cells(names: list[str], cells: list[str]) -> dict[str, str] | BadRow:
    if _has_text(cells[len(names) :]):
        return BadRow(f"{len(cells)} cells under {len(names)} columns; a cell with a separator needs quotes")
    record = {}
    for number, (name, cell) in enumerate(zip(names, cells, strict=False), 1):
        if name or cell:
            record[name or f"column_{number}"] = cell
    return record
