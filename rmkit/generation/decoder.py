"""The device's side of decoding: prefill each prompt once, then advance all live rows together.

The device takes several steps (a stride) on its own, by replaying a CUDA graph. Between strides, the `Schedule` on the
host retires finished rows and admits waiting ones.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rmkit.console import log
from rmkit.data.tree import Ids, cut
from rmkit.engine.base import upload
from rmkit.engine.row import Attend, Recurrence, Row
from rmkit.engine.tree_engine import TreeEngine
from rmkit.generation.cache import RECURRENT, Counts, Pages, Pool
from rmkit.generation.graphs import StepGraphs
from rmkit.generation.samples import Sampling
from rmkit_kernels.decode_attention import PAGE, DecodeRows, decode_attention
from rmkit_kernels.logprobs import Head
from rmkit_kernels.sampling import cutoff, sample
from rmkit_kernels.tree_attention import tree_attention
from rmkit_kernels.tree_layout import TreeLayout, TreeShape

GRAPHED_ROWS = 1024
EAGER_ROWS = 64
ROW_BUCKET = 64
PAGE_BUCKET = 16
GRAPHED_STRIDES = (8, 32)  # the shortest and the longest
TOKENS_PER_WASTED_STEP = 16  # a row goes on to the end of its stride, so strides grow only as the rows do


class Drawn(NamedTuple):
    """Sampled tokens and their log-probs, on the host."""

    tokens: Ids
    logps: NDArray[np.float32]


class Prefix(NamedTuple):
    """What some rows go on from: a prompt, and for a row that was evicted the tokens that it had drawn."""

    prompt: Ids
    drawn: Ids
    prompt_is_cached: bool
    pages: Mapping[int, Pages]  # [rows, pages], by the window of each pool
    keys: NDArray[np.int32]  # [rows, 2]

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.drawn)


class LiveRows(NamedTuple):
    """The rows that a stride starts from, on the host. `DecodeRows` explains the first four fields."""

    pages: Mapping[int, Pages]  # by the window of each pool
    prompt_lengths: Counts
    written: Counts
    ranks: Counts
    keys: NDArray[np.int32]
    tokens: Ids  # each row's latest token, which is not yet in the cache


class _Buffers:
    """`LiveRows` on the device, at addresses that the graphs know."""

    def __init__(self, rows: int, widths: Mapping[int, int], device: torch.device) -> None:
        zeros = partial(torch.zeros, dtype=torch.int32, device=device)
        self.pages = {window: zeros(rows, width) for window, width in widths.items()}
        self.prompt_lengths = zeros(rows)
        self.written = zeros(rows)
        self.ranks = zeros(rows)
        self.keys = zeros(rows, 2)
        self.tokens = zeros(rows, dtype=torch.int64)
        self.logps = zeros(rows, dtype=torch.float32)

    def holds(self, live: LiveRows) -> bool:
        if len(live.tokens) > len(self.tokens):
            return False
        return all(pages.shape[1] <= self.pages[window].shape[1] for window, pages in live.pages.items())

    def load(self, live: LiveRows, rows: int, batch_size: int) -> None:
        """Copy the first `rows` in. The rest of the batch becomes padding: lone rows with no prompt, on page 0."""
        pairs = [(self.pages[window], pages) for window, pages in live.pages.items()]
        pairs += [(getattr(self, name), getattr(live, name)) for name in live._fields if name != "pages"]
        for buffer, values in pairs:
            padded = np.zeros((batch_size, *buffer.shape[1:]), np.int32)
            padded[tuple(map(slice, values[:rows].shape))] = values[:rows]
            buffer[:batch_size].copy_(upload(padded, buffer.device))


def _round_up(count: int, multiple: int) -> int:
    return count + -count % multiple


def _graphed_batch_size(rows: int) -> int:
    """Batches come in few sizes, since each needs a graph: 8, 16, 32, then multiples of 64."""
    if rows >= ROW_BUCKET:
        return _round_up(rows, ROW_BUCKET)
    return max(1 << (rows - 1).bit_length(), 8)


def _pools_of(engine: TreeEngine) -> dict[int, Pool]:
    """By window. One token goes through the model, since only its layers know the shapes of their keys."""
    device = engine.hardware.device
    pages: dict[int, dict[int, Sequence[Tensor]]] = defaultdict(dict)

    def attend(layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int, softcap: float) -> Tensor:
        _, heads, dim = k.shape
        pages[window][layer] = [k.new_empty(2, heads, PAGE, dim, device="meta")]
        return torch.zeros_like(q)

    layout = TreeLayout.of([TreeShape(1, [])], device)
    with engine.forward("generate"):
        engine.run(Row(torch.zeros(1, dtype=torch.int64, device=device), layout.positions, attend, layout=layout))
    if engine.recurrent_memory():
        pages[RECURRENT] = engine.recurrent_memory()
    return {window: Pool(window, page, device) for window, page in pages.items()}


class Decoder:
    """The cache, the step and its graphs. Use it inside the engine's `generate` forward."""

    def __init__(self, engine: TreeEngine) -> None:
        self.pools = _pools_of(engine)
        self._on_gpu = engine.hardware.is_gpu
        self.max_rows = GRAPHED_ROWS if self._on_gpu else EAGER_ROWS
        self.row_steps = 0  # the work done: rows computed, summed over steps

        self._engine = engine
        self._device = engine.hardware.device
        head = engine.head
        self._head: Head = replace(head, weight=head.weight.detach().to(engine.hardware.dtype))
        self._buffers = _Buffers(0, {}, self._device)
        self._graphs = StepGraphs() if self._on_gpu and engine.settings.sharded_over is None else None
        self._graphed_sizes: list[int] = []

    @property
    def graphed(self) -> bool:
        """Whether steps are replayed from CUDA graphs."""
        return self._graphs is not None

    @property
    def cache_bytes(self) -> int:
        """The memory that the cache has taken."""
        return sum(pool.size * pool.page_bytes for pool in self.pools.values())

    def stride(self, shortest: int) -> int:
        """How many steps to take at once, where the shortest live row has drawn this many tokens."""
        if not self._on_gpu:
            return 1
        least, most = GRAPHED_STRIDES
        return min(max(shortest // TOKENS_PER_WASTED_STEP, least), most)

    def begin(self, merged: bool) -> None:
        """Bring the weights up to date, at the addresses that the graphs know. See `TreeEngine.prepare_decoding`."""
        self._engine.prepare_decoding(merged)
        weight = self._engine.head.weight
        if self._head.weight.data_ptr() != weight.data_ptr():
            self._head.weight.copy_(weight)

    def release(self) -> None:
        """Give up the cache, the copy of the weights, and the graphs that point to them."""
        self._forget_graphs()
        self._engine.release_decoding()
        for pool in self.pools.values():
            pool.release()

    def _forget_graphs(self) -> None:
        if self._graphs is not None:
            self._graphs.clear()

    # Prefill

    def prefill(self, prefixes: Sequence[Prefix], sampling: Sampling) -> Drawn:
        """Fill the prefixes' pages, and draw the next token of each of their rows."""
        tokens = []
        logps = []
        for indices in cut([prefix.length for prefix in prefixes], self._engine.budget(training=False)):
            batch = [prefixes[index] for index in indices]
            trees = np.repeat(np.arange(len(batch)), [len(prefix.keys) for prefix in batch])  # by row
            keys = upload(np.concatenate([prefix.keys for prefix in batch]), self._device)
            positions = upload(np.array([len(prefix.drawn) for prefix in batch], np.int32)[trees], self._device)
            tree_of_row = upload(trees, self._device)
            hidden = self._engine.run(self._prefill_row(batch, tree_of_row))
            batch_tokens, batch_logps = self._draw(hidden[tree_of_row], keys, positions, sampling)
            tokens.append(batch_tokens)
            logps.append(batch_logps)
        return Drawn(torch.cat(tokens).cpu().numpy(), torch.cat(logps).cpu().numpy())

    def _prefill_row(self, prefixes: Sequence[Prefix], tree_of_row: Tensor) -> Row:
        ids = np.concatenate([part for prefix in prefixes for part in (prefix.prompt, prefix.drawn)])
        self._engine.check_ids(ids)
        layout = TreeLayout.of([TreeShape(prefix.length, []) for prefix in prefixes], self._device)
        recurrence = None
        if RECURRENT in self.pools:
            slots = np.concatenate([prefix.pages[RECURRENT][:, 0] for prefix in prefixes])
            recurrence = Recurrence(self.pools[RECURRENT].layers, upload(slots, self._device), tree_of_row)
        attend = self._caching_attention(prefixes, layout)
        last_tokens = upload(np.cumsum(layout.sizes) - 1, self._device)
        device_ids = upload(ids, self._device).long()
        return Row(device_ids, layout.positions, attend, last_tokens, layout, decoding=True, recurrence=recurrence)

    def _caching_attention(self, prefixes: Sequence[Prefix], layout: TreeLayout) -> Attend:
        attention_pools = [pool for pool in self.pools.values() if pool.window != RECURRENT]
        writes = {pool.window: upload(_cache_writes(pool, prefixes), self._device) for pool in attention_pools}

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int, softcap: float) -> Tensor:
            (cache,) = self.pools[window].layers[layer]
            tokens, pages, cells = writes[window]
            cache[pages, :, :, cells] = torch.stack([k, v], 1)[tokens]
            return tree_attention(q, k, v, layout, scale, window, softcap)

        return attend

    # Steps

    def advance(self, live: LiveRows, steps: int, sampling: Sampling) -> Drawn:
        """Take `steps` steps from these rows, with no wait between them. The result is [rows, steps]."""
        rows = len(live.tokens)
        if not self._buffers.holds(live):
            widths = {window: _round_up(pages.shape[1], PAGE_BUCKET) for window, pages in live.pages.items()}
            if RECURRENT in widths:
                widths[RECURRENT] = 1
            self._buffers = _Buffers(_round_up(max(rows, self.max_rows), ROW_BUCKET), widths, self._device)
            self._forget_graphs()
        batch_size = _graphed_batch_size(rows) if self.graphed else rows
        graph = (batch_size, sampling.temperature, sampling.top_k, sampling.top_p)
        self._capture(graph, live, sampling)

        buffers = self._buffers
        buffers.load(live, rows, batch_size)
        tokens = buffers.tokens.new_empty(steps, rows)
        logps = buffers.logps.new_empty(steps, rows)
        for step in range(steps):
            if self._graphs is None:
                self._step(batch_size, sampling)
            else:
                self._graphs.replay(graph)
            tokens[step] = buffers.tokens[:rows]
            logps[step] = buffers.logps[:rows]
        self.row_steps += batch_size * steps
        return Drawn(tokens.cpu().numpy().T, logps.cpu().numpy().T)

    def _capture(self, graph: tuple[int, float, int, float], live: LiveRows, sampling: Sampling) -> None:
        """Make sure of this step's graph, or give up graphs if the model cannot be captured."""
        if self._graphs is None:
            return
        sizes = [pool.size for pool in self.pools.values()]
        if sizes != self._graphed_sizes:  # growing has moved the cache
            self._graphs.clear()
            self._graphed_sizes = sizes
        if graph in self._graphs:
            return
        batch_size = graph[0]
        self._buffers.load(live, 0, batch_size)  # capturing may run the step, so it gets only padding rows
        if not self._graphs.capture(graph, lambda: self._step(batch_size, sampling)):
            self._graphs = None
            log.info("This model's forward waits for the GPU, so it decodes without CUDA graphs.")

    def _step(self, batch_size: int, sampling: Sampling) -> None:
        """Feed each row its latest token, and replace that by the next one."""
        buffers = self._buffers
        batch = slice(batch_size)
        prompt_lengths = buffers.prompt_lengths[batch]
        written = buffers.written[batch]
        rows = {
            window: DecodeRows(pages[batch], prompt_lengths, written, buffers.ranks[batch])
            for window, pages in buffers.pages.items()
        }
        recurrence = None
        if RECURRENT in self.pools:
            recurrence = Recurrence(self.pools[RECURRENT].layers, buffers.pages[RECURRENT][batch, 0])

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int, softcap: float) -> Tensor:
            (cache,) = self.pools[window].layers[layer]
            return decode_attention(q, k, v, cache, rows[window], scale, window, softcap)

        row = Row(buffers.tokens[batch], prompt_lengths + written, attend, decoding=True, recurrence=recurrence)
        hidden = self._engine.run(row)
        written += 1
        buffers.tokens[batch], buffers.logps[batch] = self._draw(hidden, buffers.keys[batch], written, sampling)

    def _draw(self, hidden: Tensor, keys: Tensor, positions: Tensor, sampling: Sampling) -> tuple[Tensor, Tensor]:
        logits = self._head.logits(hidden.to(self._engine.hardware.dtype))
        floor = cutoff(logits, sampling.temperature, sampling.top_k, sampling.top_p)
        return sample(logits, keys, positions, sampling.temperature, floor)


def _cache_writes(pool: Pool, prefixes: Sequence[Prefix]) -> NDArray[np.int64]:
    """[3, writes]: the tokens of a prefill that this pool keeps, their pages, and their cells in those."""
    tokens = []
    cells = []
    start = 0
    for prefix in prefixes:
        pages = prefix.pages[pool.window][0]
        own_pages = pages[int(pool.prompt_pages(np.array(len(prefix.prompt)))) :]
        parts = [(start + len(prefix.prompt), len(prefix.drawn), own_pages)]
        if not prefix.prompt_is_cached:
            parts.append((start, len(prefix.prompt), pages))
        for first, length, part_pages in parts:
            kept, kept_cells = pool.kept_cells(length, part_pages)
            tokens.append(first + kept)
            cells.append(kept_cells)
        start += prefix.length
    return np.stack([np.concatenate(tokens), *np.divmod(np.concatenate(cells), PAGE)])
