"""A gated MLP whose projections all have a LoRA, as one autograd node.

A low-rank product does little arithmetic, and costs a whole pass over the MLP's widest tensors. The gating kernel
makes that pass anyway, so it does those products too: it adds the update to the frozen product that it reads, and
projects what it writes onto the next LoRA. The update is added in fp32, so a small one is not rounded away.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from rmkit_kernels.backend import Kernel, Operation, capability, ceil_div, dot_precision, next_power_of_2, tl, triton
from rmkit_kernels.gated_activation import Activation, cdf_and_density, gated_activation_reference
from rmkit_kernels.lora import FrozenProducts

MAX_RANK = 64  # of the gate's and the up projection's LoRAs together; larger factors overflow shared memory


class Adapted(NamedTuple):
    """A frozen linear layer and its LoRA."""

    frozen: FrozenProducts
    a: Tensor  # [rank, in]
    b: Tensor  # [out, rank]


class Gating(NamedTuple):
    """The gating's input is `frozen + low_rank @ b.T`, and `down_a` projects its output."""

    low_rank: Tensor  # [tokens, rank]
    b: Tensor  # [2 * width, rank]
    down_a: Tensor  # [down rank, width]
    activation: Activation


class Grad(NamedTuple):
    """The gradient of the gating's output is `frozen + low_rank @ down_a`."""

    frozen: Tensor  # [tokens, width]
    low_rank: Tensor  # [tokens, down rank]


def lora_gating_reference(frozen: Tensor, gating: Gating, grad: Grad | None) -> tuple[Tensor, Tensor]:
    """The output, and its product with `down_a.T`. Given `grad`: the input's gradient, and its product with `b`."""
    gate_up = frozen.float() + gating.low_rank.float() @ gating.b.float().T
    if grad is None:
        inner = gated_activation_reference(gate_up, gating.activation).to(frozen.dtype)
        return inner, inner @ gating.down_a.T
    grad_inner = grad.frozen.float() + grad.low_rank.float() @ gating.down_a.float()
    with torch.enable_grad():
        inner = gated_activation_reference(gate_up.requires_grad_(), gating.activation)
    grad_gate_up = torch.autograd.grad(inner, gate_up, grad_inner)[0].to(frozen.dtype)
    return grad_gate_up, grad_gate_up @ gating.b


@triton.jit
def _load(X, rows, columns, row_count, STRIDE: tl.constexpr, COLUMNS: tl.constexpr):
    inside = (rows[:, None] < row_count) & (columns[None, :] < COLUMNS)
    return tl.load(X + rows[:, None] * STRIDE + columns[None, :], mask=inside, other=0.0)


@triton.jit
def _store(X, values, rows, columns, row_count, STRIDE: tl.constexpr, COLUMNS: tl.constexpr):
    inside = (rows[:, None] < row_count) & (columns[None, :] < COLUMNS)
    tl.store(X + rows[:, None] * STRIDE + columns[None, :], values, mask=inside)


