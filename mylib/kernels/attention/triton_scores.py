"""What the Triton attention kernels share: operands, and a tile of scores.

The query heads that share a key head are packed into one list of rows, query by query. So decoding
fills a tile and reads the cache once, and a key's gradient is summed within one program.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from mylib.kernels.attention.band import ERASING, band_of, is_tame
from mylib.kernels.attention.formulas import Call
from mylib.kernels.attention.triton_spans import FEWEST_KEYS, HIDING, find_spans
from mylib.kernels.kit.triton_launch import ceil_div, power_of_two, precision
from mylib.kernels.kit.triton_math import INFINITY, load, uniform
from mylib.kernels.kit.triton_operands import is_whole_tile, load_operands, operands_for
from mylib.kernels.kit.triton_steps import before_softmax, steps_function
from mylib.registry.steps import rng
from mylib.registry.steps.expression import LONGEST_AXIS

_WIDENING, _EIGHT = tl.constexpr(2 * LONGEST_AXIS), tl.constexpr(8)


class Stacked(NamedTuple):
    """A tensor with contiguous rows, read as [batch, heads, rows, cols] by its strides."""

    data: Any
    item: Any
    head: Any
    row: Any
    unit: Any
    """Of the strides. Triton only looks for multiples of 16, but 8 halves fill a vector."""


def stacked(tensor: Tensor | None) -> Stacked | None:
    if tensor is None:
        return None
    strides = [0 if n == 1 else step for n, step in zip(tensor.shape, tensor.stride(), strict=True)]
    item, head, row = [0, 0, 0, 0, *strides][-4:-1]
    if (item | head | row) % 16 == 8:
        return Stacked(tensor, item // 8, head // 8, row // 8, _EIGHT)
    return Stacked(tensor, item, head, row, 1)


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


def _band(call: Call) -> tuple[tuple[int, int] | None, float]:
    """The distances that count, and the highest score outside them."""
    band = band_of(call.steps)
    if not band.is_bounded or call.bias is not None or set(band.relies_on) - {"x"}:
        return None, -torch.inf  # only the values of those tensors could tell
    return (band.first, band.last), band.ceiling


def _spans(call: Call, bias: Any, keep: Any, keys: int) -> tuple[Stacked | None, float]:
    """The keys that count in each row of the masks, and the highest score outside them."""
    is_added = bias is not None or call.fill is None
    if keys < FEWEST_KEYS or (bias is None and keep is None) or (is_added and not _is_tame(call)):
        return None, -torch.inf
    return stacked(find_spans(bias, keep, keys)), -torch.inf if bias is None else HIDING / 2


def _is_tame(call: Call) -> bool:
    return call.steps == "x" or (not call.operands and is_tame(call.steps))


class Problem:
    """One call's sizes, and the arguments that every kernel starts with."""

    def __init__(self, *arguments: Any) -> None:
        *tensors, causal, scale = arguments[:7]
        # A soft cap's numbers stay off the device.
        self.softcap = None if isinstance(arguments[7], str) else arguments[7]
        rest = arguments[7:] if isinstance(arguments[7], str) else ("x", (), arguments[8], None, 0)
        self.call = call = Call._make([*tensors, causal, scale, *rest])
        query, key, value, bias, keep = tensors
        self.batch, heads, self.queries, features = (1, 1, *query.shape)[-4:]
        self.key_heads, self.keys = (1, *key.shape)[-3:-1]
        group = heads // self.key_heads
        self.rows = group * self.queries
        self.widest = power_of_two(max(features, value.shape[-1], 16))
        # With heads of 40 and 24 features, Triton 3.6 gives wrong results on Hopper for tiles of 64
        # rows, which use its warpgroup instructions. So odd heads get small tiles. The interpreter
        # is right on the large ones too.
        self.is_odd = features != value.shape[-1] or features % 16 != 0
        self.has_masks = bias is not None or keep is not None
        has_steps = self.softcap is not None or call.steps != "x"
        has_more = self.has_masks or has_steps or call.seeds is not None
        self.is_plain = features == self.widest and not has_more
        how = precision(query.dtype).replace("tf32", "tf32x3")  # as accurate as SDPA is then
        exact = how == "exact"
        masks = _aligned(bias, self.keys, exact), _aligned(keep, self.keys, exact)
        (band, beyond_band), (spans, beyond_spans) = _band(call), _spans(call, *masks, self.keys)
        self.skips = band is not None or spans is not None
        fill = call.fill if self.skips and keep is not None else None
        ceiling = max(beyond_band, beyond_spans, -torch.inf if fill is None else fill)
        # Where a row's peak is above this, what is skipped has no weight.
        self.floor = None if ceiling == -torch.inf else ceiling + ERASING
        operands = [_without_repeats(x).float() if exact else x for x in call.operands]
        read = operands_for(operands, (self.batch, heads, self.queries, self.keys))
        self.tiles_of_operands = sum(map(is_whole_tile, read))
        self.arguments = (
            *map(matrices, (query, key, value)),
            *masks,
            read,
            self.batch * heads * self.queries,
            self.key_heads,
            self.queries,
            self.keys,
            call.factor,
            self.softcap,
            call.fill,
            band,
            spans,
            None if call.seeds is None else matrices(call.seeds.float()),
            (float(call.dropout), rng.gain(call.dropout)),
        )
        self.constants = {
            "STEPS": self.steps(),
            "CAUSAL": causal,
            "GROUP": group,
            "FEATURES": features,
            "VALUES": value.shape[-1],
            "PADDED": self.widest,
            "PRECISION": how,
        }

    def steps(self, *by: str) -> Any:
        if self.softcap is None:
            return steps_function(self.call.steps, by)
        return before_softmax("tanh(x * a0) * a1", self.call.query.dtype, by)


