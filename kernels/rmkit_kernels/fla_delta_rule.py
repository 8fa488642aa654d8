"""The gated delta rule on flash-linear-attention's kernels, where that package is installed.

Its kernels take sequences that lie end to end, each with a starting state. So a row of trees takes two calls: all
trunks, and then all branches, each from its trunk's final state.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from rmkit_kernels.backend import Operation, log, wants_reference
from rmkit_kernels.delta_rule import gated_delta_rule, l2_normalised
from rmkit_kernels.tree_layout import TreeLayout

DeltaRule = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, TreeLayout], Tensor]  # as `gated_delta_rule`
SequenceKernel = Callable[..., tuple[Tensor, Tensor]]  # as fla's `chunk_gated_delta_rule`

PROBE = ((150, (70, 9)), (3, (130,)))  # trees whose trunks and branches each span several chunks, or part of one
PROBE_TOLERANCE = 0.03  # relative, against fp32


class Heads(NamedTuple):
    """The heads of a DeltaNet layer."""

    keys: int
    key_dim: int
    values: int
    value_dim: int


class _Sequences(NamedTuple):
    """The row as its trunks followed by its branches, leaving out the empty ones."""

    order: Tensor  # [tokens]: the row's token at each place
    places: Tensor  # [tokens]: the inverse of `order`
    sizes: list[int]  # the tokens in all trunks, and in all branches
    bounds: list[dict[str, Tensor]]  # where each trunk starts and ends, and each branch, as the kernel's arguments
    trunk_of: Tensor  # [branches]: each one's trunk, counted from 1, or 0 if its trunk is empty


def _bounds(spans: Sequence[Tensor], layout: TreeLayout) -> dict[str, Tensor]:
    on_host = torch.tensor([0, *map(len, spans)]).cumsum(0)
    return {"cu_seqlens": layout.upload(on_host), "cu_seqlens_cpu": on_host}


@lru_cache(maxsize=1)  # the layers of a forward share it
def _sequences(layout: TreeLayout) -> _Sequences:
    trunks = []
    branches = []
    trunk_of = []
    for shape, tokens in zip(layout.shapes, torch.arange(sum(layout.sizes)).split(layout.sizes), strict=True):
        trunk, *own_branches = tokens.split([shape.trunk, *shape.branches])
        if len(trunk):
            trunks.append(trunk)
        for branch in filter(len, own_branches):
            branches.append(branch)
            trunk_of.append(len(trunks) if len(trunk) else 0)
    order = torch.cat(trunks + branches)
    return _Sequences(
        order=layout.upload(order),
        places=layout.upload(order.argsort()),
        sizes=[sum(map(len, trunks)), sum(map(len, branches))],
        bounds=[_bounds(trunks, layout), _bounds(branches, layout)],
        trunk_of=layout.upload(torch.tensor(trunk_of, dtype=torch.int64)),
    )


class _Permuted(Operation):
    """Rows in another order. Backward is a gather too, which is faster than the scatter that autograd would use."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
        ctx.inverse = inverse
        return x.index_select(0, order)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad.index_select(0, ctx.inverse), None, None


def by_sequences(
    kernel: SequenceKernel, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, layout: TreeLayout
) -> Tensor:
    """`gated_delta_rule`, computed by a kernel that knows only sequences."""
    sequences = _sequences(layout)
    inputs = (l2_normalised(q, 1.0), l2_normalised(k, 1.0), v, log_decay, beta)
    parts = [_Permuted.run(x, sequences.order, sequences.places)[None].split(sequences.sizes, 1) for x in inputs]
    trunks, branches = zip(*parts, strict=True)
    has_trunks, has_branches = map(bool, sequences.sizes)

    outputs = []
    starting_states = None
    if has_trunks:
        output, states = kernel(*trunks, output_final_state=has_branches, **sequences.bounds[0])
        outputs.append(output)
        if has_branches:
            with_zero_state = F.pad(states, (0, 0, 0, 0, 0, 0, 1, 0))
            starting_states = with_zero_state[sequences.trunk_of]
    if has_branches:
        output, _ = kernel(*branches, initial_state=starting_states, **sequences.bounds[1])
        outputs.append(output)
    return _Permuted.run(torch.cat(outputs, 1).squeeze(0), sequences.places, sequences.order)


@torch.inference_mode(False)
@torch.enable_grad()
def probe_error(rule: DeltaRule, heads: Heads, device: torch.device, dtype: torch.dtype) -> float:
    """The worst relative error of a rule's output and gradients, against `gated_delta_rule` in fp32."""
    layout = TreeLayout.of(PROBE, device)
    generator = torch.Generator().manual_seed(0)

    def draw(*shape: int) -> Tensor:
        return torch.randn(sum(layout.sizes), *shape, generator=generator).to(device, dtype)

    q = draw(heads.keys, heads.key_dim)
    k = draw(heads.keys, heads.key_dim)
    v = draw(heads.values, heads.value_dim)
    log_decay = F.logsigmoid(draw(heads.values).float() + 5)  # slow, so that a trunk's state reaches its branches
    beta = draw(heads.values).float().sigmoid()
    grad_output = draw(heads.values, heads.value_dim)

    def results(function: DeltaRule, precision: torch.dtype) -> list[Tensor]:
        leaves = [x.detach().requires_grad_() for x in (q.to(precision), k.to(precision), v.to(precision))]
        leaves += [x.detach().requires_grad_() for x in (log_decay, beta)]
        output = function(*leaves, layout)  # type: ignore[call-arg, arg-type]
        return [output.detach(), *torch.autograd.grad(output, leaves, grad_output.to(precision))]

    pairs = zip(results(rule, dtype), results(gated_delta_rule, torch.float32), strict=True)
    return float(torch.stack([(got - want).norm() / want.norm() for got, want in pairs]).max())


@cache
def choose_delta_rule(heads: Heads, device: torch.device, dtype: torch.dtype) -> DeltaRule:
    """flash-linear-attention's kernels if they pass the probe at this shape, and otherwise `gated_delta_rule`.

    An engine's comparison with the stock model cannot vouch for them: it has no backward pass, and the stock model
    calls the same kernels. Some Triton versions compile them wrongly for some cards.
    """
    if device.type != "cuda" or dtype == torch.float32 or wants_reference() or find_spec("fla") is None:
        return gated_delta_rule
    log.info("Checking flash-linear-attention's kernels. They tune themselves the first time, which takes minutes.")
    try:
        from fla.ops.gated_delta_rule import chunk_gated_delta_rule

        rule = partial(by_sequences, chunk_gated_delta_rule)
        error = probe_error(rule, heads, device, dtype)
    except Exception as failure:  # whatever stops an optional package must not stop the run
        log.warning("flash-linear-attention cannot run here, so PyTorch does its work: %s", failure)
        return gated_delta_rule
    if not error <= PROBE_TOLERANCE:
        log.warning("flash-linear-attention is off by %.1f%% here, so PyTorch does its work.", 100 * error)
        return gated_delta_rule
    return rule
