"""One new token per row, attending to a paged cache in which the samples of a prompt share its pages."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from rmkit_kernels.attention_parts import (
    load_rows,
    masked_attention,
    scores_and_factor,
    softmax_step,
    store_rows,
    tiles,
)
from rmkit_kernels.backend import Kernel, capability, dense_tokens, dot_precision, next_power_of_2, tl, triton

PAGE = 16  # tokens
MAX_SIBLINGS = 4  # rows that read their prompt's keys together


class _Slots(NamedTuple):
    """Where each row's tokens lie in the cache."""

    new: Tensor  # [rows]
    every: Tensor  # [rows, keys]
    distance: Tensor  # [rows, keys]: back from the new token, and negative beyond it


@dataclass
class DecodeRows:
    """The rows of one decoding step. Every tensor is int32, with one row per sample.

    `pages` lists the prompt's pages and then the row's own, which start on a fresh page. `written` counts the row's own
    cached tokens, so the new token has position `prompt_lengths + written`. Samples of one prompt are adjacent:
    `siblings` is their number on the first of them, and 0 on the rest.
    """

    pages: Tensor
    prompt_lengths: Tensor
    written: Tensor
    siblings: Tensor

    @cached_property
    def slots(self) -> _Slots:
        """For the reference; all layers share it."""
        prompt_length = self.prompt_lengths[:, None].long()
        new_position = prompt_length + self.written[:, None]
        # Trimming to the longest row would make the host wait for a GPU.
        width = self.pages.shape[1] * PAGE if new_position.is_cuda else int(new_position.max()) + 1
        position = torch.arange(width, device=new_position.device)
        clipped = position.minimum(new_position)
        cell = torch.where(clipped < prompt_length, clipped, clipped + -prompt_length % PAGE)
        every = self.pages.gather(1, cell // PAGE).long() * PAGE + cell % PAGE
        return _Slots(every.gather(1, new_position)[:, 0], every, new_position - position)


def decode_attention_reference(
    q: Tensor, k: Tensor, v: Tensor, cache: Tensor, rows: DecodeRows, scale: float, window: int, softcap: float
) -> Tensor:
    """Append k and v [rows, kv_heads, head_dim] to cache [2, slots, kv_heads, head_dim], and attend to it."""
    slots = rows.slots
    cache[0, slots.new] = k
    cache[1, slots.new] = v

    def gathered(half: Tensor) -> Tensor:
        return half.index_select(0, slots.every.flatten()).unflatten(0, slots.every.shape).transpose(1, 2)

    mask = slots.distance >= 0
    if window:
        mask &= slots.distance < window
    grouped = q.unflatten(1, (k.shape[1], -1))  # a group's heads stand in for the query positions
    output = masked_attention(grouped, gathered(cache[0]), gathered(cache[1]), mask[:, None, None], scale, softcap)
    return output.flatten(1, 2)


@triton.jit(do_not_specialize=["page_stride"])
def _decode_kernel(
    Q, K, V, KEYS, VALUES, OUT, PAGES, PROMPT_LENGTHS, WRITTEN, SIBLINGS, page_stride, q_stride, k_stride, v_stride,
    scale, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr, PRECISION: tl.constexpr, PAGE: tl.constexpr,
    BLOCK_D: tl.constexpr, BLOCK_Q: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """One key head, for one group of siblings. Each lane of the block is one query head of one sibling."""
    first = tl.program_id(0) // KV_HEADS
    kv_head = tl.program_id(0) % KV_HEADS
    siblings = tl.load(SIBLINGS + first)
    if siblings > 0:
        KEYS += kv_head * DIM
        VALUES += kv_head * DIM
        lane = tl.arange(0, BLOCK_Q)
        valid = lane < siblings * GROUP
        sibling = lane // GROUP
        row = first + sibling
        head = kv_head * GROUP + lane % GROUP
        prompt_length = tl.load(PROMPT_LENGTHS + first)
        written = tl.load(WRITTEN + first)  # siblings advance together
        own_start = tl.cdiv(prompt_length, PAGE) * PAGE

        writes = valid & (lane % GROUP == 0)
        new_page = tl.load(PAGES + row * page_stride + (own_start + written) // PAGE, mask=valid, other=0)
        new_slot = new_page * PAGE + written % PAGE
        new_k = load_rows(K + kv_head * DIM, row, k_stride, writes, DIM, BLOCK_D)
        new_v = load_rows(V + kv_head * DIM, row, v_stride, writes, DIM, BLOCK_D)
        store_rows(KEYS, new_k, new_slot, KV_HEADS * DIM, writes, DIM, BLOCK_D)
        store_rows(VALUES, new_v, new_slot, KV_HEADS * DIM, writes, DIM, BLOCK_D)
        tl.debug_barrier()

        q = load_rows(Q + head[:, None] * DIM, row, q_stride, valid, DIM, BLOCK_D)
        row_max = tl.full([BLOCK_Q], -1e30, tl.float32)
        row_sum = tl.zeros([BLOCK_Q], tl.float32)
        accumulator = tl.zeros([BLOCK_Q, BLOCK_D], tl.float32)
        # One run of keys: the prompt's, then each sibling's own.
        visible = prompt_length + siblings * (written + 1)
        for offset in range(0, visible, BLOCK_K):
            rank = offset + tl.arange(0, BLOCK_K)
            key_valid = rank < visible
            in_prompt = rank < prompt_length
            after_prompt = tl.maximum(rank - prompt_length, 0)
            owner = after_prompt // (written + 1)
            own_index = after_prompt % (written + 1)
            cell = tl.where(in_prompt, rank, own_start + own_index)
            page = tl.load(PAGES + (first + owner) * page_stride + cell // PAGE, mask=key_valid, other=0)
            k = load_rows(KEYS, page * PAGE + cell % PAGE, KV_HEADS * DIM, key_valid, DIM, BLOCK_D)
            v = load_rows(VALUES, page * PAGE + cell % PAGE, KV_HEADS * DIM, key_valid, DIM, BLOCK_D)
            if WINDOW > 0:
                key_position = tl.where(in_prompt, rank, prompt_length + own_index)
                key_valid &= prompt_length + written - key_position < WINDOW
            seen = key_valid[None, :] & (in_prompt[None, :] | (owner[None, :] == sibling[:, None]))
            scores, factor = scores_and_factor(tl.dot(q, tl.trans(k), input_precision=PRECISION), scale, SOFTCAP)
            scores = tl.where(seen, scores, float("-inf"))
            row_max, row_sum, accumulator = softmax_step(scores, factor, v, row_max, row_sum, accumulator, PRECISION)
        out = accumulator / tl.where(valid, row_sum, 1.0)[:, None]
        store_rows(OUT + head[:, None] * DIM, out, row, KV_HEADS * GROUP * DIM, valid, DIM, BLOCK_D)


def _decode_attention(
    q: Tensor, k: Tensor, v: Tensor, cache: Tensor, rows: DecodeRows, scale: float, window: int, softcap: float
) -> Tensor:
    q, k, v = map(dense_tokens, (q, k, v))
    count, heads, dim = q.shape
    kv_heads = k.shape[1]
    group = heads // kv_heads
    block = tiles(dim, q.element_size())
    lanes = max(next_power_of_2(group * MAX_SIBLINGS), 16)
    # A program walks its keys one block after another, so wide heads need the larger blocks that Hopper has room for.
    is_roomy = (lanes, block.dim) == (16, 256) and q.element_size() == 2 and capability(q.device) == (9, 0)
    keys, warps = (64, 8) if is_roomy else (block.keys, 4)
    out = q.new_empty(q.shape)
    _decode_kernel[(count * kv_heads,)](
        q, k, v, cache[0], cache[1], out, rows.pages, rows.prompt_lengths, rows.written, rows.siblings,
        rows.pages.stride(0), q.stride(0), k.stride(0), v.stride(0), scale,
        kv_heads, group, dim, window, softcap, dot_precision(q.dtype), PAGE, block.dim, lanes, keys,
        num_warps=warps, num_stages=2,
    )  # fmt: skip
    return out


decode_attention = Kernel(_decode_attention, decode_attention_reference, tensor_cores=True)
