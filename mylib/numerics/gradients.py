"""A backward pass under upstream gradients that are the same on every run."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from mylib.numerics import torch_private
from mylib.numerics.samples import Sampler


def upstream_like(outputs: Sequence[Tensor], seed: int = 1) -> list[Tensor]:
    """Random, since under a norm or a softmax the gradient of a plain sum is zero.

    They have so few bits that every dtype holds the same numbers.
    """
    sampler = Sampler(seed)
    layouts = [(y.shape, y.device, y.dtype) for y in outputs]
    with torch_private.without_function_modes():  # the float64 oracle's would skip the rounding
        return [sampler.normal(shape).bfloat16().to(on, dtype) for shape, on, dtype in layouts]


def gradients(
    outputs: Sequence[Tensor],
    leaves: Sequence[Tensor],
    upstream: Sequence[Tensor] | None = None,
    retain_graph: bool = False,
) -> tuple[Tensor, ...]:
    """A leaf that no gradient reaches gets zeros. `upstream` has one tensor for each output."""
    if not leaves or not any(y.requires_grad for y in outputs):
        return tuple(map(torch.zeros_like, leaves))
    pairs = zip(outputs, upstream or upstream_like(outputs), strict=True)
    live, given = zip(*((y, grad) for y, grad in pairs if y.requires_grad), strict=True)
    return torch.autograd.grad(live, leaves, given, retain_graph, materialize_grads=True)
