"""What `_weight_int4pack_mm_for_cpu` reads: `(code - 8) * scale + offset`, two codes a byte.

The bytes are [features, depth / 2] in shape only. They hold blocks of four vectors' features, and
each block lists its codes depth by depth. On x86, a byte of a whole block has two features that are
half a block apart. Any other byte has two neighbours. The scales are [groups, features, 2].
"""

import platform
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from mylib.kernels.kit.formulas import wide
from mylib.kernels.kit.rules import FLOATS, why_not_like
from mylib.kernels.product.formats.table import Format, Layer, declare
from mylib.registry import machine
from mylib.registry.cpp.parts import Part
from mylib.registry.matcher import Term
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


def _multiply(x: Tensor, weight: Sequence[Tensor]) -> Tensor:
    if len(weight) != 2:
        raise ValueError(f"an int4 weight is two tensors, not {len(weight)}")
    return multiply_codes(x, _codes(weight[0]), weight[1])


def multiply_codes(x: Tensor, codes: Tensor, pairs: Tensor) -> Tensor:
    scale, offset = pairs.to(wide(x).dtype).transpose(0, 1).unsqueeze(-2).unbind(-1)
    codes = codes.unflatten(1, (pairs.shape[0], -1)).to(scale.dtype)
    return F.linear(wide(x), ((codes - 8) * scale + offset).flatten(1)).to(x.dtype)


def _why_not(x: Tensor, weight: Sequence[Tensor]) -> str | None:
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


_CPP = Part(Path(__file__).with_suffix(".cpp"))
_CALLS = {"_weight_int4pack_mm_for_cpu": library_call_of("int4")}
_TRITON = f"{__package__}.triton_int4"
FORMAT = Format("int4", _multiply, lambda weight: None, _why_not, _CPP, _TRITON, _CALLS)
declare(FORMAT)
