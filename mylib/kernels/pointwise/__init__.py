"""Gating and rotary embeddings."""

from __future__ import annotations

import torch
from torch import Tensor, randn

from mylib.kernels.common.activations import Gating, activate
from mylib.kernels.common.rules import (
    FLOATS,
    broadcasts_to,
    left_to_inductor,
    why_no_features,
    why_not_like,
)
from mylib.registry.op import fused_op


@fused_op("mylib::glu", examples=lambda: [(randn(2, 5, 35), randn(2, 5, 35))])
def glu(gate: Tensor, up: Tensor, activation: Gating = "silu") -> Tensor:
    """`activation(gate) * up`."""
    return activate(gate, activation) * up


@fused_op("mylib::rope", examples=lambda: [(randn(2, 3, 5, 36), randn(5, 36), randn(5, 36))])
def rope(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
    """Rotates pairs of features: the halves of the last axis or, if `interleaved`, neighbours."""
    if interleaved:
        turned = torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2)
    else:
        half = x.shape[-1] // 2
        turned = torch.cat((-x[..., half:], x[..., :half]), -1)
    return x * cos + turned * sin


def _supports_glu(gate: Tensor, up: Tensor, activation: str) -> bool | str:
    return why_no_features(gate) or why_not_like("up", up, gate.shape, gate.dtype) or True


def _supports_rope(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> bool | str:
    if reason := why_no_features(x):
        return reason
    if x.shape[-1] % 2 != 0:
        return "the last axis is odd"
    for table in (cos, sin):
        if (
            table.dtype != x.dtype
            or table.shape[-1:] != x.shape[-1:]
            or not broadcasts_to(table, x.shape)
        ):
            return "a table differs from the input in dtype or width, or is larger"
    return True


glu.cpp_kernel("pointwise.cpp", dtypes=FLOATS, supports=_supports_glu, profitable=left_to_inductor)
rope.cpp_kernel(
    "pointwise.cpp", dtypes=FLOATS, supports=_supports_rope, profitable=left_to_inductor
)
