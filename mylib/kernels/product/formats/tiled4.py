"""What `_weight_int4pack_mm` reads on CUDA: `(code - 8) * scale + offset`, eight codes a word.

The words are [features / 8, depth / (32 * n), 32, n], in the order that tensor cores take them.
Word `[a, b, 4 * r + c, j]` belongs to feature `8 * a + r`. Its nibble `4 * h + q` is the code at
depth `32 * (n * b + j) + 8 * q + 2 * c + h`. The scales and offsets are [groups, features, 2].
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from mylib.kernels.kit.rules import FLOATS, why_not_like
from mylib.kernels.product.formats import int4
from mylib.kernels.product.formats.table import Format, declare


def codes_of(words: Tensor) -> Tensor:
    nibbles = torch.stack([words >> shift & 15 for shift in range(0, 32, 4)], -1)
    split = nibbles.unflatten(4, (2, 4)).unflatten(2, (8, 4))  # a, b, r, c, j, h, q
    return split.permute(0, 2, 1, 4, 6, 3, 5).flatten(2).flatten(0, 1)


def _multiply(x: Tensor, weight: Sequence[Tensor]) -> Tensor:
    if len(weight) != 2:
        raise ValueError(f"a tiled4 weight is two tensors, not {len(weight)}")
    return int4.multiply_codes(x, codes_of(weight[0]), weight[1])


def _features(weight: Sequence[Tensor]) -> int:
    return 8 * weight[0].shape[0]


def _why_not(x: Tensor, weight: Sequence[Tensor]) -> str | None:
    if len(weight) != 2 or weight[0].ndim != 4 or weight[1].ndim != 3:
        return "the weight is not packed values and their scales"
    (words, pairs), depth = weight, x.shape[-1]
    run, groups = words.shape[3], pairs.shape[0]
    if run not in (1, 2, 4) or groups == 0 or depth % (32 * run) or depth % (32 * groups):
        return "the depth is not a multiple of a tile, or the group size of 32"
    shape = words.shape[0], depth // (32 * run), 32, run
    unlike = why_not_like("weight", words, shape, torch.int32)
    return unlike or why_not_like("scale", pairs, (groups, _features(weight), 2), *FLOATS)


_TRITON = f"{__package__}.triton_tiled4"
_CALLS = {"_weight_int4pack_mm": int4.library_call_of("tiled4")}
declare(
    Format("tiled4", _multiply, lambda _: None, _why_not, None, _TRITON, _CALLS, features=_features)
)
