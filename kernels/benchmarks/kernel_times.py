"""Each kernel against its PyTorch reference and the card's bandwidth, at the TLDR-1B workload's shapes, in bf16.

python kernel_times.py
"""

from collections.abc import Callable
from typing import Any

import torch

from rmkit_kernels import logprobs
from rmkit_kernels.decode_attention import PAGE, DecodeRows, decode_attention
from rmkit_kernels.four_bit import FEW_ROWS, FourBit, dequantise, four_bit_linear
from rmkit_kernels.fp8 import Fp8Weight, fp8_linear
from rmkit_kernels.gated_activation import gated_activation
from rmkit_kernels.lora import lora_linear, lora_linear_reference
from rmkit_kernels.rms_norm import add_rms_norm
from rmkit_kernels.rope import rope, rotation
from rmkit_kernels.sampling import sample
from rmkit_kernels.tree_attention import tree_attention
from rmkit_kernels.tree_layout import TreeLayout

TREES, VOCABULARY, ROWS, CALLS = 52, 128256, 512, 20
TOKENS = TREES * (208 + 2 * 53)


def draw(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def milliseconds(call: Callable[[], Any]) -> float:
    """The GPU's own time: a clock around the call would also time the host, which is slower than the small kernels."""
    call()
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(CALLS):
            call()
        torch.cuda.synchronize()
    return sum(event.self_device_time_total for event in profile.key_averages()) / CALLS / 1e3


def compare(
    name: str, kernel: Any, call: Callable[..., Any], inputs: list[torch.Tensor], moved: int = 0, backward: bool = True
) -> None:
    """`moved` is the fewest bytes that the forward must read and write; 0 where arithmetic is the limit."""
    forward, both = [], []
    for function in (kernel.fast, kernel.reference) if hasattr(kernel, "fast") else kernel:
        with torch.no_grad():
            forward.append(milliseconds(lambda f=function: call(f, *inputs)))
        if backward:
            leaves = [x.detach().requires_grad_() for x in inputs]
            outputs = call(function, *leaves)
            grads = [torch.randn_like(y) for y in (outputs if isinstance(outputs, tuple) else [outputs])]
            both.append(
                milliseconds(lambda y=outputs, x=leaves, dy=grads: torch.autograd.grad(y, x, dy, retain_graph=True))
            )
    share = f"{moved / forward[0] / 1e9 / BANDWIDTH:.0%}" if moved else ""
    cells = [f"{time:.3f}" for time in forward] + ([f"{time:.3f}" for time in both] or ["", ""])
    print(f"| {name} | {' | '.join(cells)} | {share} |", flush=True)


source = draw(2**29)
target = torch.empty_like(source)
BANDWIDTH = 2 * source.nbytes / milliseconds(lambda: target.copy_(source)) / 1e9
print(
    f"{torch.cuda.get_device_name()}: a copy moves {BANDWIDTH:.2f} TB/s. "
    f"Milliseconds, on {TOKENS} tokens or {ROWS} rows."
)
print("| Kernel | Forward | PyTorch | Backward | PyTorch | Of the bandwidth |")

x, weight, wide, head = draw(TOKENS, 2048), draw(2048), draw(16384, 2048), logprobs.Head(draw(VOCABULARY, 2048) / 45)
q, k, v = draw(TOKENS, 32, 64), draw(TOKENS, 8, 64), draw(TOKENS, 8, 64)
layout = TreeLayout.of([(208, [53, 53])] * TREES, x.device)
cos_and_sin, targets = rotation(layout.positions, draw(32)), torch.randint(VOCABULARY, [TREES * 106], device="cuda")
compare("residual + RMSNorm", add_rms_norm, lambda f, *t: f(*t, weight, 1e-5), [x, draw(TOKENS, 2048)], 4 * x.nbytes)
compare("RoPE", rope, lambda f, *t: f(*t, *cos_and_sin), [q, k], 2 * (q.nbytes + k.nbytes))
compare("SwiGLU", gated_activation, lambda f, t: f(t, "silu"), [draw(TOKENS, 16384)], 12 * x.nbytes)
compare("tree attention", tree_attention, lambda f, *t: f(*t, layout, 0.125), [q, k, v], 2 * (q.nbytes + k.nbytes))
compare(
    "LoRA, gate and up",
    (lora_linear, lora_linear_reference),
    lambda f, t, a, b: f(t, lambda: wide, a, b),
    [x, draw(32, 2048), draw(16384, 32)],
)
if torch.cuda.get_device_capability() >= (8, 9):
    wide_fp8 = Fp8Weight(lambda: wide)
    compare(
        "the same in fp8",
        (lambda t, _, a, b: fp8_linear(t, wide_fp8, a, b), lora_linear_reference),
        lambda f, t, a, b: f(t, lambda: wide, a, b),
        [x, draw(32, 2048), draw(16384, 32)],
    )
compare(
    "log-probs",
    (logprobs.token_logprobs, logprobs.token_logprobs_reference),
    lambda f, t: f(t, head, targets),
    [x[: len(targets)]],
)

shared = torch.arange(ROWS // 2 * 13).view(-1, 13).repeat_interleave(2, 0)
pages = torch.cat([shared, ROWS // 2 * 13 + torch.arange(ROWS * 4).view(-1, 4)], 1)
columns = (pages, torch.full([ROWS], 208), torch.full([ROWS], 26), torch.tensor([0, 1]).repeat(ROWS // 2))
rows, cache = DecodeRows(*(column.int().cuda() for column in columns)), draw(int(pages.max()) + 1, 2, 8, PAGE, 64)
read = ROWS * (104 + 27) * 2 * k[0].nbytes
compare(
    "decode attention",
    decode_attention,
    lambda f, *t: f(*t, cache, rows, 0.125, 0, 0.0),
    [q[:ROWS], k[:ROWS], v[:ROWS]],
    read,
    False,
)
logits, keys = draw(ROWS, VOCABULARY), torch.randint(2**31, [ROWS, 2], dtype=torch.int32, device="cuda")
compare("sampling", sample, lambda f, t: f(t, keys, rows.written, 0.7, None), [logits], logits.nbytes, False)

codes = torch.randint(256, [16384, 1024], dtype=torch.uint8, device="cuda")
matrix = FourBit(codes, draw(16384, 32).float(), draw(16).float(), torch.bfloat16)
packed = codes.nbytes + matrix.scales.nbytes
compare("4-bit dequantising", dequantise, lambda f, t: f(t, matrix), [codes], packed + wide.nbytes, False)
compare(f"4-bit product, {FEW_ROWS} rows", four_bit_linear, lambda f, t: f(t, matrix), [x[:FEW_ROWS]], packed, False)
