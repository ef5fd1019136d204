"""Where the C++ convolutions are expected to win, if they are not timed."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from mylib.kernels.conv import geometry
from mylib.kernels.conv.geometry import Axis
from mylib.registry.host import machine

_FEWEST_CHANNELS = 16  # that vectors run along. With fewer, most lanes are idle
_LEAST_WORK = 1 << 16  # multiply-adds
_MOST_TAPS = 15 * 15
_PADDING = "too many of its taps lie in the padding"

Numbers = Sequence[int]


def profitable(
    x: Tensor, weight: Tensor, stride: Numbers, padding: Numbers, dilation: Numbers, groups: int
) -> bool | str:
    filters, channels = weight.shape[:2]
    is_depthwise = groups == filters and channels == 1
    if reason := _why_slow(x, weight, lanes := filters if is_depthwise else filters // groups):
        return reason
    if groups > 1 and not is_depthwise and channels < _FEWEST_CHANNELS // 2:
        return "its groups are too narrow for the tile"
    axes = geometry.axes_of(x, weight, stride, padding, dilation) or []
    share = math.prod(
        _taps_in_image(axis, axis.outputs) / axis.outputs / axis.taps for axis in axes
    )
    is_small_depthwise = is_depthwise and max(axis.taps * axis.dilation for axis in axes) <= 7
    return is_small_depthwise or share >= _least_in_image(weight, lanes) or _PADDING


def profitable_transposed(
    x: Tensor, weight: Tensor, stride: Numbers, padding: Numbers, dilation: Numbers
) -> bool | str:
    if reason := _why_slow(x, weight, weight.shape[1]):
        return reason
    share = 1.0
    for axis in geometry.axes_of(x, weight, stride, padding, dilation) or []:
        if axis.taps < axis.stride or math.gcd(axis.stride, axis.dilation) > 1:
            return "some of its outputs meet no tap"
        size = (axis.size - 1) * axis.stride + (axis.taps - 1) * axis.dilation + 1 - 2 * axis.before
        share *= (
            _taps_in_image(axis._replace(size=size), axis.size) * axis.stride / size / axis.taps
        )
    return share >= _least_in_image(weight, weight.shape[1]) or _PADDING


def _least_in_image(weight: Tensor, lanes: int) -> float:
    """Of the taps. oneDNN skips those in the padding, where we copy windows and multiply zeros."""
    is_usual = lanes >= 2 * _FEWEST_CHANNELS and math.prod(weight.shape[2:]) <= _MOST_TAPS
    return 0.8 if is_usual else 0.95


def _why_slow(x: Tensor, weight: Tensor, lanes: int) -> str | None:
    if not machine.is_vectorised():
        return "the portable kernel is not expected to beat the library"
    if x.dtype == torch.bfloat16 and machine.multiplies_bfloat16():
        return "oneDNN multiplies bfloat16 natively here"
    if lanes < _FEWEST_CHANNELS:
        return "it has too few channels side by side for a vector"
    pixels = x.numel() // x.shape[1]
    is_product = pixels == x.shape[0]  # as in a squeeze-and-excite, where oneDNN's call costs more
    return (
        None
        if is_product or pixels * weight.numel() >= _LEAST_WORK
        else "it is too small to gain from"
    )


def _taps_in_image(axis: Axis, windows: int) -> int:
    total = 0
    for tap in range(axis.taps):
        place = tap * axis.dilation - axis.before  # in the first window
        first, last = max(-(place // axis.stride), 0), (axis.size - 1 - place) // axis.stride
        total += max(min(last, windows - 1) - first + 1, 0)
    return total
