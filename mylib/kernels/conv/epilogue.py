"""What all convolutions have after their sums: a batch norm and steps."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from mylib.kernels.conv import geometry
from mylib.kernels.kit import steps as kit
from mylib.kernels.kit.autocast import lowered
from mylib.kernels.kit.formulas import wide
from mylib.kernels.kit.rules import FLOATS, both, why_not_like
from mylib.registry.declare.op import FusedOp

Shape = tuple[Any, ...]


def apply(
    y: Tensor, norm: Sequence[Tensor], eps: float, steps: str, operands: Sequence[Tensor]
) -> Tensor:
    if norm:
        parts: list[Any] = [wide(part).reshape(-1, *[1] * (y.ndim - 2)) for part in norm]
        mean, variance, scale, shift = parts + [1, 0][len(parts) - 2 :]
        y = ((wide(y) - mean) * (variance + eps).rsqrt() * scale + shift).to(y.dtype)
    return kit.apply(steps, y, operands)


def declare(
    op: FusedOp, shape_of: Callable[..., Shape | str], profitable: Callable[..., bool | str]
) -> Callable[..., bool | str]:
    """For an op that starts with `x, weight, bias` and ends as `apply`. Gives its `supports`.

    `shape_of` gives the result's shape, or why the window does not fit.
    """

    def checked(*arguments: Any) -> Shape | str:
        shape = shape_of(*arguments)
        return shape if isinstance(shape, str) else _why_unfit(shape, *arguments) or shape

    def supports(*arguments: Any) -> bool | str:
        return shape if isinstance(shape := checked(*arguments), str) else True

    @op.fake
    def _(*arguments: Any) -> Tensor:
        x, steps = arguments[0], arguments[-2]
        if isinstance(shape := checked(*arguments), str) or x.dtype not in FLOATS:
            y = op.reference(*arguments)
            shape, dtype = y.shape, y.dtype
        else:
            dtype = kit.dtype_of(steps, x.dtype)
        return x.new_empty_strided(shape, geometry.channels_last(shape), dtype=dtype)

    @op.autocast
    def _(*arguments: Any) -> dict[str, Any]:
        named = zip((p.name for p in op.spec.parameters), arguments, strict=True)
        return lowered(**{key: x for key, x in named if key in ("x", "weight", "bias", "gate")})

    @op.samples
    def _(norm: Sequence[Tensor]) -> dict[str, Any]:
        return {"norm": [part.abs() + 0.5 if i == 1 else part for i, part in enumerate(norm)]}

    op.sets_layout = True
    op.cpp_kernel(
        "conv.cpp",
        dtypes=FLOATS,
        supports=both(supports, lambda *arguments: kit.why_not_built(arguments[-2]) or True),
        profitable=profitable,
    )
    return supports


def _why_unfit(shape: Shape, x: Tensor, weight: Tensor, bias: Any, *others: Any) -> str | None:
    norm, _, steps, operands = others[-4:]
    if len(norm) not in (0, 2, 3, 4):
        return "a norm has two to four tensors"
    if kit.has_positions(steps):
        return "the steps of a convolution have no positions"
    reasons = (
        why_not_like("bias", bias, shape[1:2], x.dtype),
        *(why_not_like("norm", part, shape[1:2], *FLOATS) for part in norm),
        kit.why_unfit(steps, shape, operands),
    )
    return next(filter(None, reasons), None)
