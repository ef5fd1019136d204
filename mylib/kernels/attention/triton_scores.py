"""What the Triton attention kernels share: operands, and a tile of scores.

The query heads that share a key head are packed into one list of rows, query by query. So decoding
fills a tile and reads the cache once, and a key's gradient is summed within one program.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from mylib.kernels.attention.band import ERASING, band_of
from mylib.kernels.attention.formulas import Call
from mylib.kernels.kit.triton_launch import ceil_div, power_of_two, precision
from mylib.kernels.kit.triton_math import INFINITY, load
from mylib.kernels.kit.triton_operands import load_operands, operands_for
from mylib.kernels.kit.triton_steps import soft_cap, steps_function
from mylib.registry.steps.expression import LONGEST_AXIS

_WIDENING = tl.constexpr(2 * LONGEST_AXIS)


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


def _without_repeats(x: Tensor) -> Tensor:
    return x[tuple(slice(1 if step == 0 else None) for step in x.stride())]


def _aligned(mask: Tensor | None, keys: int, exact: bool) -> Stacked | None:
    """With rows that can be read 16 elements at a time, past the last key too."""
    if mask is None:
        return None
    mask = _without_repeats(mask)
    steps = [step for n, step in zip(mask.shape[:-1], mask.stride(), strict=False) if n > 1]
    dtype = torch.float32 if exact else mask.dtype  # see `precision`
    has_rows = mask.shape[-1:] == (keys,) and mask.stride(-1) == 1 and mask.dtype == dtype
    if has_rows and not any(x % 16 for x in (keys, mask.storage_offset(), *steps)):
        return stacked(mask)
    padded = mask.new_empty((*mask.shape[:-1], ceil_div(keys, 16) * 16), dtype=dtype)
    padded.narrow(-1, 0, keys).copy_(mask)
    return stacked(padded)


def _band(call: Call) -> tuple[tuple[int, int] | None, float | None]:
    """The distances that count, in a row whose peak is above the floor, if there is a floor."""
    band = band_of(call.steps)
    if not band.is_bounded or call.bias is not None or set(band.relies_on) - {"x"}:
        return None, None  # only the values of those tensors could tell
    ceiling = band.ceiling
    if call.keep is not None and call.fill is not None:
        ceiling = max(ceiling, call.fill)
    return (band.first, band.last), None if ceiling == -torch.inf else ceiling + ERASING


class Problem:
    """One call's sizes, and the arguments that every kernel starts with."""

    def __init__(self, *arguments: Any) -> None:
        *tensors, causal, scale = arguments[:7]
        # A soft cap's numbers stay off the device.
        self.softcap = None if isinstance(arguments[7], str) else arguments[7]
        steps = arguments[7:9] if isinstance(arguments[7], str) else ("x", ())
        self.call = call = Call._make([*tensors, causal, scale, *steps, arguments[-1]])
        query, key, value, bias, keep = tensors
        self.batch, heads, self.queries, features = (1, 1, *query.shape)[-4:]
        self.key_heads, self.keys = (1, *key.shape)[-3:-1]
        group = heads // self.key_heads
        self.rows = group * self.queries
        self.widest = power_of_two(max(features, value.shape[-1], 16))
        # With heads of 40 and 24 features, Triton 3.6 gives wrong results on Hopper for tiles of 64
        # rows, which use its warpgroup instructions. So odd heads get small tiles.
        self.is_odd = features != value.shape[-1] or features % 16 != 0
        self.band, self.floor = _band(call)
        exact = precision(query.dtype) == "exact"
        operands = [_without_repeats(x).float() if exact else x for x in call.operands]
        self.arguments = (
            *map(matrices, (query, key, value)),
            *(_aligned(x, self.keys, exact) for x in (bias, keep)),
            operands_for(operands, (self.batch, heads, self.queries, self.keys)),
            self.batch * heads * self.queries,
            self.key_heads,
            self.queries,
            self.keys,
            call.factor,
            self.softcap,
            call.fill,
            self.band,
        )
        self.constants = {
            "STEPS": self.steps(),
            "CAUSAL": causal,
            "GROUP": group,
            "FEATURES": features,
            "VALUES": value.shape[-1],
            "PADDED": self.widest,
            "PRECISION": precision(query.dtype),
        }

    def steps(self, *by: str) -> Any:
        if self.softcap is None:
            return steps_function(self.call.steps, by)
        return soft_cap(self.call.query.dtype, by)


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
def inputs_of(
    x: tl.tensor, place: tl.tuple, sizes: tl.tuple, operands: tl.tuple, softcap: tl.tensor
) -> tl.tuple:
    """What the steps read. `sizes` counts the rows of all heads, the heads, queries and keys.

    `place` is the item, heads, queries and keys, shaped so that they broadcast to the tile.
    """
    item, heads, queries, keys = place
    if softcap is not None:
        values = 1 / tl.cast(softcap, tl.float32), tl.cast(softcap, tl.float32)
    else:
        rows = (item.to(sizes[0].dtype) * sizes[1] + heads) * sizes[2] + queries
        values = load_operands(operands, rows, keys, sizes[0], sizes[3])
    return x, values, queries, keys


@triton.jit
def masked(
    scores: tl.tensor,
    place: tl.tuple,
    present: tl.tensor,
    count: tl.tensor,
    bias: Stacked,
    keep: Stacked,
    fill: tl.tensor,
    CAUSAL: tl.constexpr,
    EDGE: tl.constexpr,
) -> tl.tuple:
    """The scores after the masks that follow the steps, and whether each one has a gradient.

    `present` says which queries exist. Only an `EDGE` tile has queries or keys that do not, or
    scores that causality hides.
    """
    item, heads, queries, keys = place
    readable = present & (keys < tl.cdiv(count, 16) * 16)
    live = tl.full([1, 1], True, tl.int1)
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
    return scores, live


@triton.jit
def widened(band: tl.tuple, suffices: tl.tensor) -> tl.tuple:
    """The band, or all distances if the flag that `suffices` points to is false."""
    more = tl.where(tl.load(suffices), 0, _WIDENING)
    return band[0] - more, band[1] + more


@triton.jit
def key_ranges(
    top: tl.tensor,
    keys: tl.tensor,
    band: tl.tuple,
    CAUSAL: tl.constexpr,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> tl.tuple:
    """For rows from `top`: where the plain tiles start and end, and where the edge tiles end."""
    start, plain, end = top * 0, top * 0 + keys, top * 0 + keys
    if CAUSAL:
        plain = tl.minimum(top // GROUP + 1, keys)
        end = tl.minimum((top + ROWS - 1) // GROUP + 1, keys)
    if band is not None:
        end = tl.minimum(tl.maximum((top + ROWS - 1) // GROUP + band[1] + 1, 0), end)
        start = tl.minimum(tl.maximum(top // GROUP + band[0], 0), end) // KEYS * KEYS
        plain = tl.maximum(tl.minimum(plain, end), start)
    return start, plain // KEYS * KEYS, end
