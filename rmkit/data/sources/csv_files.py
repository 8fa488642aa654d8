"""CSV and TSV files, with every cell kept as text.

The csv module reads them. pandas 3.1 was tried: it shifts all columns when the rows have one cell too many, and merges
rows after a stray quote, both without an error. csv.Sniffer fails on a title above the header.
"""

from __future__ import annotations

import csv
import io
import re
from pathlib import Path
from typing import IO, Self

from rmkit.data.example import BadRow
from rmkit.data.sources.records import MAX_ROW_CHARACTERS, TOO_LARGE, Hints, Record, Records
from rmkit.data.sources.tables import HEADER_SEARCH_ROWS, table_records
from rmkit.data.sources.text_files import read_lines, skip_rest_of_line

HEAD_CHARACTERS = 1 << 20
HEAD_LINES = 40
MAX_COLUMNS = 16_384  # as in Excel
DECLARED_SEPARATOR = re.compile(r'\ufeff?"?sep=(.)"?[,;\t]*\n?', re.IGNORECASE)
HEADER_CELL = re.compile(r"[\w.]*")


def read_csv(file: IO[str], path: Path, hints: Hints) -> Records:
    """The rows of a delimited file. The separator is the one that makes a known header appear."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    head = io.StringIO(file.read(HEAD_CHARACTERS)).readlines()[:HEAD_LINES]
    file.seek(0)
    declared = DECLARED_SEPARATOR.fullmatch(head[0]) if head else None
    if declared:
        file.readline()
        return table_records(_quoted_rows(file, declared[1], first_line=2), path, hints)

    separators = "\t,;|" if {".tsv", ".txt"} & set(path.suffixes) else ",;\t|"
    headers = {separator: _likeliest_header(head, separator, hints) for separator in separators}
    separator = max(separators, key=lambda each: (hints.count_known(headers[each]), len(headers[each])))
    if not hints.count_known(headers[separator]):  # with no header, it is the one that makes the rows equally wide
        separator = next((each for each in separators if _is_even(head, each)), separator)
    if separator == "\t" and _is_unquoted_tsv(head):
        return table_records(_unquoted_rows(file), path, hints)
    later_names = headers[separator][1:]
    is_spaced = bool(later_names) and all(name.startswith(" ") for name in later_names)  # prompt, chosen, rejected
    return table_records(_quoted_rows(file, separator, is_spaced=is_spaced), path, hints)


def has_known_header(head: str, hints: Hints) -> bool:
    """Whether text that could be one prompt per line is a table, as Excel's "Unicode text" is."""
    lines = [line.replace('"', "") for line in head.strip().splitlines()[:HEADER_SEARCH_ROWS]]
    if any(hints.count_known(line.split("\t")) > 1 for line in lines):
        return True
    first = lines[0] if lines else ""
    if hints.count_known(first.split("\t")):
        return True
    cells = [cell.strip() for cell in re.split("[,;|]", first)]
    return hints.count_known(cells) > 0 and all(HEADER_CELL.fullmatch(cell) for cell in cells)


def _head_rows(head: list[str], separator: str) -> Records:
    return _quoted_rows(io.StringIO("".join(head)), separator)


def _likeliest_header(head: list[str], separator: str, hints: Hints) -> list[str]:
    rows = [row.value for row in _head_rows(head, separator) if not isinstance(row.value, BadRow)]
    return max(rows, key=hints.count_known, default=[])


def _is_even(head: list[str], separator: str) -> bool:
    widths = {len(row.value) for row in _head_rows(head, separator) if not isinstance(row.value, BadRow) and row.value}
    return len(widths) == 1 and widths != {1}


def _is_unquoted_tsv(head: list[str]) -> bool:
    """Many programs write TSV without quoting. Quotes in it are text."""
    quoting_breaks = any(isinstance(row.value, BadRow) for row in _head_rows(head[:-1], "\t"))
    widths = {line.count("\t") for line in head if line.strip()}
    return quoting_breaks and len(widths) == 1


def _unquoted_rows(file: IO[str]) -> Records:
    for line in read_lines(file):
        if isinstance(line.value, BadRow):
            yield line
        else:
            yield Record(line.position, _checked_width(line.value.split("\t")))


def _checked_width(cells: list[str]) -> list[str] | BadRow:
    if len(cells) > MAX_COLUMNS:
        return BadRow(f"the row is wider than the limit of {MAX_COLUMNS:,} cells")
    return cells


class _BoundedLines:
    """The lines of a file, for csv.reader. It raises BadRow once the current row has grown too large."""

    def __init__(self, file: IO[str], first_line: int) -> None:
        self.next_line = first_line
        self.row_characters = 0
        self._file = file

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        line = self._file.readline(MAX_ROW_CHARACTERS + 1)
        if not line:
            raise StopIteration
        self.next_line += 1
        self.row_characters += len(line)
        if self.row_characters > MAX_ROW_CHARACTERS:
            skip_rest_of_line(self._file, line)
            raise BadRow(TOO_LARGE)
        return line.removeprefix("\ufeff")


def _quoted_rows(file: IO[str], separator: str, *, first_line: int = 1, is_spaced: bool = False) -> Records:
    lines = _BoundedLines(file, first_line)
    reader = csv.reader(lines, delimiter=separator, strict=True, skipinitialspace=is_spaced)
    while True:
        start = lines.next_line
        lines.row_characters = 0
        try:
            cells = _checked_width(next(reader))
        except StopIteration:
            return
        except BadRow as error:
            cells = BadRow(str(error))  # a new one, without the traceback that holds the row
        except csv.Error as error:
            cells = BadRow(f"broken quoting over {lines.next_line - start} line(s) ({error})")
        yield Record(start, cells)
