"""Convolutions along one or two axes, with a batch norm and steps before the result is stored."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor, rand, randn

from mylib.kernels.conv import geometry, gradients, libraries, matchers, rules
from mylib.kernels.kit import steps as kit
from mylib.kernels.kit.autocast import lowered
from mylib.kernels.kit.cuda import only_if_timed, triton_kernel, why_not_in_triton
from mylib.kernels.kit.formulas import wide
from mylib.kernels.kit.rules import FLOATS, both, why_not_like
from mylib.registry.declare.op import fused_op
from mylib.registry.definition import library_calls

__all__ = ["conv", "gradients"]


def _examples() -> list[dict[str, Any]]:
    image = {"x": randn(2, 19, 9, 11), "weight": randn(21, 19, 3, 3) / 13, "bias": randn(21)}
    norm = [randn(21), rand(21) + 0.5, randn(21), randn(21)]
    residual = {"steps": "relu(x + a0)", "operands": [randn(2, 21, 9, 11)]}
    line = {"x": randn(2, 37, 23), "weight": randn(37, 1, 4), "bias": randn(37)}
    return [
        image | {"padding": [1, 1], "norm": norm} | residual,
        line | {"padding": [3, 0], "groups": 37, "steps": "silu(x)"},
    ]


@fused_op("mylib::conv", examples=_examples)
def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sequence[int] = (1,),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    groups: int = 1,
    norm: Sequence[Tensor] = (),
    eps: float = 1e-5,
    steps: str = "x",
    operands: Sequence[Tensor] = (),
) -> Tensor:
    """`steps` of `F.conv1d` or `F.conv2d`, and of a batch norm in eval mode between them.

    `padding` may have two numbers for each axis: before and after. `norm` is empty, or has the mean
    and the variance, and perhaps a weight and then a bias.
    """
    axes = weight.ndim - 2
    if len(padding) == 2 * axes:
        x = F.pad(x, [side for i in range(axes)[::-1] for side in padding[2 * i : 2 * i + 2]])
        padding = [0]
    y = (F.conv1d if axes == 1 else F.conv2d)(x, weight, bias, stride, padding, dilation, groups)
    if norm:
        parts: list[Any] = [wide(part).reshape(-1, *[1] * axes) for part in norm]
        mean, variance, scale, shift = parts + [1, 0][len(parts) - 2 :]
        y = ((wide(y) - mean) * (variance + eps).rsqrt() * scale + shift).to(y.dtype)
    return kit.apply(steps, y, operands)


def _shape(*arguments: Any) -> tuple[Any, ...] | str:
    """The result's, or why no kernel takes the call."""
    x, weight, bias, stride, padding, dilation, groups, norm, _, steps, operands = arguments
    if (axes := geometry.axes_of(x, weight, stride, padding, dilation)) is None:
        return geometry.NO_BATCH
    if reason := geometry.why_unfit(x, weight, groups, axes):
        return reason
    if len(norm) not in (0, 2, 3, 4):
        return "a norm has two to four tensors"
    if kit.has_positions(steps):
        return "the steps of a convolution have no positions"
    shape, channels = geometry.shape_of(x, weight, axes), weight.shape[:1]
    reasons = (
        why_not_like("bias", bias, channels, x.dtype),
        *(why_not_like("norm", part, channels, *FLOATS) for part in norm),
        kit.why_unfit(steps, shape, operands),
    )
    return next(filter(None, reasons), shape)


@conv.fake
def _(*arguments: Any) -> Tensor:
    x, steps = arguments[0], arguments[-2]
    if isinstance(shape := _shape(*arguments), str) or x.dtype not in FLOATS:
        y = conv.reference(*arguments)
        shape, dtype = y.shape, y.dtype
    else:
        dtype = kit.dtype_of(steps, x.dtype)
    return x.new_empty_strided(shape, geometry.channels_last(shape), dtype=dtype)


@conv.autocast
def _(*arguments: Any) -> dict[str, Any]:
    return lowered(**dict(zip(("x", "weight", "bias"), arguments, strict=False)))


@conv.samples
def _(norm: Sequence[Tensor]) -> dict[str, Any]:
    return {"norm": [part.abs() + 0.5 if i == 1 else part for i, part in enumerate(norm)]}


def _supports(*arguments: Any) -> bool | str:
    return shape if isinstance(shape := _shape(*arguments), str) else True


def _is_in_triton(*arguments: Any) -> bool | str:
    x, weight, groups, steps = arguments[0], arguments[1], arguments[6], arguments[-2]
    if x.ndim != 3 or weight.shape[:2] != (groups, 1):
        return "cuDNN keeps all but the depthwise conv1d"
    return why_not_in_triton(steps) or True


conv.sets_layout = True
conv.matcher(anchor="convolution", yields=True)(matchers.conv)
conv.cpp_kernel(
    "conv.cpp",
    dtypes=FLOATS,
    supports=both(_supports, lambda *arguments: kit.why_not_built(arguments[-2]) or True),
    profitable=rules.profitable,
)
triton_kernel(
    conv, "conv.triton_conv", supports=both(_supports, _is_in_triton), profitable=only_if_timed
)
library_calls.declare(*libraries.CALLS)
