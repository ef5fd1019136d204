"""How large a result is, and how far from another. NaN and infinity are judged apart."""

from __future__ import annotations

import torch
from torch import Tensor


def is_inexact(x: Tensor) -> bool:
    return x.is_floating_point() or x.is_complex()


def computable(x: Tensor) -> Tensor:
    """float8 has no arithmetic."""
    return x.float() if x.is_floating_point() and x.element_size() == 1 else x


def same(a: Tensor, b: Tensor) -> Tensor:
    return (a == b) | (a.isnan() & b.isnan())


def difference(a: Tensor, b: Tensor) -> Tensor:
    """In a dtype that holds it, also for integers and booleans."""
    dtype = torch.complex128 if a.is_complex() or b.is_complex() else torch.float64
    return a.to(dtype) - b.to(dtype)


def same_where_not_finite(a: Tensor, b: Tensor) -> bool:
    return bool((same(a, b) | difference(a, b).isfinite()).all())


def largest(x: Tensor) -> float:
    return _finite_magnitudes(x).max().item() if x.numel() else 0.0


def norm(x: Tensor) -> float:
    return torch.linalg.vector_norm(_finite_magnitudes(x)).item()


def _finite_magnitudes(x: Tensor) -> Tensor:
    return (x if x.is_complex() else x.double()).detach().abs().nan_to_num_(0, 0, 0)
