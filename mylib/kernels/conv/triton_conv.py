"""The depthwise convolution along one axis in Triton, as state-space layers have it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from mylib.kernels.conv import geometry
from mylib.kernels.kit.steps import dtype_of
from mylib.kernels.kit.triton_launch import ceil_div, dense, launch
from mylib.kernels.kit.triton_math import load
from mylib.kernels.kit.triton_operands import load_operands, operands_for
from mylib.kernels.kit.triton_steps import steps_function

_PIXELS, _CHANNELS = 32, 64


@triton.jit(do_not_specialize=["count", "size", "length"])
def _depthwise(
    x: tl.tuple,
    weight: tl.tensor,
    bias: tl.tensor,
    norm: tl.tuple,
    eps: tl.tensor,
    operands: tl.tuple,
    out: tl.tensor,
    count: tl.tensor,
    size: tl.tensor,
    length: tl.tensor,
    channels: tl.tensor,
    window: tl.tuple,
    STEPS: tl.constexpr,
    PIXELS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """A row of the tile is one of `count` outputs. A line has `size` inputs, `length` outputs."""
    taps, stride, dilation, before = window
    across = tl.cdiv(channels, CHANNELS)
    rows = (tl.program_id(0).to(tl.int64) // across * PIXELS + tl.arange(0, PIXELS))[:, None]
    cols = (tl.program_id(0) % across * CHANNELS + tl.arange(0, CHANNELS))[None, :]
    real = cols < channels
    inside = (rows < count) & real
    lines, place = x[0] + rows // length * x[1] + cols.to(tl.int64) * x[2], rows % length
    sums = tl.zeros([PIXELS, CHANNELS], tl.float32)
    for tap in range(taps):
        at = place * stride - before + tap * dilation
        values = load(lines + at * x[3], inside & (at >= 0) & (at < size))
        sums += values * load(weight + cols.to(tl.int64) * taps + tap, real)
    if bias is not None:
        sums += load(bias + cols, real)
    if len(norm) > 0:
        sums = (sums - load(norm[0] + cols, real)) / tl.sqrt_rn(load(norm[1] + cols, real) + eps)
    if len(norm) > 2:
        sums *= load(norm[2] + cols, real)
    if len(norm) > 3:
        sums += load(norm[3] + cols, real)
    results = STEPS(sums, load_operands(operands, rows, cols, count, channels))
    tl.store(out + rows * channels + cols, results[0], inside)


def conv(x: Tensor, weight: Tensor, bias: Tensor | None, *others: Any) -> Tensor:
    stride, padding, dilation, _, norm, eps, steps, operands = others
    axes = geometry.axes_of(x, weight, stride, padding, dilation)
    assert axes is not None
    (axis,), shape = axes, geometry.shape_of(x, weight, axes)
    batch, channels, length = shape
    out = x.new_empty_strided(shape, geometry.channels_last(shape), dtype=dtype_of(steps, x.dtype))
    launch(
        _depthwise,
        x.device,
        ceil_div(batch * length, _PIXELS) * ceil_div(channels, _CHANNELS),
        (x, *x.stride()),
        weight.contiguous(),
        dense(bias),
        tuple(part.contiguous() for part in norm),
        eps,
        operands_for(_channels_last(operands, shape), (batch, length, channels)),
        out,
        batch * length,
        axis.size,
        length,
        channels,
        (axis.taps, axis.stride, axis.dilation, axis.before),
        steps_function(steps),
        _PIXELS,
        _CHANNELS,
    )
    return out


def _channels_last(operands: Sequence[Tensor], shape: Sequence[int]) -> list[Tensor]:
    return [operand.expand(shape).mT for operand in operands]
