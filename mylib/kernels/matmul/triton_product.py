"""The product in Triton: one kernel for any weight format and steps, gated or with one input.

Its tiles are [features, rows]. Tensor cores take their first operand from registers, which is where
a decoded weight is, and let the second be as narrow as a few rows.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from mylib.kernels.kit.formulas import rows as folded
from mylib.kernels.kit.triton_launch import ceil_div, launch, precision
from mylib.kernels.kit.triton_math import dot, hidden
from mylib.kernels.kit.triton_operands import is_whole_tile, load_operands, operands_for
from mylib.kernels.kit.triton_steps import steps_function
from mylib.kernels.matmul import formats, triton_tiles
from mylib.kernels.matmul.formats.triton_quantiser import quantised
from mylib.registry.steps.meaning import CASTS
from mylib.registry.steps.syntax import parse

_BAND = tl.constexpr(8)  # row blocks that walk the columns together, and so share the weight in L2
_OF_CODES = {torch.int8: "bytes", torch.float16: "codes"}


class Layer(NamedTuple):
    """A weight, or a gate's and another, and the steps that follow."""

    weights: Sequence[Sequence[Tensor]]
    steps: str
    operands: Sequence[Tensor]


class _Input(NamedTuple):
    matrix: Tensor
    factors: Tensor | None
    length: int


class _Columns(NamedTuple):
    """A layer as the kernel takes it."""

    weights: Any
    features: Any
    operands: Any
    outs: Any


