"""Log-probabilities of given tokens under an LM head, a chunk of rows at a time, so the full logits never exist.

"Raw" logits are the head's linear output, before its scale and soft cap.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from rmkit_kernels.backend import Kernel, ceil_div, tl, triton
from rmkit_kernels.linear import decoding_linear

BLOCK = 4096
GPU_CHUNK = 2**28  # logits held at once
CPU_CHUNK = 2**24
FP16_HEADROOM = 1024.0  # lifts the many tiny probabilities of a large vocabulary out of fp16's subnormals


@dataclass(frozen=True)
class Head:
    """logits = softcap * tanh(scale * (hidden @ weight.T + bias) / softcap); a softcap of 0 means none."""

    weight: Tensor
    bias: Tensor | None = None
    scale: float = 1.0
    softcap: float = 0.0

    def at_temperature(self, temperature: float) -> Head:
        """The head whose logits are this one's, divided by `temperature`."""
        return replace(self, scale=self.scale / temperature, softcap=self.softcap / temperature)

    def scale_and_cap(self, raw: Tensor) -> Tensor:
        """Raw logits to logits."""
        scaled = raw if self.scale == 1 else raw * self.scale
        if not self.softcap:
            return scaled
        return torch.tanh(scaled / self.softcap) * self.softcap

    def logits(self, hidden: Tensor) -> Tensor:
        """[rows, width] to [rows, vocabulary], in the precision of `hidden`."""
        bias = None if self.bias is None else self.bias.to(hidden.dtype)
        return self.scale_and_cap(decoding_linear(hidden, self.weight.to(hidden.dtype), bias))


def token_logprobs_reference(hidden: Tensor, head: Head, targets: Tensor) -> Tensor:
    """fp32 log p(targets [rows]) given hidden [rows, width], from the full logits."""
    return -F.cross_entropy(head.logits(hidden).float(), targets, reduction="none")


@triton.jit
def soft_cap(x, SOFTCAP: tl.constexpr):
    if SOFTCAP > 0:
        x = SOFTCAP * (2 * tl.sigmoid(2 * x / SOFTCAP) - 1)  # SOFTCAP * tanh(x / SOFTCAP)
    return x