@triton.jit
def rows_of(x: Stacked, item: tl.tensor, heads: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """Pointers to the starts of these rows."""
    offsets = item.to(tl.int64) * x.item + heads.to(tl.int64) * x.head
    return x.data + (offsets + rows.to(tl.int64) * x.row) * x.unit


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
def dropped(
    tile: tl.tensor, place: tl.tuple, present: tl.tensor, seeds: Stacked, dropout: tl.tuple
) -> tl.tensor:
    """Of weights, or of their gradients. `dropout` is the rate, and the factor of what is kept."""
    if seeds is not None:
        item, heads, queries, keys = place
        own = rows_of(seeds, item, heads, queries)
        drawn = uniform(load(own, present), load(own + 1, present), keys)
        tile *= tl.where(drawn >= tl.cast(dropout[0], tl.float32), dropout[1], 0.0).to(tl.float32)
    return tile


@triton.jit
def widened(bounds: tl.tuple, suffices: tl.tensor) -> tl.tuple:
    """A band or a span. It has no ends if `suffices` points to a flag that is false."""
    more = 0 if suffices is None else tl.where(tl.load(suffices), 0, _WIDENING)
    return bounds[0] - more, bounds[1] + more


@triton.jit
def span_of(starts: tl.tensor, present: tl.tensor) -> tl.tuple:
    """The span that covers those of some rows."""
    return tl.min(tl.load(starts, present, _WIDENING)), tl.max(tl.load(starts + 1, present, 0))


@triton.jit
def key_ranges(
    top: tl.tensor,
    keys: tl.tensor,
    band: tl.tuple,
    span: tl.tuple,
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
        start = tl.maximum(top // GROUP + band[0], start)
        end = tl.minimum((top + ROWS - 1) // GROUP + band[1] + 1, end)
    if span is not None:
        start, end = tl.maximum(span[0], start), tl.minimum(span[1], end)
    if band is not None or span is not None:
        end = tl.maximum(end, 0)
        start = tl.minimum(start, end) // KEYS * KEYS
        plain = tl.maximum(tl.minimum(plain, end), start)
    return start, plain // KEYS * KEYS, end
