"""Attention in Triton: a block of queries against blocks of keys, with a running softmax."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from mylib.kernels.attention import triton_tiles
from mylib.kernels.attention.layout import heads_like
from mylib.kernels.attention.triton_scores import (
    Problem,
    Stacked,
    dropped,
    inputs_of,
    key_ranges,
    load_rows,
    masked,
    rows_of,
    span_of,
    stacked,
    store_rows,
)
from mylib.kernels.kit.triton_launch import ceil_div, launch
from mylib.kernels.kit.triton_math import INFINITY, LOWEST, dot, exp, load

_MOST_PARTS = tl.constexpr(32)
_ENOUGH_PROGRAMS = 256
_SHORTEST_PART = 256


@triton.jit(do_not_specialize=["all_rows", "key_heads", "queries", "keys", "parts"])
def _attend(
    query: Stacked,
    key: Stacked,
    value: Stacked,
    bias: Stacked,
    keep: Stacked,
    operands: tl.tuple,
    all_rows: tl.tensor,
    key_heads: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    fill: tl.tensor,
    band: tl.tuple,
    spans: Stacked,
    seeds: Stacked,
    dropout: tl.tuple,
    out: Stacked,
    statistics: tl.tensor,
    floor: tl.tensor,
    parts: tl.tensor,
    STEPS: tl.constexpr,
    CAUSAL: tl.constexpr,
    GROUP: tl.constexpr,
    FEATURES: tl.constexpr,
    VALUES: tl.constexpr,
    PADDED: tl.constexpr,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """With `parts`, so many programs share out a block's keys, and leave the rest to `_combine`."""
    blocks, program = tl.cdiv(queries * GROUP, ROWS), tl.program_id(0)
    if parts is not None:
        program, part = program // parts, program % parts
    stack = program // blocks
    item, key_head = stack // key_heads, stack % key_heads
    top = (blocks - 1 - program % blocks) * ROWS  # under a causal mask, the longest first
    rows = top + tl.arange(0, ROWS)
    heads, own, present = key_head * GROUP + rows % GROUP, rows // GROUP, rows < queries * GROUP
    q = load_rows(rows_of(query, item, heads, own), present, FEATURES, PADDED)

    peak = tl.full([ROWS], LOWEST, tl.float32)  # not minus infinity: subtracting it gives no NaN
    total = tl.zeros([ROWS], tl.float32)
    sums = tl.zeros([ROWS, PADDED], tl.float32)
    sizes = all_rows, key_heads * GROUP, queries, keys
    span = None
    if spans is not None:
        span = span_of(rows_of(spans, item, heads, own), present)
    bounds = key_ranges(top, keys, band, span, CAUSAL, GROUP, ROWS, KEYS)
    done = tl.cdiv(bounds[2], KEYS) * KEYS - bounds[0]
    # Plain tiles, edge tiles, and then those that were skipped, if a row's peak is too low.
    for PART in tl.static_range(2 if floor is None else 3):
        if PART == 2:
            rest = key_ranges(top, keys, None, None, CAUSAL, GROUP, ROWS, KEYS)[2] - done
            suffices = tl.min(tl.where(present, peak, INFINITY)) > floor
            begin, end = top * 0, tl.where(suffices, 0, rest)
        else:
            begin, end = bounds[PART], bounds[PART + 1]
        if parts is not None:  # the first parts get any odd plain tiles, so the last take the edge
            begin, end = _share(begin, end, parts - 1 - part if PART == 1 else part, parts, KEYS)
        for step in range(begin, end, KEYS):
            first = step + tl.where(step < bounds[0], 0, done) if PART == 2 else step
            cols = tl.multiple_of(first, KEYS) + tl.arange(0, KEYS)
            real = (cols < keys) | (PART == 0)
            k = load_rows(rows_of(key, item, key_head, cols), real, FEATURES, PADDED)
            raw = dot(q, k.T, tl.zeros([ROWS, KEYS], tl.float32), PRECISION)
            place = item, heads[:, None], own[:, None], cols[None, :]
            x, values, row, col = inputs_of(raw * scale, place, sizes, operands, softcap)
            scores = STEPS(x, values, row, col)[0]
            exists = present[:, None]
            scores = masked(scores, place, exists, keys, bias, keep, fill, CAUSAL, PART > 0)[0]
            higher = tl.maximum(peak, tl.max(scores, 1))
            weights, decay = exp(scores - higher[:, None]), exp(peak - higher)
            peak, total = higher, total * decay + tl.sum(weights, 1)
            weights = dropped(weights, place, exists, seeds, dropout)
            v = load_rows(rows_of(value, item, key_head, cols), real, VALUES, PADDED)
            sums = dot(weights.to(v.dtype), v, sums * decay[:, None], PRECISION)

    at = (item.to(tl.int64) * key_heads * GROUP + heads) * queries + own
    if parts is None:
        inverse = _inverse(total, fill)
        store_rows(rows_of(out, item, heads, own), sums * inverse[:, None], present, VALUES)
    else:
        at, inverse = at * parts + part, total
        store_rows(out + at * PADDED, sums, present, PADDED)
    tl.store(statistics + 2 * at, peak, present)
    tl.store(statistics + 2 * at + 1, inverse, present)


