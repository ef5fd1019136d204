"""The two gradients of a convolution without groups, as a training graph computes them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor, randn

from mylib.kernels.conv import geometry, rules
from mylib.kernels.kit.autocast import lowered
from mylib.kernels.kit.rules import FLOATS, why_not_like
from mylib.registry.declare.op import fused_op
from mylib.registry.definition.matcher import Found, Term

Numbers: TypeAlias = Sequence[int]

_OF_INPUT, _OF_WEIGHT = (True, False, False), (False, True, False)


def _example(third: Any) -> list[Any]:
    return [(randn(2, 21, 5, 6), randn(2, 19, 9, 11), third, [2, 2], [1, 1], [1, 1])]


def _weight_for(grad: Tensor, x: Tensor, given: Tensor | Numbers) -> Tensor:
    if isinstance(given, Tensor):
        return given
    return x.new_empty([*grad.shape[1:2], *x.shape[1:2], *given])


def _gradient(wanted: Sequence[bool], grad: Tensor, x: Tensor, weight: Tensor, *window: Any) -> Any:
    backward = torch.ops.aten.convolution_backward
    return backward(grad, x, weight, None, *window, False, [0], 1, wanted)[wanted.index(True)]


@fused_op("mylib::conv.input_gradient", examples=lambda: _example(randn(21, 19, 3, 3)))
def input_gradient(
    grad: Tensor, x: Tensor, weight: Tensor, stride: Numbers, padding: Numbers, dilation: Numbers
) -> Tensor:
    """The gradient of `x`, of which only the shape counts. `grad` is that of the result."""
    return _gradient(_OF_INPUT, grad, x, weight, stride, padding, dilation)


@fused_op("mylib::conv.weight_gradient", examples=lambda: _example([3, 3]))
def weight_gradient(
    grad: Tensor, x: Tensor, taps: Numbers, stride: Numbers, padding: Numbers, dilation: Numbers
) -> Tensor:
    """The gradient of a weight whose window has the sizes `taps`. `grad` is that of the result."""
    return _gradient(_OF_WEIGHT, grad, x, _weight_for(grad, x, taps), stride, padding, dilation)


def _supports(*arguments: Any) -> bool | str:
    grad, x, _, stride, padding, dilation = arguments
    weight = _weight_for(*arguments[:3])
    axes = geometry.axes_of(x, weight, stride, padding, dilation)
    if axes is None or len(padding) > len(axes):
        return geometry.NO_BATCH
    unlike = why_not_like("grad", grad, geometry.shape_of(x, weight, axes), x.dtype)
    return geometry.why_unfit(x, weight, 1, axes) or unlike or True


def _profitable(wanted: Sequence[bool], grad: Tensor, x: Tensor, *others: Any) -> bool | str:
    weight, (stride, padding, dilation) = _weight_for(grad, x, others[0]), others[1:]
    if wanted == _OF_INPUT:
        return rules.profitable_transposed(grad, weight, stride, padding, dilation)
    return rules.profitable(x, weight, stride, padding, dilation, 1)


def _walk(anchor: Term, wanted: Sequence[bool]) -> Iterator[Found | str]:
    attrs, (grad, x, weight) = anchor.attrs, anchor.args
    if attrs["output_mask"] != wanted:
        return
    numbers = {name: list(attrs[name]) for name in ("stride", "padding", "dilation")}
    numbers |= {"taps": list(weight.shape[2:])} if wanted == _OF_WEIGHT else {}
    if attrs["transposed"] or attrs["groups"] != 1:
        yield "the gradients of transposed and grouped convolutions are left to Inductor"
    elif all(type(n) is int for values in numbers.values() for n in values):
        tensors = {"grad": grad, "x": x} | ({"weight": weight} if wanted == _OF_INPUT else {})
        yield from (Found(out, **tensors, **numbers) for out in anchor.users)


def _declare(op: Any, wanted: Sequence[bool]) -> None:
    @op.fake
    def _(*arguments: Any) -> Tensor:
        like = arguments[1] if wanted == _OF_INPUT else _weight_for(*arguments[:3])
        like = like if _supports(*arguments) is True else op.reference(*arguments)
        return like.new_empty_strided(like.shape, geometry.channels_last(like.shape))

    @op.autocast
    def _(*arguments: Any) -> dict[str, Any]:
        named = zip(("grad", "x", "weight"), arguments, strict=False)
        return lowered(**{name: x for name, x in named if isinstance(x, Tensor)})

    op.sets_layout = True
    op.matcher(anchor="convolution_backward")(lambda anchor: _walk(anchor, wanted))
    op.cpp_kernel(
        "conv.cpp",
        dtypes=FLOATS,
        supports=_supports,
        profitable=lambda *given: _profitable(wanted, *given),
    )


_declare(input_gradient, _OF_INPUT)
_declare(weight_gradient, _OF_WEIGHT)
