"""Float weights in Triton, and the three functions that every format gives the product."""

from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl
from torch import Tensor


def describe(parts: Sequence[Tensor]) -> tuple[tuple[Any, ...], int | None]:
    """The weight as a flat tuple of tensors and ints, and its group.

    A group is a run along a row that no tile may cross. It is a multiple of 16, or None.
    """
    return (parts[0], *parts[0].stride()), None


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
    """A [depth, columns] tile from the depth `first` on. It is zero but where `left` and `real`.

    `cols` are output features, and `WIDTH` is the length of a row.
    """
    depths = tl.arange(0, left.shape[0])[:, None].to(tl.int64)
    pointers = weight[0] + cols.to(tl.int64) * weight[1] + depths * weight[2]
    return tl.load(pointers + tl.cast(first, tl.int64) * weight[2], left & real, other=0)


@triton.jit
def finish(
    weight: tl.tuple, sums: tl.tensor, cols: tl.tensor, real: tl.tensor, GROUP: tl.constexpr
) -> tl.tensor:
    """The product, from the float32 sums over the tiles."""
    return sums
