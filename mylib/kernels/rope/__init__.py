"""Rotary embeddings."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, randn

from mylib.kernels.kit.cuda import triton_kernel
from mylib.kernels.kit.formulas import like, wide
from mylib.kernels.kit.rules import (
    FLOATS,
    both,
    broadcasts_to,
    left_to_inductor,
    why_no_features,
)
from mylib.registry import machine
from mylib.registry.op import fused_op

_FEWEST_ROTATED = 1 << 15
_WIDEST_ON_CUDA = 4096


def _turned(x: Tensor, interleaved: bool) -> Tensor:
    if interleaved:
        return torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2)
    half = x.shape[-1] // 2
    return torch.cat((-x[..., half:], x[..., :half]), -1)


@fused_op("mylib::rope", examples=lambda: [(randn(2, 3, 5, 36), randn(5, 36), randn(5, 36))])
def rope(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
    """Rotates pairs of features: the halves of the last axis or, if `interleaved`, neighbours."""
    return x * cos + _turned(x, interleaved) * sin


@rope.saves
def _(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, needs_grad: Any) -> Tensor | None:
    """Only the tables' gradients need the input."""
    return x if needs_grad.cos or needs_grad.sin else None


@rope.backward(ignores=("x", 0))
def rope_backward(grads: Any, inputs: Any, outputs: Any, saved: Any, needs_grad: Any) -> Any:
    _, cos, sin, interleaved = inputs
    grad, x = wide(grads[0]), saved[0]
    scaled = grad * sin
    if interleaved:
        back = -_turned(scaled, interleaved)
    else:  # of an odd width, the first half is the shorter
        split = (scaled.shape[-1] + 1) // 2
        back = torch.cat((scaled[..., split:], -scaled[..., :split]), -1)
    return (
        (grad * cos + back).to(grads[0].dtype),
        like(grad * x, cos) if needs_grad.cos else None,
        like(grad * _turned(x, interleaved), sin) if needs_grad.sin else None,
    )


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


def _supports_rope_backward(
    grads: Any, inputs: Any, outputs: Any, saved: Any, needs_grad: Any
) -> bool | str:
    if needs_grad.cos or needs_grad.sin:
        return "the tables need gradients"
    return _supports_rope(grads[0], *inputs[1:])


def _rope_pays(x: Tensor, cos: Tensor, *_: Any) -> bool | str:
    """Inductor would compute the sines anew in every layer: 4% of SmolLM2's prefill on Zen 3."""
    if machine.instruction_set() not in ("AVX2", "AVX512") or x.numel() == cos.numel():
        return left_to_inductor()
    return x.numel() >= _FEWEST_ROTATED or "there are too few elements to pay for a call"


def _fits_registers(x: Tensor, *_: Any) -> bool | str:
    return x.shape[-1] <= _WIDEST_ON_CUDA or f"a row has more than {_WIDEST_ON_CUDA} features"


for _op, _supports, _pays, _on_cuda in (
    (rope, _supports_rope, _rope_pays, _fits_registers),
    (
        rope_backward,
        _supports_rope_backward,
        lambda grads, inputs, *_: _rope_pays(grads[0], inputs.cos),
        lambda grads, *_: _fits_registers(grads[0]),
    ),
):
    _op.cpp_kernel("rope.cpp", dtypes=FLOATS, supports=_supports, profitable=_pays)
    triton_kernel(
        _op, "rope.triton_rope", supports=both(_supports, _on_cuda), profitable=left_to_inductor
    )
