"""Rotary embeddings."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, randn

from mylib.kernels.kit.cuda import triton_kernel
from mylib.kernels.kit.formulas import wide
from mylib.kernels.kit.rules import (
    FLOATS,
    both,
    broadcasts_to,
    left_to_inductor,
    why_no_features,
)
from mylib.kernels.rope import formulas, matchers
from mylib.registry.declare.op import FusedOp, fused_op
from mylib.registry.definition.kernel import Rule
from mylib.registry.host import machine

_FEWEST_ROTATED = 1 << 15
_WIDEST_ON_CUDA = 4096


@fused_op("mylib::rope", examples=lambda: [(randn(2, 3, 5, 36), randn(5, 36), randn(5, 36))])
def rope(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
    """Rotates pairs of features: the halves of the last axis or, if `interleaved`, neighbours."""
    return x * cos + formulas.turned(x, interleaved) * sin


@fused_op(
    "mylib::rope.rounded",
    examples=lambda: [
        (randn(2, 3, 5, 36), randn(5, 18), randn(5, 18)),
        (randn(2, 3, 5, 36).bfloat16(), randn(5, 36), randn(5, 36)),
    ],
)
def rounded(
    x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False, reverse: bool = False
) -> Tensor:
    """`rope` in float32, rounded once to the dtype of `x`, and with `reverse` the other way round.

    The tables may have one entry for each pair.
    """
    if any(x.shape[-1:] == (1,) != table.shape[-1:] for table in (cos, sin)):
        raise ValueError("the tables must not be wider than `x`")
    cos, sin = (formulas.per_feature(table, x.shape[-1], interleaved) for table in (cos, sin))
    return rope.reference(wide(x), cos, -sin if reverse else sin, interleaved).to(x.dtype)


@rope.saves
def _(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, needs_grad: Any) -> Tensor | None:
    """Only the tables' gradients need the input."""
    return x if needs_grad.cos or needs_grad.sin else None


@rounded.saves
def _(
    x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, reverse: bool, needs_grad: Any
) -> Tensor | None:
    return x if needs_grad.cos or needs_grad.sin else None


rounded.matcher(anchor="cat")(matchers.by_pairs)
rounded.matcher(anchor="cat")(matchers.by_features)


def _supports_rounded(x: Tensor, cos: Tensor, sin: Tensor, *_: bool) -> bool | str:
    if reason := why_no_features(x):
        return reason
    if x.shape[-1] % 2 != 0:
        return "the last axis is odd"
    if cos.dtype != sin.dtype or cos.dtype not in (x.dtype, torch.float32):
        return "the tables are neither both float32 nor both of the input's dtype"
    if not cos.ndim or cos.shape[-1:] != sin.shape[-1:]:
        return "the tables differ in width, or have none"
    if x.shape[-1] not in (cos.shape[-1], 2 * cos.shape[-1]):
        return "a table has an entry neither for each feature nor for each pair"
    shape = (*x.shape[:-1], cos.shape[-1])
    return all(broadcasts_to(t, shape) for t in (cos, sin)) or "a table is larger than the input"


def _supports_plain(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> bool | str:
    answer = _supports_rounded(x, cos, sin, interleaved)
    if answer is True and (cos.dtype != x.dtype or cos.shape[-1] != x.shape[-1]):
        return "a table differs from the input in dtype or width"
    return answer


def _pays(x: Tensor, cos: Tensor, *_: Any) -> bool | str:
    """Inductor would compute the sines anew in every layer: 4% of SmolLM2's prefill on Zen 3."""
    shares_tables = x.numel() * cos.shape[-1] != cos.numel() * x.shape[-1]
    if not machine.is_vectorised() or not shares_tables:
        return left_to_inductor()
    return x.numel() >= _FEWEST_ROTATED or "there are too few elements to pay for a call"


def _fits_registers(x: Tensor, *_: Any) -> bool | str:
    return x.shape[-1] <= _WIDEST_ON_CUDA or f"a row has more than {_WIDEST_ON_CUDA} features"


def _of_gradient(rule: Rule) -> Rule:
    """The backward pass rotates the gradient back."""
    return lambda grads, inputs, *_: rule(grads[0], *inputs[1:])


def _tables_are_fixed(
    grads: Any, inputs: Any, outputs: Any, saved: Any, needs_grad: Any
) -> bool | str:
    return not (needs_grad.cos or needs_grad.sin) or "the tables need gradients"


def _complete(op: FusedOp, supports: Rule) -> None:
    backward = op.backward(formulas.gradients, ignores=("x", 0))
    for member, takes, pays, fits in (
        (op, supports, _pays, _fits_registers),
        (
            backward,
            both(_tables_are_fixed, _of_gradient(supports)),
            _of_gradient(_pays),
            _of_gradient(_fits_registers),
        ),
    ):
        member.cpp_kernel("rope.cpp", dtypes=FLOATS, supports=takes, profitable=pays)
        triton_kernel(
            member, "rope.triton_rope", supports=both(takes, fits), profitable=left_to_inductor
        )


_complete(rope, _supports_plain)
_complete(rounded, _supports_rounded)
