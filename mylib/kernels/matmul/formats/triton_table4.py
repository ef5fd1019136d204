"""Weights of 4-bit indices into a table, in Triton: `table4`, and bitsandbytes' two."""

import functools
import struct
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from mylib.kernels.kit.triton_launch import ptx
from mylib.kernels.kit.triton_math import load
from mylib.kernels.matmul.formats import bnb

_NESTED_BLOCK = tl.constexpr(bnb.NESTED_BLOCK)
_WORDS = tl.constexpr(17)  # their place in the kind


def _lookup() -> Any:
    """Looks up four bytes, $4, in a table of 16-bit floats, and gives a pair for each.

    The table is eight words: the entries' low bytes, and then their high ones. `prmt` picks four of
    eight bytes by four indices, so it takes one for either half of the table, and one to choose.
    """
    words = [f"${5 + 4 * index}" for index in range(8)]  # each is passed once for each byte
    lines = [
        ".reg .b32 within, half, a, b, low, high",
        "and.b32 within, $4, 0x77777777",
        "shr.u32 half, $4, 1",
        "lop3.b32 half, half, 0x44444444, 0x32103210, 0xEA",
    ]
    for first in (0, 2):
        for name, (w, x, y, z) in (("low", words[:4]), ("high", words[4:])):
            lines += [f"prmt.b32 a, {w}, {x}, within", f"prmt.b32 b, {y}, {z}, within"]
            lines.append(f"prmt.b32 {name}, a, b, half")
        lines += [
            f"prmt.b32 ${first}, low, high, 0x4051",
            f"prmt.b32 ${first + 1}, low, high, 0x6273",
        ]
        lines += ["shr.u32 within, within, 16", "shr.u32 half, half, 16"]
    return ptx(lines)


_LOOKUP, _REGISTERS = _lookup(), tl.constexpr(",".join(["=&r"] * 4 + ["r"] * 33))


def describe(format: str, parts: Sequence[Tensor], dtype: torch.dtype) -> tuple[Any, Any]:
    group = 2 * parts[0].shape[1] // parts[1].shape[1]
    return tuple(part.contiguous() for part in parts), (group, *_named_table(format, dtype))


@functools.cache
def _named_table(format: str, dtype: torch.dtype) -> tuple[float, ...]:
    """The entries that the format's name stands for, and their words for `_lookup`."""
    if format not in bnb.TABLES:
        return ()
    entries = [float(x) for x in bnb.TABLES[format]]
    if dtype == torch.float16:
        bits = struct.pack("<16e", *entries)
    else:  # no entry is a tie
        wide = struct.unpack("16I", struct.pack("16f", *entries))
        bits = struct.pack("<16H", *((x + 0x8000) >> 16 for x in wide))
    return *entries, *struct.unpack("<8i", bits[::2] + bits[1::2])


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
    IS_NAMED: tl.constexpr = len(KIND) > 1
    at = rows.to(tl.int64) * (width // 32 * 16) + starts // LENGTH * (LENGTH // 2)
    packed = tl.load(weight[0] + at + tl.arange(0, LENGTH // 2), inside, 0)
    if tl.float32 == DTYPE or not (IS_NAMED or weight[2].dtype.element_ty == DTYPE):
        first, second = _entries(weight, packed >> 4, KIND), _entries(weight, packed & 15, KIND)
    else:
        given = (packed,)  # type: tuple[Any, ...]
        for i in tl.static_range(8):
            given += (
                tl.full([1], KIND[_WORDS + i], tl.int32) if IS_NAMED else _word(weight[2], i),
            )
        pairs = tl.inline_asm_elementwise(_LOOKUP, _REGISTERS, given, tl.int32, True, 4)
        first, second = tl.inline_asm_elementwise(
            "mov.b32 {$0, $1}, $2;", "=h,=h,r", (pairs,), (tl.int16, tl.int16), True, 1
        )
        first, second = first.to(DTYPE, bitcast=True), second.to(DTYPE, bitcast=True)
    return tl.interleave(first, second)


@triton.jit
def _entries(weight: tl.tuple, indices: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    found = tl.zeros(indices.shape, tl.float32)
    for i in tl.static_range(16):
        entry = KIND[1 + i] if len(KIND) > 1 else tl.load(weight[2] + i).to(tl.float32)
        found = tl.where(indices == i, entry, found)
    return found


@triton.jit
def _word(table: tl.tensor, INDEX: tl.constexpr) -> tl.tensor:
    """As a tile: after any use of a scalar, Triton takes the weights through shared memory."""
    word = tl.zeros([1], tl.int32)
    for i in tl.static_range(4):
        entry = tl.load(table + tl.full([1], INDEX % 4 * 4 + i, tl.int32))
        word |= (entry.to(tl.int16, bitcast=True).to(tl.int32) >> INDEX // 4 * 8 & 0xFF) << 8 * i
    return word


@triton.jit
def scales(
    weight: tl.tuple,
    rows: tl.tensor,
    starts: tl.tensor,
    inside: tl.tensor,
    width: tl.tensor,
    KIND: tl.constexpr,
) -> tl.tensor:
    at = rows.to(tl.int64) * (width // KIND[0]) + starts // KIND[0]
    scale = tl.load(weight[1] + at, inside, 0)
    if len(weight) > 3:
        outer = load(weight[2] + at // _NESTED_BLOCK, inside)
        scale = load(weight[3] + scale.to(tl.int32), inside) * outer + tl.load(weight[4])
    return scale.to(tl.float32)
