"""Symbolic numbers, read without a guard."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


def expression(value: Any) -> Any:
    """A plain number, or a SymPy expression, which can be compared with no guard."""
    if not isinstance(value, _SYMBOLIC):
        return value
    return hint(value) if value.node.expr.is_number else value.node.expr


def is_symbolic(value: Any) -> bool:
    return isinstance(value, _SYMBOLIC)


def hint(value: Any) -> Any:
    """The value in the call that is being compiled, or None if that depends on data."""
    if isinstance(value, tuple):
        return tuple(map(hint, value))
    return value.node.hint if isinstance(value, _SYMBOLIC) else value


def has_hints(values: Iterable[Any]) -> bool:
    return all(None not in hint(x.shape + x.stride()) for x in values if isinstance(x, Tensor))


def at_hint(fake: Tensor) -> Tensor:
    shape, strides = hint(fake.shape), hint(fake.stride())
    return torch.empty_strided(shape, strides, dtype=fake.dtype, device=fake.device)
