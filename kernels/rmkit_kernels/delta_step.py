"""One new token per row through a Gated DeltaNet layer: its convolution, the delta rule and its gated norm."""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from rmkit_kernels.backend import (
    Kernel,
    await_inputs,
    ceil_div,
    dense_tokens,
    early_launch,
    next_power_of_2,
    tl,
    triton,
)
from rmkit_kernels.delta_rule import L2_NORM_EPS
from rmkit_kernels.rms_norm import add_rms_norm_reference

COLUMNS = 32  # of a state at a time, so that several programs fit on a multiprocessor


class DeltaNet(NamedTuple):
    """A layer's weights, other than its projections."""

    convolution: Tensor  # [channels, taps], whose last tap is on the token itself
    log_rate: Tensor  # [value heads]: a head's state decays by exp(-exp(log_rate) * softplus(logit + decay_bias))
    decay_bias: Tensor
    norm: Tensor  # [value_dim]
    eps: float


class DeltaMemory(NamedTuple):
    """What a layer remembers, with one slot for each live row."""

    inputs: Tensor  # [slots, taps, channels]: a ring of the convolution's last inputs, each at its position % taps
    states: Tensor  # fp32 [slots, value heads, key_dim, value_dim]


def last_inputs(x: Tensor, lengths: Tensor, taps: int) -> Tensor:
    """`DeltaMemory.inputs` for sequences that lie end to end in x [tokens, channels]."""
    last_position = lengths[:, None] - 1
    back = (last_position - torch.arange(taps, device=x.device)) % taps
    tokens = lengths.cumsum(0)[:, None] - 1 - back
    return torch.where((back <= last_position)[..., None], x[tokens.clamp_min(0)], 0)


