"""What `_weight_int4pack_mm_for_cpu` reads: `(code - 8) * scale + offset`, two codes a byte.

The bytes are [features, depth / 2] in shape only. They hold blocks of four vectors' features, and
each block lists its codes depth by depth. On x86, a byte of a whole block has two features that are
half a block apart. Any other byte has two neighbours. The scales are [groups, features, 2].
"""

import platform
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from mylib.kernels.kit.rules import FLOATS, why_not_like
from mylib.kernels.matmul.formats.record import Format, Layer, Weight
from mylib.kernels.matmul.formats.table import declare
from mylib.registry.definition import library_calls
from mylib.registry.definition.library_calls import LibraryCall, Named, Shape
from mylib.registry.definition.matcher import Term
from mylib.registry.host import machine
from mylib.registry.torch_private import constant_under_dynamo


@constant_under_dynamo
def blocking() -> tuple[int, bool]:
    """A block's features, and whether a byte's two lie half a block apart."""
    return {"AVX2": (32, True), "AVX512": (64, True)}.get(machine.instruction_set(), (32, False))


def _codes(packed: Tensor) -> Tensor:
    features, depth = packed.shape[0], 2 * packed.shape[1]
    block, splits = blocking()
    whole = features // block * block

    def unpacked(rows: Tensor, count: int, width: int, is_split: bool) -> Tensor:
        rows = rows.reshape(count, depth, width // 2)
        codes = torch.stack([rows & 15, rows >> 4], -2 if is_split else -1)
        return codes.flatten(-2).mT.reshape(count * width, depth)

    blocks = unpacked(packed[:whole], whole // block, block, splits)
    return torch.cat([blocks, unpacked(packed[whole:], 1, features - whole, False)])


def _decode(weight: Weight, dtype: torch.dtype) -> Tensor:
    if len(weight) != 2:
        raise ValueError(f"an int4 weight is two tensors, not {len(weight)}")
    return scaled(_codes(weight[0]), weight[1].to(dtype))


def scaled(codes: Tensor, pairs: Tensor) -> Tensor:
    scale, offset = pairs.transpose(0, 1).unsqueeze(-2).unbind(-1)
    codes = codes.unflatten(1, (pairs.shape[0], -1)).to(scale.dtype)
    return ((codes - 8) * scale + offset).flatten(1)


def _why_not(x: Tensor, weight: Weight) -> str | None:
    if len(weight) != 2 or weight[0].ndim != 2 or weight[1].ndim != 3:
        return "the weight is not packed values and their scales"
    if platform.machine() not in ("x86_64", "AMD64"):
        return "the packing on this processor is not known"
    (packed, pairs), features, groups = weight, weight[0].shape[0], weight[1].shape[0]
    if features % 16 != 0 or groups == 0 or x.shape[-1] % (32 * groups) != 0:
        return "the features are not a multiple of 16, or the group size of 32"
    unlike = why_not_like("weight", packed, (features, x.shape[-1] // 2), torch.uint8)
    return unlike or why_not_like("scale", pairs, (groups, features, 2), *FLOATS)


def library_call_of(format: str) -> Callable[[Term], Layer | None]:
    def read(call: Term) -> Layer | None:
        x, packed, pairs = call.args
        fits = pairs.shape[0] * call.attrs["qGroupSize"] == x.shape[-1]
        return Layer(call, x, format, [packed, pairs]) if fits else None

    return read


def decoded_elements(operands: Sequence[Shape], result: Shape) -> int:
    """Decoding makes about four tensors of the weight's size on its way."""
    return 4 * operands[0][-1] * result[-1]


def same_group_size(given: Named, resize: Callable[[int], int]) -> Named:
    return {"qGroupSize": given["qGroupSize"]}


_CALL = LibraryCall(
    "_weight_int4pack_mm_for_cpu",
    takes_float64=False,
    workspace=decoded_elements,
    resized=same_group_size,
)
FORMAT = Format(
    "int4",
    _decode,
    cpp="int4.cpp",
    triton=f"{__package__}.triton_int4",
    why_not=_why_not,
    shape=lambda weight: (weight[0].shape[0], 2 * weight[0].shape[-1]),
    calls={_CALL.name: library_call_of("int4")},
)
library_calls.declare(_CALL)
declare(FORMAT)
