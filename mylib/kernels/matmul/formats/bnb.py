"""bitsandbytes' 4-bit weights: as `table4`, with a table that the format's name stands for.

The tensors are the bytes and the scales. If those are bytes too, three more follow, and a scale is
`table[byte] * outer + offset`, with one `outer` for each 256 scales.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from mylib.kernels.kit.rules import FLOATS, why_not_like
from mylib.kernels.matmul.formats import int4, table4
from mylib.kernels.matmul.formats.record import Format, Layer, Weight
from mylib.kernels.matmul.formats.table import declare
from mylib.registry.definition import library_calls
from mylib.registry.definition.library_calls import LibraryCall, Named
from mylib.registry.definition.matcher import Term, holds

NESTED_BLOCK = 256
# fmt: off
TABLES = {
    "nf4": (
        -1, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635,
        -0.18477343022823334, -0.09105003625154495, 0, 0.07958029955625534, 0.16093020141124725,
        0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941,
        0.7229568362236023, 1,
    ),
    "fp4": tuple(sign * size / 12 for sign in (1, -1) for size in (0, 1 / 16, 8, 12, 4, 6, 2, 3)),
}
# fmt: on


def _decode(name: str, weight: Weight, dtype: torch.dtype) -> Tensor:
    if len(weight) not in (2, 5):
        raise ValueError(f"an {name} weight is two tensors or five, not {len(weight)}")
    packed, scale, *nested = weight
    if nested:
        outer, table, offset = (part.to(dtype) for part in nested)
        repeated = outer.repeat_interleave(NESTED_BLOCK)[: scale.numel()].view(scale.shape)
        scale = table[scale.int()] * repeated + offset
    values = torch.tensor(TABLES[name], dtype=torch.float32, device=packed.device)
    return table4.decode([packed, scale, values], dtype)


def _why_not(x: Tensor, weight: Weight) -> str | None:
    if len(weight) not in (2, 5) or weight[0].ndim != 2 or weight[1].ndim != 2:
        return "the weight is not indices and their scales"
    packed, scale, *nested = weight
    if not nested:
        return table4.why_not_indices(x, packed, scale, FLOATS)
    outer, table, offset = nested
    return (
        table4.why_not_indices(x, packed, scale, [torch.uint8])
        or why_not_like("outer scale", outer, (-(-scale.numel() // NESTED_BLOCK),), *FLOATS)
        or why_not_like("scales' table", table, (256,), *FLOATS)
        or why_not_like("scales' offset", offset, (), *FLOATS)
    )


# In a graph


def _parts(call: Term, shape: Any, packed: Term, scale: Term, *nested: Term) -> list[Term] | str:
    block = call.attrs["blocksize"]
    if len(shape) != 2 or not all(isinstance(size, int) for size in (*shape, block)):
        return "the weight is no matrix of a fixed size"
    if packed.dtype != torch.uint8:
        return "the weight's `quant_storage` is not uint8"
    features, depth = shape
    if depth % block:
        return f"the blocks of {block} do not divide a row of {depth}"
    rows = packed.reshape((features, depth // 2)), scale.reshape((features, depth // block))
    return [*rows, *nested]


def _library_call(name: str, call: Term) -> Layer | str | None:
    if call.attrs.get("quant_type") != name:
        return None
    given = dict(zip((k for k, x in call.attrs.items() if x is Tensor), call.args, strict=True))
    x, packed, scale, bias = (given.pop(key, None) for key in ("A", "B", "absmax", "bias"))
    scales: list[Any] = [scale]
    if given.keys() == {"absmax_8bit", "absmax_code", "absmax_offset"}:
        scales = [given["absmax_8bit"], scale, given["absmax_code"], given["absmax_offset"]]
    elif given:
        return "the call has tensors that are not known"
    parts = _parts(call, call.attrs["shapeB"], packed, *scales)
    return parts if isinstance(parts, str) else Layer(call, x, name, parts, bias)


def _find(name: str, weight: Term) -> list[Term] | None:
    """A backward pass decodes the weight with a call of its own."""
    call = weight.args[0] if weight.op == "cast" else weight
    if call.op != "bitsandbytes::dequantize_4bit" or call.attrs.get("quant_type") != name:
        return None
    if not holds(call.dtype, weight.dtype):  # the kernel would leave out that rounding
        return None
    packed, scale = call.args
    parts = _parts(call, call.shape, packed, *_nested(scale) or [scale])
    return None if isinstance(parts, str) else parts


def _nested(scale: Term) -> list[Term] | None:
    call, offset = scale.args if scale.op == "add" else (None, None)
    if not isinstance(call, Term) or not isinstance(offset, Term) or offset.shape != ():
        return None
    is_nested = call.op == "bitsandbytes::dequantize_blockwise" and call.dtype == torch.float32
    return [*call.args, offset] if is_nested and call.attrs["blocksize"] == NESTED_BLOCK else None


for _name in TABLES:
    _format = Format(
        _name,
        functools.partial(_decode, _name),
        cpp=table4.FORMAT.cpp,
        triton=table4.FORMAT.triton,
        why_not=_why_not,
        find=functools.partial(_find, _name),
        shape=table4.shape,
        calls={"bitsandbytes::gemm_4bit": functools.partial(_library_call, _name)},
    )
    declare(_format.transposed(), _format)


# The library's calls, which check no sizes


def _covers(scales: Any, table: Any, count: int, block: int) -> bool:
    return scales.numel() * block >= count and table.numel() == 256


def _nested_scales_fit(given: Named) -> bool:
    return _covers(given["absmax"], given["code"], given["A"].numel(), given["blocksize"])


def _weight_fits(given: Named) -> bool:
    packed, (rows, cols) = given.get("B", given["A"]), given.get("shapeB") or given["shape"]
    scales, codes = given["absmax"], given.get("absmax_8bit")
    if codes is not None and not _covers(scales, given["absmax_code"], codes.numel(), NESTED_BLOCK):
        return False
    blocks = (scales if codes is None else codes).numel()
    return 2 * packed.nbytes == rows * cols and blocks * given["blocksize"] >= rows * cols


def _matmul_fits(given: Named) -> bool:
    rows, cols = given["shapeB"]
    bias_fits = given.get("bias") is None or given["bias"].numel() == rows
    return _weight_fits(given) and given["A"].shape[-1] == cols and bias_fits


_call = functools.partial(
    LibraryCall, takes_float64=False, resized=lambda given, _: {"blocksize": given["blocksize"]}
)
library_calls.declare(
    _call("bitsandbytes::gemm_4bit", sizes_fit=_matmul_fits, workspace=int4.decoded_elements),
    _call("bitsandbytes::dequantize_4bit", is_matmul=False, sizes_fit=_weight_fits),
    _call("bitsandbytes::dequantize_blockwise", is_matmul=False, sizes_fit=_nested_scales_fit),
)
