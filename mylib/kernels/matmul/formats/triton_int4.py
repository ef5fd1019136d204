"""The CPU's packed int4 weights in Triton, for direct calls. CUDA's own packing is `tiled4`."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from mylib.kernels.kit.triton_math import load
from mylib.kernels.matmul.formats import int4
from mylib.kernels.matmul.formats.triton_floats import scales

__all__ = ["describe", "scales", "values"]


def describe(format: str, parts: Sequence[Tensor], dtype: torch.dtype) -> tuple[Any, Any]:
    packed, pairs = (part.contiguous() for part in parts)
    group = 2 * packed.shape[1] // len(pairs)
    return (packed, pairs, len(packed)), (group, *int4.blocking())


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
    """Already scaled, since an offset follows the scale."""
    BLOCK: tl.constexpr = KIND[1]
    first, place = rows // BLOCK * BLOCK, rows % BLOCK
    half = tl.minimum(weight[2] - first, BLOCK) // 2
    is_split = (half == BLOCK // 2) & KIND[2]
    byte = tl.where(is_split, place % (BLOCK // 2), place // 2)
    shift = 4 * tl.where(is_split, place // (BLOCK // 2), place % 2)
    run = weight[0] + first.to(tl.int64) * (width // 2) + starts * half + byte
    codes = tl.load(run + tl.arange(0, LENGTH) * half, inside, 0).to(tl.int32) >> shift & 15
    pair = weight[1] + 2 * (tl.cast(starts // KIND[0], tl.int64) * weight[2] + rows)
    return (codes - 8) * load(pair, inside) + load(pair + 1, inside)
