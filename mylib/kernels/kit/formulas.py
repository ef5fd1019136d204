"""Pieces of the references."""

import math

import torch
from torch import Tensor


def wide(x: Tensor) -> Tensor:
    """In at least float32."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def like(gradient: Tensor, x: Tensor) -> Tensor:
    """Summed over the axes along which `x` was broadcast, and rounded to its dtype."""
    return gradient.sum_to_size(x.shape).to(x.dtype)


def rows(x: Tensor) -> Tensor:
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
