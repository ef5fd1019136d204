"""Transposed convolutions along one or two axes, without groups."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

import torch.nn.functional as F
from torch import Tensor, rand, randn

from mylib.kernels.conv import epilogue, geometry, matchers, rules
from mylib.registry.declare.op import fused_op
from mylib.registry.definition.matcher import Found, Term

_WINDOW = ("stride", "padding", "output_padding", "dilation")


def _examples() -> list[dict[str, Any]]:
    image = {"x": randn(2, 19, 5, 6), "weight": randn(19, 21, 3, 3) / 7, "bias": randn(21)}
    window = {"stride": [2, 2], "padding": [1, 1], "output_padding": [1, 0]}
    line = {"x": randn(2, 19, 23), "weight": randn(19, 21, 8) / 6, "stride": [4], "padding": [2]}
    return [image | window | {"norm": [randn(21), rand(21) + 0.5], "steps": "relu(x)"}, line]


@fused_op("mylib::conv.transposed", examples=_examples)
def transposed(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sequence[int] = (1,),
    padding: Sequence[int] = (0,),
    output_padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    norm: Sequence[Tensor] = (),
    eps: float = 1e-5,
    steps: str = "x",
    operands: Sequence[Tensor] = (),
) -> Tensor:
    """As `conv`, for `F.conv_transpose1d` or `F.conv_transpose2d` with one group."""
    function = F.conv_transpose1d if weight.ndim == 3 else F.conv_transpose2d
    y = function(x, weight, bias, stride, padding, output_padding, 1, dilation)
    return epilogue.apply(y, norm, eps, steps, operands)


def _shape(*arguments: Any) -> tuple[Any, ...] | str:
    x, weight, _, stride, padding, extra, dilation = arguments[:7]
    axes = geometry.axes_of(x, weight, stride, padding, dilation)
    if axes is None or len(padding) > len(axes) or len(extra) not in (1, len(axes)):
        return geometry.NO_BATCH
    if weight.dtype != x.dtype or weight.shape[0] != x.shape[1]:
        return "the weight's dtype or channels are not the input's"
    if any(size == 0 for size in (*weight.shape, *x.shape[1:])):
        return "the weight or the image is empty"
    sizes = []
    for axis, more in zip(axes, [*extra] * len(axes), strict=False):
        reach = (axis.size - 1) * axis.stride + (axis.taps - 1) * axis.dilation + 1
        sizes.append(reach - 2 * axis.before + more)
        steps = axis.stride, axis.dilation
        if min(steps) < 1 or axis.before < 0 or not 0 <= more < max(steps) or sizes[-1] < 1:
            return "the padding does not fit the window"
    return x.shape[0], weight.shape[1], *sizes


def _walk(anchor: Term) -> Iterator[Found | str]:
    (x, weight, *bias), attrs = anchor.args, anchor.attrs
    if not attrs["transposed"]:
        return
    numbers = {name: list(attrs[name]) for name in _WINDOW}
    if attrs["groups"] != 1 or len(anchor.shape) > 4:
        yield "transposed convolutions with groups or three axes are left to Inductor"
    elif not all(type(n) is int for n in chain(*numbers.values())):
        yield matchers.VARYING_WINDOW
    else:
        given = numbers | {"x": x, "weight": weight, "bias": bias[0] if bias else None}
        yield from (Found(out, **given, **found) for out, found in matchers.endings(anchor))


epilogue.declare(transposed, _shape, rules.profitable_transposed)
transposed.matcher(anchor="convolution", yields=True)(_walk)