def delta_step_reference(x: Tensor, net: DeltaNet, memory: DeltaMemory, slots: Tensor, positions: Tensor) -> Tensor:
    """Advance each row's slot of the memory, and give the layer's output [rows, value heads * value_dim].

    `x` holds the projections: queries, keys and values, the output's gate, and each head's write and decay logits.
    """
    _, taps, channels = memory.inputs.shape
    _, heads, key_dim, value_dim = memory.states.shape
    qkv, gate, write_logits, decay_logits = x.split([channels, heads * value_dim, heads, heads], 1)
    slots = slots.long()
    memory.inputs[slots, positions.long() % taps] = qkv
    oldest_first = (positions[:, None] + 1 + torch.arange(taps, device=x.device)) % taps
    inputs = memory.inputs[slots[:, None], oldest_first].float()
    qkv = F.silu((inputs * net.convolution.T.float()).sum(1)).to(x.dtype).float()

    key_width = (channels - heads * value_dim) // 2
    q, k, v = qkv.split([key_width, key_width, heads * value_dim], 1)
    q, k = (part.unflatten(1, (-1, key_dim)).repeat_interleave(heads * key_dim // key_width, 1) for part in (q, k))
    q, k = (part * torch.rsqrt(part.square().sum(2, keepdim=True) + L2_NORM_EPS) for part in (q, k))
    log_decay = -net.log_rate.float().exp() * F.softplus(decay_logits.float() + net.decay_bias)

    states = memory.states[slots].mul_(log_decay.exp()[..., None, None])
    error = v.unflatten(1, (heads, 1, value_dim)) - k[:, :, None] @ states
    states.addcmul_(k[..., None], error * write_logits.float().sigmoid()[..., None, None])
    memory.states[slots] = states
    output = (q[:, :, None] @ states)[:, :, 0] * key_dim**-0.5
    _, normed = add_rms_norm_reference(output, None, net.norm, net.eps)
    return (normed.flatten(1) * F.silu(gate.float())).to(x.dtype)


@triton.jit
def _convolved(X, WEIGHT, INPUTS, position, channel, inside, CHANNELS: tl.constexpr, TAPS: tl.constexpr):
    """The convolution and SiLU of some channels, and their new input."""
    x = tl.load(X + channel, mask=inside, other=0.0)
    total = tl.zeros(channel.shape, tl.float32)
    for tap in tl.static_range(TAPS):
        earlier = x
        if tap < TAPS - 1:
            earlier = tl.load(INPUTS + (position + 1 + tap) % TAPS * CHANNELS + channel, mask=inside, other=0.0)
        weight = tl.load(WEIGHT + channel * TAPS + tap, mask=inside, other=0.0)
        total += earlier.to(tl.float32) * weight.to(tl.float32)
    return (total * tl.sigmoid(total)).to(x.dtype).to(tl.float32), x


@triton.jit
def _step_kernel(
    X, WEIGHT, LOG_RATE, DECAY_BIAS, NORM, INPUTS, STATES, SLOTS, POSITIONS, OUT, x_stride, eps, l2_eps,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, TAPS: tl.constexpr,
    BLOCK_K: tl.constexpr, BLOCKS_V: tl.constexpr, COLUMNS: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """One value head of one row. Its state is read once and written once."""
    await_inputs(EARLY)
    KEY_WIDTH: tl.constexpr = KEY_HEADS * KEY_DIM
    CHANNELS: tl.constexpr = 2 * KEY_WIDTH + HEADS * VALUE_DIM
    row = tl.program_id(0) // HEADS
    head = tl.program_id(0) % HEADS
    slot = tl.load(SLOTS + row).to(tl.int64)
    position = tl.load(POSITIONS + row)
    X += row.to(tl.int64) * x_stride
    INPUTS += slot * TAPS * CHANNELS
    key = tl.arange(0, BLOCK_K)
    block = tl.arange(0, BLOCKS_V)[:, None]
    value = block * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    is_key = key < KEY_DIM
    is_value = value < VALUE_DIM
    STATES += (slot * HEADS + head) * KEY_DIM * VALUE_DIM

    q_channel = head // (HEADS // KEY_HEADS) * KEY_DIM + key
    k_channel = KEY_WIDTH + q_channel
    v_channel = 2 * KEY_WIDTH + head * VALUE_DIM + value
    q, new_q = _convolved(X, WEIGHT, INPUTS, position, q_channel, is_key, CHANNELS, TAPS)
    k, new_k = _convolved(X, WEIGHT, INPUTS, position, k_channel, is_key, CHANNELS, TAPS)
    v, new_v = _convolved(X, WEIGHT, INPUTS, position, v_channel, is_value, CHANNELS, TAPS)
    gate = tl.load(X + CHANNELS + head * VALUE_DIM + value, mask=is_value, other=0.0).to(tl.float32)
    norm = tl.load(NORM + value, mask=is_value, other=0.0).to(tl.float32)
    write_logit = tl.load(X + CHANNELS + HEADS * VALUE_DIM + head).to(tl.float32)
    decay_logit = tl.load(X + CHANNELS + HEADS * VALUE_DIM + HEADS + head).to(tl.float32)
    decay_logit += tl.load(DECAY_BIAS + head).to(tl.float32)
    rate = tl.exp(tl.load(LOG_RATE + head).to(tl.float32))

    q *= tl.rsqrt(tl.sum(q * q) + l2_eps) * KEY_DIM**-0.5
    k *= tl.rsqrt(tl.sum(k * k) + l2_eps)
    softplus = tl.maximum(decay_logit, 0.0) + tl.log(1 + tl.exp(-tl.abs(decay_logit)))
    decay = tl.exp(-rate * softplus)
    beta = tl.sigmoid(write_logit)
    output = tl.zeros([BLOCKS_V, COLUMNS], tl.float32)
    for index in range(BLOCKS_V):
        column = index * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        cells = STATES + key[:, None] * VALUE_DIM + column
        inside = is_key[:, None] & (column < VALUE_DIM)
        state = tl.load(cells, mask=inside, other=0.0) * decay
        error = tl.sum(tl.where(block == index, v, 0.0), 0) - tl.sum(state * k[:, None], 0)
        state += k[:, None] * (error * beta)[None, :]
        tl.store(cells, state, mask=inside)
        output = tl.where(block == index, tl.sum(state * q[:, None], 0)[None, :], output)
    normed = output * tl.rsqrt(tl.sum(output * output) / VALUE_DIM + eps) * norm
    tl.store(OUT + tl.program_id(0).to(tl.int64) * VALUE_DIM + value, normed * gate * tl.sigmoid(gate), mask=is_value)

    # No program reads this cell of the ring, and the heads that share a key head write the same values.
    INPUTS += position % TAPS * CHANNELS
    tl.store(INPUTS + q_channel, new_q, mask=is_key)
    tl.store(INPUTS + k_channel, new_k, mask=is_key)
    tl.store(INPUTS + v_channel, new_v, mask=is_value)


def _delta_step(x: Tensor, net: DeltaNet, memory: DeltaMemory, slots: Tensor, positions: Tensor) -> Tensor:
    x = dense_tokens(x)
    _, taps, channels = memory.inputs.shape
    _, heads, key_dim, value_dim = memory.states.shape
    key_heads = (channels - heads * value_dim) // (2 * key_dim)
    out = x.new_empty(len(x), heads * value_dim)
    _step_kernel[(len(x) * heads,)](
        x, net.convolution.contiguous(), net.log_rate, net.decay_bias, net.norm, *memory, slots, positions, out,
        x.stride(0), net.eps, L2_NORM_EPS, key_heads, heads, key_dim, value_dim, taps,
        next_power_of_2(key_dim), next_power_of_2(ceil_div(value_dim, COLUMNS)), COLUMNS, **early_launch(x),
    )  # fmt: skip
    return out


delta_step = Kernel(_delta_step, delta_step_reference)
