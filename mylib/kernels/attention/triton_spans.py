"""For each row of attention's tensor masks, the span of keys outside which they hide every one."""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from mylib.kernels.kit.triton_launch import launch
from mylib.kernels.kit.triton_math import load

FEWEST_KEYS = 512  # or the launch costs more than it can save
HIDING = -1e30
"""A bias up to this hides its key."""
_HIDING, _RUN = tl.constexpr(HIDING), tl.constexpr(1024)


@triton.jit(do_not_specialize=["heads", "rows", "keys"])
def _spans(
    masks: tl.tuple,
    heads: tl.tensor,
    rows: tl.tensor,
    keys: tl.tensor,
    out: tl.tensor,
    KEEPS: tl.constexpr,
) -> None:
    """It searches from both ends, so a mask that hides nothing is hardly read.

    With `KEEPS`, the last mask is `keep`. Any other is a bias.
    """
    program = tl.program_id(0).to(tl.int64)
    place = program // rows // heads, program // rows % heads, program % rows
    first, end, turn = keys, keys * 0, keys * 0
    while (first == keys) & (turn * _RUN < keys):
        cols = turn * _RUN + tl.arange(0, _RUN)
        seen = _seen(masks, place, cols, keys, KEEPS)
        first, end = tl.min(tl.where(seen, cols, keys)), tl.max(tl.where(seen, cols + 1, 0))
        turn += 1
    last = tl.cdiv(keys, _RUN)
    while (last > turn) & (end <= turn * _RUN):
        last -= 1
        cols = last * _RUN + tl.arange(0, _RUN)
        end = tl.maximum(end, tl.max(tl.where(_seen(masks, place, cols, keys, KEEPS), cols + 1, 0)))
    tl.store(out + 2 * program, first)
    tl.store(out + 2 * program + 1, end)


@triton.jit
def _seen(
    masks: tl.tuple, place: tl.tuple, cols: tl.tensor, keys: tl.tensor, KEEPS: tl.constexpr
) -> tl.tensor:
    seen = cols < keys
    for i in tl.static_range(len(masks)):
        mask = masks[i]
        start = (
            mask.data
            + (place[0] * mask.item + place[1] * mask.head + place[2] * mask.row) * mask.unit
        )
        entries = load(start + cols, cols < tl.cdiv(keys, 16) * 16)
        seen &= entries != 0 if KEEPS and i == len(masks) - 1 else ~(entries <= _HIDING)
    return seen


def find_spans(bias: Any, keep: Any, keys: int) -> Tensor:
    """[items, heads, rows, 2], where a size is 1 if no mask varies. The masks are `Stacked`."""
    masks = tuple(mask for mask in (bias, keep) if mask is not None)
    shape = torch.broadcast_shapes(*((1, 1, 1, *mask.data.shape[:-1])[-3:] for mask in masks))
    out = masks[0].data.new_empty((*shape, 2), dtype=torch.int32)
    launch(_spans, out.device, math.prod(shape), masks, *shape[1:], keys, out, keep is not None)
    return out
