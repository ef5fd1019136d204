"""Norms in Triton. A row is held in registers, so the backward finds its statistics again.

Where a row and its gradient's sums would not fit there, one more kernel finds the statistics first.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from mylib.kernels.kit.triton_launch import (
    all_registers,
    as_rows,
    ceil_div,
    dense,
    launch,
    power_of_two,
)
from mylib.kernels.kit.triton_math import load

_TILE = 2048
_BACKWARD_PROGRAMS = 512  # each leaves a partial sum of the weight's gradient


@triton.jit
def _standardize(
    x: tl.tensor, inside: tl.tensor, eps: tl.tensor, WIDTH: tl.constexpr, CENTRE: tl.constexpr
) -> tl.tuple:
    if CENTRE:
        # The second mean takes out the rounding of the first, which a flat row would magnify.
        for _ in tl.static_range(2):
            x = tl.where(inside, x - tl.sum(x, 1, keep_dims=True) / WIDTH, 0.0)
    inverse = tl.div_rn(1.0, tl.sqrt_rn(tl.sum(x * x, 1, keep_dims=True) / WIDTH + eps))
    return x * inverse, inverse


@triton.jit(do_not_specialize=["count"])
def _forward(
    x: tl.tensor,
    x_stride: tl.tensor,
    residual: tl.tensor,
    residual_stride: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    total: tl.tensor,
    count: tl.tensor,
    eps: tl.tensor,
    CENTRE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    cols = tl.arange(0, COLS)[None, :]
    inside = (rows < count) & (cols < WIDTH)
    values = load(x + rows * x_stride + cols, inside)
    if residual is not None:  # the norm sees the sum as it is stored, as in eager
        values += load(residual + rows * residual_stride + cols, inside)
        stored = values.to(total.dtype.element_ty)
        tl.store(total + rows * WIDTH + cols, stored, inside)
        values = stored.to(tl.float32)
    values, _ = _standardize(values, inside, eps, WIDTH, CENTRE)
    if weight is not None:
        values *= load(weight + cols, cols < WIDTH)
    if bias is not None:
        values += load(bias + cols, cols < WIDTH)
    tl.store(out + rows * WIDTH + cols, values, inside)


@triton.jit
def _statistics(
    grad: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    eps: tl.tensor,
    CENTRE: tl.constexpr,
    WIDTH: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    """The five numbers that `_backward` needs of a row, which is read a piece at a time."""
    row, piece = tl.program_id(0).to(tl.int64), tl.arange(0, COLS)
    zeros = tl.zeros([COLS], tl.float32)
    sums = zeros
    if CENTRE:
        for first in range(0, WIDTH, COLS):
            sums += load(x + row * WIDTH + first + piece, first + piece < WIDTH)
    mean = tl.sum(sums) / WIDTH
    rests, squares, products, upstreams = zeros, zeros, zeros, zeros
    for first in range(0, WIDTH, COLS):
        cols = first + piece
        values = tl.where(cols < WIDTH, load(x + row * WIDTH + cols, cols < WIDTH) - mean, 0.0)
        upstream = load(grad + row * WIDTH + cols, cols < WIDTH)
        if weight is not None:
            upstream *= load(weight + cols, cols < WIDTH)
        squares, products = squares + values * values, products + upstream * values
        if CENTRE:
            rests, upstreams = rests + values, upstreams + upstream
    rest, level = tl.sum(rests) / WIDTH, tl.sum(upstreams) / WIDTH
    variance = tl.maximum(tl.sum(squares) / WIDTH - rest * rest, 0.0, tl.PropagateNan.ALL)
    inverse = tl.div_rn(1.0, tl.sqrt_rn(variance + eps))
    found = mean, rest, inverse, (tl.sum(products) / WIDTH - rest * level) * inverse, level
    for i in tl.static_range(5):
        tl.store(out + 5 * row + i, found[i])


@triton.jit(do_not_specialize=["count"])
def _backward(
    grad: tl.tensor,
    grad_total: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    statistics: tl.tensor,
    grad_x: tl.tensor,
    grad_residual: tl.tensor,
    weight_parts: tl.tensor,
    bias_parts: tl.tensor,
    count: tl.tensor,
    eps: tl.tensor,
    CENTRE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    """With `statistics`, a program has one strip of the columns."""
    STRIPS: tl.constexpr = (WIDTH + COLS - 1) // COLS
    program = (tl.program_id(0) // STRIPS).to(tl.int64)
    cols = tl.program_id(0) % STRIPS * COLS + tl.arange(0, COLS)[None, :]
    weight_sums = tl.zeros([ROWS, COLS], tl.float32)
    bias_sums = tl.zeros([ROWS, COLS], tl.float32)
    for top in range(program * ROWS, count, tl.num_programs(0) // STRIPS * ROWS):
        rows = top + tl.arange(0, ROWS)[:, None]
        at, inside = rows * WIDTH + cols, (rows < count) & (cols < WIDTH)
        upstream = load(grad + at, inside)
        if statistics is None:
            unit, inverse = _standardize(load(x + at, inside), inside, eps, WIDTH, CENTRE)
        else:
            own = statistics + 5 * rows
            inverse, along, level = tl.load(own + 2), tl.load(own + 3), tl.load(own + 4)
            unit = (load(x + at, inside) - tl.load(own) - tl.load(own + 1)) * inverse
        weight_sums += tl.where(inside, upstream * unit, 0.0)
        bias_sums += upstream
        if weight is not None:
            upstream *= load(weight + cols, cols < WIDTH)
        if statistics is None:
            along = tl.sum(upstream * unit, 1, keep_dims=True) / WIDTH
            level = tl.sum(upstream, 1, keep_dims=True) / WIDTH
        result = upstream - unit * along
        if CENTRE:
            result -= level
        result *= inverse
        if grad_total is not None:
            result += load(grad_total + at, inside)
        if grad_x is not None:
            tl.store(grad_x + at, result, inside)
        if grad_residual is not None:
            tl.store(grad_residual + at, result, inside)
    part = program * WIDTH + cols
    if weight_parts is not None:
        tl.store(weight_parts + part, tl.sum(weight_sums, 0, keep_dims=True), cols < WIDTH)
    if bias_parts is not None:
        tl.store(bias_parts + part, tl.sum(bias_sums, 0, keep_dims=True), cols < WIDTH)


def _tile(width: int, cols: int, per_thread: int) -> dict[str, int]:
    # A thread then holds many rows' statistics, or an address for each value.
    if cols <= 128 or width % 16:
        per_thread //= 2
    rows = max(_TILE // cols, 1)
    warps = min(max(rows * cols // (32 * per_thread), 1), 16)
    return {"WIDTH": width, "ROWS": rows, "COLS": cols, "num_warps": warps}


def _norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    centre: bool,
) -> Any:
    rows, tile = as_rows(x), _tile(x.shape[-1], power_of_two(x.shape[-1]), 16)
    addend = None if residual is None else as_rows(residual)
    out = x.new_empty(x.shape)
    total = None if residual is None else torch.empty_like(out)
    inputs = rows, rows.stride(0), addend, 0 if addend is None else addend.stride(0)
    rest = dense(weight), dense(bias), out, total, len(rows), eps, centre
    launch(_forward, x.device, ceil_div(len(rows), tile["ROWS"]), *inputs, *rest, **tile)
    return out if total is None else (out, total)


def _norm_backward(
    grads: Any, inputs: Any, outputs: Any, needs_grad: Any, centre: bool
) -> tuple[Tensor | None, ...]:
    adds = len(grads) == 2
    x = (outputs[1] if adds else inputs.x).contiguous()
    width = x.shape[-1]
    count, fits = x.numel() // width, width <= (4096 if width % 16 else 8192)
    tile = _tile(width, power_of_two(width), 32) if fits else _tile(width, _TILE, 16)
    programs = min(ceil_div(count, tile["ROWS"]), _BACKWARD_PROGRAMS)
    wanted = needs_grad._asdict()
    whole = [torch.empty_like(x) if wanted.get(name) else None for name in ("x", "residual")]
    parts = [
        x.new_empty((programs, width), dtype=torch.float32) if wanted.get(name) else None
        for name in ("weight", "bias")
    ]
    grad, weight, statistics = dense(grads[0]), dense(inputs.weight), None
    if not fits:
        statistics = x.new_empty((count, 5), dtype=torch.float32)
        given = grad, x, weight, statistics, inputs.eps, centre, width
        launch(_statistics, x.device, count, *given, COLS=_TILE, num_warps=8)
    launch(
        _backward,
        x.device,
        programs * ceil_div(width, tile["COLS"]),
        *(grad, dense(grads[1]) if adds else None, x, weight, statistics),
        *(*whole, *parts, count, inputs.eps, centre),
        maxnreg=all_registers(tile["num_warps"]),
        **tile,
    )
    sums = [
        None if part is None else part.sum(0).to(getattr(inputs, name).dtype)
        for name, part in zip(("weight", "bias"), parts, strict=True)
    ]
    return *whole[: 1 + adds], *sums[: 1 + centre]


def rms_norm(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    return _norm(x, None, weight, None, eps, centre=False)


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor | None, eps: float) -> Any:
    return _norm(x, residual, weight, None, eps, centre=False)


def layer_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    return _norm(x, None, weight, bias, eps, centre=True)


def add_layer_norm(
    x: Tensor, residual: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
) -> Any:
    return _norm(x, residual, weight, bias, eps, centre=True)


def rms_norm_backward(grads: Any, inputs: Any, outputs: Any, saved: Any, needs_grad: Any) -> Any:
    return _norm_backward(grads, inputs, outputs, needs_grad, centre=False)


def layer_norm_backward(grads: Any, inputs: Any, outputs: Any, saved: Any, needs_grad: Any) -> Any:
    return _norm_backward(grads, inputs, outputs, needs_grad, centre=True)


add_rms_norm_backward = rms_norm_backward
add_layer_norm_backward = layer_norm_backward
