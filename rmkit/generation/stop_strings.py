"""Texts that end an answer, however its tokens spell them."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike
from tokenizers import Tokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode

BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")  # SentencePiece's
BYTE_OF_LETTER = {letter: byte for byte, letter in bytes_to_unicode().items()}  # byte-level BPE's


class TokenBytes(dict[int, bytes]):
    """What each token adds to a text, in UTF-8. That may be a part of one character."""

    def __init__(self, backend: Tokenizer) -> None:
        self._backend = backend
        # Decoded alone, a token may lose its first space.
        self._before = backend.encode("a", add_special_tokens=False).ids
        self._skipped = len(backend.decode(self._before, skip_special_tokens=False))

    def __missing__(self, token: int) -> bytes:
        text = self._backend.decode([*self._before, token], skip_special_tokens=False)[self._skipped :]
        spelling = self._backend.id_to_token(token) or ""
        byte = BYTE_TOKEN.fullmatch(spelling)
        if "\ufffd" not in text or "\ufffd" in spelling:
            self[token] = text.encode()
        elif byte:
            self[token] = bytes.fromhex(byte[1])
        else:
            self[token] = bytes(BYTE_OF_LETTER[letter] for letter in spelling)
        return self[token]


@dataclass(frozen=True)
class StopStrings:
    """A sample ends with the token that completes one of `texts`, as with transformers' `stop_strings`."""

    texts: tuple[str, ...]
    token_bytes: TokenBytes = field(compare=False, repr=False)

    def end(self, ids: ArrayLike, checked: int = 0) -> int | None:
        """How many of the tokens drawn so far belong to the sample, or None if it goes on.

        The first `checked` tokens are known not to end it, so the cost follows only the number of the others.
        """
        wanted = [text.encode() for text in self.texts]
        first = max(checked - max(map(len, wanted)), 0)
        pieces = [self.token_bytes[token] for token in np.asarray(ids)[first:].tolist()]
        size = _first_end(b"".join(pieces), wanted)
        if size is None:
            return None
        ends = np.cumsum([len(piece) for piece in pieces])
        return first + int(np.searchsorted(ends, size)) + 1


def _first_end(text: bytes, wanted: Sequence[bytes]) -> int | None:
    return min((text.index(stop) + len(stop) for stop in wanted if stop in text), default=None)
