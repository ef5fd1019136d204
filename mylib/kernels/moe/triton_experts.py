"""A mixture of experts in Triton: the grouped products, and the work on rows between them."""

from __future__ import annotations

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from mylib.kernels.kit import steps as kit
from mylib.kernels.kit.triton_launch import as_rows, ceil_div, launch, power_of_two
from mylib.kernels.kit.triton_math import load
from mylib.kernels.kit.triton_steps import steps_function
from mylib.kernels.moe.formulas import Layer, experts_of
from mylib.kernels.moe.triton_grouped import Routing, multiply, outer_products, route

_WIDEST = 1024


@triton.jit
def _gate(
    projected: tl.tensor,
    hidden: tl.tensor,
    backward: tl.tuple,
    width: tl.tensor,
    STEPS: tl.constexpr,
    HALVES: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    """One slot. In a backward pass the hidden values and the slopes get the slot's share."""
    slot = tl.program_id(0).to(tl.int64)
    of_share = tl.zeros([COLS], tl.float32)
    for start in range(0, width, COLS):
        cols = start + tl.arange(0, COLS)
        inside = cols < width
        first = slot * HALVES * width + (HALVES * cols if INTERLEAVED else cols)
        second = first + (HALVES - 1) * (1 if INTERLEAVED else width)
        x, y = load(projected + first, inside), load(projected + second, inside)
        if len(backward) == 0:
            tl.store(hidden + slot * width + cols, STEPS(x, (), y=y)[0], inside)
        else:
            through, share = load(backward[0] + slot * width + cols, inside), backward[1] + slot
            value, of_x, of_y = STEPS(x, (), y=y, g=through)
            factor = tl.load(share).to(tl.float32)
            of_share += tl.where(inside, through * value, 0)
            tl.store(hidden + slot * width + cols, value * factor, inside)
            tl.store(backward[2] + first, of_x * factor, inside)
            if HALVES == 2:
                tl.store(backward[2] + second, of_y * factor, inside)
    if len(backward) > 0:
        tl.store(backward[3] + slot, tl.sum(of_share, 0))


@triton.jit
def _sum(
    rows: tl.tensor,
    shares: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    COLS: tl.constexpr,
) -> None:
    """Of each run of `count` rows, in a fixed order."""
    token = (tl.program_id(0) // tl.cdiv(width, COLS)).to(tl.int64)
    cols = tl.program_id(0) % tl.cdiv(width, COLS) * COLS + tl.arange(0, COLS)
    sums = tl.zeros([COLS], tl.float32)
    for slot in range(count):
        row = load(rows + (token * count + slot) * width + cols, cols < width)
        if shares is not None:
            row *= tl.load(shares + token * count + slot).to(tl.float32)
        sums += row
    tl.store(out + token * width + cols, sums, cols < width)


def _summed(rows: Tensor, shares: Tensor | None, like: Tensor) -> Tensor:
    out, width = like.new_empty(like.shape), like.shape[-1]
    tokens, cols = out.numel() // width, min(power_of_two(width), _WIDEST)
    count = rows.numel() // max(out.numel(), 1)
    launch(_sum, out.device, tokens * ceil_div(width, cols), rows, shares, out, count, width, cols)
    return out


def _gated(layer: Layer, projected: Tensor, *backward: Tensor) -> Tensor:
    halves = 1 + kit.has_second(layer.steps)
    width = projected.shape[1] // halves
    hidden = projected.new_empty(len(projected), width, dtype=layer.x.dtype)
    steps = steps_function(layer.steps, ("x", "y") if backward else ())
    how = steps, halves, layer.interleaved, min(power_of_two(width), _WIDEST)
    launch(_gate, hidden.device, len(hidden), projected, hidden, backward, width, *how)
    return hidden


def _for_slots(layer: Layer, width: int, dtype: torch.dtype) -> Tensor:
    """No product writes the row of a dropped slot."""
    make = layer.x.new_zeros if layer.drops else layer.x.new_empty
    return make(layer.chosen.numel(), width, dtype=dtype)


def _routing(layer: Layer) -> tuple[Tensor, Routing]:
    ids = experts_of(layer).flatten()
    return ids, route(ids, len(layer.up[0]))


def _forward(layer: Layer) -> tuple[Tensor, Tensor]:
    x, widths, (ids, routing) = as_rows(layer.x), layer.widths, _routing(layer)
    projected = _for_slots(layer, sum(widths), x.dtype)
    biases = [None] * 2 if layer.up_bias is None else layer.up_bias.split(widths, 1)
    for weight, out, bias in zip(layer.first, projected.split(widths, 1), biases, strict=False):
        multiply(x, routing, weight, out, bias, layer.up_format)
    results = _for_slots(layer, x.shape[1], x.dtype)
    hidden = _gated(layer, projected)
    multiply(hidden, routing, layer.down, results, layer.down_bias, layer.down_format)
    shares = layer.shares.flatten()
    shares = shares.where(ids < len(layer.up[0]), 0) if layer.drops else shares.contiguous()
    return _summed(results, shares, layer.x), projected


def experts(*arguments: Any) -> Tensor:
    return _forward(Layer(*arguments))[0]


def experts_saving(*arguments: Any) -> tuple[Tensor, Tensor]:
    layer = Layer(*arguments)
    out, projected = _forward(layer)
    return out, projected.view(*layer.chosen.shape, projected.shape[1])


def experts_backward(grads: Any, inputs: Any, outputs: Any, saved: Any, needs_grad: Any) -> Any:
    layer = Layer(*inputs)
    x, grad, (ids, routing) = as_rows(layer.x), as_rows(grads[0]), _routing(layer)
    shares, projected = layer.shares.flatten().contiguous(), as_rows(saved[0]).contiguous()
    through = _for_slots(layer, layer.down[0].shape[2], torch.float32)
    multiply(grad, routing, [layer.down[0].mT], through)
    slopes, of_shares = torch.empty_like(projected), through.new_empty(len(through))
    hidden = _gated(layer, projected, through, shares, slopes, of_shares)
    of_shares, parts = of_shares.view(layer.shares.shape), slopes.split(layer.widths, 1)
    if layer.down_bias is not None and needs_grad.shares:
        of_biases = grads[0].float() @ torch.nn.functional.pad(layer.down_bias.float().T, (0, 1))
        of_shares = of_shares + of_biases.gather(-1, ids.view(of_shares.shape))
    of_x = None
    if needs_grad.x:
        of_slots = _for_slots(layer, len(parts) * x.shape[1], torch.float32)
        for y, weight, out in zip(parts, layer.first, of_slots.split(x.shape[1], 1), strict=True):
            multiply(y, routing, [weight[0].mT], out)
        of_x = _summed(of_slots, None, layer.x)

    def outer(is_needed: bool, left: Tensor, right: Tensor) -> Any:
        return outer_products(left, right, routing) if is_needed else None

    of_biases = (
        outer(needs_grad.up_bias, slopes.new_ones(len(slopes), 1), slopes),
        outer(needs_grad.down_bias, shares.to(x.dtype)[:, None], grad),
    )
    return (
        of_x,
        None,
        of_shares,
        [outer(needs_grad.up, parts[-1], x)],
        [outer(needs_grad.down, grad, hidden)],
        [outer(needs_grad.gate, parts[0], x)],
        *(each if each is None else each[:, 0] for each in of_biases),
    )
