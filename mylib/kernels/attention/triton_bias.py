"""The gradient of a bias that is broadcast, in Triton.

A program owns a tile of the bias, and computes again every tile of scores that it was added to.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from mylib.kernels.attention.layout import heads_like
from mylib.kernels.attention.triton_scores import (
    Problem,
    Stacked,
    Tile,
    load_rows,
    rows_of,
    scores_of,
)
from mylib.kernels.kit.triton_launch import ceil_div, launch
from mylib.kernels.kit.triton_math import dot, exp, load

_ENOUGH_PROGRAMS = 1024


@triton.jit(
    do_not_specialize=[
        *("key_heads", "queries", "keys"),
        *("batch", "bias_items", "bias_heads", "copies"),
    ]
)
def _of_bias(
    query: Stacked,
    key: Stacked,
    value: Stacked,
    bias: Stacked,
    keep: Stacked,
    key_heads: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    fill: tl.tensor,
    grad: Stacked,
    packed: tl.tensor,
    out: tl.tensor,
    batch: tl.tensor,
    bias_items: tl.tensor,
    bias_heads: tl.tensor,
    copies: tl.tensor,
    ONE_ROW: tl.constexpr,
    ONE_KEY: tl.constexpr,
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
    team_heads = key_heads * GROUP // bias_heads
    members = batch // bias_items * team_heads
    length = tl.cdiv(queries * GROUP, 128) * 128
    zeros = tl.zeros([ROWS, KEYS], tl.float32)
    sums = tl.zeros([ROWS, KEYS], tl.float64 if PRECISION == "exact" else tl.float32)

    for member in range(members * copy // copies, members * (copy + 1) // copies):
        item = team // bias_heads + member // team_heads
        head = team % bias_heads + member % team_heads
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
            end = keys if ONE_KEY else own_first + 1
            if CAUSAL:
                end = tl.minimum(end, top + ROWS)
            for first in range(own_first, end, KEYS):
                cols = tl.multiple_of(first, KEYS) + tl.arange(0, KEYS)
                k = load_rows(rows_of(key, item, key_head, cols), cols < keys, FEATURES, PADDED)
                v = load_rows(rows_of(value, item, key_head, cols), cols < keys, VALUES, PADDED)
                scores, _, live = scores_of(
                    dot(q, k.T, zeros, PRECISION),
                    (item, head, rows[:, None], cols[None, :]),
                    present[:, None],
                    keys,
                    bias,
                    keep,
                    scale,
                    softcap,
                    fill,
                    CAUSAL,
                    True,
                    PRECISION,
                )
                weights = exp(scores - peak) * inverse
                of_weights = dot(upstream, v.T, zeros, PRECISION)
                # A key with all the weight has no gradient, where this would leave noise.
                sums += tl.where(live & (inverse != 1), weights * (of_weights - mean), 0.0)

    if ONE_ROW:
        sums = tl.sum(sums, 0, keep_dims=True)
    if ONE_KEY:
        sums = tl.sum(sums, 1, keep_dims=True)
    own_rows = own_top + tl.arange(0, sums.shape[0])[:, None]
    own_cols = own_first + tl.arange(0, sums.shape[1])[None, :]
    at = (matrix.to(tl.int64) * height + own_rows) * width + own_cols
    tl.store(out + at, sums, (own_rows < height) & (own_cols < width))


def broadcast_bias_gradient(bias: Tensor, problem: Problem, tile: Tile, *given: Any) -> Tensor:
    """`given` is the upstream gradient, and the rows' statistics as the queries' kernel packs them.

    The heads that share a matrix of the bias form a team. Where the bias has too few tiles to fill
    the device, a team is cut into runs, each with its own copy of the sums.
    """
    stacks = problem.batch * problem.key_heads * problem.constants["GROUP"]
    if stacks * problem.queries == 0:
        return heads_like(bias).zero_()
    items, heads, height, width = (1, 1, 1, 1, *bias.shape)[-4:]
    tiles = math.prod((items, heads, ceil_div(height, tile.ROWS), ceil_div(width, tile.KEYS)))
    copies = min(stacks // (items * heads), ceil_div(_ENOUGH_PROGRAMS, tiles))
    sums = bias.new_empty((items, heads, copies, height, width), dtype=torch.float32)
    own = sums, problem.batch, items, heads, copies, height == 1, width == 1
    options = problem.constants | tile._asdict()
    launch(_of_bias, bias.device, tiles * copies, *problem.arguments, *given, *own, **options)
    return heads_like(bias).copy_((sums if copies == 1 else sums.sum(2)).view(bias.shape))
