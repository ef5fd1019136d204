"""GGUF's weights: one matrix of bytes, with whole blocks in each row.

"q4_0" and its kin give the exact values. "q4_0_half" rounds each step, as diffusers does.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from mylib.kernels.matmul.formats import int4
from mylib.kernels.matmul.formats.gguf_blocks import TYPES, BlockType
from mylib.kernels.matmul.formats.record import Format, Layer, Weight
from mylib.kernels.matmul.formats.table import declare
from mylib.registry.cpp.parts import Part
from mylib.registry.cpp.source import beside_caller
from mylib.registry.definition import library_calls
from mylib.registry.definition.library_calls import LibraryCall
from mylib.registry.definition.matcher import Term, holds

_CPP = Part(beside_caller("gguf.cpp", 0))


def _decode(kind: BlockType, in_halves: bool, weight: Weight, dtype: torch.dtype) -> Tensor:
    """The bytes may have any leading axes."""
    if len(weight) != 1 or weight[0].dtype != torch.uint8 or weight[0].shape[-1] % kind.nbytes:
        raise ValueError(f"a {kind.name} weight is one tensor of uint8, in blocks of {kind.nbytes}")
    wide = torch.promote_types(dtype, torch.float32)
    blocks = weight[0].unflatten(-1, (weight[0].shape[-1] // kind.nbytes, kind.nbytes))
    return kind.decode(blocks, lambda x: x if in_halves else x.to(wide)).flatten(-2).to(dtype)


def _shape(kind: BlockType, weight: Weight) -> tuple[int, int]:
    return weight[0].shape[0], weight[0].shape[-1] // kind.nbytes * kind.size


def _why_not(kind: BlockType, x: Tensor, weight: Weight) -> str | None:
    if len(weight) != 1 or weight[0].ndim != 2 or weight[0].dtype != torch.uint8:
        return "the weight is not one matrix of bytes"
    if weight[0].shape[1] * kind.size != x.shape[-1] * kind.nbytes or x.shape[-1] % kind.size:
        return "the weight's blocks do not fit the input"
    return None


def random_blocks(kind: BlockType, shape: Sequence[int]) -> Tensor:
    """Any bits, but for scales of a usual size."""
    blocks = torch.randint(256, shape, dtype=torch.uint8)
    halves = blocks.view(-1, kind.nbytes)[:, kind.halves]
    sizes = (1 + torch.rand(len(halves), halves.shape[1] // 2)) / kind.size**1.5
    sizes[:, 1:] *= 2 ** (8 * kind.nbytes // kind.size - 1)  # minima that leave a mean near zero
    halves.copy_(sizes.half().view(torch.uint8))
    return blocks


def samples(format: str, weights: Mapping[str, Weight]) -> dict[str, Weight]:
    """For an op's `samples`. Made-up bytes would put a NaN into nearly every row."""
    kind = TYPES.get(format.partition("/")[0].removesuffix(".T").removesuffix("_half"))
    return {
        name: [random_blocks(kind, part.shape) for part in parts]
        for name, parts in weights.items()
        if kind and parts
    }


# In a graph

_FARTHEST = 96  # terms
_ON_FLOATS = frozenset({"reshape", "expand", "view", "cast", "add", "mul"})
_ON_INTEGERS = _ON_FLOATS | {
    *("__rshift__", "__lshift__", "bitwise_and", "bitwise_or", "slice", "select", "cat"),
    *("prims::iota", "constant"),
}


def _may_decode(term: Term) -> bool:
    """No step may hide from samples, as a clamp or a factor near 1 would."""
    if not term.dtype.is_floating_point:
        return term.op in _ON_INTEGERS
    numbers = [x for x in term.args if not isinstance(x, Term)]
    return term.op in _ON_FLOATS and (not numbers or (term.op, numbers) == ("mul", [-1]))


def _find(kind: BlockType, in_halves: bool, weight: Term) -> list[Term] | None:
    """Libraries unpack the bits in many ways. This guesses from sizes, and confirming tests."""
    features, depth = weight.shape
    if not isinstance(features, int) or not isinstance(depth, int) or depth % kind.size:
        return None
    row = depth // kind.size * kind.nbytes

    def is_blocks(term: Term) -> bool:
        has_size = term.shape[-1:] == (kind.nbytes,) and math.prod(term.shape) == features * row
        return has_size and term.dtype == torch.uint8

    terms = [weight]
    for term in terms:
        if not is_blocks(term):
            if not _may_decode(term) or len(terms) > _FARTHEST:
                return None
            terms += [x for x in dict.fromkeys(term.args) if isinstance(x, Term) and x not in terms]
    blocks = list(filter(is_blocks, terms))
    products = [x.dtype for x in terms if x.op == "mul" and x.dtype.is_floating_point]
    if in_halves:
        is_as_wide = set(products) == {torch.float16}
    else:
        is_as_wide = all(holds(x, weight.dtype) and x != torch.float16 for x in products)
    # A row of 256 weights has as many bytes in Q4_0 as in Q4_K, whose blocks have two scales.
    halves = sum(x.op == "view" and x.dtype == torch.float16 for x in terms)
    if (
        len(blocks) != 1
        or halves != kind.halves.stop // 2 - kind.halves.start // 2
        or not is_as_wide
    ):
        return None
    return [blocks[0].reshape((features, row))]


def _direct_call(name: str, call: Term) -> Layer | None:
    """A model from a file calls the product itself. It gains steps and siblings as any other."""
    if (call.attrs.get("format"), call.attrs.get("steps"), len(call.args)) != (name, "x", 2):
        return None
    return Layer(call, call.args[0], name, [call.args[1]])


def _declare(kind: BlockType, in_halves: bool) -> Format:
    name = kind.name + ("_half" if in_halves else "")
    format = Format(
        name,
        functools.partial(_decode, kind, in_halves),
        cpp=_CPP,
        triton=f"{__package__}.triton_gguf",
        why_not=functools.partial(_why_not, kind),
        find=functools.partial(_find, kind, in_halves),
        shape=functools.partial(_shape, kind),
        calls={"mylib::linear": functools.partial(_direct_call, name)},
        is_by_row=True,
        is_guessed=True,
    )
    declare(format.transposed(), format)
    return format


FORMATS = [_declare(kind, in_halves=False) for kind in TYPES.values()]
for _kind in TYPES.values():
    _declare(_kind, in_halves=True)
library_calls.declare(
    LibraryCall("mylib::linear", is_matmul=False, workspace=int4.decoded_elements)
)
