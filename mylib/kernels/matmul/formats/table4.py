"""NF4 and its kin: `table[index] * scale`, two indices a byte, with the high half first.

The tensors are the bytes, a scale with one column for each group of a row, and the 16 floats.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mylib.kernels.kit.rules import FLOATS, why_not_like
from mylib.kernels.matmul.formats.reading import without
from mylib.kernels.matmul.formats.record import Format, Weight
from mylib.kernels.matmul.formats.table import declare
from mylib.registry.definition.matcher import Term


def decode(weight: Weight, dtype: torch.dtype) -> Tensor:
    if len(weight) != 3:
        raise ValueError(f"a table4 weight is three tensors, not {len(weight)}")
    packed, scale, table = weight
    indices = torch.stack([packed >> 4, packed & 15], -1).flatten(1)
    values = table.to(dtype)[indices.int()].unflatten(1, (scale.shape[1], -1))
    return (values * scale.unsqueeze(-1)).flatten(1)


def shape(weight: Weight) -> tuple[int, int]:
    """Of any weight with two codes in each byte."""
    return weight[0].shape[0], 2 * weight[0].shape[-1]


def _why_not(x: Tensor, weight: Weight) -> str | None:
    if len(weight) != 3 or weight[0].ndim != 2 or weight[1].ndim != 2:
        return "the weight is not indices, scales and a table"
    packed, scale, table = weight
    return why_not_indices(x, packed, scale, FLOATS) or why_not_like("table", table, (16,), *FLOATS)


def why_not_indices(
    x: Tensor, packed: Tensor, scale: Tensor, scale_dtypes: Sequence[torch.dtype]
) -> str | None:
    features, groups = packed.shape[0], scale.shape[1]
    if groups == 0 or x.shape[-1] % (32 * groups) != 0:
        return "the group size is not a multiple of 32"
    unlike = why_not_like("weight", packed, (features, x.shape[-1] // 2), torch.uint8)
    return unlike or why_not_like("scale", scale, (features, groups), *scale_dtypes)


def _find(weight: Term) -> list[Term] | None:
    """As torchao decodes: both halves of all bytes in one line each, scaled, and then stacked."""
    stacked = without(weight, "reshape")
    if (
        stacked.op != "cat"
        or stacked.shape[-1] != 2
        or stacked.attrs["dim"] != len(stacked.shape) - 1
    ):
        return None
    halves = [_scaled_entries(without(part, "reshape")) for part in stacked.args]
    if len(halves) != 2 or not halves[0] or not halves[1] or halves[0][1:] != halves[1][1:]:
        return None
    (high, scale, table), low = halves[0], halves[1][0]
    is_split = (high.op, high.attrs.get("other"), low.op, low.attrs.get("other")) == _SPLIT
    if not is_split or high.args != low.args or high.args[0].dtype != torch.uint8:
        return None
    (features, depth), group = weight.shape, 2 * scale.shape[1]
    if not all(isinstance(size, int) for size in (features, depth, group)) or depth % group:
        return None
    scales = scale.args[0].reshape((features, depth // group))
    return [high.args[0].reshape((features, depth // 2)), scales, table]


_SPLIT = "__rshift__", 4, "bitwise_and", 15


def _scaled_entries(product: Term) -> tuple[Any, ...] | None:
    """The indices, the scales as they are repeated for a group's bytes, and the table."""
    if product.op != "mul" or len(product.shape) != 1:
        return None
    for entries, scales in itertools.permutations(product.args):
        if not (isinstance(entries, Term) and isinstance(scales, Term)) or entries.op != "index":
            continue
        (table, *indices), repeated = entries.args, without(scales, "reshape")
        is_column = repeated.op == "expand" and repeated.args[0].shape == (*repeated.shape[:1], 1)
        if (
            is_column
            and len(repeated.shape) == 2
            and (table.shape, scales.shape) == ((16,), entries.shape)
        ):
            return without(indices[0], "cast"), repeated, table
    return None


FORMAT = Format(
    "table4",
    decode,
    cpp="table4.cpp",
    triton=f"{__package__}.triton_table4",
    why_not=_why_not,
    find=_find,
    shape=shape,
)
declare(FORMAT.transposed(), FORMAT)
