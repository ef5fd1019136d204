"""Cumulative sums in Triton, plain and discounted. In float64, long ones lose nothing."""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from mylib.kernels.kit.formulas import wide
from mylib.kernels.kit.triton_launch import ceil_div, launch, power_of_two

_TILE = 512
_RUN = 8
_WIDEST = 32
_ENOUGH_PROGRAMS = 256
_SHORTEST_PART = 8  # in tiles: a split reads the input twice and costs a second launch


@triton.jit
def _carried(factor: tl.tensor, carry: tl.tensor) -> tl.tensor:
    """A discount of zero ends an episode, whatever came before."""
    return tl.where(factor == 0, 0.0, factor * carry)


@triton.jit
def _compose(
    factor: tl.tensor, total: tl.tensor, next_factor: tl.tensor, next_total: tl.tensor
) -> tl.tuple:
    # Here and in loops `_carried` is written out, as the interpreter pays dearly for each call.
    return next_factor * factor, next_total + tl.where(next_factor == 0, 0.0, next_factor * total)


@triton.jit
def _last(tile: tl.tensor, REVERSE: tl.constexpr) -> tl.tensor:
    rows = tl.arange(0, tile.shape[0])[:, None]
    return tl.sum(
        tl.where(rows == (0 if REVERSE else tile.shape[0] - 1), tile, 0.0), 0, keep_dims=True
    )


@triton.jit
def _before(tile: tl.tensor, carry: tl.tensor, REVERSE: tl.constexpr) -> tl.tensor:
    """For each row, the one that the scan passed before it."""
    rows = tl.arange(0, tile.shape[0])[:, None] + (1 if REVERSE else -1)
    inside = (rows >= 0) & (rows < tile.shape[0])
    index = tl.broadcast_to(tl.where(inside, rows, 0), tile.shape)
    return tl.where(inside, tl.gather(tile, index, 0), carry)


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

    # Tiles start at multiples of their length in either direction, which keeps loads aligned.
    tiles, runs = tl.cdiv(length, RUNS * RUN), tl.arange(0, RUNS)[:, None]
    for turn in range(tiles * part // parts, tiles * (part + 1) // parts):
        top = ((tiles - 1 - turn if REVERSE else turn) * RUNS + runs) * RUN
        steps = ()  # type: tuple[Any, ...]
        sums = tl.zeros([RUNS, COLS], tl.float64)
        factors = sums + 1
        for i in tl.static_range(RUN):
            rows = top + (RUN - 1 - i if REVERSE else i)
            at, inside = (outer * length + rows) * inner + cols, (rows < length) & real
            value = tl.load(x + at, inside, other=0).to(tl.float32)
            if discount is None:
                factor = value  # unused
                sums += value
            else:
                place = outer * discount[1] + rows * discount[2] + cols * discount[3]
                factor = tl.load(discount[0] + place, inside, other=0)
                factor = factor if factor.dtype == tl.float64 else factor.to(tl.float32)
                factor = tl.where(inside, factor, 1)
                sums = value + (tl.where(factor == 0, 0.0, factor * sums) if i else sums)
                factors *= factor
            steps += ((at, inside, value, factor),)
        if discount is None:
            sums = tl.cumsum(sums, 0, REVERSE) + carry
        else:
            factors, sums = tl.associative_scan((factors, sums), 0, _compose, REVERSE)
            sums += _carried(factors, carry)
            decay = _carried(_last(factors, REVERSE), decay)
        if out is not None and RUN == 1:
            tl.store(out + steps[0][0], sums.to(tl.float32), steps[0][1])
        elif out is not None:
            running = _before(sums, carry, REVERSE)
            for i in tl.static_range(RUN):
                if discount is not None:
                    running = tl.where(steps[i][3] == 0, 0.0, steps[i][3] * running)
                running += steps[i][2]
                tl.store(out + steps[i][0], running.to(tl.float32), steps[i][1])
        carry = _last(sums, REVERSE)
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

    cols = min(power_of_two(inner), _WIDEST)
    while cols > 8 and length > 128 and outer * ceil_div(inner, cols) < _ENOUGH_PROGRAMS:
        cols //= 2
    # Narrow strips have their steps side by side in memory, so a thread gets those anyway.
    run, tile = (_RUN, _TILE) if cols >= 8 else (1, 2 * _TILE)
    runs = min(tile // cols, (16 if length <= 16 else 128 if length <= 128 else tile * run) // run)
    steps, warps = runs * run, max(runs * cols // (128 if run > 1 else 256), 1)
    programs = outer * ceil_div(inner, cols)
    parts = max(min(_ENOUGH_PROGRAMS // programs, length // (_SHORTEST_PART * steps)), 1)
    summaries = x.new_empty((outer, parts, 2, inner), dtype=torch.float64) if parts > 1 else None
    for result in (None, out) if parts > 1 else (out,):
        given = x, factors, initial, summaries, result, length, inner, parts
        launch(_scan, x.device, programs * parts, *given, reverse, runs, run, cols, num_warps=warps)
    return out


def reverse_cumsum(x: Tensor, dim: int) -> Tensor:
    return discounted_cumsum(x, None, dim, None, reverse=True)


def reverse_cumsum_backward(grads: Any, inputs: Any, *_: Any) -> Tensor:
    return discounted_cumsum(grads[0], None, inputs.dim, None, reverse=False)
