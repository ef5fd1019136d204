"""What `_weight_int4pack_mm` reads on CUDA: `(code - 8) * scale + offset`, eight codes a word.

The words are [features / 8, depth / (32 * n), 32, n], in the order that tensor cores take them.
Word `[a, b, 4 * r + c, j]` belongs to feature `8 * a + r`. Its nibble `4 * h + q` is the code at
depth `32 * (n * b + j) + 8 * q + 2 * c + h`. The scales and offsets are [groups, features, 2].
"""

import torch
from torch import Tensor

from mylib.kernels.kit.rules import FLOATS, why_not_like
from mylib.kernels.matmul.formats import int4
from mylib.kernels.matmul.formats.record import Format, Weight
from mylib.kernels.matmul.formats.table import declare
from mylib.registry.definition import library_calls
from mylib.registry.definition.library_calls import LibraryCall


def codes_of(words: Tensor) -> Tensor:
    nibbles = torch.stack([words >> shift & 15 for shift in range(0, 32, 4)], -1)
    split = nibbles.unflatten(4, (2, 4)).unflatten(2, (8, 4))  # a, b, r, c, j, h, q
    return split.permute(0, 2, 1, 4, 6, 3, 5).flatten(2).flatten(0, 1)


def _decode(weight: Weight, dtype: torch.dtype) -> Tensor:
    if len(weight) != 2:
        raise ValueError(f"a tiled4 weight is two tensors, not {len(weight)}")
    return int4.scaled(codes_of(weight[0]), weight[1].to(dtype))


def _shape(weight: Weight) -> tuple[int, int]:
    blocks, tiles, _, run = weight[0].shape
    return 8 * blocks, 32 * run * tiles


def _why_not(x: Tensor, weight: Weight) -> str | None:
    if len(weight) != 2 or weight[0].ndim != 4 or weight[1].ndim != 3:
        return "the weight is not packed values and their scales"
    (words, pairs), depth = weight, x.shape[-1]
    run, groups = words.shape[3], pairs.shape[0]
    if run not in (1, 2, 4) or groups == 0 or depth % (32 * run) or depth % (32 * groups):
        return "the depth is not a multiple of a tile, or the group size of 32"
    shape = words.shape[0], depth // (32 * run), 32, run
    unlike = why_not_like("weight", words, shape, torch.int32)
    return unlike or why_not_like("scale", pairs, (groups, _shape(weight)[0], 2), *FLOATS)


def _on_the_cpu(self: Tensor, mat2: Tensor, qGroupSize: int, qScaleAndZeros: Tensor) -> Tensor:
    """The library's call. It finds each code by its index, and so confirms `codes_of`."""
    blocks, tiles, _, run = mat2.shape
    feature, depth = torch.arange(8 * blocks)[:, None], torch.arange(32 * run * tiles)
    lane, nibble = feature % 8 * 4 + depth % 8 // 2, depth % 2 * 4 + depth % 32 // 8
    codes = mat2[feature // 8, depth // (32 * run), lane, depth // 32 % run] >> 4 * nibble & 15
    scale, offset = qScaleAndZeros.repeat_interleave(qGroupSize, 0).permute(2, 1, 0)
    return self @ ((codes - 8) * scale + offset).T


def _tile_axes(value: Tensor) -> int:
    is_tiled = value.dtype == torch.int32 and value.ndim == 4 and str(value.shape[2]) == "32"
    return 2 if is_tiled else 0


_CALL = LibraryCall(
    "_weight_int4pack_mm",
    stand_in=_on_the_cpu,
    workspace=int4.decoded_elements,
    resized=int4.same_group_size,
    tile_axes=_tile_axes,
)
library_calls.declare(_CALL)
declare(
    Format(
        "tiled4",
        _decode,
        triton=f"{__package__}.triton_tiled4",
        why_not=_why_not,
        shape=_shape,
        calls={_CALL.name: int4.library_call_of("tiled4")},
    )
)
