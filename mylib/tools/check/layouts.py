"""Copies of a tensor that lie in memory in awkward ways."""

import torch
from torch import Tensor


def contiguous(x: Tensor) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format)


def transposed(x: Tensor) -> Tensor:
    return contiguous(x.mT).mT if x.ndim > 1 else contiguous(x)


def sliced(x: Tensor) -> Tensor:
    return torch.stack([x, torch.ones_like(x)], -1)[..., 0]


def padded(x: Tensor, by: int | None = None) -> Tensor:
    """Each row is followed by `by` other elements, and by default by as many as it has."""
    if not x.ndim:
        return x.clone()
    return torch.cat([x, torch.ones_like(x[..., :by])], -1)[..., : x.shape[-1]]


def offset(x: Tensor) -> Tensor:
    return torch.cat([x.new_ones(1), x.flatten()])[1:].view(x.shape)


def expanded(x: Tensor) -> Tensor:
    """It has a whole tensor's memory, so a kernel that ignores strides fails and does not crash."""
    return contiguous(x)[:1].expand(x.shape) if x.ndim else x.clone()
