"""The gated delta rule over trees: rmkit's own, and on a kernel that knows only sequences."""

import sys
from functools import partial
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch
from transformers.models.qwen3_5.modeling_qwen3_5 import torch_recurrent_gated_delta_rule

from rmkit_kernels import fla_delta_rule
from rmkit_kernels.delta_rule import gated_delta_rule
from rmkit_kernels.fla_delta_rule import PROBE_TOLERANCE, Heads, by_sequences, choose_delta_rule, probe_error
from rmkit_kernels.tree_layout import TreeLayout

CPU = torch.device("cpu")
HEADS = Heads(keys=1, key_dim=8, values=2, value_dim=4)


def token_by_token(q, k, v, g, beta, *, cu_seqlens, cu_seqlens_cpu, initial_state=None, output_final_state=False):
    """The paper's recurrence, with the arguments of flash-linear-attention's kernel."""
    group = v.shape[2] // q.shape[2]
    q, k = (x[0].float().repeat_interleave(group, 1) for x in (q, k))
    outputs = []
    states = []
    for number, (start, end) in enumerate(pairwise(cu_seqlens_cpu.tolist())):
        assert end > start
        state = q.new_zeros(v.shape[2], k.shape[2], v.shape[3]) if initial_state is None else initial_state[number]
        for t in range(start, end):
            state = state * g[0, t].exp()[:, None, None]
            change = beta[0, t, :, None] * (v[0, t] - (k[t, :, None] @ state)[:, 0])
            state = state + k[t, :, :, None] * change[:, None]
            outputs.append((q[t, :, None] @ state)[:, 0] * q.shape[2] ** -0.5)
        states.append(state)
    return torch.stack(outputs)[None].to(v.dtype), torch.stack(states) if output_final_state else None


def forgetting_the_trunk(*inputs, initial_state=None, **arguments):
    return token_by_token(*inputs, **arguments)


def cutting_the_gradient(*inputs, initial_state=None, **arguments):
    state = None if initial_state is None else initial_state.detach()
    return token_by_token(*inputs, initial_state=state, **arguments)


def refusing(*inputs, **arguments):
    raise RuntimeError("Please upgrade Triton")


@pytest.mark.parametrize("rule", [gated_delta_rule, partial(by_sequences, token_by_token)], ids=["own", "sequences"])
@pytest.mark.parametrize(
    "shapes",
    [[(0, [3, 4]), (70, [5, 0, 66]), (5, []), (1, [1, 2])], [(4, []), (9, [])], [(0, [3, 4])]],
    ids=["mixed", "trunks", "branches"],
)
def test_each_path_gets_what_transformers_gives_it_alone(rule, shapes):
    layout = TreeLayout.of(shapes, CPU)
    generator = torch.Generator().manual_seed(0)
    q, k, v = torch.randn(3, sum(layout.sizes), 2, 8, generator=generator)
    decay, beta = torch.rand(2, sum(layout.sizes), 2, generator=generator)
    inputs = (q, k, v, -decay / 20, beta)
    got = rule(*inputs, layout)
    for (trunk, branches), tokens in zip(shapes, torch.arange(len(q)).split(layout.sizes), strict=True):
        shared, *own = tokens.split([trunk, *branches])
        for path in [torch.cat([shared, branch]) for branch in own] or [shared]:
            want, _ = torch_recurrent_gated_delta_rule(
                *(x[path][None] for x in inputs),
                initial_state=None,
                output_final_state=False,
                use_qk_l2norm_in_kernel=True,
            )
            torch.testing.assert_close(got[path], want[0], atol=1e-5, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kernel", "passes"), [(token_by_token, True), (forgetting_the_trunk, False), (cutting_the_gradient, False)]
)
def test_the_probe_passes_a_right_kernel_and_fails_a_wrong_one(kernel, passes):
    with torch.inference_mode():
        error = probe_error(partial(by_sequences, kernel), HEADS, CPU, torch.bfloat16)
    assert (error <= PROBE_TOLERANCE) == passes


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kernel", "warning"), [(token_by_token, ""), (cutting_the_gradient, "is off by"), (refusing, "upgrade Triton")]
)
def test_a_package_that_is_wrong_or_fails_is_named_and_not_used(monkeypatch, kernel, warning):
    warnings = []
    monkeypatch.setattr(fla_delta_rule.log, "warning", lambda text, *values: warnings.append(text % values))
    monkeypatch.setattr(fla_delta_rule, "find_spec", lambda name: name)
    monkeypatch.setitem(sys.modules, "fla.ops.gated_delta_rule", SimpleNamespace(chunk_gated_delta_rule=kernel))
    rule = choose_delta_rule.__wrapped__(HEADS, torch.device("cuda"), torch.bfloat16)
    assert (rule is gated_delta_rule) == bool(warnings) == bool(warning)
    assert warning in "".join(warnings)


@pytest.mark.gpu
def test_flash_linear_attention_passes_the_probe_at_the_real_shape():
    fla = pytest.importorskip("fla.ops.gated_delta_rule")
    pytest.importorskip("triton", minversion="3.7.1")
    rule = partial(by_sequences, fla.chunk_gated_delta_rule)
    assert probe_error(rule, Heads(16, 128, 16, 128), torch.device("cuda"), torch.bfloat16) <= PROBE_TOLERANCE
