"""Products with epilogues in Triton: one kernel for plain, gated, shared-input and int8 weights."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from mylib.kernels.kit.formulas import rows as folded
from mylib.kernels.kit.triton_launch import (
    as_rows,
    ceil_div,
    dense,
    has_large_shared_memory,
    launch,
    precision,
)
from mylib.kernels.kit.triton_math import activate, dot, load
from mylib.kernels.pointwise import triton_pointwise

_BAND = tl.constexpr(8)  # row blocks that walk the columns together, and so share the weight in L2


class Tile(NamedTuple):
    ROWS: int
    COLS: int
    DEPTH: int
    num_warps: int
    num_stages: int


def _tile(x: Tensor, cols: int, gated: bool) -> Tile:
    """Chosen on an H100. A gated product has two sums and two weights for each column."""
    rows = len(x)
    if x.dtype == torch.float32:
        return Tile(16, 32, 64, 4, 3) if rows <= 16 else Tile(64, 64, 32, 4, 3)
    if rows <= 16:
        return Tile(16, 32, 256, 4, 3)
    if rows * cols < 128 * 128 * 100:
        return Tile(64, 64, 64, 4, 4)
    if not has_large_shared_memory(x.device):
        return Tile(128, 128 >> gated, 64, 8, 3)
    return Tile(128, 128 if gated or rows * cols < 128 * 256 * 100 else 256, 64, 8, 3)


class Layer(NamedTuple):
    """A weight with one row for each output feature, and what belongs to it."""

    weight: Any
    row_stride: Any
    col_stride: Any
    features: Any
    bias: Any
    biased: Any
    """How many features have a bias: all or none."""
    out: Any


@triton.jit
def _tile_of(weight: tl.tensor, strides: tl.tuple, cols: tl.tensor, steps: tl.tensor) -> tl.tensor:
    """Pointers to a [depth, columns] tile."""
    return (
        weight + cols[None, :].to(tl.int64) * strides[0] + steps[:, None].to(tl.int64) * strides[1]
    )


@triton.jit(do_not_specialize=["count"])
def _products(
    x: tl.tuple,
    count: tl.tensor,
    layers: tl.tuple,
    up: Layer,
    gates: tl.tensor,
    scale: tl.tensor,
    zero_point: tl.tensor,
    residual: tl.tuple,
    ACTIVATION: tl.constexpr,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """The column blocks of all layers are numbered in one run.

    `gates` and `up.out` receive a gated product's two factors, for a backward pass.
    """
    row_blocks = tl.cdiv(count, ROWS)
    per_band = tl.num_programs(0) // row_blocks * _BAND
    first, place = tl.program_id(0) // per_band * _BAND, tl.program_id(0) % per_band
    height = tl.minimum(row_blocks - first, _BAND)
    weight, row_stride, col_stride, features, bias, biased, out = layers[0]
    block, start = place // height, 0
    for i in tl.static_range(1, len(layers)):
        start += tl.cdiv(layers[i - 1].features, COLS)
        later = place // height >= start
        block = tl.where(later, place // height - start, block)
        weight = tl.where(later, layers[i].weight, weight)
        row_stride = tl.where(later, layers[i].row_stride, row_stride)
        col_stride = tl.where(later, layers[i].col_stride, col_stride)
        features = tl.where(later, layers[i].features, features)
        biased = tl.where(later, layers[i].biased, biased)
        out = tl.where(later, layers[i].out, out)
        bias = tl.where(later, layers[i].bias, bias)

    rows = ((first + place % height) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    cols, steps = block * COLS + tl.arange(0, COLS), tl.arange(0, DEPTH)
    real = cols < features
    inputs = x[0] + rows * x[1] + steps[None, :].to(tl.int64) * x[2]
    weights = _tile_of(weight, (row_stride, col_stride), cols, steps)
    sums = tl.zeros([ROWS, COLS], tl.float64 if PRECISION == "exact" else tl.float32)
    ups = sums
    if up is not None:
        up_weights = _tile_of(up.weight, (up.row_stride, up.col_stride), cols, steps)
    for k in range(0, WIDTH, DEPTH):
        left = (steps < WIDTH - k) | (WIDTH % DEPTH == 0)
        a = tl.load(inputs, (rows < count) & left[None, :], other=0)
        b = tl.load(weights, left[:, None] & real[None, :], other=0)
        if GROUP is not None:  # a step never crosses a group
            group = cols.to(tl.int64) * (WIDTH // GROUP) + k // GROUP
            b = b.to(tl.float32)
            if zero_point is not None:
                b -= load(zero_point + group, real)[None, :]
            b *= load(scale + group, real)[None, :]
        if PRECISION == "exact" and weight.dtype.element_ty == tl.int8:
            b = tl.sum(b.to(tl.float32)[:, :, None], 2)  # hides the bytes: see `precision`
        sums = dot(a, b if PRECISION == "widened" else b.to(a.dtype), sums, PRECISION)
        inputs += tl.cast(x[2], tl.int64) * DEPTH
        weights += tl.cast(col_stride, tl.int64) * DEPTH
        if up is not None:
            b = tl.load(up_weights, left[:, None] & real[None, :], other=0)
            ups = dot(a, b, ups, PRECISION)
            up_weights += tl.cast(up.col_stride, tl.int64) * DEPTH

    sums, ups = sums.to(tl.float32), ups.to(tl.float32)
    at, inside = rows * features + cols[None, :], (rows < count) & real[None, :]
    if scale is not None and GROUP is None:
        sums *= load(scale + cols, real)[None, :]
    sums += load(bias + cols, cols < biased)[None, :]
    if up is not None:
        ups += load(up.bias + cols, cols < up.biased)[None, :]
        if gates is not None:
            tl.store(gates + at, sums, inside)
            tl.store(up.out + at, ups, inside)
    sums = activate(sums, ACTIVATION)
    if up is not None:
        sums *= ups
    if residual is not None:
        sums += load(residual[0] + rows * residual[1] + cols[None, :], inside)
    tl.store(out + at, sums, inside)


def _output(x: Tensor, weight: Tensor) -> Tensor:
    return x.new_empty((*x.shape[:-1], weight.shape[0]))


def _layer(weight: Tensor, bias: Tensor | None, out: Tensor) -> Layer:
    """A tuple cannot hold None in Triton 3.6, so `out` stands in for a missing bias."""
    features = weight.shape[0]
    shift = (out, 0) if bias is None else (bias.contiguous(), features)
    return Layer(weight, weight.stride(0), weight.stride(1), features, *shift, out)


def _multiply(
    x: Tensor,
    layers: tuple[Layer, ...],
    activation: str = "none",
    residual: Tensor | None = None,
    up: Layer | None = None,
    gates: Tensor | None = None,
    scale: Tensor | None = None,
    zero_point: Tensor | None = None,
) -> None:
    matrix = x if x.ndim == 2 else folded(x)
    count, width = matrix.shape
    features = sum(layer.features for layer in layers)
    if count * features == 0:
        return
    tile, group = _tile(matrix, features, up is not None), None
    if scale is not None and (scale.numel() > features or zero_point is not None):
        group = width * features // scale.numel()
        tile = tile._replace(DEPTH=min(tile.DEPTH, group & -group))
    addend = None if residual is None else as_rows(residual)
    launch(
        _products,
        x.device,
        ceil_div(count, tile.ROWS) * sum(ceil_div(layer.features, tile.COLS) for layer in layers),
        (matrix, *matrix.stride()),
        count,
        layers,
        up,
        gates,
        dense(scale),
        dense(zero_point),
        None if addend is None else (addend, addend.stride(0)),
        activation,
        width,
        group,
        precision(x.dtype),
        **tile._asdict(),
    )


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, activation: str, residual: Tensor | None
) -> Tensor:
    out = _output(x, weight)
    _multiply(x, (_layer(weight, bias, out),), activation, residual)
    return out


def qkv_linear(x: Tensor, *parameters: Any) -> tuple[Tensor, ...]:
    weights, biases = parameters[:3], parameters[3:]
    outs = tuple(_output(x, weight) for weight in weights)
    _multiply(x, tuple(map(_layer, weights, biases, outs)))
    return outs


def int8_linear(
    x: Tensor,
    weight: Tensor,
    scale: Tensor | None,
    zero_point: Tensor | None,
    bias: Tensor | None,
    activation: str,
    residual: Tensor | None,
) -> Tensor:
    out = _output(x, weight)
    layers = (_layer(weight, bias, out),)
    _multiply(x, layers, activation, residual, scale=scale, zero_point=zero_point)
    return out


def gated_linear(x: Tensor, *parameters: Any, kept: Any = (None, None)) -> Tensor:
    gate_weight, up_weight, gate_bias, up_bias, activation = parameters
    out = _output(x, gate_weight)
    up = _layer(up_weight, up_bias, out if kept[1] is None else kept[1])
    _multiply(x, (_layer(gate_weight, gate_bias, out),), activation, up=up, gates=kept[0])
    return out


def gated_linear_saving(x: Tensor, *parameters: Any) -> tuple[Tensor, ...]:
    kept = _output(x, parameters[0]), _output(x, parameters[1])
    return gated_linear(x, *parameters, kept=kept), *kept


def gated_linear_backward(
    grads: Any, inputs: Any, outputs: Any, saved: Any, needs_grad: Any
) -> tuple[Tensor | None, ...]:
    """The products have no epilogue to fuse, so they are cuBLAS's."""
    grad, x = folded(grads[0]).contiguous(), folded(inputs.x)
    gate, up = torch.empty_like(grad), torch.empty_like(grad)
    triton_pointwise.gate(saved[0], saved[1], inputs.activation, grad, up, gate)
    grad_x = None
    if needs_grad.x:
        grad_x = (gate @ inputs.gate_weight).addmm_(up, inputs.up_weight).view(inputs.x.shape)
    return (
        grad_x,
        gate.T @ x if needs_grad.gate_weight else None,
        up.T @ x if needs_grad.up_weight else None,
        gate.sum(0) if needs_grad.gate_bias else None,
        up.sum(0) if needs_grad.up_bias else None,
    )
