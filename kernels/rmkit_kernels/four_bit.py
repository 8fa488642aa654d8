"""Frozen 4-bit matrices: dequantised in one launch or, for a few rows, inside the matrix product itself."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from rmkit_kernels.backend import PTX, Kernel, ceil_div, dot_precision, tl, triton

WEIGHTS_PER_PROGRAM = 4096
FEW_ROWS = 64  # above this, dequantising once and calling cuBLAS is faster
PROGRAMS = 256  # enough to fill a large card


@dataclass(frozen=True)
class FourBit:
    """In bitsandbytes' layout: two codes a byte, the first in the high half, and a scale for each block of a row.

    A weight is `table[code] * scale`, rounded to `dtype`.
    """

    codes: Tensor  # uint8 [out, in / 2]
    scales: Tensor  # fp32 [out, in / blocksize]
    table: Tensor  # fp32 [16]
    dtype: torch.dtype

    @property
    def blocksize(self) -> int:
        """Weights that share a scale."""
        return 2 * self.codes.shape[1] // self.scales.shape[1]

    def __call__(self) -> Tensor:
        return dequantise(self.codes, self)


def dequantise_reference(codes: Tensor, matrix: FourBit) -> Tensor:
    """The dense matrix [out, in]. `codes` is the matrix's own, and comes first to name the device."""
    values = matrix.table[torch.stack([codes >> 4, codes & 15], 2).int()]
    return (values.view(*matrix.scales.shape, -1) * matrix.scales[..., None]).flatten(1).to(matrix.dtype)


def four_bit_linear_reference(x: Tensor, matrix: FourBit) -> Tensor:
    """x [rows, in] @ weight.T, with no gradient."""
    return x @ matrix().T


@triton.jit
def _look_up(TABLE, index, PTX: tl.constexpr):
    if PTX:  # tl.load would be given a layout and a pipeline of its own, which doubles the product's time
        values = tl.inline_asm_elementwise("ld.global.nc.f32 $0, [$1];", "=f,l", [TABLE + index], tl.float32, True, 1)
    else:
        values = tl.load(TABLE + index)
    return values


@triton.jit
def _decode_weights(codes, scales, TABLE, dtype: tl.constexpr, PTX: tl.constexpr):
    """Bytes [rows, n] and a scale per row to weights [rows, 2 * n]."""
    codes = codes.to(tl.int32)
    first = _look_up(TABLE, codes >> 4, PTX) * scales[:, None]
    second = _look_up(TABLE, codes & 15, PTX) * scales[:, None]
    return tl.interleave(first.to(dtype), second.to(dtype))


@triton.jit
def _dequantise_kernel(
    CODES, SCALES, TABLE, OUT, blocks, BLOCKSIZE: tl.constexpr, BLOCKS: tl.constexpr, PTX: tl.constexpr
):
    block = tl.program_id(0).to(tl.int64) * BLOCKS + tl.arange(0, BLOCKS)
    inside = block < blocks
    codes = tl.load(
        CODES + block[:, None] * (BLOCKSIZE // 2) + tl.arange(0, BLOCKSIZE // 2), mask=inside[:, None], other=0
    )
    weights = _decode_weights(codes, tl.load(SCALES + block, mask=inside), TABLE, OUT.dtype.element_ty, PTX)
    tl.store(OUT + block[:, None] * BLOCKSIZE + tl.arange(0, BLOCKSIZE), weights, mask=inside[:, None])


def _dequantise(codes: Tensor, matrix: FourBit) -> Tensor:
    out = codes.new_empty(codes.shape[0], 2 * codes.shape[1], dtype=matrix.dtype)
    blocks = matrix.scales.numel()
    per_program = max(WEIGHTS_PER_PROGRAM // matrix.blocksize, 1)
    _dequantise_kernel[(ceil_div(blocks, per_program),)](
        codes, matrix.scales, matrix.table, out, blocks, matrix.blocksize, per_program, PTX
    )
    return out


@triton.jit(do_not_specialize=["rows"])
def _linear_kernel(
    X, CODES, SCALES, TABLE, PARTS, rows, OUT: tl.constexpr, IN: tl.constexpr, BLOCKSIZE: tl.constexpr,
    SPAN: tl.constexpr, PRECISION: tl.constexpr, TILE: tl.constexpr, STEP: tl.constexpr, PTX: tl.constexpr,
):  # fmt: skip
    """A tile of outputs, summed over one span of the inputs. The weights go first, so they stay in registers."""
    out = tl.program_id(0) * TILE + tl.arange(0, TILE)
    span = tl.program_id(1)
    row = tl.arange(0, TILE)
    source = out.to(tl.int64) % OUT  # wraps round, so that the last tile needs no mask
    total = tl.zeros([TILE, TILE], tl.float32)
    for step in range(SPAN // STEP):
        start = span * SPAN + step * STEP
        byte = tl.multiple_of(start // 2, STEP // 2) + tl.arange(0, STEP // 2)
        codes = tl.load(CODES + source[:, None] * (IN // 2) + byte)
        scales = tl.load(SCALES + source * (IN // BLOCKSIZE) + start // BLOCKSIZE)
        x = tl.load(X + row[:, None] * IN + start + tl.arange(0, STEP), mask=row[:, None] < rows, other=0.0)
        weights = _decode_weights(codes, scales, TABLE, x.dtype, PTX)
        total = tl.dot(weights, tl.trans(x), total, input_precision=PRECISION)
    tl.store(PARTS + (span * rows + row) * OUT + out[:, None], total, mask=(row < rows) & (out[:, None] < OUT))


def _four_bit_linear(x: Tensor, matrix: FourBit) -> Tensor:
    rows, width = x.shape
    if rows > FEW_ROWS:
        return four_bit_linear_reference(x, matrix)
    out = len(matrix.codes)
    step = min(matrix.blocksize, 64)
    tiles = ceil_div(out, FEW_ROWS)
    spans = 1
    while tiles * spans < PROGRAMS and width % (8 * spans * step) == 0:  # a narrow output alone cannot fill the card
        spans *= 2
    parts = x.new_empty(spans, rows, out, dtype=x.dtype if spans == 1 else torch.float32)
    _linear_kernel[(tiles, spans)](
        x.contiguous(), matrix.codes, matrix.scales, matrix.table, parts, rows, out, width, matrix.blocksize,
        width // spans, dot_precision(x.dtype), FEW_ROWS, step, PTX,
    )  # fmt: skip
    return parts[0] if spans == 1 else parts.sum(0).to(x.dtype)


dequantise = Kernel(_dequantise, dequantise_reference)
four_bit_linear = Kernel(_four_bit_linear, four_bit_linear_reference, tensor_cores=True)
