"""Bytes to text: gzip, encodings, and lines of bounded length."""

from __future__ import annotations

import codecs
import gzip
import io
import re
from pathlib import Path
from typing import IO, NamedTuple, cast

from rmkit.data.example import BadRow
from rmkit.data.sources.records import MAX_ROW_CHARACTERS, TOO_LARGE, Record, Records, check_expansion
from rmkit.errors import InputError

CHUNK = 1 << 20
SAMPLE_BYTES = 200_000  # as many as chardet looks at
PIECE_BYTES = 4096
WORD_BEYOND_ASCII = re.compile(r"\w{0,12}[^\x00-\x7f\ufeff]\w{0,12}")


class Guess(NamedTuple):
    """An encoding, with words by which a reader can tell whether it is the right one."""

    encoding: str
    words: list[str]


class _CheckedGzip(gzip.GzipFile):
    """Stops as soon as it has unpacked implausibly much."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._path = path

    def read(self, size: int | None = -1) -> bytes:
        self._check()
        return super().read(size)

    def read1(self, size: int = -1) -> bytes:
        self._check()
        return super().read1(size)

    def _check(self) -> None:
        packed_so_far = cast(IO[bytes], self.fileobj).tell()
        check_expansion(self._path, packed_so_far, self.tell())


def _open_bytes(path: Path) -> IO[bytes]:
    with path.open("rb") as file:
        is_gzip = file.read(2) == b"\x1f\x8b"
    return cast(IO[bytes], _CheckedGzip(path)) if is_gzip else path.open("rb")


def _sample(file: IO[bytes]) -> bytes:
    """The first lines that are not plain ASCII, wherever in the file they are. UTF-16 shows itself by its zeros."""
    sample = bytearray()
    for line in iter(lambda: file.readline(PIECE_BYTES), b""):
        if not line.isascii() or b"\0" in line:
            sample += line
        if len(sample) >= SAMPLE_BYTES:
            break
    return bytes(sample)


def _is_utf8(sample: bytes) -> bool:
    """Damage, such as a character that was cut in two, spoils its own row and does not make the file a code page."""
    text = sample.decode("utf-8", "ignore")
    bad_bytes = len(sample) - len(text.encode())
    good_characters = len(text) - len(text.encode("ascii", "ignore"))
    return bad_bytes <= good_characters and b"\0" not in sample[:4]


def guess_encoding(path: Path) -> Guess | None:
    """The encoding of a text file, or None if it is UTF-8."""
    with _open_bytes(path) as file:
        sample = _sample(file)
    if _is_utf8(sample):
        return None

    import chardet

    encoding = chardet.detect(sample, prefer_superset=True, compat_names=False)["encoding"]
    if encoding is None:
        raise InputError(f"{path} is not text in a known encoding. If it is text, name its encoding with --encoding.")
    words = WORD_BEYOND_ASCII.findall(sample.decode(encoding, "ignore"))
    return Guess(encoding, list(dict.fromkeys(words))[:3])


def open_text(path: Path, encoding: str) -> IO[str]:
    """Open a file, gzipped or not. Bytes that cannot be decoded become surrogates, and so spoil only their own row."""
    if codecs.lookup(encoding).name == "utf-8":
        encoding = "utf-8-sig"
    return io.TextIOWrapper(_open_bytes(path), encoding, errors="surrogateescape")


def skip_rest_of_line(file: IO[str], start: str) -> None:
    """Pass over a line that is too long to hold, of which `start` has been read."""
    piece = start
    while piece and not piece.endswith("\n"):
        piece = file.readline(CHUNK)


def read_lines(file: IO[str]) -> Records:
    """Each line that is not blank, as a string."""
    lines = iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), "")
    for number, line in enumerate(lines, 1):
        if len(line) > MAX_ROW_CHARACTERS:
            yield Record(number, BadRow(TOO_LARGE))
            skip_rest_of_line(file, line)
        elif line.strip(" \t\n\x1a\ufeff"):
            yield Record(number, line.lstrip("\ufeff").rstrip("\n"))
