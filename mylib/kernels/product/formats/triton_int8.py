"""int8 weights in Triton. One scale for a whole row is applied to the sums, and others to tiles."""

from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from mylib.kernels.kit.triton_math import hidden, load
from mylib.kernels.product.formats.triton_floats import read as read_values

_SCALE, _ZERO_POINT = tl.constexpr(3), tl.constexpr(4)  # their places in the weight's tuple


def describe(parts: Sequence[Tensor]) -> tuple[tuple[Any, ...], int | None]:
    values, *others = parts
    groups = others[0].shape[1] if others and others[0].ndim == 2 else 1
    group = values.shape[1] // groups if groups > 1 or len(others) > 1 else None
    return (values, *values.stride(), *(part.contiguous() for part in others)), group


@triton.jit
def read(
    weight: tl.tuple,
    first: tl.tensor,
    cols: tl.tensor,
    left: tl.tensor,
    real: tl.tensor,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    tile = read_values(weight, first, cols, left, real, WIDTH, GROUP, PRECISION)
    if GROUP is not None:
        group = cols.to(tl.int64) * (WIDTH // GROUP) + first // GROUP
        tile = tile.to(tl.float32)
        if len(weight) > _ZERO_POINT:
            tile -= load(weight[_ZERO_POINT] + group, real)
        tile *= load(weight[_SCALE] + group, real)
    if PRECISION == "exact":
        tile = hidden(tile)
    return tile


@triton.jit
def finish(
    weight: tl.tuple, sums: tl.tensor, cols: tl.tensor, real: tl.tensor, GROUP: tl.constexpr
) -> tl.tensor:
    if GROUP is None and len(weight) > _SCALE:
        sums *= load(weight[_SCALE] + cols, real)
    return sums
