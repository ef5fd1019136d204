"""Gating."""

from __future__ import annotations

from typing import Any

from torch import Tensor, randn

from mylib.kernels.kit.activations import Gating, activate, gate_gradients
from mylib.kernels.kit.cuda import triton_kernel
from mylib.kernels.kit.formulas import like, wide
from mylib.kernels.kit.rules import (
    FLOATS,
    left_to_inductor,
    of_inputs,
    why_no_features,
    why_not_like,
)
from mylib.registry.declare.op import fused_op


@fused_op("mylib::glu", examples=lambda: [(randn(2, 5, 35), randn(2, 5, 35))])
def glu(gate: Tensor, up: Tensor, activation: Gating = "silu") -> Tensor:
    """`activation(gate) * up`."""
    return activate(gate, activation) * up


@glu.backward(ignores=(0,))
def glu_backward(grads: Any, inputs: Any, outputs: Any, saved: Any, needs_grad: Any) -> Any:
    gate, up = gate_gradients(wide(grads[0]), *inputs)
    return like(gate, inputs.gate), like(up, inputs.up)


def _supports_glu(gate: Tensor, up: Tensor, activation: str) -> bool | str:
    return why_no_features(gate) or why_not_like("up", up, gate.shape, gate.dtype) or True


for _op, _supports in ((glu, _supports_glu), (glu_backward, of_inputs(_supports_glu))):
    _op.cpp_kernel("pointwise.cpp", dtypes=FLOATS, supports=_supports, profitable=left_to_inductor)
    triton_kernel(
        _op, "pointwise.triton_pointwise", supports=_supports, profitable=left_to_inductor
    )