@triton.jit
def _logprob_kernel(
    RAW, TARGETS, LOGPS, LSE, ENTROPIES,
    VOCAB: tl.constexpr, SCALE: tl.constexpr, SOFTCAP: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    RAW += row * VOCAB
    row_max = -1e30
    row_sum = 0.0
    weighted_sum = 0.0  # of the logits, by their terms in `row_sum`
    for start in range(0, VOCAB, BLOCK):
        column = start + tl.arange(0, BLOCK)
        logits = soft_cap(tl.load(RAW + column, mask=column < VOCAB, other=0.0).to(tl.float32) * SCALE, SOFTCAP)
        logits = tl.where(column < VOCAB, logits, -1e30)
        new_max = tl.maximum(row_max, tl.max(logits))
        terms = tl.exp(logits - new_max)
        row_sum = row_sum * tl.exp(row_max - new_max) + tl.sum(terms)
        if ENTROPIES is not None:
            weighted_sum = weighted_sum * tl.exp(row_max - new_max) + tl.sum(terms * logits)
        row_max = new_max
    lse = row_max + tl.log(row_sum)
    target_logit = soft_cap(tl.load(RAW + tl.load(TARGETS + row)).to(tl.float32) * SCALE, SOFTCAP)
    tl.store(LSE + row, lse)
    tl.store(LOGPS + row, target_logit - lse)
    if ENTROPIES is not None:
        tl.store(ENTROPIES + row, lse - weighted_sum / row_sum)


@triton.jit
def _grad_kernel(
    RAW, TARGETS, LSE, GRAD_LOGPS, VOCAB: tl.constexpr, SCALE: tl.constexpr, SOFTCAP: tl.constexpr, BLOCK: tl.constexpr
):
    program = tl.program_id(0).to(tl.int64)
    row = program // tl.cdiv(VOCAB, BLOCK)
    column = program % tl.cdiv(VOCAB, BLOCK) * BLOCK + tl.arange(0, BLOCK)
    cells = RAW + row * VOCAB + column
    logits = soft_cap(tl.load(cells, mask=column < VOCAB, other=0.0).to(tl.float32) * SCALE, SOFTCAP)
    grad = tl.where(column == tl.load(TARGETS + row), 1.0, 0.0) - tl.exp(logits - tl.load(LSE + row))
    if SOFTCAP > 0:
        grad *= 1 - (logits / SOFTCAP) * (logits / SOFTCAP)
    tl.store(cells, grad * (SCALE * tl.load(GRAD_LOGPS + row)), mask=column < VOCAB)


def _target_logprobs(raw: Tensor, head: Head, targets: Tensor, entropies: Tensor | None) -> tuple[Tensor, Tensor]:
    logps = raw.new_empty(len(raw), dtype=torch.float32)
    lse = torch.empty_like(logps)
    _logprob_kernel[(len(raw),)](raw, targets, logps, lse, entropies, raw.shape[1], head.scale, head.softcap, BLOCK)
    return logps, lse


def _target_logprobs_reference(
    raw: Tensor, head: Head, targets: Tensor, entropies: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Each row's log-prob of its target, and its log-sum-exp. `entropies` [rows] is filled in."""
    logits = head.scale_and_cap(raw.float())
    lse = logits.logsumexp(1)
    if entropies is not None:
        entropies.copy_(lse - logits.softmax(1).mul_(logits).sum(1))
    return logits.gather(1, targets[:, None])[:, 0] - lse, lse


def _grad_raw_logits(raw: Tensor, head: Head, targets: Tensor, lse: Tensor, grad_logps: Tensor) -> Tensor:
    rows, vocab = raw.shape
    _grad_kernel[(rows * ceil_div(vocab, BLOCK),)](
        raw, targets, lse, grad_logps, vocab, head.scale, head.softcap, BLOCK
    )
    return raw


def _grad_raw_logits_reference(raw: Tensor, head: Head, targets: Tensor, lse: Tensor, grad_logps: Tensor) -> Tensor:
    """The gradient of the raw logits, which it is free to overwrite."""
    logits = head.scale_and_cap(raw.float())
    through_cap = 1 - (logits / head.softcap).square() if head.softcap else None
    grad = logits.sub_(lse[:, None]).exp_()
    grad[torch.arange(len(raw), device=raw.device), targets] -= 1
    grad *= grad_logps[:, None] * -head.scale
    if through_cap is not None:
        grad *= through_cap
    return grad.to(raw.dtype)


target_logprobs = Kernel(_target_logprobs, _target_logprobs_reference)
grad_raw_logits = Kernel(_grad_raw_logits, _grad_raw_logits_reference)


def _chunks(hidden: Tensor, vocab: int) -> Iterator[slice]:
    logits = GPU_CHUNK if hidden.is_cuda else CPU_CHUNK
    rows = max(logits // vocab // 16 * 16, 16)
    return (slice(start, start + rows) for start in range(0, len(hidden), rows))


class _TokenLogprobs(torch.autograd.Function):
    # Each row yields one number, so under a frozen head its gradient is a fixed direction times a scalar. That
    # direction is taken while the logits are at hand, and backward never computes them again.

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        head: Head,
        targets: Tensor,
        grad_enabled: bool,
        entropies: Tensor | None,
    ) -> Tensor:
        ctx.trains_head = any(ctx.needs_input_grad[1:3])
        weight = weight.to(hidden.dtype)
        if bias is not None:
            bias = bias.to(hidden.dtype)
        direction = None
        if grad_enabled and ctx.needs_input_grad[0] and not ctx.trains_head:
            direction = torch.empty_like(hidden)

        logps = hidden.new_empty(len(hidden), dtype=torch.float32)
        lse = torch.empty_like(logps)
        for rows in _chunks(hidden, len(weight)):
            raw = F.linear(hidden[rows], weight, bias)
            own_entropies = None if entropies is None else entropies[rows]
            logps[rows], lse[rows] = target_logprobs(raw, head, targets[rows], own_entropies)
            if direction is not None:
                headroom = torch.full_like(lse[rows], FP16_HEADROOM)
                torch.mm(grad_raw_logits(raw, head, targets[rows], lse[rows], headroom), weight, out=direction[rows])

        if ctx.trains_head:
            ctx.head = head  # a frozen one may be a gathered copy, which should not outlive this call
            ctx.save_for_backward(hidden, weight, bias, targets, lse)
        else:
            ctx.save_for_backward(direction)
        return logps

    @staticmethod
    def backward(ctx: Any, grad_logps: Tensor) -> tuple[Tensor | None, ...]:
        if not ctx.trains_head:
            (direction,) = ctx.saved_tensors
            grad_hidden = direction * (grad_logps / FP16_HEADROOM)[:, None]
            return grad_hidden.to(direction.dtype), None, None, None, None, None, None

        hidden, weight, bias, targets, lse = ctx.saved_tensors
        grad_logps = grad_logps.contiguous()
        grad_hidden = torch.empty_like(hidden)
        grad_weight = torch.zeros_like(weight, dtype=torch.float32)
        grad_bias = None if bias is None else torch.zeros_like(bias, dtype=torch.float32)
        for rows in _chunks(hidden, len(weight)):
            raw = F.linear(hidden[rows], weight, bias)
            grad_raw = grad_raw_logits(raw, ctx.head, targets[rows], lse[rows], grad_logps[rows])
            torch.mm(grad_raw, weight, out=grad_hidden[rows])
            grad_weight += grad_raw.T @ hidden[rows]
            if grad_bias is not None:
                grad_bias += grad_raw.sum(0, dtype=torch.float32)
        return grad_hidden, grad_weight, grad_bias, None, None, None, None


def token_logprobs(hidden: Tensor, head: Head, targets: Tensor, entropies: Tensor | None = None) -> Tensor:
    """The same as `token_logprobs_reference`, in bounded memory. `entropies`, fp32 [rows], is filled in."""
    with torch.autocast(hidden.device.type, enabled=False):
        return _TokenLogprobs.apply(
            hidden.contiguous(), head.weight, head.bias, head, targets, torch.is_grad_enabled(), entropies
        )