@triton.jit
def _share(
    begin: tl.tensor, end: tl.tensor, part: tl.tensor, parts: tl.tensor, KEYS: tl.constexpr
) -> tl.tuple:
    tiles = tl.cdiv(tl.maximum(end - begin, 0), KEYS)
    first, last = tl.cdiv(tiles * part, parts), tl.cdiv(tiles * (part + 1), parts)
    return begin + first * KEYS, begin + last * KEYS


@triton.jit
def _inverse(total: tl.tensor, fill: tl.tensor) -> tl.tensor:
    return tl.where(total == 0, 0.0, 1 / total) if fill is None else 1 / total


@triton.jit(do_not_specialize=["heads", "queries", "parts"])
def _combine(
    sums: tl.tensor,
    peaks_and_totals: tl.tensor,
    heads: tl.tensor,
    queries: tl.tensor,
    parts: tl.tensor,
    fill: tl.tensor,
    out: Stacked,
    statistics: tl.tensor,
    VALUES: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    """One row for each program."""
    row, own = tl.program_id(0).to(tl.int64), tl.arange(0, _MOST_PARTS)
    at, real = row * parts + own, own < parts
    peaks = tl.load(peaks_and_totals + 2 * at, real, LOWEST)
    peak = tl.max(peaks)
    shares = exp(peaks - peak)
    inverse = _inverse(tl.sum(shares * load(peaks_and_totals + 2 * at + 1, real)), fill)
    result = tl.sum(shares[:, None] * load_rows(sums + at * PADDED, real, PADDED, PADDED), 0)
    start = rows_of(out, row // queries // heads, row // queries % heads, row % queries)
    cols = tl.arange(0, PADDED)
    tl.store(start + cols, result * inverse, cols < VALUES)
    tl.store(statistics + 2 * row, peak)
    tl.store(statistics + 2 * row + 1, inverse)


def attention_saving(*arguments: Any) -> tuple[Tensor, Tensor]:
    query, value = arguments[0], arguments[2]
    out = heads_like(query, (*query.shape[:-1], value.shape[-1]))
    statistics = query.new_empty((*query.shape[:-1], 2), dtype=torch.float32)
    if out.numel() == 0:
        return out, statistics
    problem = Problem(*arguments)
    tile = triton_tiles.forward(problem)
    programs = problem.batch * problem.key_heads * ceil_div(problem.rows, tile.ROWS)
    parts = min(_ENOUGH_PROGRAMS // programs, problem.keys // _SHORTEST_PART, _MOST_PARTS.value)

    def run(programs: int, *own: Any) -> None:
        given = *problem.arguments, *own
        launch(_attend, query.device, programs, *given, **problem.constants, **tile._asdict())

    if parts < 2:
        run(programs, stacked(out), statistics, problem.floor, None)
        return out, statistics
    rows, widths = statistics.numel() // 2, (value.shape[-1], problem.widest)
    partial = [statistics.new_empty((rows, parts, width)) for width in (problem.widest, 2)]
    run(programs * parts, *partial, problem.floor, parts)
    sizes = (1, *query.shape)[-3], problem.queries, parts
    given = *partial, *sizes, problem.call.fill, stacked(out), statistics, *widths
    launch(_combine, query.device, rows, *given)
    return out, statistics


def attention(*arguments: Any) -> Tensor:
    return attention_saving(*arguments)[0]


attention_steps, attention_saving_steps = attention, attention_saving
