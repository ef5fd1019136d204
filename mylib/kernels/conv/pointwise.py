"""The two kinds of 1 x 1 convolution in a squeeze-and-excite: of a mean, and behind a gate."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor, randn

from mylib.kernels.conv import epilogue, geometry, matchers, rules
from mylib.kernels.kit.rules import why_not_like
from mylib.registry.declare.op import fused_op
from mylib.registry.definition.matcher import Found, Term, holds


def _examples() -> list[dict[str, Any]]:
    layer = {"x": randn(2, 19, 9, 11), "weight": randn(21, 19, 1, 1) / 4, "bias": randn(21)}
    return [layer | {"gate": randn(2, 19, 1, 1)}, layer | {"mean": True, "steps": "relu(x)"}]


@fused_op("mylib::conv.pointwise", examples=_examples)
def pointwise(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    gate: Tensor | None = None,
    mean: bool = False,
    norm: Sequence[Tensor] = (),
    eps: float = 1e-5,
    steps: str = "x",
    operands: Sequence[Tensor] = (),
) -> Tensor:
    """As `conv` with a window of one pixel, of `x * gate`, or with `mean` of its pixels' mean.

    `gate` has a factor for each channel of each image.
    """
    x = x.mean([*range(2, x.ndim)], keepdim=True) if mean else x
    y = (F.conv1d if x.ndim == 3 else F.conv2d)(x if gate is None else x * gate, weight, bias)
    return epilogue.apply(y, norm, eps, steps, operands)


def _shape(x: Tensor, weight: Tensor, _: Any, gate: Any, mean: bool, *others: Any) -> Any:
    if (axes := geometry.axes_of(x, weight, [1], [0], [1])) is None:
        return geometry.NO_BATCH
    if any(axis.taps != 1 for axis in axes):
        return "the window is not one pixel"
    units = [1] * len(axes)
    unlike = why_not_like("gate", gate, (*x.shape[:2], *units), x.dtype)
    shape = x.shape[0], weight.shape[0], *(units if mean else x.shape[2:])
    return geometry.why_unfit(x, weight, 1, axes) or unlike or shape


def _walk(anchor: Term) -> Iterator[Found]:
    (x, weight, *bias), attrs = anchor.args, anchor.attrs
    is_dense = not attrs["transposed"] and attrs["groups"] == 1 and set(attrs["padding"]) == {0}
    if is_dense and {*weight.shape[2:], *attrs["stride"]} == {1} and (before := _prologue(x)):
        given = before | {"weight": weight, "bias": bias[0] if bias else None}
        yield from (Found(out, **given, **found) for out, found in matchers.endings(anchor))


def _prologue(x: Term) -> dict[str, Any] | None:
    rank = len(x.shape)
    mean = x.args[0] if x.op == "cast" and holds(x.args[0].dtype, x.dtype) else x
    if mean.op == "mean" and mean.attrs["dim"] == tuple(range(2, rank)) and mean.shape == x.shape:
        source = mean.args[0].args[0] if mean.args[0].op == "cast" else mean.args[0]
        return {"x": source, "mean": True} if source.dtype == x.dtype else None
    is_product = x.op == "mul" and isinstance(x.args[1], Term)
    for image, gate in (x.args, x.args[::-1]) if is_product else ():
        if image.shape == x.shape != gate.shape and gate.shape == (*x.shape[:2], *[1] * (rank - 2)):
            return {"x": image, "gate": gate}
    return None


epilogue.declare(pointwise, _shape, lambda x, weight: rules.profitable(x, weight, [1], [0], [1], 1))
pointwise.matcher(anchor="convolution", yields=True)(_walk)
