"""Products of slots with their experts' weights, in Triton. The host never learns the routing."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from mylib.kernels.kit.triton_launch import ceil_div, launch, power_of_two, precision, processors
from mylib.kernels.kit.triton_math import dot, load
from mylib.kernels.matmul import formats, triton_tiles
from mylib.kernels.matmul.triton_product import add_turn, total

_PER_PROCESSOR = 12  # whole waves, whether a multiprocessor holds 1, 2, 3, 4 or 6 programs


class Routing(NamedTuple):
    slots: Tensor
    """Sorted by expert, with the dropped ones last."""
    starts: Tensor
    """Where each expert's begin, and where the last one's end."""


def route(ids: Tensor, experts: int) -> Routing:
    ordered, slots = ids.flatten().sort(stable=True)
    bounds = torch.arange(experts + 1, device=ids.device, dtype=ids.dtype)
    return Routing(slots, torch.searchsorted(ordered, bounds))


@triton.jit
def _products(
    x: tl.tuple,
    routing: tl.tuple,
    experts: tl.tensor,
    weight: tl.tuple,
    between: tl.tuple,
    bias: tl.tensor,
    out: tl.tuple,
    features: tl.tensor,
    width: tl.tensor,
    VALUES: tl.constexpr,
    SCALES: tl.constexpr,
    KIND: tl.constexpr,
    EXPERTS: tl.constexpr,
    IS_WHOLE: tl.constexpr,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    DEPTH: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Programs take turns at the tiles of all experts, so uneven groups share the GPU evenly.

    `between` is the distance of two experts' weights: in elements, and in rows.
    """
    (inputs, stride, per_row), (order, starts) = x, routing
    each, across = tl.arange(0, EXPERTS), tl.cdiv(features, COLS)
    begins = tl.load(starts + each, each < experts, 0)
    blocks = tl.cdiv(tl.load(starts + 1 + each, each < experts, 0) - begins, ROWS).to(tl.int32)
    ends = tl.cumsum(blocks, 0)
    for number in range(tl.program_id(0), tl.sum(blocks, 0) * across, tl.num_programs(0)):
        block, first = number // across, number % across * COLS
        is_before = ends <= block
        expert = tl.sum(is_before.to(tl.int64), 0)
        rows = tl.load(starts + expert) + (block - tl.sum(tl.where(is_before, blocks, 0), 0)) * ROWS
        rows = rows + tl.arange(0, ROWS)[:, None]
        exists = rows < tl.load(starts + expert + 1)
        slots = tl.load(order + rows, exists, 0)
        own, top = _moved(weight, expert * between[0]), expert * between[1]
        sums = tl.zeros([COLS, ROWS], tl.float64 if PRECISION == "exact" else tl.float32)
        for turn in tl.range(tl.cdiv(width, DEPTH), num_stages=STAGES):
            depths = turn * DEPTH + tl.arange(0, DEPTH)
            inside = exists if IS_WHOLE else exists & (depths < width)
            tile = tl.load(inputs + slots // per_row * stride + depths, inside, 0)
            given = tile, top + first, turn * DEPTH, top + features, width
            sums = add_turn(sums, own, given, VALUES, SCALES, KIND, False, IS_WHOLE, PRECISION)
        cols = first + tl.arange(0, COLS)[None, :]
        real = cols < features
        result = total(sums, own, top + cols, real, width, SCALES, KIND, False)
        if bias is not None:
            result += load(bias + expert * features + cols, real)
        tl.store(out[0] + slots * out[1] + cols, result, exists & real)


@triton.jit
def _moved(weight: tl.tuple, elements: tl.tensor) -> tl.tuple:
    moved = (weight[0] + elements,)
    for i in tl.static_range(1, len(weight)):
        moved += (weight[i],)  # type: ignore[assignment]
    return moved


def multiply(
    x: Tensor,
    routing: Routing,
    weight: Sequence[Tensor],
    out: Tensor,
    bias: Tensor | None = None,
    format: str = "float",
) -> None:
    """`out[slot] = x[slot] @ weight[expert].T + bias[expert]`. `x` may have a row a token."""
    (slots, features), (experts, width) = out.shape, (len(weight[0]), x.shape[1])
    if slots == 0:
        return
    reader = formats.in_triton(format)
    if format == "float":
        parts, between = [weight[0][0]], (weight[0].stride(0), 0)
    else:
        parts, between = [part.flatten(0, 1) for part in weight], (0, features)
    described, kind = reader.describe(format, parts, x.dtype)
    tile = triton_tiles.for_groups(x.dtype, ceil_div(slots, experts), kind[0])
    most = (slots // tile.ROWS + min(experts, slots)) * ceil_div(features, tile.COLS)
    launch(
        _products,
        x.device,
        min(most, _PER_PROCESSOR * processors(x.device)),
        (x, x.stride(0), slots // len(x)),
        tuple(routing),
        experts,
        described,
        between,
        None if bias is None else bias.contiguous(),
        (out, out.stride(0)),
        features,
        width,
        reader.values,
        reader.scales,
        kind,
        power_of_two(experts),
        width % tile.DEPTH == 0,
        precision(x.dtype),
        tile.ROWS,
        tile.COLS,
        tile.DEPTH,
        tile.STAGES,
        num_warps=tile.num_warps,
    )


@triton.jit
def _outer_products(
    left: tl.tuple,
    right: tl.tuple,
    routing: tl.tuple,
    out: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    PRECISION: tl.constexpr,
    SIDE: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    across, down = tl.cdiv(width, SIDE), tl.cdiv(height, SIDE)
    expert = (tl.program_id(0) // (across * down)).to(tl.int64)
    rows = tl.program_id(0) // across % down * SIDE + tl.arange(0, SIDE)
    cols = tl.program_id(0) % across * SIDE + tl.arange(0, SIDE)
    sums = tl.zeros([SIDE, SIDE], tl.float64 if PRECISION == "exact" else tl.float32)
    start, end = tl.load(routing[1] + expert), tl.load(routing[1] + expert + 1)
    for turn in range(tl.cdiv(end - start, DEPTH)):
        places = start + turn * DEPTH + tl.arange(0, DEPTH)[:, None]
        exists = places < end
        slots = tl.load(routing[0] + places, exists, 0)
        a = tl.load(left[0] + slots // left[2] * left[1] + rows, exists & (rows < height), 0)
        b = tl.load(right[0] + slots // right[2] * right[1] + cols, exists & (cols < width), 0)
        sums = dot(tl.trans(a), b, sums, PRECISION)
    at = (expert * height + rows[:, None]) * width + cols
    tl.store(out + at, sums.to(tl.float32), (rows[:, None] < height) & (cols < width))


def outer_products(left: Tensor, right: Tensor, routing: Routing) -> Tensor:
    """For each expert, `left.T @ right` over its slots. Either may have a row for each token."""
    experts, slots, side = len(routing.starts) - 1, len(routing.slots), 64
    out = left.new_empty(experts, left.shape[1], right.shape[1])
    if slots == 0:
        return out.zero_()
    launch(
        _outer_products,
        left.device,
        experts * ceil_div(out.shape[1], side) * ceil_div(out.shape[2], side),
        *((x, x.stride(0), slots // len(x)) for x in (left, right)),
        tuple(routing),
        out,
        *out.shape[1:],
        precision(left.dtype),
        side,
        32,
    )
    return out
