"""GGUF's blocks in Triton. No run crosses the 16 or 32 values that share a scale."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from mylib.kernels.matmul.formats.gguf_blocks import TYPES
from mylib.kernels.matmul.formats.triton_floats import scales

__all__ = ["describe", "scales", "values"]


def describe(format: str, parts: Sequence[Tensor], dtype: torch.dtype) -> tuple[Any, Any]:
    kind = TYPES[format.removesuffix("_half")]
    run = 16 if kind.name == "q6_k" else 32
    return (parts[0].contiguous(),), (run, kind.size, kind.nbytes, format != kind.name)


@triton.jit
def values(
    weight: tl.tuple,
    rows: tl.tensor,
    starts: tl.tensor,
    inside: tl.tensor,
    width: tl.tensor,
    KIND: tl.constexpr,
    LENGTH: tl.constexpr,
    IS_WHOLE: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """Already scaled, since an offset or a rounding may follow the scale."""
    SIZE: tl.constexpr = KIND[1]
    BYTES: tl.constexpr = KIND[2]  # which tell the type
    ROUNDS: tl.constexpr = KIND[3]
    block = weight[0] + (rows.to(tl.int64) * (width // SIZE) + starts // SIZE) * BYTES
    first = starts % SIZE
    at = first + tl.arange(0, LENGTH)
    if BYTES == 34:
        codes, scale = (_byte(block + 2 + at, inside) ^ 128) - 128, _half(block, inside)
    elif BYTES == 18:
        codes, scale = _field(block + 2, at, inside, 4, 16) - 8, _half(block, inside)
    elif BYTES == 22:
        codes = _field(block + 6, at, inside, 4, 16) | _field(block + 2, at, inside, 1, 1) << 4
        codes, scale = codes - 16, _half(block, inside)
    elif BYTES == 210:
        codes = _field(block, at, inside, 4, 64) | _field(block + 128, at, inside, 2, 32) << 4
        steps = (_byte(block + 192 + first // 16, inside) ^ 128) - 128
        codes, scale = codes - 32, _half(block + 208, inside) * steps
    else:
        codes = _field(block + BYTES - 128, at, inside, 4, 32)
        if BYTES == 176:
            codes |= _field(block + 16, at, inside, 1, 32) << 4
        scale = _half(block, inside) * _six_bits(block, first // 32, inside, 0)
    result = _rounded(codes * _rounded(scale, ROUNDS), ROUNDS)
    if BYTES == 144 or BYTES == 176:
        minimum = _half(block + 2, inside) * _six_bits(block, first // 32, inside, 1)
        result = _rounded(result - _rounded(minimum, ROUNDS), ROUNDS)
    return result


@triton.jit
def _byte(pointers: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return tl.load(pointers, inside, 0).to(tl.int32)


@triton.jit
def _half(pointers: tl.tensor, inside: tl.tensor) -> tl.tensor:
    bits = _byte(pointers, inside) | _byte(pointers + 1, inside) << 8
    return bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _field(
    packed: tl.tensor, at: tl.tensor, inside: tl.tensor, BITS: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    """As `_fields` in gguf_blocks.py."""
    PER_BYTE: tl.constexpr = 8 // BITS
    byte = _byte(packed + at // (WIDTH * PER_BYTE) * WIDTH + at % WIDTH, inside)
    return byte >> at // WIDTH % PER_BYTE * BITS & (1 << BITS) - 1


@triton.jit
def _six_bits(
    block: tl.tensor, run: tl.tensor, inside: tl.tensor, WHICH: tl.constexpr
) -> tl.tensor:
    """A run's scale, or its minimum."""
    first = _byte(block + 4 + 4 * WHICH + run % 4, inside)
    rest = _byte(block + 12 + run % 4, inside) >> 4 * WHICH
    return tl.where(run < 4, first & 63, rest & 15 | first >> 2 & 48)


@triton.jit
def _rounded(value: tl.tensor, ROUNDS: tl.constexpr) -> tl.tensor:
    if ROUNDS:
        value = value.to(tl.float16).to(tl.float32)
    return value
