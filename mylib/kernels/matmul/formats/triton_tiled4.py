"""The tiled int4 weights in Triton. They are read already scaled, as ATen's kernel rounds them."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from mylib.kernels.kit.triton_launch import ptx
from mylib.kernels.kit.triton_math import load
from mylib.kernels.matmul.formats.triton_floats import scales

__all__ = ["describe", "ordered", "scales", "values"]


def _decoding() -> Any:
    """Of a word, $8, and its scale and offset, $9. In bfloat16, 0x4300 | code is 128 + code."""
    lines = [
        ".reg .b32 pair, scale, offset, one, bias",
        "mov.b32 one, 0x3F803F80",
        "mov.b32 bias, 0xC308C308",
        "prmt.b32 scale, $9, $9, 0x1010",
        "prmt.b32 offset, $9, $9, 0x3232",
    ]
    for q in range(4):
        lines += [
            f"shr.u32 pair, $8, {4 * q}",
            "lop3.b32 pair, pair, 0x000F000F, 0x43004300, 0xEA",
            "fma.rn.bf16x2 pair, pair, one, bias",
            "fma.rn.bf16x2 pair, pair, scale, offset",
            f"mov.b32 {{${q}, ${4 + q}}}, pair",
        ]
    return ptx(lines)


_DECODING, _REGISTERS = _decoding(), tl.constexpr("=h," * 8 + "r,r")
_EIGHT = tl.constexpr((tl.bfloat16,) * 8)


def describe(format: str, parts: Sequence[Tensor], dtype: torch.dtype) -> tuple[Any, Any]:
    words, pairs = (part.contiguous() for part in parts)
    if pairs.storage_offset() % 2:  # a pair is read as one word
        pairs = pairs.clone()
    run = words.shape[3]
    return (words, pairs, pairs.shape[1]), (None, run, words.shape[1] * run // len(pairs))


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
    RUN: tl.constexpr = KIND[1]
    BLOCKS: tl.constexpr = LENGTH // 32
    RUNS: tl.constexpr = (rows + starts).numel
    PAIRS: tl.constexpr = max(BLOCKS // (KIND[2] & -KIND[2]), 1)
    tiles, steps = width // (32 * RUN), tl.arange(0, 4 * BLOCKS)
    tile = starts // (32 * RUN) + steps // (4 * RUN)
    at = (((rows // 8).to(tl.int64) * tiles + tile) * 8 + rows % 8) * (4 * RUN) + steps % (4 * RUN)
    words = tl.load(weight[0] + at, inside & ((tile < tiles) | IS_WHOLE), 0)
    words = words.reshape(RUNS, BLOCKS // RUN, 4, RUN).permute(0, 1, 3, 2)
    words = words.reshape(RUNS, PAIRS, 4 * BLOCKS // PAIRS)

    blocks = starts // 32 + tl.arange(0, PAIRS) * (BLOCKS // PAIRS)
    group = (blocks // KIND[2]).to(tl.int64) * weight[2] + rows
    there = inside & ((blocks < tiles * RUN) | IS_WHOLE)
    if tl.bfloat16 == DTYPE and weight[1].dtype.element_ty == DTYPE:
        pairs = tl.load(weight[1].to(tl.pointer_type(tl.int32)) + group, there, 0)
        given = words, pairs.reshape(RUNS, PAIRS, 1)
        own = tl.inline_asm_elementwise(_DECODING, _REGISTERS, given, _EIGHT, True, 1)
    else:
        scale = load(weight[1] + 2 * group, there).reshape(RUNS, PAIRS, 1)
        offset = load(weight[1] + 2 * group + 1, there).reshape(RUNS, PAIRS, 1)
        own = ()
        for i in tl.static_range(8):
            own += (((words >> 4 * i & 15) - 8) * scale + offset,)
    even = tl.join(tl.join(own[0], own[2]), tl.join(own[1], own[3]))
    odd = tl.join(tl.join(own[4], own[6]), tl.join(own[5], own[7]))
    joined = tl.join(even, odd).reshape(RUNS, BLOCKS, 4, 2, 2, 2)  # c, both bits of q, and h
    joined = (
        joined.permute(0, 1, 3, 2, 4, 5)
        if len(rows.shape) == 3
        else joined.permute(0, 1, 3, 4, 2, 5)
    )
    return joined.reshape((rows + starts + tl.arange(0, LENGTH)).shape)


@triton.jit
def ordered(x: tl.tensor) -> tl.tensor:
    """In a split turn, a thread holds four neighbours, which must come from one word."""
    return x.reshape(x.numel // 32, 2, 2, 4, 2).permute(0, 1, 3, 2, 4).reshape(x.shape)
