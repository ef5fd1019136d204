"""Symbolic numbers, read without a guard."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._sympy.functions import FloorDiv

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


def shape_environment() -> Any:
    """That of the frame which Dynamo is compiling."""
    context = torch._guards.TracingContext.try_get()
    return context and context.fake_mode and context.fake_mode.shape_env


def expression(value: Any) -> Any:
    """A plain number, or a SymPy expression, which can be compared with no guard."""
    if not isinstance(value, _SYMBOLIC):
        return value
    node: Any = value.node
    found = node.expr
    if not found.is_Atom and _divides_by_a_quotient(found):
        found = node.shape_env.simplify(found)
    return hint(value) if found.is_number else found


@functools.lru_cache(4096)
def _divides_by_a_quotient(size: Any) -> bool:
    """A view in chunks of 8 may get the size `s // (s // 8)`."""
    return any(isinstance(x.divisor, FloorDiv) for x in size.atoms(FloorDiv))


def is_symbolic(value: Any) -> bool:
    return isinstance(value, _SYMBOLIC)


def hint(value: Any) -> Any:
    """The value in the call that is being compiled, or None if that depends on data."""
    if isinstance(value, tuple):
        return tuple(map(hint, value))
    return value.node.hint if isinstance(value, _SYMBOLIC) else value


def has_hints(values: Iterable[Any]) -> bool:
    return all(None not in hint(x.shape + x.stride()) for x in values if isinstance(x, Tensor))


def at_hint(fake: Any) -> Any:
    """A tensor with plain sizes, or the `hint` of anything else."""
    if not isinstance(fake, Tensor):
        return hint(fake)
    shape, strides = hint(fake.shape), hint(fake.stride())
    return torch.empty_strided(shape, strides, dtype=fake.dtype, device=fake.device)


def at_larger_sizes(fakes: Iterable[Tensor], wanted: int) -> Iterator[Callable[[Any], Any]]:
    """For each symbol below `wanted`, an `at_hint` in which it alone is about that, if it may be.

    It takes a multiple of its hint, so that what divides it still does.
    """
    sizes: list[Any] = [size for x in fakes for size in x.shape if is_symbolic(size)]
    for symbol in sorted({own for size in sizes for own in size.node.expr.free_symbols}, key=str):
        shapes = sizes[0].node.shape_env
        hints = shapes.backed_var_to_val
        highest = int(min(shapes.var_to_range[symbol].upper, wanted))
        if 0 < 2 * hints.get(symbol, 0) <= highest:
            larger = highest // hints[symbol] * hints[symbol]
            yield functools.partial(_at, hints | {symbol: larger})


def _at(values: dict[Any, Any], fake: Any) -> Any:
    if isinstance(fake, torch.SymInt):
        return int(fake.node.expr.xreplace(values))
    if not isinstance(fake, Tensor):
        return hint(fake)
    shape, strides = ([_at(values, x) for x in sizes] for sizes in (fake.shape, fake.stride()))
    return torch.empty_strided(shape, strides, dtype=fake.dtype, device=fake.device)
