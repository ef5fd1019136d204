"""Formats whose input is rounded to 8-bit integers too, named as "int8/symmetric".

A rounding turns a last bit into a whole step, so both quantisers follow these functions exactly.
"""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

import torch
from torch import Tensor

from mylib.kernels.kit.formulas import wide
from mylib.kernels.matmul.formats import gguf, int4, int8
from mylib.kernels.matmul.formats.reading import nearest_before, without
from mylib.kernels.matmul.formats.record import Format, Layer, Weight
from mylib.kernels.matmul.formats.table import declare, stored
from mylib.registry.definition import library_calls
from mylib.registry.definition.library_calls import LibraryCall
from mylib.registry.definition.matcher import Term

Quantiser: TypeAlias = Callable[[Tensor], tuple[Tensor, Tensor | float]]
"""Gives floats, and a factor for each row that follows their product."""

GROUP = 32
_FLOAT32 = torch.finfo(torch.float32)


def _bounds(x: Tensor, keepdim: bool) -> tuple[Tensor, Tensor]:
    low, high = x.amin(-1, keepdim), x.amax(-1, keepdim)
    return low.minimum(torch.zeros_like(low)), high.maximum(torch.zeros_like(high))


def _rounded(x: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
    return ((x * (1 / scale)).round() + zero_point).clamp(-128, 127).to(torch.int8)


def _symmetric_scale(x: Tensor) -> Tensor:
    low, high = _bounds(x, keepdim=True)
    return wide(((-low).maximum(high) / 127.5).clamp(min=_FLOAT32.eps))


def _symmetric_codes(x: Tensor) -> Tensor:
    scale = _symmetric_scale(x)
    return _rounded(x, scale, torch.zeros_like(scale).to(torch.int8))


def _symmetric(x: Tensor) -> tuple[Tensor, Tensor]:
    return _symmetric_codes(x).to(wide(x).dtype), _symmetric_scale(x)


def _asymmetric_codes(x: Tensor) -> tuple[Tensor, Tensor]:
    low, high = _bounds(x, keepdim=False)
    scale = ((high - low) / 255).clamp(min=_FLOAT32.tiny)
    zero_point = (-128 - (low / scale).round()).clamp(-128, 127).to(torch.int8)
    scale, zero_point = scale.unsqueeze(-1), zero_point.unsqueeze(-1)
    return _rounded(x, scale, zero_point).to(x.dtype) - zero_point.to(x.dtype), scale


def _asymmetric(x: Tensor) -> tuple[Tensor, Tensor]:
    """Eager scales each code before the product, where a zero turns an infinity into NaN."""
    codes, scale = _asymmetric_codes(x)
    return codes, scale.masked_fill(scale.isinf(), torch.nan)


def _dequantised(x: Tensor) -> Tensor:
    codes, scale = _asymmetric_codes(x)
    return codes * scale


def _given(x: Tensor) -> tuple[Tensor, float]:
    return x.trunc().clamp(-128, 127).nan_to_num(0), 1.0


def _by_groups(x: Tensor) -> tuple[Tensor, float]:
    groups = wide(x).unflatten(-1, (-1, GROUP))
    # Each pair's sum counts too, so that no pair can saturate on AVX2.
    sizes = torch.cat([groups, groups[..., ::2] + groups[..., 1::2]], -1).abs()
    scale = (sizes.amax(-1, keepdim=True) / 127).clamp(min=_FLOAT32.tiny)
    return ((groups * (1 / scale)).round() * scale).flatten(-2), 1.0


def _multiply(base: Format, quantise: Quantiser, x: Tensor, weight: Weight) -> Tensor:
    codes, scale = quantise(x)
    return (base.multiply(wide(codes), weight) * scale).to(x.dtype)


def _why_not(base: Format, group: int, x: Tensor, weight: Weight) -> str | None:
    if x.shape[-1] % group != 0:
        return f"the features are not a multiple of {group}"
    return base.why_not(x, weight)


# In a graph


def _shifted_product(codes: Tensor, weight: Tensor) -> Tensor:
    """As torchao multiplies where the processor has VNNI."""
    product = torch.ops.aten._int_mm((codes.int() + 128).to(torch.uint8), weight)
    return product - weight.sum(0, keepdim=True, dtype=torch.int32) * 128


def _of_given_codes(call: Term) -> Layer | None:
    """Whatever the quantiser is, and so with its work left to Inductor."""
    if found := _integer_product(call):
        out, codes, weight = found
        return Layer(out, codes.cast(out.dtype), "int8/given", [weight.mT])
    return None


def _integer_product(call: Term) -> tuple[Term, Term, Term] | None:
    """The product as float32, and its two int8 operands."""
    (codes, weight), totals = call.args, [call]
    if codes.dtype == torch.uint8:
        codes = nearest_before(codes, lambda term: term.dtype == torch.int8)
        totals = [y for y in call.users if codes and y.equals(_shifted_product, codes, weight)]
    floats = (y for total in totals for y in _casts(total, torch.float32))
    out = next(floats, None)
    return (out, codes, weight) if out and codes.dtype == weight.dtype == torch.int8 else None


def _of_symmetric_codes(call: Term) -> Layer | None:
    found = _integer_product(call)
    if not found or not (x := _input_of(codes := without(found[1], "reshape"))):
        return None
    if not codes.equals(_symmetric_codes, x):
        return None
    product, rows, weight = found
    for scaled in (user for user in product.users if user.op == "mul"):
        scale = scaled.other(product)
        is_by_row = isinstance(scale, Term) and scale.shape == (rows.shape[0], 1)
        if is_by_row and without(scale, "reshape").equals(_symmetric_scale, x):
            out = scaled if scaled.dtype == x.dtype else next(_casts(scaled, x.dtype), None)
            return Layer(out, x, "int8/symmetric", [weight.mT]) if out else None
    return None


def _of_dequantised_codes(product: Term) -> Layer | None:
    rows, weight = product.args
    dequantised = without(rows, "reshape")
    if dequantised.op != "mul" or len(weight.shape) != 2 or rows.shape[-1] != dequantised.shape[-1]:
        return None
    format, parts = stored(weight.mT)
    if format == "int8" and (x := _input_of(dequantised)) and dequantised.equals(_dequantised, x):
        return Layer(product, x, "int8/asymmetric", parts)
    return None


def _input_of(quantised: Term) -> Term | None:
    least = nearest_before(quantised, lambda term: term.op == "amin")
    return least.args[0] if least and least.args[0].shape == quantised.shape else None


def _casts(term: Term, dtype: torch.dtype) -> Iterator[Term]:
    return (user for user in term.users if user.op == "cast" and user.dtype == dtype)


def _declare(base: Format, name: str, quantise: Quantiser, calls: Mapping[str, Any]) -> None:
    format = Format(
        f"{base.name}/{name}",
        base.decode,
        cpp=base.cpp,
        triton=base.triton,
        why_not=functools.partial(_why_not, base, GROUP if quantise is _by_groups else 1),
        multiply=functools.partial(_multiply, base, quantise),
        shape=base.shape,
        calls=calls,
        is_by_row=base.is_by_row,
    )
    declare(format)


_declare(int8.FORMAT, "given", _given, {"_int_mm": _of_given_codes})
_declare(int8.FORMAT, "symmetric", _symmetric, {"_int_mm": _of_symmetric_codes})
_declare(int8.FORMAT, "asymmetric", _asymmetric, {"matmul": _of_dequantised_codes})
for _base in (int8.FORMAT, int4.FORMAT, *gguf.FORMATS):
    _declare(_base, "groups", _by_groups, {})
library_calls.declare(LibraryCall("_int_mm"))