@triton.jit(do_not_specialize=["count", "length"])
def _products(
    x: tl.tuple,
    factors: tl.tensor,
    count: tl.tensor,
    length: tl.tensor,
    width: tl.tensor,
    layers: tl.tuple,
    STEPS: tl.constexpr,
    VALUES: tl.constexpr,
    SCALES: tl.constexpr,
    ORDERED: tl.constexpr,
    KIND: tl.constexpr,
    UP_KIND: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    IS_WHOLE: tl.constexpr,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    DEPTH: tl.constexpr,
    PARTS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """The column blocks of all layers are numbered in one run. `row` counts up to `length`.

    `x` may hold a quantiser's codes, with perhaps one of `factors` for each row. `PRECISION` is
    then "bytes" or "codes", for int8 or float16.

    With several `PARTS`, a turn takes so many runs of `DEPTH`, along a first axis that the warps
    share out. Their sums meet at the end, in a fixed order.
    """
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
    FLOAT: tl.constexpr = tl.float64 if PRECISION == "exact" else tl.float32
    WIDE: tl.constexpr = tl.int32 if PRECISION == "bytes" else FLOAT
    if PARTS > 1:
        runs, own = tl.arange(0, PARTS)[:, None, None] * DEPTH, rows[None, :, :]
        sums = tl.zeros([PARTS, COLS, ROWS], WIDE)
    else:
        runs, own, sums = 0, rows, tl.zeros([COLS, ROWS], WIDE)
    ups, depths = sums, tl.arange(0, DEPTH)
    for turn in tl.range(tl.cdiv(width, PARTS * DEPTH), num_stages=STAGES):
        starts = turn * (PARTS * DEPTH) + runs
        inside = own < count if IS_WHOLE else (own < count) & (depths < width - starts)
        at = own.to(tl.int64) * x[1] + (starts + depths).to(tl.int64) * x[2]
        inputs = tl.load(x[0] + at, inside, 0)
        if PARTS > 1 and ORDERED is not None:
            inputs = ORDERED(inputs)
        given = inputs, block * COLS, starts, features, width
        sums = add_turn(sums, weight, given, VALUES, SCALES, KIND, TRANSPOSED, IS_WHOLE, PRECISION)
        if GATED:
            up = layers[0].weights[1]
            ups = add_turn(ups, up, given, VALUES, SCALES, UP_KIND, TRANSPOSED, IS_WHOLE, PRECISION)

    cols = (block * COLS + tl.arange(0, COLS))[None, :]
    real = cols < features
    sums = total(sums, weight, cols, real, width, SCALES, KIND, TRANSPOSED)
    if GATED:
        ups = total(ups, layers[0].weights[1], cols, real, width, SCALES, UP_KIND, TRANSPOSED)
    else:
        ups = sums
    if factors is not None:
        factor = tl.load(factors + rows, rows < count)
        sums, ups = sums * factor, ups * factor
    places, exists = rows.to(tl.int64) * features + cols, (rows < count) & real
    for i in tl.static_range(len(layers)):
        if len(layers) == 1 or layer == i:
            operands = load_operands(layers[i].operands, rows, cols, count, features)
            results = STEPS[i](sums, operands, rows % length, cols, ups)
            _store(layers[i].outs, places, results, exists)


@triton.jit
def add_turn(
    sums: tl.tensor,
    weight: tl.tuple,
    given: tl.tuple,
    VALUES: tl.constexpr,
    SCALES: tl.constexpr,
    KIND: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    IS_WHOLE: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """One turn's share.

    Its sums are scaled in place of the weights where they are fewer, or are exact integers.
    """
    x, first, starts, features, width = given
    SPLIT: tl.constexpr = len(sums.shape) == 3
    COLS: tl.constexpr = sums.shape[len(sums.shape) - 2]
    DEPTH: tl.constexpr = x.shape[len(x.shape) - 1]
    IS_INTEGER: tl.constexpr = PRECISION == "bytes" or PRECISION == "codes"
    DTYPE: tl.constexpr = x.dtype if PRECISION == "native" or IS_INTEGER else tl.float32
    if TRANSPOSED:
        rows, starts, stored = starts + tl.arange(0, DEPTH)[:, None], first, features
        inside = rows < width
        tile = VALUES(weight, rows, starts, inside, stored, KIND, COLS, False, DTYPE)
    else:
        rows, stored = first + tl.arange(0, COLS)[:, None], width
        if SPLIT:
            rows = rows[None, :, :]
        inside = rows < features if IS_WHOLE else (rows < features) & (starts < width)
        tile = VALUES(weight, rows, starts, inside, stored, KIND, DEPTH, IS_WHOLE, DTYPE)
    IS_SCALED: tl.constexpr = TRANSPOSED or KIND[0] is not None
    IS_FEWER: tl.constexpr = IS_SCALED and SPLIT and not TRANSPOSED and tile.dtype == DTYPE
    LATER: tl.constexpr = IS_FEWER or PRECISION == "codes"
    scale = 1.0
    if IS_SCALED:
        scale = SCALES(weight, rows, starts, inside, stored, KIND)
        if not LATER:
            tile = tile.to(tl.float32) * scale
    if PRECISION == "exact" and weight[0].dtype.element_ty != tl.float32:
        tile = hidden(tile)
    tile = (tl.trans(tile) if TRANSPOSED else tile).to(DTYPE)
    HOW: tl.constexpr = "native" if IS_INTEGER else PRECISION
    if LATER:
        sums += dot(tile, tl.trans(x), tl.zeros_like(sums), HOW) * scale
    else:
        sums = dot(tile, tl.trans(x), sums, HOW)
    return sums


@triton.jit
def total(
    sums: tl.tensor,
    weight: tl.tuple,
    cols: tl.tensor,
    real: tl.tensor,
    width: tl.tensor,
    SCALES: tl.constexpr,
    KIND: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> tl.tensor:
    """The product, as float32 [rows, features]."""
    result = (tl.sum(sums, 0) if len(sums.shape) == 3 else sums).to(tl.float32).T
    if KIND[0] is None and not TRANSPOSED:
        result *= SCALES(weight, cols, 0, real, width, KIND)
    return result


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
    declared = formats.named(format)
    base, _, rounding = format.removesuffix(".T").partition("/")
    describe = formats.in_triton(format).describe
    outs: list[Tensor] = []
    # Layers share a launch, and its loop, if their weights are read in the same way.
    launches: dict[Any, list[tuple[_Columns, Any]]] = {}
    for parts, steps, operands in layers:
        shape = (*x.shape[:-1], declared.features(parts[0]))
        own = [x.new_empty(shape, dtype=CASTS.get(y.name, x.dtype)) for y in parse(steps).outputs]
        outs += own
        if own[0].numel() > 0:
            weights, kinds = zip(*(describe(base, each, x.dtype) for each in parts), strict=True)
            columns = _Columns(weights, shape[-1], operands_for(operands, shape), tuple(own))
            way = kinds, *(part.dtype for part in parts[0])
            launches.setdefault(way, []).append((columns, steps_function(steps)))
    if not launches:
        return outs
    given = _Input(x if x.ndim == 2 else folded(x), None, x.shape[-2] if x.ndim > 1 else 1)
    how = precision(x.dtype)
    if rounding:
        is_grouped = any(kind[0] for kinds, *_ in launches for kind in kinds)
        given = _Input(*quantised(given.matrix, rounding, is_grouped), given.length)
        how = _OF_CODES.get(given.matrix.dtype) or precision(torch.float32)
    for (kinds, *_), together in launches.items():
        _launch(given, how, *zip(*together, strict=True), format=format, kinds=kinds)
    return outs


def _launch(x: _Input, how: str, layers: Any, functions: Any, *, format: str, kinds: Any) -> None:
    reader, matrix = formats.in_triton(format), x.matrix
    count, width = matrix.shape
    features = sum(layer.features for layer in layers)
    reads_tiles = any(is_whole_tile(operand) for layer in layers for operand in layer.operands)
    tile = triton_tiles.choose(matrix, features, format, [kind[0] for kind in kinds], reads_tiles)
    launch(
        _products,
        matrix.device,
        ceil_div(count, tile.ROWS) * sum(ceil_div(layer.features, tile.COLS) for layer in layers),
        (matrix, *matrix.stride()),
        x.factors,
        count,
        x.length,
        width,
        layers,
        functions,
        reader.values,
        reader.scales,
        getattr(reader, "ordered", None),
        kinds[0],
        kinds[-1],
        format.endswith(".T"),
        width % (tile.PARTS * tile.DEPTH) == 0,
        how,
        **tile._asdict(),
    )
