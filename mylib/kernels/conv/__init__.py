"""Convolutions along one or two axes, with a batch norm and steps before the result is stored."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor, rand, randn

from mylib.kernels.conv import epilogue, geometry, gradients, libraries, matchers, rules
from mylib.kernels.kit.cuda import only_if_timed, triton_kernel, why_not_in_triton
from mylib.kernels.kit.rules import both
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
    y = geometry.convolved(x, weight, bias, stride, padding, dilation, groups)
    return epilogue.apply(y, norm, eps, steps, operands)


def _shape(*arguments: Any) -> tuple[Any, ...] | str:
    x, weight, _, stride, padding, dilation, groups = arguments[:7]
    if (axes := geometry.axes_of(x, weight, stride, padding, dilation)) is None:
        return geometry.NO_BATCH
    return geometry.why_unfit(x, weight, groups, axes) or geometry.shape_of(x, weight, axes)


def _is_in_triton(*arguments: Any) -> bool | str:
    x, weight, groups, steps = arguments[0], arguments[1], arguments[6], arguments[-2]
    if x.ndim != 3 or weight.shape[:2] != (groups, 1):
        return "cuDNN keeps all but the depthwise conv1d"
    return why_not_in_triton(steps) or True


_supports = epilogue.declare(conv, _shape, rules.profitable)
conv.matcher(anchor="convolution", yields=True)(matchers.conv)
triton_kernel(
    conv, "conv.triton_conv", supports=both(_supports, _is_in_triton), profitable=only_if_timed
)
library_calls.declare(*libraries.CALLS)

# An overload is declared after its op.
from mylib.kernels.conv import frozen, pointwise, pooled, transposed  # noqa: E402, F401

for _op in (conv, pointwise.pointwise, pooled.pooled):
    _op.when_frozen["weight"] = frozen.frozen_weight
