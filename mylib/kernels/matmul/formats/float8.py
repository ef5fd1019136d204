"""An 8-bit float a byte: `values * scale`, with one scale for each row, or with none."""

import itertools
import math

import torch
import torch.nn.functional as F
from torch import Tensor

from mylib.kernels.kit.formulas import wide
from mylib.kernels.kit.rules import FLOATS, why_not_like
from mylib.kernels.matmul.formats.reading import stored_behind
from mylib.kernels.matmul.formats.record import Format, Weight
from mylib.kernels.matmul.formats.table import declare
from mylib.registry.definition.matcher import Term, holds

_DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2)


def _multiply(x: Tensor, weight: Weight) -> Tensor:
    if not 1 <= len(weight) <= 2:
        raise ValueError(f"a float8 weight is one or two tensors, not {len(weight)}")
    out = F.linear(wide(x), weight[0].to(wide(x).dtype))
    return (out * weight[1] if len(weight) == 2 else out).to(x.dtype)


def _decode(weight: Weight, dtype: torch.dtype) -> Tensor:
    values, *scale = weight
    return values.to(dtype) * scale[0].unsqueeze(-1) if scale else values.to(dtype)


def _why_not(x: Tensor, weight: Weight) -> str | None:
    if not 1 <= len(weight) <= 2 or weight[0].ndim != 2:
        return "the weight is not a matrix and perhaps a scale"
    features = weight[0].shape[0]
    unlike = why_not_like("weight", weight[0], (features, x.shape[-1]), *_DTYPES)
    return unlike or why_not_like("scale", (*weight, None)[1], (features,), *FLOATS)


def _find(weight: Term) -> list[Term] | None:
    if values := stored_behind(weight, _DTYPES):
        return [values]
    features, is_transposed = weight.shape[0], weight.op == "permute"
    scaled = weight.args[0] if is_transposed else weight
    while scaled.op == "cast" and scaled.dtype == weight.dtype:
        scaled = scaled.args[0]
    if scaled.op != "mul" or len(scaled.shape) != 2 or not holds(scaled.dtype, weight.dtype):
        return None
    by_row = [(features,), (1, features)] if is_transposed else [(features, 1)]
    for factor, scale in itertools.permutations(scaled.args):
        values = stored_behind(factor, _DTYPES)
        if values is None or values.shape != scaled.shape or not isinstance(scale, Term):
            continue
        if scale.shape in by_row or math.prod(scale.shape) == 1:
            scale = scale.reshape((math.prod(scale.shape),)).expand((features,))
            return [values.mT if is_transposed else values, scale]
    return None


FORMAT = Format(
    "float8",
    _decode,
    cpp="float8.cpp",
    triton=f"{__package__}.triton_bytes",
    why_not=_why_not,
    multiply=_multiply,
    find=_find,
    shape=lambda weight: weight[0].shape,
    is_by_row=True,
)
declare(FORMAT.transposed(), FORMAT)
