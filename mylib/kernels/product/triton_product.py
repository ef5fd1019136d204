"""The product in Triton: one kernel for any weight format and steps, gated or with one input."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from mylib.kernels.kit.formulas import rows as folded
from mylib.kernels.kit.triton_launch import ceil_div, has_large_shared_memory, launch, precision
from mylib.kernels.kit.triton_math import dot
from mylib.kernels.kit.triton_operands import load_operands, operands_for
from mylib.kernels.kit.triton_steps import steps_function
from mylib.kernels.product import formats
from mylib.registry.steps.meaning import CASTS
from mylib.registry.steps.syntax import parse

_BAND = tl.constexpr(8)  # row blocks that walk the columns together, and so share the weight in L2
_module = functools.cache(importlib.import_module)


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
    """A weight, or a gate's and another, and the steps that follow."""

    weights: Sequence[Sequence[Tensor]]
    steps: str
    operands: Sequence[Tensor]


class _Columns(NamedTuple):
    """A layer as the kernel takes it."""

    weights: Any
    features: Any
    operands: Any
    outs: Any


@triton.jit(do_not_specialize=["count", "length"])
def _products(
    x: tl.tuple,
    count: tl.tensor,
    length: tl.tensor,
    layers: tl.tuple,
    STEPS: tl.constexpr,
    READ: tl.constexpr,
    FINISH: tl.constexpr,
    WIDTH: tl.constexpr,
    GROUPS: tl.constexpr,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """The column blocks of all layers are numbered in one run. `row` counts up to `length`."""
    GATED: tl.constexpr = len(layers[0].weights) > 1
    row_blocks = tl.cdiv(count, ROWS)
    per_band = tl.num_programs(0) // row_blocks * _BAND
    first, place = tl.program_id(0) // per_band * _BAND, tl.program_id(0) % per_band
    height = tl.minimum(row_blocks - first, _BAND)
    weight, features = layers[0].weights[0], layers[0].features
    block, start, layer = place // height, 0, 0
    for i in tl.static_range(1, len(layers)):
        start += tl.cdiv(layers[i - 1].features, COLS)
        later = place // height >= start
        block, layer = tl.where(later, place // height - start, block), tl.where(later, i, layer)
        features = tl.where(later, layers[i].features, features)
        weight = _either(later, layers[i].weights[0], weight)

    rows = ((first + place % height) * ROWS + tl.arange(0, ROWS))[:, None]
    cols, depths = (block * COLS + tl.arange(0, COLS))[None, :], tl.arange(0, DEPTH)
    real = cols < features
    inputs = x[0] + rows.to(tl.int64) * x[1] + depths[None, :].to(tl.int64) * x[2]
    sums = tl.zeros([ROWS, COLS], tl.float64 if PRECISION == "exact" else tl.float32)
    ups = sums
    for k in range(0, WIDTH, DEPTH):
        left = (depths < WIDTH - k) | (WIDTH % DEPTH == 0)
        a = tl.load(inputs, (rows < count) & left[None, :], other=0)
        b = READ(weight, k, cols, left[:, None], real, WIDTH, GROUPS[0], PRECISION)
        sums = dot(a, b if PRECISION == "widened" else b.to(a.dtype), sums, PRECISION)
        inputs += tl.cast(x[2], tl.int64) * DEPTH
        if GATED:
            b = READ(
                layers[0].weights[1], k, cols, left[:, None], real, WIDTH, GROUPS[1], PRECISION
            )
            ups = dot(a, b if PRECISION == "widened" else b.to(a.dtype), ups, PRECISION)

    sums = FINISH(weight, sums.to(tl.float32), cols, real, GROUPS[0])
    if GATED:
        ups = FINISH(layers[0].weights[1], ups.to(tl.float32), cols, real, GROUPS[1])
    at, inside = rows.to(tl.int64) * features + cols, (rows < count) & real
    for i in tl.static_range(len(layers)):
        if len(layers) == 1 or layer == i:
            operands = load_operands(layers[i].operands, rows, cols, count, features)
            _store(layers[i].outs, at, STEPS[i](sums, operands, rows % length, cols, ups), inside)


@triton.jit
def _either(condition: tl.tensor, first: tl.tuple, second: tl.tuple) -> tl.tuple:
    chosen = ()  # type: tuple[Any, ...]
    for i in tl.static_range(len(first)):
        chosen += (tl.where(condition, first[i], second[i]),)
    return chosen


@triton.jit
def _store(outs: tl.tuple, at: tl.tensor, results: tl.tuple, inside: tl.tensor) -> None:
    for i in tl.static_range(len(outs)):
        tl.store(outs[i] + at, results[i], inside)


def multiply(x: Tensor, layers: Sequence[Layer], format: str = "float") -> list[Tensor]:
    """Each result of each layer. Only a layer that is alone may be gated."""
    reader = _module(formats.named(format).triton)
    outs: list[Tensor] = []
    # Layers share a launch, and its loop, if their weights are read in the same way.
    launches: dict[Any, list[tuple[_Columns, Any]]] = {}
    for parts, steps, operands in layers:
        shape = (*x.shape[:-1], parts[0][0].shape[0])
        own = [x.new_empty(shape, dtype=CASTS.get(y.name, x.dtype)) for y in parse(steps).outputs]
        outs += own
        if own[0].numel() > 0:
            weights, groups = zip(*map(reader.describe, parts), strict=True)
            columns = _Columns(weights, shape[-1], operands_for(operands, shape), tuple(own))
            kind = groups, *(part.dtype for part in parts[0])
            launches.setdefault(kind, []).append((columns, steps_function(steps)))
    for (groups, *_), together in launches.items():
        _launch(x, *zip(*together, strict=True), reader=reader, groups=groups)
    return outs


def _launch(x: Tensor, layers: Any, functions: Any, *, reader: Any, groups: Any) -> None:
    matrix = x if x.ndim == 2 else folded(x)
    count, width = matrix.shape
    tile = _tile(matrix, sum(layer.features for layer in layers), len(groups) > 1)
    for group in filter(None, groups):
        tile = tile._replace(DEPTH=min(tile.DEPTH, group & -group))
    launch(
        _products,
        x.device,
        ceil_div(count, tile.ROWS) * sum(ceil_div(layer.features, tile.COLS) for layer in layers),
        (matrix, *matrix.stride()),
        count,
        x.shape[-2] if x.ndim > 1 else 1,
        layers,
        functions,
        reader.read,
        reader.finish,
        width,
        groups,
        precision(x.dtype),
        **tile._asdict(),
    )
