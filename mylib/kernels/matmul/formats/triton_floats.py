"""Float weights in Triton, and the three functions that every format gives the product."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor


def describe(format: str, parts: Sequence[Tensor], dtype: torch.dtype) -> tuple[Any, Any]:
    """The weight as a flat tuple of tensors and ints, and its kind, which is compiled in.

    The kind starts with how many values of a row share a scale: a multiple of 16, or None for all.
    `dtype` is the input's.
    """
    return (parts[0], *parts[0].stride()), (None,)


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
    """Runs of `LENGTH` unscaled values along a new last axis, as `DTYPE` or float32.

    `rows`, `starts` and `inside` broadcast, with a last axis of 1. No run crosses a group. A row
    has `width` values, and with `IS_WHOLE` no run that is `inside` passes its end. What lies
    outside must be finite.
    """
    steps = tl.arange(0, LENGTH)
    at = rows.to(tl.int64) * weight[1] + (starts + steps).to(tl.int64) * weight[2]
    return tl.load(weight[0] + at, inside if IS_WHOLE else inside & (steps < width - starts), 0.0)


@triton.jit
def scales(
    weight: tl.tuple,
    rows: tl.tensor,
    starts: tl.tensor,
    inside: tl.tensor,
    width: tl.tensor,
    KIND: tl.constexpr,
) -> tl.tensor:
    """The float32 scale of each run."""
    return 1.0
