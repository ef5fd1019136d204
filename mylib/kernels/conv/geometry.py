"""How a convolution's window moves, and which calls the kernels take."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor

NO_BATCH = "the input is no batch with one or two spatial axes, and numbers for each"


class Axis(NamedTuple):
    size: Any
    taps: Any
    stride: int
    dilation: int
    before: int
    after: int

    @property
    def room(self) -> Any:
        """How far the window can move."""
        return self.size + self.before + self.after - self.dilation * (self.taps - 1) - 1

    @property
    def outputs(self) -> Any:
        return self.room // self.stride + 1


def axes_of(
    x: Tensor,
    weight: Tensor,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
) -> list[Axis] | None:
    """None unless this is a batch with one or two axes, and there are numbers for each."""
    count = x.ndim - 2
    stride, padding, dilation = (
        [*values] * (count if len(values) == 1 else 1) for values in (stride, padding, dilation)
    )
    sides = [padding[::2], padding[1::2]] if len(padding) == 2 * count else [padding] * 2
    columns = [x.shape[2:], weight.shape[2:], stride, dilation, *sides]
    if count not in (1, 2) or any(len(column) != count for column in columns):
        return None
    return [Axis(*values) for values in zip(*columns, strict=True)]


def convolved(
    x: Tensor, weight: Tensor, bias: Any, stride: Any, padding: Any, *others: Any
) -> Tensor:
    """`padding` may have two numbers for each axis: before and after."""
    axes = weight.ndim - 2
    if len(padding) == 2 * axes:
        x = F.pad(x, [side for i in range(axes)[::-1] for side in padding[2 * i : 2 * i + 2]])
        padding = [0]
    return (F.conv1d if axes == 1 else F.conv2d)(x, weight, bias, stride, padding, *others)


def shape_of(x: Tensor, weight: Tensor, axes: Sequence[Axis]) -> tuple[Any, ...]:
    return x.shape[0], weight.shape[0], *(axis.outputs for axis in axes)


def channels_last(shape: Sequence[Any]) -> list[Any]:
    """The strides of a result."""
    strides = [shape[1]]
    for size in reversed(shape[2:]):
        strides.insert(0, strides[0] * size)
    return [strides[0], 1, *strides[1:]]


def why_unfit(x: Tensor, weight: Tensor, groups: int, axes: Sequence[Axis]) -> str | None:
    if weight.dtype != x.dtype:
        return f"`weight` is {weight.dtype}, not {x.dtype}"
    if any(size == 0 for size in (*weight.shape, *x.shape[1:])):
        return "the weight or the image is empty"
    if groups < 1 or weight.shape[0] % groups != 0 or weight.shape[1] * groups != x.shape[1]:
        return "the weight's channels do not fit the input's and the groups"
    for axis in axes:
        if min(axis.stride, axis.dilation) < 1 or min(axis.before, axis.after) < 0 or axis.room < 0:
            return "the window does not fit the padded input"
    return None
