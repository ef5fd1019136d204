"""Gating in Triton."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from mylib.kernels.kit.triton_launch import as_rows, ceil_div, launch, power_of_two
from mylib.kernels.kit.triton_math import activate, load, slope

_TILE = 2048


@triton.jit(do_not_specialize=["count"])
def _gate(
    gate: tl.tensor,
    gate_stride: tl.tensor,
    up: tl.tensor,
    up_stride: tl.tensor,
    grad: tl.tensor,
    out: tl.tensor,
    grad_gate: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    """With `grad`, `out` receives the gradient of `up`."""
    program, strips = tl.program_id(0), tl.cdiv(width, COLS)
    rows = (program // strips).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    cols = (program % strips).to(tl.int64) * COLS + tl.arange(0, COLS)[None, :]
    at, inside = rows * width + cols, (rows < count) & (cols < width)
    gates = load(gate + rows * gate_stride + cols, inside)
    factors = load(up + rows * up_stride + cols, inside)
    if grad is not None:
        upstream = load(grad + at, inside)
        if grad_gate is not None:
            tl.store(grad_gate + at, upstream * factors * slope(gates, ACTIVATION), inside)
        factors = upstream
    if out is not None:
        tl.store(out + at, activate(gates, ACTIVATION) * factors, inside)


def gate(
    gates: Tensor,
    ups: Tensor,
    activation: str,
    grad: Tensor | None,
    out: Tensor | None,
    grad_gate: Tensor | None,
) -> None:
    first, second = as_rows(gates), as_rows(ups)
    count, width = first.shape
    cols = min(power_of_two(width), 256)
    programs = ceil_div(count, _TILE // cols) * ceil_div(width, cols)
    inputs = first, first.stride(0), second, second.stride(0), grad
    sizes = count, width, activation, _TILE // cols, cols
    launch(_gate, gates.device, programs, *inputs, out, grad_gate, *sizes, num_warps=8)


def glu(gates: Tensor, ups: Tensor, activation: str) -> Tensor:
    out = gates.new_empty(gates.shape)
    gate(gates, ups, activation, None, out, None)
    return out


def glu_backward(grads: Any, inputs: Any, outputs: Any, saved: Any, needs_grad: Any) -> Any:
    grad = grads[0].contiguous()
    grad_gate, grad_up = (grad.new_empty(grad.shape) if flag else None for flag in needs_grad[:2])
    gate(inputs.gate, inputs.up, inputs.activation, grad, grad_up, grad_gate)
    return grad_gate, grad_up
