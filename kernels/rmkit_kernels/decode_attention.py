"""One new token a row, attending to a paged cache in which the samples of a prompt share its pages."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from rmkit_kernels.backend import Kernel, dot_precision, tl, triton
from rmkit_kernels.rope import dense_heads
from rmkit_kernels.tree_attention import in_bits, load_rows, masked_attention, softmax_step, store_rows, tiles

PAGE = 16  # tokens
MAX_SIBLINGS = 4  # rows that read their prompt's keys together


@dataclass
class DecodeRows:
    """The rows of one decoding step; every tensor is int32 and has a row a sample.

    `pages` lists the prompt's pages and then the row's own, which start on a fresh page. `written` counts the row's own
    cached tokens, so the new token has position `prompt + written`. Samples of one prompt are adjacent: `siblings` is
    their number on the first of them, and 0 on the rest.
    """

    pages: Tensor
    prompt: Tensor
    written: Tensor
    siblings: Tensor

    @cached_property
    def gathered(self) -> tuple[Tensor, Tensor, Tensor]:
        """For the reference: the new token's slot [rows], all slots [rows, keys] and their distance back from it."""
        prompt, here = self.prompt[:, None].long(), (self.prompt + self.written)[:, None].long()
        # Trimming to the longest row would stall a GPU.
        width = self.pages.shape[1] * PAGE if here.is_cuda else int(here.max()) + 1
        position = torch.arange(width, device=here.device)
        clipped = position.minimum(here)
        cell = torch.where(clipped < prompt, clipped, clipped + -prompt % PAGE)
        slots = self.pages.gather(1, cell // PAGE).long() * PAGE + cell % PAGE
        return slots.gather(1, here)[:, 0], slots, here - position


def decode_attention_reference(
    q: Tensor, k: Tensor, v: Tensor, cache: Tensor, rows: DecodeRows, scale: float, window: int, softcap: float
) -> Tensor:
    """Append k and v [rows, kv_heads, head_dim] to cache [2, slots, kv_heads, head_dim], and attend to it."""
    new, slots, distance = rows.gathered
    cache[0, new], cache[1, new] = k, v
    keys, values = (half.index_select(0, slots.flatten()).unflatten(0, slots.shape).transpose(1, 2) for half in cache)
    mask = (distance >= 0) & (distance < window) if window else distance >= 0
    grouped = q.unflatten(1, (k.shape[1], -1))  # a group's heads stand in for the query positions
    return masked_attention(grouped, keys, values, mask[:, None, None], scale, softcap).flatten(1, 2)


@triton.jit(do_not_specialize=["page_stride"])
def _decode(
    Q, K, V, KEYS, VALUES, OUT, PAGES, PROMPT, WRITTEN, SIBLINGS, page_stride, q_stride, k_stride, v_stride, scale,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, WINDOW: tl.constexpr, CAP: tl.constexpr,
    PRECISION: tl.constexpr, PAGE: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_Q: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    first, kv_head = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS
    siblings = tl.load(SIBLINGS + first)
    if siblings > 0:
        KEYS += kv_head * DIM
        VALUES += kv_head * DIM
        lane = tl.arange(0, BLOCK_Q)
        sibling, head, valid = lane // GROUP, kv_head * GROUP + lane % GROUP, lane < siblings * GROUP
        row = first + sibling
        prompt, written = tl.load(PROMPT + first), tl.load(WRITTEN + first)  # siblings advance together
        own = tl.cdiv(prompt, PAGE) * PAGE

        writes = valid & (lane % GROUP == 0)
        new = tl.load(PAGES + row * page_stride + (own + written) // PAGE, mask=valid, other=0) * PAGE + written % PAGE
        k_new = load_rows(K + kv_head * DIM, row, k_stride, writes, DIM, BLOCK_D)
        v_new = load_rows(V + kv_head * DIM, row, v_stride, writes, DIM, BLOCK_D)
        store_rows(KEYS, k_new, new, KV_HEADS * DIM, writes, DIM, BLOCK_D)
        store_rows(VALUES, v_new, new, KV_HEADS * DIM, writes, DIM, BLOCK_D)
        tl.debug_barrier()

        q = load_rows(Q + head[:, None] * DIM, row, q_stride, valid, DIM, BLOCK_D)
        peak, mass = tl.full([BLOCK_Q], -1e30, tl.float32), tl.zeros([BLOCK_Q], tl.float32)
        total = tl.zeros([BLOCK_Q, BLOCK_D], tl.float32)
        # One run of keys: the prompt's, then each sibling's own.
        visible = prompt + siblings * (written + 1)
        for offset in range(0, visible, BLOCK_K):
            rank = offset + tl.arange(0, BLOCK_K)
            shared, key_valid = rank < prompt, rank < visible
            beyond = tl.maximum(rank - prompt, 0)
            owner, index = beyond // (written + 1), beyond % (written + 1)
            cell = tl.where(shared, rank, own + index)
            page = tl.load(PAGES + (first + owner) * page_stride + cell // PAGE, mask=key_valid, other=0)
            k = load_rows(KEYS, page * PAGE + cell % PAGE, KV_HEADS * DIM, key_valid, DIM, BLOCK_D)
            v = load_rows(VALUES, page * PAGE + cell % PAGE, KV_HEADS * DIM, key_valid, DIM, BLOCK_D)
            if WINDOW > 0:
                key_valid &= prompt + written - tl.where(shared, rank, prompt + index) < WINDOW
            seen = key_valid[None, :] & (shared[None, :] | (owner[None, :] == sibling[:, None]))
            scores = in_bits(tl.dot(q, tl.trans(k), input_precision=PRECISION), scale, CAP)
            peak, mass, total = softmax_step(tl.where(seen, scores, float("-inf")), v, peak, mass, total, PRECISION)
        out = total / tl.where(valid, mass, 1.0)[:, None]
        store_rows(OUT + head[:, None] * DIM, out, row, KV_HEADS * GROUP * DIM, valid, DIM, BLOCK_D)


def _decode_attention(
    q: Tensor, k: Tensor, v: Tensor, cache: Tensor, rows: DecodeRows, scale: float, window: int, softcap: float
) -> Tensor:
    q, k, v = dense_heads(q), dense_heads(k), dense_heads(v)
    (count, heads, dim), kv_heads = q.shape, k.shape[1]
    group, out = heads // kv_heads, q.new_empty(q.shape)
    block_d, _, block_k = tiles(dim, q.element_size())
    block_q = max(1 << (group * MAX_SIBLINGS - 1).bit_length(), 16)
    _decode[(count * kv_heads,)](
        q, k, v, cache[0], cache[1], out, rows.pages, rows.prompt, rows.written, rows.siblings,
        rows.pages.stride(0), q.stride(0), k.stride(0), v.stride(0), scale,
        kv_heads, group, dim, window, softcap, dot_precision(q.dtype), PAGE, block_d, block_q, block_k, num_stages=2,
    )  # fmt: skip
    return out


decode_attention = Kernel(_decode_attention, decode_attention_reference, tensor_cores=True)
