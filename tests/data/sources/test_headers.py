"""A table with no header is named as such, and loses no row."""

import csv

import openpyxl
import pytest

from rmkit.errors import InputError
from tests.data.reading import read

BY_PLACE = {"prompt": "column_1", "chosen": "column_2", "rejected": "column_3"}
TABLES = {
    "sentences": [[f"Well, what is in box {n}?", f"Pears, plums, figs: {n}.", "No idea."] for n in range(4)],
    "words": [[f"box{n}", "pears", "nothing"] for n in range(4)],
    "equal cells": [[f"box{n}", "pears", "nothing", "a", "a"] for n in range(4)],
    "labels that name columns": [[f"Box {n}?", "Pears.", "No.", "positive" if n else "unsure"] for n in range(4)],
}


def write(path, rows):
    if path.suffix == ".xlsx":
        book = openpyxl.Workbook()
        for row in rows:
            book.active.append(row)
        book.save(path)
    else:
        with path.open("w", newline="") as file:
            csv.writer(file, delimiter="\t" if path.suffix == ".tsv" else ",").writerows(rows)
    return path


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".xlsx"])
@pytest.mark.parametrize("kind", TABLES)
def test_a_missing_header_is_named_and_the_advice_works(tmp_path, kind, suffix):
    path = write(tmp_path / f"d{suffix}", TABLES[kind])
    with pytest.raises(InputError, match=r"no header.*prompt=column_1,chosen=column_2,rejected=column_3"):
        read(path)
    assert read(path, columns=BY_PLACE) == [tuple(row[:3]) for row in TABLES[kind]]


def test_a_header_may_hold_a_sentence_or_a_number(tmp_path):
    rows = [["Survey of May."], ["prompt", "Did you like the answer that you got?", "2024"], ["Why?", "yes", "3"]]
    assert read(write(tmp_path / "d.csv", rows), "prompts") == [("Why?",)]
    rows = [["Exported on", "Monday"], ["No.", "prompt"], ["1", "Why?"]]
    assert read(write(tmp_path / "d.csv", rows), "prompts") == [("Why?",)]
