"""Cumulative sums in Triton. Imported only when a CUDA kernel is first called."""

import contextlib
import math

import torch
import triton
import triton.language as tl
from torch import Tensor

_TILE = 2048
_WIDEST = 32


@triton.jit(do_not_specialize=["length", "inner"])
def _scan(
    x: tl.tensor,
    out: tl.tensor,
    length: tl.tensor,
    inner: tl.tensor,
    REVERSE: tl.constexpr,
    STEPS: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    """One program scans a strip of columns of a contiguous [outer, length, inner] tensor."""
    program = tl.program_id(0).to(tl.int64)
    strips = tl.cdiv(inner, COLS)
    cols = program % strips * COLS + tl.arange(0, COLS)
    base = program // strips * length * inner
    carry = tl.zeros([COLS], tl.float64)  # so that the error does not grow with the tiles
    done = program * 0
    while done < length:
        steps = done + tl.arange(0, STEPS)
        rows = length - 1 - steps if REVERSE else steps
        offsets = base + rows[:, None] * inner + cols[None, :]
        inside = (steps < length)[:, None] & (cols < inner)[None, :]
        tile = tl.load(x + offsets, inside, other=0.0).to(tl.float64)
        sums = (tl.cumsum(tile, 0) + carry[None, :]).to(tl.float32)
        tl.store(out + offsets, sums.to(out.dtype.element_ty), inside)
        carry += tl.sum(tile, 0)
        done += STEPS


def scan(x: Tensor, dim: int, reverse: bool) -> Tensor:
    x = x.contiguous()
    out = torch.empty_like(x)
    if x.numel() == 0:
        return out
    shape = x.shape or (1,)
    length, inner = shape[dim], math.prod(shape[dim % len(shape) + 1 :])
    cols = min(triton.next_power_of_2(inner), _WIDEST)
    programs = x.numel() // (length * inner) * triton.cdiv(inner, cols)
    with torch.cuda.device(x.device) if x.is_cuda else contextlib.nullcontext():
        _scan[(programs,)](x, out, length, inner, reverse, _TILE // cols, cols)
    return out
