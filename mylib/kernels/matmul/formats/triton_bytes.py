"""int8 and float8 weights in Triton. Both half types hold each value exactly."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from mylib.kernels.kit.triton_launch import architecture
from mylib.kernels.kit.triton_math import load
from mylib.kernels.matmul.formats import triton_floats

_SCALE, _ZERO_POINT = tl.constexpr(3), tl.constexpr(4)  # their places in the weight's tuple
_FIRST_WITH_E4M3 = 89


def describe(format: str, parts: Sequence[Tensor], dtype: torch.dtype) -> tuple[Any, Any]:
    data, *others = parts
    groups = others[0].shape[1] if others and others[0].ndim == 2 else 1
    group = data.shape[1] // groups if groups > 1 or len(others) > 1 else None
    code = "cast"
    if data.dtype == torch.float8_e5m2:
        data, code = data.view(torch.uint8), "e5m2"
    elif data.dtype != torch.int8 and architecture(data.device) < _FIRST_WITH_E4M3:
        data, code = data.view(torch.uint8), "e4m3"
    return (data, *data.stride(), *(part.contiguous() for part in others)), (group, code)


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
    tile = triton_floats.values(weight, rows, starts, inside, width, KIND, LENGTH, IS_WHOLE, DTYPE)
    if KIND[1] == "e5m2":  # the upper half of a float16
        tile = (tile.to(tl.uint16) << 8).to(tl.float16, bitcast=True)
    elif KIND[1] == "e4m3":
        bits = tile.to(tl.uint16)
        bits = tl.where((bits & 0x7F) == 0x7F, 0x7E00, (bits & 0x80) << 8 | (bits & 0x7F) << 7)
        tile = bits.to(tl.uint16).to(tl.float16, bitcast=True) * 256
    if tile.dtype != tl.int8 and tl.bfloat16 == DTYPE:  # the direct cast runs at a quarter rate
        tile = tile.to(tl.float16).to(tl.float32)
    if len(weight) > _ZERO_POINT:
        at = _group(rows, starts, width, KIND)
        tile = tile.to(DTYPE) - tl.load(weight[_ZERO_POINT] + at, inside, 0).to(DTYPE)
    return tile.to(DTYPE)


@triton.jit
def scales(
    weight: tl.tuple,
    rows: tl.tensor,
    starts: tl.tensor,
    inside: tl.tensor,
    width: tl.tensor,
    KIND: tl.constexpr,
) -> tl.tensor:
    scale = 1.0
    if len(weight) > _SCALE:
        at = rows if KIND[0] is None else _group(rows, starts, width, KIND)
        scale = load(weight[_SCALE] + at, inside)
    return scale


@triton.jit
def _group(rows: tl.tensor, starts: tl.tensor, width: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    return rows.to(tl.int64) * (width // KIND[0]) + starts // KIND[0]
