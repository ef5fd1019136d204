"""The gradient of a term of the scores in Triton: a bias that is broadcast, or an operand.

A program owns a tile of the term, and computes again every tile of scores that read it.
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
    load_rows,
    masked,
    rows_of,
    widened,
)
from mylib.kernels.kit.triton_launch import ceil_div, launch
from mylib.kernels.kit.triton_math import dot, exp, load

_ENOUGH_PROGRAMS = 1024


@triton.jit(
    do_not_specialize=[
        *("all_rows", "key_heads", "queries", "keys"),
        *("batch", "term_items", "term_heads", "copies"),
    ]
)
def _of_term(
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
    out: tl.tensor,
    batch: tl.tensor,
    term_items: tl.tensor,
    term_heads: tl.tensor,
    copies: tl.tensor,
    ONE_ROW: tl.constexpr,
    ONE_KEY: tl.constexpr,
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
    """`out` is a contiguous [items, heads, copies, queries or 1, keys or 1]."""
    height, width = 1 if ONE_ROW else queries, 1 if ONE_KEY else keys
    down, across = tl.cdiv(height, ROWS), tl.cdiv(width, KEYS)
    matrix = tl.program_id(0) // across // down
    own_top, own_first = tl.program_id(0) // across % down * ROWS, tl.program_id(0) % across * KEYS
    team, copy = matrix // copies, (matrix % copies).to(tl.int64)
    team_heads = key_heads * GROUP // term_heads
    members = batch // term_items * team_heads
    length = tl.cdiv(queries * GROUP, 128) * 128
    zeros = tl.zeros([ROWS, KEYS], tl.float32)
    sums = tl.zeros([ROWS, KEYS], tl.float64 if PRECISION == "exact" else tl.float32)
    sizes = all_rows, key_heads * GROUP, queries, keys
    if band is not None:
        band = widened(band, suffices)

    for member in range(members * copy // copies, members * (copy + 1) // copies):
        item = team // term_heads + member // team_heads
        head = team % term_heads + member % team_heads
        key_head = head // GROUP
        three = packed + (item.to(tl.int64) * key_heads + key_head) * 3 * length + head % GROUP
        for top in range(own_top, queries if ONE_ROW else own_top + 1, ROWS):
            rows = tl.multiple_of(top, ROWS) + tl.arange(0, ROWS)
            present = rows < queries
            q = load_rows(rows_of(query, item, head, rows), present, FEATURES, PADDED)
            upstream = load_rows(rows_of(grad, item, head, rows), present, VALUES, PADDED)
            peak = load(three + rows * GROUP, present)[:, None]
            inverse = load(three + length + rows * GROUP, present)[:, None]
            mean = load(three + 2 * length + rows * GROUP, present)[:, None]
            begin, end = own_first, keys if ONE_KEY else own_first + 1
            if CAUSAL:
                end = tl.minimum(end, top + ROWS)
            if band is not None:
                begin = tl.maximum(begin, top + band[0]) // KEYS * KEYS
                end = tl.minimum(end, top + ROWS + band[1])
            for first in range(begin, end, KEYS):
                cols = tl.multiple_of(first, KEYS) + tl.arange(0, KEYS)
                k = load_rows(rows_of(key, item, key_head, cols), cols < keys, FEATURES, PADDED)
                v = load_rows(rows_of(value, item, key_head, cols), cols < keys, VALUES, PADDED)
                raw = dot(q, k.T, zeros, PRECISION)
                place, exists = (item, head, rows[:, None], cols[None, :]), present[:, None]
                x, values, row, col = inputs_of(raw * scale, place, sizes, operands, softcap)
                scores = STEPS(x, values, row, col)[0]
                scores, live = masked(scores, place, exists, keys, bias, keep, fill, CAUSAL, True)
                weights = exp(scores - peak) * inverse
                of_weights = dot(upstream, v.T, zeros, PRECISION)
                of_weights = dropped(of_weights, place, exists, seeds, dropout)
                share = weights * (of_weights - mean)
                if GRADIENT is not None:
                    share = GRADIENT(x, values, row, col, g=share)[1]
                # A key with all the weight has no gradient, where this would leave noise.
                sums += tl.where(live & (inverse != 1), share, 0.0)

    if ONE_ROW:
        sums = tl.sum(sums, 0, keep_dims=True)
    if ONE_KEY:
        sums = tl.sum(sums, 1, keep_dims=True)
    own_rows = own_top + tl.arange(0, sums.shape[0])[:, None]
    own_cols = own_first + tl.arange(0, sums.shape[1])[None, :]
    at = (matrix.to(tl.int64) * height + own_rows) * width + own_cols
    tl.store(out + at, sums, (own_rows < height) & (own_cols < width))


def term_gradient(term: Tensor, operand: str | None, problem: Problem, *given: Any) -> Tensor:
    """Of the operand of that name, or else of the bias. `given` is what all three kernels get.

    The heads that share a matrix of the term form a team. Where the term has too few tiles to fill
    the device, a team is cut into runs, each with its own copy of the sums.
    """
    result = heads_like(term) if operand is None else term.new_empty(term.shape)
    stacks = problem.batch * problem.key_heads * problem.constants["GROUP"]
    if stacks * problem.queries == 0:
        return result.zero_()
    tile = triton_tiles.of_term(problem)
    items, heads, height, width = (1, 1, 1, 1, *term.shape)[-4:]
    tiles = math.prod((items, heads, ceil_div(height, tile.ROWS), ceil_div(width, tile.KEYS)))
    copies = min(stacks // (items * heads), ceil_div(_ENOUGH_PROGRAMS, tiles))
    sums = term.new_empty((items, heads, copies, height, width), dtype=torch.float32)
    own = sums, problem.batch, items, heads, copies, height == 1, width == 1
    options = problem.constants | tile._asdict() | {"GRADIENT": operand and problem.steps(operand)}
    launch(_of_term, term.device, tiles * copies, *problem.arguments, *given, *own, **options)
    return result.copy_((sums if copies == 1 else sums.sum(2)).view(term.shape))
