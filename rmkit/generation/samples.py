"""What is asked of a generator, and what it returns."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from rmkit.data.tree import Ids
from rmkit.generation.stop_strings import StopStrings


@dataclass(frozen=True)
class Sampling:
    """How to sample. Temperature 0 is greedy; `top_k` 0 and `top_p` 1 keep every token."""

    max_new_tokens: int
    stops: tuple[int, ...]
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    stop_strings: StopStrings | None = None  # a generator may draw past one, since `cut` ends the sample there

    def end(self, ids: ArrayLike) -> int | None:
        """The number of tokens up to and including the first that ends the sample, or None if none does."""
        ends = (np.flatnonzero(np.isin(ids, self.stops))[:1] + 1).tolist()
        by_text = self.stop_strings.end(ids) if self.stop_strings else None
        return min([*ends, by_text] if by_text else ends, default=None)

    def cut(self, sample: Sample) -> Sample:
        """The sample without what was drawn after a stop string."""
        end = self.stop_strings.end(sample.ids) if self.stop_strings else None
        return sample if end is None else Sample(sample.ids[:end], sample.logps[:end], True)


@dataclass
class Sample:
    """A finished one ends with a stop token, or with the token that completes a stop string.

    `logps` are the sampler's own, at temperature 1.
    """

    ids: Ids
    logps: NDArray[np.float32]
    finished: bool

    @classmethod
    def rows(cls, ids: ArrayLike, logps: ArrayLike, lengths: ArrayLike, stops: Sequence[int]) -> list[Sample]:
        """From [rows, steps], of which each row drew `lengths`. A row ends at its first stop token."""
        all_ids = np.array(ids, np.int32)
        all_logps = np.array(logps, np.float32)
        drawn = np.arange(all_ids.shape[1]) < np.reshape(lengths, (-1, 1))
        is_stop = np.isin(all_ids, stops) & drawn
        finished = np.asarray(is_stop.any(1))
        ends = np.where(finished, is_stop.argmax(1) + 1, lengths).tolist()
        return [cls(all_ids[row, :end], all_logps[row, :end], bool(finished[row])) for row, end in enumerate(ends)]
