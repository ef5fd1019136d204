"""Norms over the last axis, alone and after a residual add."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, randn

from mylib.kernels.kit.cuda import triton_kernel
from mylib.kernels.kit.formulas import wide
from mylib.kernels.kit.rules import FLOATS, both, left_to_inductor, why_no_features, why_not_like
from mylib.kernels.norm.backward import gradients
from mylib.registry.declare.op import FusedOp, fused_op

_WIDEST_ON_CUDA = 16384


@fused_op("mylib::rms_norm", examples=lambda: [(randn(2, 5, 35), randn(35))])
def rms_norm(x: Tensor, weight: Tensor | None = None, eps: float = 1e-6) -> Tensor:
    """`x / sqrt(mean(x * x) + eps) * weight`, computed in float32 and rounded once."""
    values = wide(x)
    normed = values * torch.rsqrt(values.pow(2).mean(-1, keepdim=True) + eps)
    return (normed if weight is None else normed * weight.to(normed.dtype)).to(x.dtype)


@fused_op("mylib::add_rms_norm", examples=lambda: [(randn(2, 5, 35), randn(2, 5, 35), randn(35))])
def add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor | None = None, eps: float = 1e-6
) -> tuple[Tensor, Tensor]:
    """`rms_norm(x + residual)`, and that sum."""
    total = x + residual
    return rms_norm.reference(total, weight, eps), total


@fused_op("mylib::layer_norm", examples=lambda: [(randn(2, 5, 35), randn(35), randn(35))])
def layer_norm(
    x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    """`F.layer_norm` over the last axis."""
    return F.layer_norm(x, x.shape[-1:], weight, bias, eps)


@fused_op(
    "mylib::add_layer_norm",
    examples=lambda: [(randn(2, 5, 35), randn(2, 5, 35), randn(35), randn(35))],
)
def add_layer_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> tuple[Tensor, Tensor]:
    """`layer_norm(x + residual)`, and that sum."""
    total = x + residual
    return layer_norm.reference(total, weight, bias, eps), total


def _supports(*arguments: Any) -> bool | str:
    x, *rows, _ = arguments
    reasons = (
        why_not_like("a weight or bias", row, x.shape[-1:], x.dtype, torch.float32) for row in rows
    )
    return why_no_features(x) or next(filter(None, reasons), True)


def _supports_add(*arguments: Any) -> bool | str:
    x, residual, *rest = arguments
    return why_not_like("residual", residual, x.shape, x.dtype) or _supports(x, *rest)


def _fits_registers(x: Tensor) -> bool | str:
    return x.shape[-1] <= _WIDEST_ON_CUDA or f"a row has more than {_WIDEST_ON_CUDA} features"


def _complete(op: FusedOp) -> None:
    adds = op.spec.outputs == 2
    supports = _supports_add if adds else _supports

    def supports_backward(grads: Any, inputs: Any, outputs: Any, *_: Any) -> bool | str:
        return _supports(outputs[1], *inputs[2:]) if adds else _supports(*inputs)

    def examples() -> list[Any]:
        widths = 64, 4096, _WIDEST_ON_CUDA
        return [(*[randn(2, width)] * op.spec.outputs, randn(width)) for width in widths]

    backward = op.backward(gradients, ignores=("x", "residual", 0) if adds else (0,))
    op.cpp_kernel("norm.cpp", dtypes=FLOATS, supports=supports, profitable=left_to_inductor)
    backward.cpp_kernel(
        "norm.cpp", dtypes=FLOATS, supports=supports_backward, profitable=left_to_inductor
    )
    triton_kernel(
        op,
        "norm.triton_norm",
        supports=both(supports, lambda x, *_: _fits_registers(x)),
        profitable=left_to_inductor,
        examples=examples,
    )
    triton_kernel(
        backward,
        "norm.triton_norm",
        supports=both(supports_backward, lambda grads, *_: _fits_registers(grads[0])),
        profitable=left_to_inductor,
        examples=examples,
    )


for _op in (rms_norm, add_rms_norm, layer_norm, add_layer_norm):
    _complete(_op)
