"""Gating in Triton, as steps of two tensors."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from mylib.kernels.kit.activations import activated
from mylib.kernels.kit.triton_launch import as_rows, ceil_div, launch, power_of_two
from mylib.kernels.kit.triton_math import load
from mylib.kernels.kit.triton_steps import steps_function

_TILE = 2048


@triton.jit(do_not_specialize=["count"])
def _gate(
    gate: tl.tensor,
    gate_stride: tl.tensor,
    up: tl.tensor,
    up_stride: tl.tensor,
    grad: tl.tensor,
    outs: tl.tuple,
    count: tl.tensor,
    width: tl.tensor,
    STEPS: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    """With `grad`, `outs` receive the gradients in place of the result."""
    program, strips = tl.program_id(0), tl.cdiv(width, COLS)
    rows = (program // strips).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    cols = (program % strips).to(tl.int64) * COLS + tl.arange(0, COLS)[None, :]
    at, inside = rows * width + cols, (rows < count) & (cols < width)
    x = load(gate + rows * gate_stride + cols, inside)
    y = load(up + rows * up_stride + cols, inside)
    results = STEPS(x, (), y=y, g=None if grad is None else load(grad + at, inside))
    for i in tl.static_range(len(outs)):
        tl.store(outs[i] + at, results[len(results) - len(outs) + i], inside)


def _run(
    gate: Tensor, up: Tensor, activation: str, grad: Tensor | None, by: tuple[str, ...]
) -> tuple[Tensor, ...]:
    like = gate if grad is None else grad
    outs = tuple(like.new_empty(like.shape) for _ in range(len(by) or 1))
    first, second = as_rows(gate), as_rows(up)
    count, width = first.shape
    cols = min(power_of_two(width), 256)
    programs = ceil_div(count, _TILE // cols) * ceil_div(width, cols)
    inputs = first, first.stride(0), second, second.stride(0), grad
    constants = steps_function(f"{activated(activation, 'x')} * y", by), _TILE // cols, cols
    launch(_gate, gate.device, programs, *inputs, outs, count, width, *constants, num_warps=8)
    return outs


def gate_gradients(
    grad: Tensor, gate: Tensor, up: Tensor, activation: str, by: tuple[str, ...]
) -> tuple[Tensor, ...]:
    """Of those in `by`, where the gate is "x" and `up` is "y". They have the shape of `grad`."""
    return _run(gate, up, activation, grad.contiguous(), by) if by else ()


def glu(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    return _run(gate, up, activation, None, ())[0]


def glu_backward(grads: Any, inputs: Any, outputs: Any, saved: Any, needs_grad: Any) -> Any:
    by = ("x",) * needs_grad.gate + ("y",) * needs_grad.up
    found = gate_gradients(grads[0], inputs.gate, inputs.up, inputs.activation, by)
    return tuple(map(dict(zip(by, found, strict=True)).get, "xy"))
