"""The operands of steps, read beside a tile of a result whose leading axes are folded into rows.

An operand is one flat tuple: its data, its stride along the columns if it varies along them, and
then, from the outermost axis inwards, how many rows a step along the axis spans and its stride.
It is flat because Triton 3.6 confuses calls whose tuples differ only in their nesting.
"""

from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from mylib.kernels.kit.triton_math import load


def operands_for(tensors: Sequence[Tensor], shape: Sequence[int]) -> tuple[tuple[Any, ...], ...]:
    """The kernel's argument for `load_operands`. Each tensor broadcasts to `shape`."""
    return tuple((x, *_walk(x, shape)) for x in tensors)


def is_whole_tile(operand: tuple[Any, ...]) -> bool:
    """Whether it varies along both the rows and the columns."""
    return len(operand) > 2 and len(operand) % 2 == 0


def _walk(x: Tensor, shape: Sequence[int]) -> list[int]:
    strides = [0] * (len(shape) - x.ndim)
    strides += [0 if size == 1 else step for size, step in zip(x.shape, x.stride(), strict=True)]
    axes: list[int] = []
    span, following = 1, 0
    for size, stride in zip(shape[-2::-1], strides[-2::-1], strict=True):
        if size > 1:
            if stride != following:  # or else it continues the axis within
                axes = [span, stride, *axes]
            span, following = span * size, stride * size
    return [strides[-1], *axes] if strides[-1] else axes


@triton.jit
def load_operands(
    operands: tl.tuple, rows: tl.tensor, cols: tl.tensor, count: tl.tensor, width: tl.tensor
) -> tl.tuple:
    """For `rows` of shape [n, 1] and `cols` of shape [1, m], in a result of [count, width]."""
    return [_load(operand, rows, cols, count, width) for operand in operands]


@triton.jit
def _load(
    operand: tl.tuple, rows: tl.tensor, cols: tl.tensor, count: tl.tensor, width: tl.tensor
) -> tl.tensor:
    FIRST: tl.constexpr = 2 - len(operand) % 2
    at, inside = operand[0], tl.full((), 1, tl.int1)
    if len(operand) > FIRST:
        inside = rows < count
    for i in tl.static_range(FIRST, len(operand), 2):
        at += (rows // operand[i]).to(tl.int64) * operand[i + 1]
        rows %= operand[i]
    if FIRST == 2:
        at += cols.to(tl.int64) * operand[1]
        inside = (inside & (cols < width)) if len(operand) > FIRST else cols < width
    return load(at, inside)
