"""Both recurrences in Triton, as chunks.h describes them.

A program owns some columns of one head's state, and keeps them in registers from step to step.
"""

from __future__ import annotations

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from mylib.kernels.kit.triton_launch import ceil_div, dense, launch, power_of_two, precision
from mylib.kernels.kit.triton_math import dot, exp, hidden, load

_PIECE = tl.constexpr(64)


@triton.jit
def _at(tensor: tl.tuple, place: tl.tuple, rows: tl.tensor, cols: tl.tensor) -> tl.tensor:
    """`tensor` is a pointer and four strides, and `place` the batch and the head."""
    start = tensor[0] + place[0] * tensor[1] + place[1] * tensor[2]
    return start + rows.to(tl.int64) * tensor[3] + cols.to(tl.int64) * tensor[4]


@triton.jit
def _place(heads: tl.tensor, width: tl.tensor, COLS: tl.constexpr) -> tl.tuple:
    blocks = tl.cdiv(width, COLS)
    head = (tl.program_id(0) // blocks).to(tl.int64)
    return head // heads, head % heads, tl.program_id(0) % blocks * COLS + tl.arange(0, COLS)


@triton.jit(do_not_specialize=["length"])
def _scan(
    query: tl.tuple,
    key: tl.tuple,
    value: tl.tuple,
    log_decay: tl.tuple,
    rate: tl.tuple,
    initial: tl.tuple,
    out: tl.tuple,
    last: tl.tuple,
    A: tl.tensor,
    skip: tl.tensor,
    heads: tl.tensor,
    shared: tl.tensor,
    length: tl.tensor,
    size: tl.tensor,
    width: tl.tensor,
    SIZE: tl.constexpr,
    COLS: tl.constexpr,
    CHUNK: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """With `A` it is Mamba-2, whose `log_decay` lacks that factor. Without, the delta rule."""
    batch, head, cols = _place(heads, width, COLS)
    own, group, cols = (batch, head), (batch, head // shared), cols[None, :]
    # The state is held in pieces of rows: a deeper product's operands would spill.
    PIECE: tl.constexpr = min(SIZE, _PIECE)
    sides, steps = tl.arange(0, PIECE)[:, None], tl.arange(0, CHUNK)
    state = ()  # type: tuple[Any, ...]
    for p in tl.static_range(SIZE // PIECE):
        at, piece = p * PIECE + sides, tl.zeros([PIECE, COLS], tl.float32)
        if len(initial) > 0:
            piece = hidden(load(_at(initial, own, at, cols), (at < size) & (cols < width)))
        state += (piece,)
    i, j = steps[:, None], steps[None, :]
    for top in range(0, length, CHUNK):
        rows = top + i
        exists = rows < length
        scores, overlaps = (
            tl.zeros([CHUNK, CHUNK], tl.float32),
            tl.zeros([CHUNK, CHUNK], tl.float32),
        )
        carried, known = tl.zeros([CHUNK, COLS], tl.float32), tl.zeros([CHUNK, COLS], tl.float32)
        for p in tl.static_range(len(state)):
            at = p * PIECE + sides.T
            q = hidden(load(_at(query, group, rows, at), exists & (at < size)))
            k = hidden(load(_at(key, group, rows, at), exists & (at < size)))
            scores, carried = dot(q, k.T, scores, PRECISION), dot(q, state[p], carried, PRECISION)
            if A is None:
                overlaps, known = (
                    dot(k, k.T, overlaps, PRECISION),
                    dot(k, state[p], known, PRECISION),
                )
        v = hidden(load(_at(value, own, rows, cols), exists & (cols < width)))
        logs = load(_at(log_decay, own, rows, rows * 0), exists)
        rates = hidden(load(_at(rate, own, rows, rows * 0), exists))
        if A is not None:
            logs = tl.where(exists, logs * tl.load(A + head).to(tl.float32), 0.0)
        between = tl.cumsum(tl.where(j < i, logs, 0.0), 0)
        decays = hidden(exp(between))
        from_start = hidden(exp(tl.sum(tl.where(j <= i, tl.trans(logs), 0.0), 1))[:, None])
        if A is not None:
            added = v * rates
        else:
            added = (v - known * from_start) * rates
            earlier = tl.where(j < i, overlaps * decays * rates, 0.0)
            for step in range(CHUNK - 1):
                settled = tl.sum(tl.where(i == step, added, 0.0), 0)[None, :]
                factors = tl.sum(tl.where(j == step, earlier, 0.0), 1)[:, None]
                added = tl.where(i > step, added - factors * settled, added)
        y = dot(tl.where(j <= i, scores * decays, 0.0), added, carried * from_start, PRECISION)
        if skip is not None:
            y += v * tl.load(skip + head).to(tl.float32)
        tl.store(_at(out, own, rows, cols), y, exists & (cols < width))
        added *= tl.sum(tl.where(i == CHUNK - 1, decays, 0.0), 0)[:, None]
        kept = tl.sum(tl.where(i == CHUNK - 1, from_start, 0.0), 0)[:, None]
        later = ()  # type: tuple[Any, ...]
        for p in tl.static_range(len(state)):
            at = p * PIECE + sides
            k = hidden(load(_at(key, group, rows.T, at), exists.T & (at < size)))
            later += (dot(k, added, state[p] * kept, PRECISION),)
        state = later
    for p in tl.static_range(len(state)):
        at = p * PIECE + sides
        tl.store(_at(last, own, at, cols), state[p], (at < size) & (cols < width))


@triton.jit
def _step(
    query: tl.tuple,
    key: tl.tuple,
    value: tl.tuple,
    log_decay: tl.tuple,
    rate: tl.tuple,
    initial: tl.tuple,
    out: tl.tuple,
    last: tl.tuple,
    A: tl.tensor,
    skip: tl.tensor,
    heads: tl.tensor,
    shared: tl.tensor,
    size: tl.tensor,
    width: tl.tensor,
    SIZE: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    """As `_scan` at a length of 1, but each column has its own `log_decay` and `rate`."""
    batch, head, cols = _place(heads, width, COLS)
    own, group, cols = (batch, head), (batch, head // shared), cols[None, :]
    sides, zero = tl.arange(0, SIZE)[:, None], tl.zeros([1, 1], tl.int32)
    real, in_keys = cols < width, sides < size
    q, k = (
        load(_at(query, group, zero, sides), in_keys),
        load(_at(key, group, zero, sides), in_keys),
    )
    v, logs = load(_at(value, own, zero, cols), real), load(_at(log_decay, own, zero, cols), real)
    if A is not None:
        logs *= tl.load(A + head).to(tl.float32)
    state = tl.where(in_keys, load(_at(initial, own, sides, cols), in_keys & real) * exp(logs), 0.0)
    added = v if A is not None else v - tl.sum(state * k, 0)[None, :]
    state += k * (added * load(_at(rate, own, zero, cols), real))
    tl.store(_at(last, own, sides, cols), state, in_keys & real)
    y = tl.sum(tl.where(in_keys, state * q, 0.0), 0)[None, :]
    if skip is not None:
        y += v * tl.load(skip + head).to(tl.float32)
    tl.store(_at(out, own, zero, cols), y, real)


def _run(tensors: list[Any], A: Tensor | None = None, skip: Tensor | None = None) -> None:
    """`tensors` are the kernels' first eight arguments, with four axes. A token has no length."""
    key, value, last = tensors[1], tensors[2], tensors[-1]
    is_step = value.ndim == 3
    tensors = [x[:, :, None] if x is not None and x.ndim == 3 else x for x in tensors]
    (batch, heads, size, width), length = last.shape, tensors[2].shape[2]
    sides = max(power_of_two(size), 16)
    cols = 16 if sides > 64 or width <= 16 else 32
    given = *(() if x is None else (x, *x.stride()) for x in tensors), dense(A), dense(skip)
    programs, shared = batch * heads * ceil_div(width, cols), heads // max(key.shape[1], 1)
    if is_step:
        launch(_step, last.device, programs, *given, heads, shared, size, width, sides, cols)
    else:
        # The delta rule solves a chunk's system one step at a time.
        chunk = 16 if A is None or sides > 128 else 32
        sizes = heads, shared, length, size, width, sides, cols, chunk
        how = {"num_stages": 1, "num_warps": 8 if sides > 64 else 4}  # fewer would spill
        launch(_scan, last.device, programs, *given, *sizes, precision(torch.float32), **how)


def state_space(
    x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Any, initial: Any, chunk: int
) -> tuple[Tensor, Tensor]:
    out = x.new_empty(x.shape)
    last = x.new_empty(len(x), *x.shape[2:], B.shape[3], dtype=torch.float32)
    query, key, value, rate, y = (t.transpose(1, 2) for t in (C, B, x, dt[..., None], out))
    _run([query, key, value, rate, rate, None if initial is None else initial.mT, y, last.mT], A, D)
    return out, last


def state_space_step(
    x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, state: Tensor, D: Any
) -> tuple[Tensor, Tensor]:
    out, last = x.new_empty(x.shape), state.new_empty(state.shape)
    _run([C, B, x, dt, dt, state.mT, out, last.mT], A, D)
    return out, last


def gated_delta(
    query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor, initial: Any, _: int
) -> tuple[Tensor, Tensor]:
    out = value.new_empty(value.shape)
    last = out.new_empty(*key.shape[:2], key.shape[3], value.shape[3], dtype=torch.float32)
    _run([query, key, value, log_decay[..., None], beta[..., None], initial, out, last])
    return out, last


def gated_delta_step(
    query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    out, last = value.new_empty(value.shape), state.new_empty(state.shape)
    logs, rate = (x[..., None].expand(value.shape) for x in (log_decay, beta))
    _run([query, key, value, logs, rate, state, out, last])
    return out, last
