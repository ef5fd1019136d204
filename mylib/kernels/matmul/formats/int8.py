"""A value a byte: `(values - zero_point) * scale`, where the last two or the last may be missing.

`scale` and `zero_point` have one column for each group of a row.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mylib.kernels.kit.rules import FLOATS, why_not_like
from mylib.kernels.matmul.formats.reading import holds_bytes, stored_behind
from mylib.kernels.matmul.formats.record import Format, Weight
from mylib.kernels.matmul.formats.table import declare
from mylib.registry.definition.matcher import Term, holds

_WIDEST_VECTOR = 16


def _unpack(weight: Weight) -> tuple[Any, ...]:
    if not 1 <= len(weight) <= 3:
        raise ValueError(f"an int8 weight is one to three tensors, not {len(weight)}")
    return (*weight, None, None)[:3]


def multiply(x: Tensor, weight: Weight, bias: Tensor | None = None) -> Tensor:
    values, scale, zero_point = _unpack(weight)
    dtype = torch.promote_types(x.dtype, torch.float32)
    if scale is None:
        scale = x.new_ones(values.shape[0])
    if _groups(scale) == 1 and zero_point is None and x.is_floating_point():
        out = (F.linear(x.to(dtype), values.to(dtype)) * scale.flatten()).to(x.dtype)
        return out if bias is None else out + bias
    return F.linear(x, _decode((values, scale, zero_point), dtype).to(x.dtype), bias)


def _groups(scale: Tensor) -> int:
    return scale.shape[1] if scale.ndim == 2 else 1


def _decode(weight: Weight, dtype: torch.dtype) -> Tensor:
    values, scale, zero_point = _unpack(weight)
    if scale is None:
        return values.to(dtype)
    features, groups = values.shape[0], _groups(scale)
    values = values.unflatten(1, (groups, values.shape[1] // groups)).to(dtype)
    if zero_point is not None:
        values = values - zero_point.reshape(features, groups, 1)
    return (values * scale.reshape(features, groups, 1)).flatten(1)


def why_not(x: Tensor, weight: Weight) -> str | None:
    values, scale, zero_point = _unpack(weight)
    if values.ndim != 2:
        return "the weight is not a matrix"
    features = values.shape[0]
    if reason := why_not_like("weight", values, (features, x.shape[-1]), torch.int8):
        return reason
    if scale is None:
        return None if zero_point is None else "a zero point needs a scale"
    groups = _groups(scale)
    if (groups != 1 or zero_point is not None) and x.shape[-1] % (groups * _WIDEST_VECTOR) != 0:
        return f"the group size is not a multiple of {_WIDEST_VECTOR}"
    shape = (features, groups)[: max(scale.ndim, 1)]
    unlike = why_not_like("scale", scale, shape, *FLOATS)
    return unlike or why_not_like("zero_point", zero_point, shape, torch.int8)


def _find(weight: Term) -> list[Term] | None:
    """Bare values are scaled after the product, or in a backward pass before it."""
    values = _int8_behind(weight)
    return [values] if values else _decoded(weight)


def _int8_behind(term: Any) -> Term | None:
    return stored_behind(term, [torch.int8])


def _decoded(weight: Term) -> list[Term] | None:
    """The parts of `(int8 - zero_point) * scale`, in groups along each row."""
    rows, scaled = weight.shape[0], weight
    while scaled.op == "reshape" or (scaled.op == "cast" and scaled.dtype == weight.dtype):
        scaled = scaled.args[0]
    # A stack of experts has two axes for its rows.
    splits = (scaled.shape[n:-1] for n in (1, 2) if math.prod(scaled.shape[:-1][:n]) == rows)
    if scaled.op != "mul" or len(scaled.shape) < 2 or len(between := next(splits, (0, 0))) > 1:
        return None
    if not holds(scaled.dtype, weight.dtype):  # the kernel would leave out that rounding
        return None
    per_group, groups = (*scaled.shape[:-1], 1), (rows, *between)
    for values in scaled.args:
        scale = scaled.other(values)
        if not isinstance(scale, Term) or not isinstance(values, Term) or scale.shape != per_group:
            continue
        parts = [scale.reshape(groups)]
        while values.op == "cast" and values.args[0].op == "add" and holds_bytes(values.dtype):
            values = values.args[0]
        if values.op == "add" and _is_negated(values.args[1]):
            values, zero_point = values.args[0], _int8_behind(values.args[1].args[0])
            if zero_point is None or zero_point.shape != per_group:
                continue
            parts.append(zero_point.reshape(groups))
        if (stored := _int8_behind(values)) and stored.shape == scaled.shape:
            return [stored.reshape(weight.shape), *parts]
    return None


def _is_negated(value: Any) -> bool:
    return isinstance(value, Term) and value.op == "mul" and value.args[1] == -1


FORMAT = Format(
    "int8",
    _decode,
    cpp="int8.cpp",
    triton=f"{__package__}.triton_bytes",
    why_not=why_not,
    multiply=multiply,
    find=_find,
    shape=lambda weight: weight[0].shape,
    is_by_row=True,
)
declare(FORMAT.transposed(), FORMAT)
