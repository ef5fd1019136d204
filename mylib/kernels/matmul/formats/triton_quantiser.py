"""Rounding a product's input to 8-bit integers in Triton, step for step as activations.py does."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mylib.kernels.kit.triton_launch import launch
from mylib.kernels.kit.triton_math import load, to_bfloat16
from mylib.kernels.matmul.formats import activations

_GROUP, _BLOCK = tl.constexpr(activations.GROUP), tl.constexpr(1024)
_TINY = tl.constexpr(torch.finfo(torch.float32).tiny)
_EPSILON = tl.constexpr(torch.finfo(torch.float32).eps)
_NAN = tl.constexpr(0x7FC00000)
_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
_WIDEST_FOR_INT32 = 2**17 - 1


@triton.jit
def _held(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return to_bfloat16(x) if tl.bfloat16 == DTYPE else x.to(DTYPE).to(tl.float32)


@triton.jit
def _over(x: tl.tensor, DIVISOR: tl.constexpr) -> tl.tensor:
    """Eager divides by a number on the CPU, and multiplies by its reciprocal on CUDA."""
    return tl.div_rn(x, DIVISOR) if _INTERPRETED else x * (1 / DIVISOR)


@triton.jit
def _at_least(x: tl.tensor, LEAST: tl.constexpr) -> tl.tensor:
    return tl.where(x < LEAST, LEAST, x)  # which keeps a NaN


@triton.jit
def _rounded(x: tl.tensor) -> tl.tensor:
    """To even. Beyond 2^22 it is only near, which a clamp to a byte does not see."""
    return (x + 12582912.0) - 12582912.0


@triton.jit
def _byte(x: tl.tensor) -> tl.tensor:
    """A NaN becomes zero. Its row has a scale of NaN."""
    return tl.where(x == x, tl.minimum(tl.maximum(x, -128.0), 127.0), 0.0)


@triton.jit
def _largest(x: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    """NaN if a value is, where `tl.max` would pass over it."""
    is_nan = tl.max((x != x).to(tl.int32), AXIS)
    return tl.where(is_nan > 0, (is_nan * _NAN).to(tl.float32, bitcast=True), tl.max(x, AXIS))


@triton.jit
def _block(row: tl.tuple, first: tl.tensor) -> tl.tensor:
    start, stride, width = row
    cols = first + tl.arange(0, _BLOCK)
    return load(start + cols.to(tl.int64) * stride, cols < width)


@triton.jit
def _bounds(row: tl.tuple) -> tl.tuple:
    """Zero counts too."""
    below, above = tl.zeros([_BLOCK], tl.float32), tl.zeros([_BLOCK], tl.float32)
    for first in range(0, row[2], _BLOCK):
        x = _block(row, first)
        below = tl.maximum(below, -x, propagate_nan=tl.PropagateNan.ALL)
        above = tl.maximum(above, x, propagate_nan=tl.PropagateNan.ALL)
    return -_largest(below, 0), _largest(above, 0)


@triton.jit
def _by_groups(x: tl.tensor) -> tl.tensor:
    even, odd = x.reshape(_BLOCK // _GROUP, _GROUP // 2, 2).split()
    both, either = tl.abs(even + odd), tl.maximum(tl.abs(even), tl.abs(odd))
    peak = _largest(tl.where(either > both, either, both), 1)[:, None]
    scale = _at_least(_over(peak, 127.0), _TINY)
    groups = x.reshape(_BLOCK // _GROUP, _GROUP)
    return (_rounded(groups * tl.div_rn(1.0, scale)) * scale).reshape(_BLOCK)


@triton.jit
def _quantise(
    x: tl.tuple, codes: tl.tensor, scales: tl.tensor, width: tl.tensor, KIND: tl.constexpr
) -> None:
    index = tl.program_id(0).to(tl.int64)
    row = x[0] + index * x[1], x[2], width
    DTYPE: tl.constexpr = x[0].dtype.element_ty
    if scales is not None:
        low, high = _bounds(row)
        if KIND == "symmetric":
            peak = tl.where(-low > high, -low, high)
            scale = _at_least(_held(_over(peak, 127.5), DTYPE), _EPSILON)
        else:
            step = _held(_over(_held(high - low, DTYPE), 255.0), DTYPE)
            scale = _held(_at_least(step, _TINY), DTYPE)
            scale += scale - scale  # an infinity becomes NaN, as in `_asymmetric`
            zero = _byte(_held(-128 - _rounded(_held(tl.div_rn(low, scale), DTYPE)), DTYPE))
        inverse = tl.div_rn(1.0, scale)
        tl.store(scales + index, scale)
    for first in range(0, width, _BLOCK):
        values = _block(row, first)
        if KIND == "given":
            values = _byte(values).to(tl.int32)
        elif KIND == "symmetric":
            values = _byte(_rounded(values * inverse))
        elif KIND == "asymmetric":
            values = _byte(_rounded(_held(values * _held(inverse, DTYPE), DTYPE)) + zero) - zero
        else:
            values = _by_groups(values)
        cols = first + tl.arange(0, _BLOCK)
        tl.store(codes + index * width + cols, values, cols < width)


def quantised(x: Tensor, kind: str, is_grouped: bool) -> tuple[Tensor, Tensor | None]:
    """A matrix of codes, and perhaps a scale for each row. `is_grouped` speaks of the weights.

    Codes are int8 where one integer sum can run over a whole row. Otherwise they are float16, which
    holds them less their zero point too. The kind "groups" gives its rounded values as float32.
    """
    rows, width = x.shape
    is_whole_sum = kind != "asymmetric" and not is_grouped and width <= _WIDEST_FOR_INT32
    dtype = torch.float32 if kind == "groups" else torch.int8 if is_whole_sum else torch.float16
    codes = x.new_empty(x.shape, dtype=dtype)
    scales = x.new_empty(rows, dtype=torch.float32) if kind.endswith("symmetric") else None
    given = (x, *x.stride()), codes, scales, width, kind
    launch(_quantise, x.device, rows, *given, enable_fp_fusion=False)  # it would skip a rounding
    return codes, scales
