"""The product's ops in Triton, and both passes of a gated layer in training."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from mylib.kernels.kit.activations import activated
from mylib.kernels.kit.formulas import rows
from mylib.kernels.matmul.layers import plus
from mylib.kernels.matmul.triton_product import Layer, multiply
from mylib.kernels.pointwise.triton_pointwise import gate_gradients


def linear_steps(
    x: Tensor, weight: Sequence[Tensor], steps: str, operands: Sequence[Tensor], format: str
) -> Tensor:
    return multiply(x, [Layer([weight], steps, operands)], format)[0]


int8_linear_steps = linear_steps


def gated_linear_steps(x: Tensor, *arguments: Any) -> Tensor:
    *weights, steps, operands, format = arguments
    return multiply(x, [Layer(weights, steps, operands)], format)[0]


def qkv_linear_steps(x: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    layers = [Layer([arguments[i]], arguments[3 + i], arguments[6 + i]) for i in range(3)]
    return tuple(multiply(x, layers, arguments[9]))


def gated_linear_saving(x: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    gate_weight, up_weight, gate_bias, up_bias, activation = arguments
    operands: list[Tensor] = []
    gate, up = plus("x", gate_bias, operands), plus("y", up_bias, operands)
    steps = f"{gate}, {up}, {activated(activation, gate)} * ({up})"
    gates, ups, out = multiply(x, [Layer([[gate_weight], [up_weight]], steps, operands)])
    return out, gates, ups


def gated_linear_backward(
    grads: Any, inputs: Any, outputs: Any, saved: Any, needs_grad: Any
) -> tuple[Tensor | None, ...]:
    """The products have no epilogue to fuse, so they are cuBLAS's."""
    x = rows(inputs.x)
    gate, up = gate_gradients(rows(grads[0]), saved[0], saved[1], inputs.activation, ("x", "y"))
    grad_x = None
    if needs_grad.x:
        grad_x = (gate @ inputs.gate_weight).addmm_(up, inputs.up_weight).view(inputs.x.shape)
    return (
        grad_x,
        gate.T @ x if needs_grad.gate_weight else None,
        up.T @ x if needs_grad.up_weight else None,
        gate.sum(0) if needs_grad.gate_bias else None,
        up.sum(0) if needs_grad.up_bias else None,
    )
