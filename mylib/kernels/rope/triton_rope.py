"""Rotary embeddings in Triton."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from mylib.kernels.kit.triton_launch import ceil_div, launch, power_of_two
from mylib.kernels.kit.triton_math import load

_TILE = 2048


@triton.jit
def _pairs(
    operand: tl.tuple,
    index: tl.tuple,
    present: tl.tensor,
    INTERLEAVED: tl.constexpr,
    PER_PAIR: tl.constexpr,
    HALF: tl.constexpr,
    COLS: tl.constexpr,
) -> tl.tuple:
    """The first and the second members of each pair. `operand` is the data and three strides."""
    start = operand[0] + index[0] * operand[1] + index[1] * operand[2] + index[2] * operand[3]
    if PER_PAIR:
        cols = tl.arange(0, COLS)[None, :]
        first = load(start + cols, present & (cols < HALF))
        second = first
    elif INTERLEAVED:
        cols = tl.arange(0, 2 * COLS)[None, :]
        both = load(start + cols, present & (cols < 2 * HALF))
        first, second = tl.split(both.reshape(both.shape[0], COLS, 2))
    else:
        cols = tl.arange(0, COLS)[None, :]
        first = load(start + cols, present & (cols < HALF))
        second = load(start + HALF + cols, present & (cols < HALF))
    return first, second


@triton.jit(do_not_specialize=["middle", "inner"])
def _rotate(
    x: tl.tuple,
    cos: tl.tuple,
    sin: tl.tuple,
    out: tl.tensor,
    middle: tl.tensor,
    inner: tl.tensor,
    INTERLEAVED: tl.constexpr,
    PER_PAIR: tl.constexpr,
    REVERSE: tl.constexpr,
    BACKWARD: tl.constexpr,
    HALF: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    # A program stays within one index of the two outer axes, which spares a division per row.
    program, strips = tl.program_id(0), tl.cdiv(inner, ROWS)
    outer = (program // strips).to(tl.int64)
    rows = (program % strips).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    index, present = (outer // middle, outer % middle, rows), rows < inner
    x1, x2 = _pairs(x, index, present, INTERLEAVED, False, HALF, COLS)
    cos1, cos2 = _pairs(cos, index, present, INTERLEAVED, PER_PAIR, HALF, COLS)
    sin1, sin2 = _pairs(sin, index, present, INTERLEAVED, PER_PAIR, HALF, COLS)
    if REVERSE:
        sin1, sin2 = -sin1, -sin2
    if BACKWARD:  # the transposed rotation
        sin1, sin2 = -sin2, -sin1
    first, second = x1 * cos1 - x2 * sin1, x2 * cos2 + x1 * sin2
    start = out + (outer * inner + rows) * (2 * HALF)
    if INTERLEAVED:
        cols = tl.arange(0, 2 * COLS)[None, :]
        both = tl.join(first, second).reshape(ROWS, 2 * COLS)
        tl.store(start + cols, both, present & (cols < 2 * HALF))
    else:
        cols = tl.arange(0, COLS)[None, :]
        tl.store(start + cols, first, present & (cols < HALF))
        tl.store(start + HALF + cols, second, present & (cols < HALF))


def _with_strides(tensor: Tensor, shape: tuple[int, ...]) -> tuple[Any, ...]:
    """`tensor` broadcast to `shape`, read as four axes of which the last is contiguous."""
    if tensor.stride(-1) != 1:
        tensor = tensor.contiguous()
    if len(shape) > 4:
        tensor = tensor.expand(shape).flatten(0, -4)
    strides = [0 if n == 1 else step for n, step in zip(tensor.shape, tensor.stride(), strict=True)]
    return tensor, *[0] * (4 - tensor.ndim), *strides[:-1]


def _turn(
    x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, reverse: bool = False, *, backward: bool
) -> Tensor:
    out = x.new_empty(x.shape)
    if x.numel() == 0:
        return out
    middle, inner, width = (1, 1, *x.shape)[-3:]
    cols = power_of_two(width // 2)
    rows = max(_TILE // 2 // cols, 1)
    programs = x.numel() // (inner * width) * ceil_div(inner, rows)
    operands = [
        _with_strides(tensor, (*x.shape[:-1], tensor.shape[-1])) for tensor in (x, cos, sin)
    ]
    per_pair = cos.shape[-1] != width
    sizes = middle, inner, interleaved, per_pair, reverse, backward, width // 2, rows, cols
    launch(_rotate, x.device, programs, *operands, out, *sizes)
    return out


def rope(*arguments: Any) -> Tensor:
    return _turn(*arguments, backward=False)


def rope_backward(grads: Any, inputs: Any, outputs: Any, saved: Any, needs_grad: Any) -> Tensor:
    return _turn(grads[0], *inputs[1:], backward=True)


rope_rounded, rope_backward_rounded = rope, rope_backward
