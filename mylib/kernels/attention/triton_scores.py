"""What the Triton attention kernels share: operands, and a tile of scores.

The query heads that share a key head are packed into one list of rows, query by query. So decoding
fills a tile and reads the cache once, and a key's gradient is summed within one program.
"""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from mylib.kernels.kit.triton_launch import ceil_div, power_of_two, precision
from mylib.kernels.kit.triton_math import INFINITY, load, rough_tanh, tanh


class Stacked(NamedTuple):
    """A tensor with contiguous rows, read as [batch, heads, rows, cols] by its strides."""

    data: Any
    item: Any
    head: Any
    row: Any


class Tile(NamedTuple):
    ROWS: int
    KEYS: int
    num_warps: int
    num_stages: int


def stacked(tensor: Tensor | None) -> Stacked | None:
    if tensor is None:
        return None
    strides = [0 if n == 1 else step for n, step in zip(tensor.shape, tensor.stride(), strict=True)]
    return Stacked(tensor, *([0, 0, 0, 0, *strides][-4:-1]))


def matrices(tensor: Tensor) -> Stacked | None:
    return stacked(tensor if tensor.stride(-1) == 1 else tensor.contiguous())


def _aligned(mask: Tensor | None, keys: int, exact: bool) -> Stacked | None:
    """With rows that can be read 16 elements at a time, past the last key too."""
    if mask is None:
        return None
    shape = [1 if step == 0 else n for n, step in zip(mask.shape[:-1], mask.stride(), strict=False)]
    steps = [step for n, step in zip(shape, mask.stride(), strict=False) if n > 1]
    dtype = torch.float32 if exact else mask.dtype  # see `precision`
    has_rows = mask.shape[-1:] == (keys,) and mask.stride(-1) == 1 and mask.dtype == dtype
    if has_rows and not any(x % 16 for x in (keys, mask.storage_offset(), *steps)):
        return stacked(mask)
    padded = mask.new_empty((*shape, ceil_div(keys, 16) * 16), dtype=dtype)
    padded.narrow(-1, 0, keys).copy_(mask.as_strided((*shape, *mask.shape[-1:]), mask.stride()))
    return stacked(padded)


class Problem:
    """One call's sizes, and the arguments that every kernel starts with."""

    def __init__(self, *arguments: Any) -> None:
        query, key, value, bias, keep, causal, scale, softcap, fill = arguments
        self.batch, heads, self.queries, features = (1, 1, *query.shape)[-4:]
        self.key_heads, self.keys = (1, *key.shape)[-3:-1]
        group = heads // self.key_heads
        self.rows = group * self.queries
        self.widest = power_of_two(max(features, value.shape[-1], 16))
        # With heads of 40 and 24 features, Triton 3.6 gives wrong results on Hopper for tiles of 64
        # rows, which use its warpgroup instructions. So odd heads get small tiles.
        self.is_odd = features != value.shape[-1] or features % 16 != 0
        self.arguments = (
            *map(matrices, (query, key, value)),
            *(_aligned(x, self.keys, precision(query.dtype) == "exact") for x in (bias, keep)),
            self.key_heads,
            self.queries,
            self.keys,
            1 / math.sqrt(features) if scale is None else scale,
            softcap,
            fill,
        )
        self.constants = {
            "CAUSAL": causal,
            "GROUP": group,
            "FEATURES": features,
            "VALUES": value.shape[-1],
            "PADDED": self.widest,
            "PRECISION": precision(query.dtype),
        }


@triton.jit
def rows_of(x: Stacked, item: tl.tensor, heads: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """Pointers to the starts of these rows."""
    offsets = item.to(tl.int64) * x.item + heads.to(tl.int64) * x.head
    return x.data + offsets + rows.to(tl.int64) * x.row


@triton.jit
def load_rows(
    starts: tl.tensor, present: tl.tensor, WIDTH: tl.constexpr, PADDED: tl.constexpr
) -> tl.tensor:
    cols = tl.arange(0, PADDED)[None, :]
    return tl.load(starts[:, None] + cols, present[:, None] & (cols < WIDTH), other=0)


@triton.jit
def store_rows(starts: tl.tensor, rows: tl.tensor, present: tl.tensor, WIDTH: tl.constexpr) -> None:
    cols = tl.arange(0, rows.shape[1])[None, :]
    tl.store(starts[:, None] + cols, rows, present[:, None] & (cols < WIDTH))


@triton.jit
def scores_of(
    raw: tl.tensor,
    place: tl.tuple,
    present: tl.tensor,
    count: tl.tensor,
    bias: Stacked,
    keep: Stacked,
    scale: tl.tensor,
    softcap: tl.tensor,
    fill: tl.tensor,
    CAUSAL: tl.constexpr,
    EDGE: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tuple:
    """The scores, their derivative by `raw`, and whether each one has a gradient.

    `place` is the item, heads, queries and keys, shaped so that they broadcast to the tile.
    `present` says which queries exist. Only an `EDGE` tile has queries or keys that do not, or
    scores that causality hides.
    """
    item, heads, queries, keys = place
    readable = present & (keys < tl.cdiv(count, 16) * 16)
    scores, slope, live = raw * scale, scale, tl.full([1, 1], True, tl.int1)
    if softcap is not None:
        bent = (tanh if PRECISION == "exact" else rough_tanh)(raw * (scale / softcap))
        scores, slope = bent * softcap, scale * (1 - bent * bent)
    if bias is not None:
        scores += load(rows_of(bias, item, heads, queries) + keys, readable)
    if keep is not None:
        kept = tl.load(rows_of(keep, item, heads, queries) + keys, readable, other=0) != 0
        if fill is None:  # adding minus infinity lets a NaN through, as in SDPA
            scores += tl.where(kept, 0.0, -INFINITY)
        else:
            scores, live = tl.where(kept, scores, fill), kept
    if EDGE:
        inside = present & (keys < count)
        if CAUSAL:
            inside &= keys <= queries
        scores, live = tl.where(inside, scores, -INFINITY), live & inside
    return scores, slope, live


@triton.jit
def key_ranges(
    top: tl.tensor,
    keys: tl.tensor,
    CAUSAL: tl.constexpr,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> tl.tuple:
    """For rows from `top`: where the plain tiles start and end, and where the edge tiles end."""
    plain, end = keys, keys
    if CAUSAL:
        plain = tl.minimum(top // GROUP + 1, keys)
        end = tl.minimum((top + ROWS - 1) // GROUP + 1, keys)
    return top * 0, top * 0 + plain // KEYS * KEYS, top * 0 + end