@triton.jit(do_not_specialize=["tokens"])
def _lora_gating_kernel(
    FROZEN, LOW_RANK, B, DOWN_A, GRAD_FROZEN, GRAD_LOW_RANK, OUT, PROJECTED, tokens,
    ACTIVATION: tl.constexpr, PRECISION: tl.constexpr, WIDTH: tl.constexpr, RANK: tl.constexpr,
    DOWN_RANK: tl.constexpr, BLOCK_R: tl.constexpr, BLOCK_DOWN_R: tl.constexpr, BLOCK_T: tl.constexpr,
    BLOCK_W: tl.constexpr, SPAN: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """One block of tokens, over one span of columns. PROJECTED [tokens, spans, rank] takes each span's partial sum."""
    SPANS: tl.constexpr = (WIDTH + SPAN - 1) // SPAN
    span = tl.program_id(0) % SPANS
    first = (tl.program_id(0) // SPANS).to(tl.int64) * BLOCK_T
    count = (tokens - first).to(tl.int32)
    rows = tl.arange(0, BLOCK_T)
    ranks = tl.arange(0, BLOCK_R)
    down_ranks = tl.arange(0, BLOCK_DOWN_R)

    FROZEN += first * 2 * WIDTH
    low_rank = _load(LOW_RANK + first * RANK, rows, ranks, count, RANK, RANK)
    if GRAD_FROZEN is None:
        OUT += first * WIDTH
        projected = tl.zeros([BLOCK_T, BLOCK_DOWN_R], tl.float32)
    else:
        OUT += first * 2 * WIDTH
        grad_low_rank = _load(GRAD_LOW_RANK + first * DOWN_RANK, rows, down_ranks, count, DOWN_RANK, DOWN_RANK)
        projected = tl.zeros([BLOCK_T, BLOCK_R], tl.float32)

    for start in tl.range(span * SPAN, tl.minimum(span * SPAN + SPAN, WIDTH), BLOCK_W, num_stages=STAGES):
        columns = tl.multiple_of(start, BLOCK_W) + tl.arange(0, BLOCK_W)
        gate_b = _load(B, columns, ranks, WIDTH, RANK, RANK)
        up_b = _load(B + WIDTH * RANK, columns, ranks, WIDTH, RANK, RANK)
        down_a = _load(DOWN_A, down_ranks, columns, DOWN_RANK, WIDTH, WIDTH)
        gate = _load(FROZEN, rows, columns, count, 2 * WIDTH, WIDTH).to(tl.float32)
        up = _load(FROZEN + WIDTH, rows, columns, count, 2 * WIDTH, WIDTH).to(tl.float32)
        gate = tl.dot(low_rank, tl.trans(gate_b), gate, input_precision=PRECISION)
        up = tl.dot(low_rank, tl.trans(up_b), up, input_precision=PRECISION)
        cdf, density = cdf_and_density(gate, ACTIVATION)
        if GRAD_FROZEN is None:
            inner = (gate * cdf * up).to(down_a.dtype)
            _store(OUT, inner, rows, columns, count, WIDTH, WIDTH)
            projected = tl.dot(inner, tl.trans(down_a), projected, input_precision=PRECISION)
        else:
            grad_inner = _load(GRAD_FROZEN + first * WIDTH, rows, columns, count, WIDTH, WIDTH).to(tl.float32)
            grad_inner = tl.dot(grad_low_rank, down_a, grad_inner, input_precision=PRECISION)
            grad_gate = (grad_inner * up * (cdf + gate * density)).to(gate_b.dtype)
            grad_up = (grad_inner * gate * cdf).to(up_b.dtype)
            _store(OUT, grad_gate, rows, columns, count, 2 * WIDTH, WIDTH)
            _store(OUT + WIDTH, grad_up, rows, columns, count, 2 * WIDTH, WIDTH)
            projected = tl.dot(grad_gate, gate_b, projected, input_precision=PRECISION)
            projected = tl.dot(grad_up, up_b, projected, input_precision=PRECISION)

    OUT_RANK: tl.constexpr = DOWN_RANK if GRAD_FROZEN is None else RANK
    out_ranks = tl.arange(0, BLOCK_DOWN_R if GRAD_FROZEN is None else BLOCK_R)
    _store(PROJECTED + (first * SPANS + span) * OUT_RANK, projected, rows, out_ranks, count, SPANS * OUT_RANK, OUT_RANK)


class Launch(NamedTuple):
    """How the kernel is launched. None of it depends on the number of tokens, and so no output does."""

    tokens: int
    columns: int
    span: int
    warps: int
    stages: int


# The first two are the fastest of 23 on an H200, with 16,384 tokens, a width of 8,192 and rank 16.
FORWARD = Launch(64, 64, 512, 4, 3)
HOPPER_BACKWARD = Launch(64, 64, 1024, 4, 3)
BACKWARD = Launch(64, 64, 1024, 4, 2)  # a third stage overflows the shared memory of smaller cards
IN_FP32 = Launch(32, 32, 1024, 4, 1)


def _launch_for(frozen: Tensor, *, backward: bool) -> Launch:
    if frozen.dtype == torch.float32:
        return IN_FP32
    if not backward:
        return FORWARD
    return HOPPER_BACKWARD if capability(frozen.device) == (9, 0) else BACKWARD


def _lora_gating(frozen: Tensor, gating: Gating, grad: Grad | None) -> tuple[Tensor, Tensor]:
    tokens = len(frozen)
    rank = gating.b.shape[1]
    down_rank, width = gating.down_a.shape
    launch = _launch_for(frozen, backward=grad is not None)
    spans = ceil_div(width, launch.span)
    out = frozen.new_empty(tokens, width if grad is None else 2 * width)
    projected = frozen.new_empty(tokens, spans, down_rank if grad is None else rank, dtype=torch.float32)
    _lora_gating_kernel[(ceil_div(tokens, launch.tokens) * spans,)](
        frozen, gating.low_rank, gating.b.contiguous(), gating.down_a.contiguous(), *(grad or (None, None)), out,
        projected, tokens, gating.activation, dot_precision(frozen.dtype), width, rank, down_rank,
        max(next_power_of_2(rank), 16), max(next_power_of_2(down_rank), 16), launch.tokens, launch.columns,
        launch.span, launch.stages, num_warps=launch.warps,
    )  # fmt: skip
    return out, projected.sum(1).to(frozen.dtype)


lora_gating = Kernel(_lora_gating, lora_gating_reference, tensor_cores=True)


class _LoraMlp(Operation):
    """Its forward gives the down projection's input and update. Its backward is of the whole output."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        activation: Activation,
        gate_up: FrozenProducts,
        a: Tensor,
        b: Tensor,
        down: FrozenProducts,
        down_a: Tensor,
        down_b: Tensor,
    ) -> tuple[Tensor, Tensor]:
        frozen = gate_up.output(x)
        low_rank = x.mm(a.t())
        inner, down_low_rank = lora_gating(frozen, Gating(low_rank, b, down_a, activation), None)
        ctx.activation = activation
        ctx.layers = (gate_up, down)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x, a, b, frozen, low_rank, inner, down_a, down_b, down_low_rank)
        return inner.detach(), down_low_rank.mm(down_b.t())

    @staticmethod
    def backward(ctx: Any, _: None, grad_y: Tensor) -> tuple[Tensor | None, ...]:
        x, a, b, frozen, low_rank, inner, down_a, down_b, down_low_rank = ctx.saved_tensors
        gate_up, down = ctx.layers
        grad_inner = Grad(down.input_grad(grad_y), grad_y.mm(down_b))
        grad_gate_up, grad_low_rank = lora_gating(frozen, Gating(low_rank, b, down_a, ctx.activation), grad_inner)
        grad_x = gate_up.input_grad(grad_gate_up, onto=grad_low_rank.mm(a))
        gate_up_grads = (grad_low_rank.t().mm(x), grad_gate_up.t().mm(low_rank))
        down_grads = (grad_inner.low_rank.t().mm(inner), grad_y.t().mm(down_low_rank))
        return grad_x, None, None, *gate_up_grads, None, *down_grads


def lora_mlp(x: Tensor, gate_up: Adapted, down: Adapted, activation: Activation) -> Tensor:
    """down(activation(gate(x)) * up(x)), for x [tokens, in]."""
    inner, y = _LoraMlp.run(x, activation, *gate_up, *down)
    down.frozen.output(inner.detach(), onto=y.detach())  # outside the node, so that checkpointing does not repeat it
    return y
