"""Attention's gradients in Triton.

One kernel owns blocks of queries and the other blocks of keys. Both compute the scores again, and
in return no sum needs atomics, so every run gives the same bits.
"""

import math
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
    matrices,
    rows_of,
    span_of,
    stacked,
    store_rows,
    widened,
)
from mylib.kernels.attention.triton_terms import term_gradient
from mylib.kernels.kit.triton_launch import ceil_div, launch
from mylib.kernels.kit.triton_math import LOWEST, dot, exp, load
from mylib.registry.steps.expression import OPERANDS

_SEARCHED = tl.constexpr(512)


@triton.jit(do_not_specialize=["all_rows", "key_heads", "queries", "keys"])
def _of_queries(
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
    grad: Stacked,
    packed: tl.tensor,
    suffices: tl.tensor,
    out: Stacked,
    statistics: tl.tensor,
    grad_query: Stacked,
    grad_bias: Stacked,
    GRADIENT: tl.constexpr,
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
    """Also fills `packed` for the keys' kernel: each row's peak, inverse and mean gradient."""
    blocks = tl.cdiv(queries * GROUP, ROWS)
    stack = tl.program_id(0) // blocks
    item, key_head = stack // key_heads, stack % key_heads
    top = (blocks - 1 - tl.program_id(0) % blocks) * ROWS
    rows = top + tl.arange(0, ROWS)
    heads, own, present = key_head * GROUP + rows % GROUP, rows // GROUP, rows < queries * GROUP
    upstream = load_rows(rows_of(grad, item, heads, own), present, VALUES, PADDED)
    result = load_rows(rows_of(out, item, heads, own), present, VALUES, PADDED)
    products = upstream.to(tl.float64 if PRECISION == "exact" else tl.float32) * result
    mean = tl.sum(products, 1).to(tl.float32)
    at = (item.to(tl.int64) * key_heads * GROUP + heads) * queries + own
    peak, inverse = load(statistics + 2 * at, present), load(statistics + 2 * at + 1, present)
    length = tl.cdiv(queries * GROUP, 128) * 128
    three = packed + stack.to(tl.int64) * 3 * length + rows
    tl.store(three, peak, present)
    tl.store(three + length, inverse, present)
    tl.store(three + 2 * length, mean, present)

    if grad_query is not None or grad_bias is not None:
        q = load_rows(rows_of(query, item, heads, own), present, FEATURES, PADDED)
        sums = tl.zeros([ROWS, PADDED], tl.float32)
        zeros = tl.zeros([ROWS, KEYS], tl.float32)
        sizes = all_rows, key_heads * GROUP, queries, keys
        if band is not None:
            band = widened(band, suffices)
        span = None
        if spans is not None:
            span = widened(span_of(rows_of(spans, item, heads, own), present), suffices)
        bounds = key_ranges(top, keys, band, span, CAUSAL, GROUP, ROWS, KEYS)
        for EDGE in tl.static_range(2):
            for first in range(bounds[EDGE], bounds[EDGE + 1], KEYS):
                cols = tl.multiple_of(first, KEYS) + tl.arange(0, KEYS)
                real = (cols < keys) | (EDGE == 0)
                k = load_rows(rows_of(key, item, key_head, cols), real, FEATURES, PADDED)
                v = load_rows(rows_of(value, item, key_head, cols), real, VALUES, PADDED)
                raw = dot(q, k.T, zeros, PRECISION)
                place = item, heads[:, None], own[:, None], cols[None, :]
                exists = present[:, None]
                x, values, row, col = inputs_of(raw * scale, place, sizes, operands, softcap)
                scores = STEPS(x, values, row, col)[0]
                scores, live = masked(scores, place, exists, keys, bias, keep, fill, CAUSAL, EDGE)
                weights = exp(scores - peak[:, None]) * inverse[:, None]
                if EDGE:  # a key with all the weight has no gradient, where this would leave noise
                    live &= inverse[:, None] != 1
                of_weights = dot(upstream, v.T, zeros, PRECISION)
                of_weights = dropped(of_weights, place, exists, seeds, dropout)
                of_scores = tl.where(live, weights * (of_weights - mean[:, None]), 0.0)
                if grad_bias is not None:
                    starts = rows_of(grad_bias, item, heads, own)
                    tl.store(starts[:, None] + cols[None, :], of_scores, exists & real[None, :])
                of_x = tl.where(live, GRADIENT(x, values, row, col, g=of_scores)[1], 0.0)
                sums = dot((of_x * scale).to(k.dtype), k, sums, PRECISION)
        if grad_query is not None:
            store_rows(rows_of(grad_query, item, heads, own), sums, present, FEATURES)


@triton.jit(do_not_specialize=["all_rows", "key_heads", "queries", "keys"])
def _of_keys(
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
    grad: Stacked,
    packed: tl.tensor,
    suffices: tl.tensor,
    grad_key: Stacked,
    grad_value: Stacked,
    GRADIENT: tl.constexpr,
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
    """Its tiles are [keys, rows], so that no product needs a transposed result."""
    blocks = tl.cdiv(keys, KEYS)
    stack, first = tl.program_id(0) // blocks, tl.program_id(0) % blocks * KEYS
    item, key_head = stack // key_heads, stack % key_heads
    cols = tl.multiple_of(first, KEYS) + tl.arange(0, KEYS)
    real, count = cols < keys, queries * GROUP
    k = load_rows(rows_of(key, item, key_head, cols), real, FEATURES, PADDED)
    v = load_rows(rows_of(value, item, key_head, cols), real, VALUES, PADDED)
    key_sums = tl.zeros([KEYS, PADDED], tl.float32)
    value_sums = tl.zeros([KEYS, PADDED], tl.float32)
    zeros = tl.zeros([KEYS, ROWS], tl.float32)
    length = tl.cdiv(count, 128) * 128

    # Edge tiles on the diagonal, plain tiles, and an edge tile at the end.
    start, plain = first * 0, first * 0
    if CAUSAL:
        start = first * GROUP // ROWS * ROWS
        plain = tl.minimum(tl.cdiv((first + KEYS - 1) * GROUP, ROWS) * ROWS, count)
    bounds = start, plain, tl.maximum(count // ROWS * ROWS, plain), count
    low, high = first * 0, first * 0 + count
    if band is not None:
        band = widened(band, suffices)
        low = tl.minimum(tl.maximum(first - band[1], 0), queries) * GROUP // ROWS * ROWS
        high = tl.minimum(tl.maximum(first + KEYS - band[0], 0), queries) * GROUP
    if spans is not None:
        seeing = _rows_that_see(
            spans, item, key_head, count, widened((first, first + KEYS), suffices), GROUP
        )
        low, high = tl.maximum(low, seeing[0] // ROWS * ROWS), tl.minimum(high, seeing[1])
    sizes = all_rows, key_heads * GROUP, queries, keys
    for PART in tl.static_range(0 if CAUSAL else 1, 3):
        for top in range(tl.maximum(bounds[PART], low), tl.minimum(bounds[PART + 1], high), ROWS):
            rows = tl.multiple_of(top, ROWS) + tl.arange(0, ROWS)
            heads, own = key_head * GROUP + rows % GROUP, rows // GROUP
            present = (rows < count) | (PART == 1)
            q = load_rows(rows_of(query, item, heads, own), present, FEATURES, PADDED)
            upstream = load_rows(rows_of(grad, item, heads, own), present, VALUES, PADDED)
            three = packed + stack.to(tl.int64) * 3 * length + rows
            raw = dot(k, q.T, zeros, PRECISION)
            place = item, heads[None, :], own[None, :], cols[:, None]
            exists = present[None, :]
            x, values, row, col = inputs_of(raw * scale, place, sizes, operands, softcap)
            scores = STEPS(x, values, row, col)[0]
            scores, live = masked(scores, place, exists, keys, bias, keep, fill, CAUSAL, PART != 1)
            peak, inverse = load(three, present), load(three + length, present)
            weights = exp(scores - peak[None, :]) * inverse[None, :]
            kept = dropped(tl.full([1, 1], 1, tl.float32), place, exists, seeds, dropout)
            if grad_value is not None:
                value_sums = dot((weights * kept).to(v.dtype), upstream, value_sums, PRECISION)
            if grad_key is not None:
                mean = load(three + 2 * length, present)
                if PART != 1:
                    live &= inverse[None, :] != 1
                of_weights = dot(v, upstream.T, zeros, PRECISION) * kept
                of_scores = weights * (of_weights - mean[None, :])
                of_x = tl.where(live, GRADIENT(x, values, row, col, g=of_scores)[1], 0.0)
                key_sums = dot((of_x * scale).to(k.dtype), q, key_sums, PRECISION)
    if grad_key is not None:
        store_rows(rows_of(grad_key, item, key_head, cols), key_sums, real, FEATURES)
    if grad_value is not None:
        store_rows(rows_of(grad_value, item, key_head, cols), value_sums, real, VALUES)


@triton.jit
def _rows_that_see(
    spans: Stacked,
    item: tl.tensor,
    key_head: tl.tensor,
    count: tl.tensor,
    cols: tl.tuple,
    GROUP: tl.constexpr,
) -> tl.tuple:
    """The first of the packed rows whose spans meet these keys, and the end of them."""
    low, high = tl.zeros([_SEARCHED], tl.int32) + count, tl.zeros([_SEARCHED], tl.int32)
    for top in range(0, count, _SEARCHED):
        rows = top + tl.arange(0, _SEARCHED)
        starts = rows_of(spans, item, key_head * GROUP + rows % GROUP, rows // GROUP)
        present = rows < count
        begin, end = tl.load(starts, present), tl.load(starts + 1, present)
        sees = present & (begin < cols[1]) & (end > cols[0])
        low, high = tl.where(sees, tl.minimum(low, rows), low), tl.where(sees, rows + 1, high)
    return tl.min(low), tl.max(high)


def attention_backward(grads: Any, inputs: Any, outputs: Any, saved: Any, needs_grad: Any) -> Any:
    query, problem = inputs.query, Problem(*inputs)
    batch, stacks = query.shape[:-3], problem.batch * problem.key_heads
    shapes = [
        query.shape,
        *((*batch, *(1, *x.shape)[-3:])[-query.ndim :] for x in (inputs.key, inputs.value)),
        (*query.shape[:-1], problem.keys),
    ]
    sums_bias = needs_grad.bias and inputs.bias.numel() != math.prod(shapes[3])
    wanted = *needs_grad[:3], needs_grad.bias and not sums_bias
    found = [
        _buffer(x, shape) if needed else None
        for x, shape, needed in zip(inputs, shapes, wanted, strict=False)
    ]
    if found[3] is not None and (inputs.causal or problem.skips):
        found[3].zero_()  # for the tiles that are skipped
    grad_query, grad_key, grad_value, grad_bias = map(stacked, found)
    packed = saved[0].new_empty((stacks, 3, ceil_div(problem.rows, 128) * 128))
    given = matrices(grads[0]), packed, _skipping_suffices(problem, saved[0])

    def run(kernel: Any, tile: triton_tiles.Tile, blocks: int, *own: Any) -> None:
        options = problem.constants | tile._asdict() | {"GRADIENT": problem.steps("x")}
        launch(kernel, query.device, stacks * blocks, *problem.arguments, *given, *own, **options)

    by_queries, by_keys = triton_tiles.backward(problem)
    own = matrices(outputs[0]), saved[0].contiguous(), grad_query, grad_bias
    run(_of_queries, by_queries, ceil_div(problem.rows, by_queries.ROWS), *own)
    if needs_grad.key or needs_grad.value:
        run(_of_keys, by_keys, ceil_div(problem.keys, by_keys.KEYS), grad_key, grad_value)
    if sums_bias:
        found[3] = term_gradient(inputs.bias, None, problem, *given)
    found = [
        y if y is None or y.shape == x.shape else heads_like(x).copy_(y.sum_to_size(x.shape))
        for x, y in zip(inputs, found, strict=False)
    ]
    if not getattr(needs_grad, "operands", False):
        return found
    of_operands = [
        term_gradient(x, name, problem, *given) if x.is_floating_point() else None
        for name, x in zip(OPERANDS, inputs.operands, strict=False)
    ]
    return [*found, None, None, None, None, of_operands]


attention_backward_steps = attention_backward


def _skipping_suffices(problem: Problem, statistics: Tensor) -> Tensor | None:
    """Whether no row has weight in a skipped tile, or None if none can.

    One that sees no key has NaN weights, given a fill.
    """
    if not problem.skips or (problem.floor is None and problem.call.fill is None):
        return None
    return (statistics[..., 0] > (LOWEST.value if problem.floor is None else problem.floor)).all()


def _buffer(x: Tensor, shape: tuple[int, ...]) -> Tensor:
    """The gradient of an operand that was broadcast is summed later, so it stays in float32."""
    return heads_like(x) if shape == x.shape else x.new_empty(shape, dtype=torch.float32)
