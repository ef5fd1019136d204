"""Cumulative sums in Triton, plain and discounted. In float64, long ones lose nothing."""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from mylib.kernels.kit.formulas import wide
from mylib.kernels.kit.triton_launch import ceil_div, launch, power_of_two

_ENOUGH_PROGRAMS = 256
_SHORTEST_PART = 8  # in tiles: a split reads the input twice and costs a second launch


class _Tile(NamedTuple):
    RUNS: int
    RUN: int
    COLS: int
    STAGES: int
    num_warps: int


def _tile(outer: int, length: int, inner: int, has_discount: bool) -> _Tile:
    cols = min(power_of_two(inner), 32)
    while cols > 8 and length > 128 and outer * ceil_div(inner, cols) < _ENOUGH_PROGRAMS:
        cols //= 2
    run = 4 if inner == 1 else 8
    runs = min(512 // cols, (16 if length <= 16 else 128 if length <= 128 else 4096) // run)
    per_warp = 64 if has_discount else 128  # more would spill
    return _Tile(runs, run, cols, 3, max(runs * cols // per_warp, 1))


@triton.jit
def _carried(factor: tl.tensor, carry: tl.tensor) -> tl.tensor:
    """A discount of zero ends an episode, whatever came before."""
    return tl.where(factor == 0, 0.0, factor * carry)


@triton.jit
def _add(
    total: tl.tensor, before: tl.tensor, next_total: tl.tensor, next_before: tl.tensor
) -> tl.tuple:
    """Sums with and without the last member. A difference would lose what a large one hides."""
    return total + next_total, total + next_before


@triton.jit
def _compose(
    factor: tl.tensor,
    total: tl.tensor,
    factor_before: tl.tensor,
    before: tl.tensor,
    next_factor: tl.tensor,
    next_total: tl.tensor,
    next_factor_before: tl.tensor,
    next_before: tl.tensor,
) -> tl.tuple:
    # Here and in loops `_carried` is written out, as the interpreter pays dearly for each call.
    return (
        next_factor * factor,
        next_total + tl.where(next_factor == 0, 0.0, next_factor * total),
        next_factor_before * factor,
        next_before + tl.where(next_factor_before == 0, 0.0, next_factor_before * total),
    )


@triton.jit
def _last(tile: tl.tensor) -> tl.tensor:
    rows = tl.arange(0, tile.shape[0])[:, None]
    return tl.sum(tl.where(rows == tile.shape[0] - 1, tile, 0.0), 0, keep_dims=True)


@triton.jit
def _load_runs(
    first: tl.tensor,
    step: tl.tensor,
    left: tl.tensor,
    other: tl.constexpr,
    RUN: tl.constexpr,
    IS_LINE: tl.constexpr,
) -> tl.tuple:
    """A tile for each step of the runs, which have `left` steps. A line is read as vectors."""
    tiles = ()  # type: tuple[Any, ...]
    if IS_LINE:
        steps = tl.arange(0, 4)
        line = tl.load(first + steps * step, steps < left, other)
        even, odd = line.reshape(first.shape[0], 1, 2, 2).split()
        tiles = even.split()[0], odd.split()[0], even.split()[1], odd.split()[1]
    else:
        for i in tl.static_range(RUN):
            tiles += (tl.load(first + i * tl.cast(step, tl.int64), i < left, other),)
    return tiles


@triton.jit
def _store_runs(
    first: tl.tensor, step: tl.tensor, left: tl.tensor, tiles: tl.tuple, IS_LINE: tl.constexpr
) -> None:
    if IS_LINE:
        steps = tl.arange(0, 4)
        line = tl.join(tl.join(tiles[0], tiles[2]), tl.join(tiles[1], tiles[3]))
        tl.store(first + steps, line.reshape(first.shape[0], 4), steps < left)
    else:
        for i in tl.static_range(len(tiles)):
            tl.store(first + i * tl.cast(step, tl.int64), tiles[i], i < left)


@triton.jit(do_not_specialize=["parts"])
def _scan(
    x: tl.tensor,
    discount: tl.tuple,
    initial: tl.tensor,
    summaries: tl.tensor,
    out: tl.tensor,
    length: tl.tensor,
    inner: tl.tensor,
    parts: tl.tensor,
    REVERSE: tl.constexpr,
    RUNS: tl.constexpr,
    RUN: tl.constexpr,
    COLS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """A program scans one part of a strip of columns of a contiguous [outer, length, inner].

    A tile has `RUNS` runs of `RUN` steps. A thread walks its run, and only the runs' totals are
    scanned across threads. Without `out` it only writes its part's summary: what it multiplies a
    carry by, and adds to it.
    """
    program, strips = tl.program_id(0).to(tl.int64), tl.cdiv(inner, COLS)
    outer, part = program // strips // parts, program // strips % parts
    cols = program % strips * COLS + tl.arange(0, COLS)[None, :]
    real = cols < inner
    carry, decay = tl.zeros([1, COLS], tl.float64), tl.full([1, COLS], 1, tl.float64)
    if out is not None:
        if initial is not None:
            carry = tl.load(initial + outer * inner + cols, real).to(tl.float64)
        if summaries is not None:
            for earlier in range(outer * parts, outer * parts + part):
                summary = summaries + 2 * earlier * inner + cols
                carry = _carried(tl.load(summary, real), carry) + tl.load(summary + inner, real)

    # Tiles start at multiples of their length in either direction, which keeps loads aligned. In
    # reverse it is the runs' addresses that descend, as Triton's reversed scans are slow.
    IS_LINE: tl.constexpr = COLS == 1
    tiles, runs = tl.cdiv(length, RUNS * RUN), tl.arange(0, RUNS)[:, None]
    for turn in tl.range(tiles * part // parts, tiles * (part + 1) // parts, num_stages=STAGES):
        top = (tiles * RUNS - 1 - (turn * RUNS + runs) if REVERSE else turn * RUNS + runs) * RUN
        if IS_LINE:
            at, left = outer * length + top, length - top
        else:
            at, left = (outer * length + top) * inner + cols, tl.where(real, length - top, 0)
        values = _load_runs(x + at, inner, left, 0.0, RUN, IS_LINE)
        if discount is not None:
            place = discount[0] + outer * discount[1] + top * discount[2] + cols * discount[3]
            own = _load_runs(place, discount[2], left, 1.0, RUN, IS_LINE)
        steps = ()  # type: tuple[Any, ...]
        sums = tl.zeros([RUNS, COLS], tl.float64)
        factors = sums + 1
        for i in tl.static_range(RUN):
            value = values[RUN - 1 - i if REVERSE else i].to(tl.float32)
            if discount is None:
                factor = value  # unused
                sums += value
            else:
                factor = own[RUN - 1 - i if REVERSE else i]
                factor = factor if factor.dtype == tl.float64 else factor.to(tl.float32)
                sums = value + (tl.where(factor == 0, 0.0, factor * sums) if i else sums)
                factors *= factor
            steps += ((value, factor),)
        if discount is None:
            sums, running = tl.associative_scan((sums, tl.zeros_like(sums)), 0, _add)
            sums, running = sums + carry, running + carry
        else:
            given = factors, sums, tl.zeros_like(sums) + 1, tl.zeros_like(sums)
            factors, sums, earlier_factors, running = tl.associative_scan(given, 0, _compose)
            sums += _carried(factors, carry)
            running += _carried(earlier_factors, carry)
            decay = _carried(_last(factors), decay)
        if out is not None:
            results = ()  # type: tuple[Any, ...]
            for i in tl.static_range(RUN):
                if discount is not None:
                    running = tl.where(steps[i][1] == 0, 0.0, steps[i][1] * running)
                running += steps[i][0]
                result = (running.to(tl.float32),)
                results = result + results if REVERSE else results + result
            _store_runs(out + at, inner, left, results, IS_LINE)
        carry = _last(sums)
    if out is None:
        summary = summaries + 2 * (outer * parts + part) * inner + cols
        tl.store(summary, decay, real)
        tl.store(summary + inner, carry, real)


def discounted_cumsum(
    x: Tensor, discount: Tensor | None, dim: int, initial: Tensor | None, reverse: bool
) -> Tensor:
    x = x.contiguous()
    out = torch.empty_like(x)
    if x.numel() == 0:
        return out
    shape = x.shape or (1,)
    dim %= len(shape)
    outer, length, inner = math.prod(shape[:dim]), shape[dim], math.prod(shape[dim + 1 :])
    factors = None
    if discount is not None:
        folded = discount.expand(shape).reshape(outer, length, inner)
        factors = folded, *folded.stride()
    if initial is not None:
        initial = wide(initial).expand(shape[:dim] + shape[dim + 1 :]).contiguous()

    tile = _tile(outer, length, inner, discount is not None)
    programs, steps = outer * ceil_div(inner, tile.COLS), tile.RUNS * tile.RUN
    parts = max(min(_ENOUGH_PROGRAMS // programs, length // (_SHORTEST_PART * steps)), 1)
    summaries = x.new_empty((outer, parts, 2, inner), dtype=torch.float64) if parts > 1 else None
    for result in (None, out) if parts > 1 else (out,):
        given = x, factors, initial, summaries, result, length, inner, parts
        launch(_scan, x.device, programs * parts, *given, reverse, **tile._asdict())
    return out


def reverse_cumsum(x: Tensor, dim: int) -> Tensor:
    return discounted_cumsum(x, None, dim, None, reverse=True)


def reverse_cumsum_backward(grads: Any, inputs: Any, *_: Any) -> Tensor:
    return discounted_cumsum(grads[0], None, inputs.dim, None, reverse=False)
