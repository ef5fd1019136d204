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
    if _has_finite_sum(a) and _has_finite_sum(b):
        return True
    return bool((same(a, b) | difference(a, b).isfinite()).all())


def largest(x: Tensor) -> float:
    return _finite_magnitudes(x).max().item() if x.numel() else 0.0


def norm(x: Tensor) -> float:
    finite = x.detach().double() if _has_finite_sum(x) else _finite_magnitudes(x)
    return torch.linalg.vector_norm(finite).item()


def _has_finite_sum(x: Tensor) -> bool:
    """It shows that every value is finite, in one pass and with no copy."""
    return x.dtype in (torch.float32, torch.float64) and bool(x.detach().sum().isfinite())


def _finite_magnitudes(x: Tensor) -> Tensor:
    return (x if x.is_complex() else x.double()).detach().abs().nan_to_num_(0, 0, 0)
