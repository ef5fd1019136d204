"""A convolution of an image, with the max or average pooling after it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any, Literal

import torch.nn.functional as F
from torch import Tensor, randn

from mylib.kernels.conv import epilogue, geometry, matchers, rules
from mylib.registry.declare.op import fused_op
from mylib.registry.definition.matcher import Found, Term

_MAX_POOLS = ("prims::_low_memory_max_pool_with_offsets", "max_pool2d_with_indices")
_LARGEST_WINDOW = 25  # the average of more would need a sum in levels


def _examples() -> list[dict[str, Any]]:
    layer = {"x": randn(2, 3, 19, 23), "weight": randn(21, 3, 3, 3) / 5, "bias": randn(21)}
    return [layer | {"pool_window": [3], "pool_padding": [1], "steps": "relu(x)"}]


@fused_op("mylib::conv.pooled", examples=_examples)
def pooled(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sequence[int] = (1,),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    groups: int = 1,
    pool: Literal["max", "average"] = "max",
    pool_window: Sequence[int] = (2,),
    pool_stride: Sequence[int] = (2,),
    pool_padding: Sequence[int] = (0,),
    norm: Sequence[Tensor] = (),
    eps: float = 1e-5,
    steps: str = "x",
    operands: Sequence[Tensor] = (),
) -> Tensor:
    """`F.max_pool2d` or `F.avg_pool2d` of what `conv` gives."""
    y = geometry.convolved(x, weight, bias, stride, padding, dilation, groups)
    function: Any = F.max_pool2d if pool == "max" else F.avg_pool2d
    y = epilogue.apply(y, norm, eps, steps, operands)
    return function(y, [*pool_window], [*pool_stride], [*pool_padding])


def _shape(*arguments: Any) -> tuple[Any, ...] | str:
    x, weight, _, stride, padding, dilation, groups, _, *pooling = arguments[:11]
    if x.ndim != 4 or (axes := geometry.axes_of(x, weight, stride, padding, dilation)) is None:
        return "the input is no batch of images, with numbers for each axis"
    if reason := geometry.why_unfit(x, weight, groups, axes):
        return reason
    if arguments[-1] or any(len(numbers) not in (1, 2) for numbers in pooling):
        return "pooling takes a number for each axis, and steps without operands"
    columns = zip(axes, *([*numbers] * 2 for numbers in pooling), strict=False)
    windows = [geometry.Axis(a.outputs, n, step, 1, side, side) for a, n, step, side in columns]
    if any(
        min(a.stride, a.taps) < 1 or not 0 <= 2 * a.before <= a.taps or a.room < 0 for a in windows
    ):
        return "the pooling's window does not fit"
    if windows[0].taps * windows[1].taps > _LARGEST_WINDOW:
        return "the pooling's window is too large"
    return geometry.shape_of(x, weight, windows)


def _walk(anchor: Term) -> Iterator[Found]:
    for found in matchers.conv(anchor) if len(anchor.shape) == 4 else ():
        if isinstance(found, Found) and not found.arguments.get("operands"):
            for call in list(found.outputs[0].users):
                yield from (Found(y, **found.arguments, **own) for y, own in _poolings(call))


def _poolings(call: Term) -> Iterator[tuple[Term, dict[str, Any]]]:
    attrs = call.attrs
    if call.op in _MAX_POOLS and set(attrs["dilation"]) == {1}:
        pool, results = "max", [y for y in call.users if y.attrs.get("1") == 0]
    elif call.op == "avg_pool2d" and attrs["divisor_override"] is None:
        counts_all = attrs["count_include_pad"] or set(attrs["padding"]) == {0}
        pool, results = "average", [call] * counts_all
    else:
        return
    window = list(attrs["kernel_size"])
    numbers = {"pool_window": window, "pool_stride": list(attrs["stride"]) or window}
    numbers["pool_padding"] = list(attrs["padding"])
    if not attrs["ceil_mode"] and all(type(n) is int for n in chain(*numbers.values())):
        yield from ((y, {"pool": pool, **numbers}) for y in results)


epilogue.declare(pooled, _shape, rules.profitable)
pooled.matcher(anchor="convolution", yields=True)(_walk)
