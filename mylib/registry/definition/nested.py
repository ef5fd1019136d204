"""Calls of ops within a reference, as the plain PyTorch steps that a model would have."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, TypeAlias

from mylib.registry.definition.op import Definition

Choose: TypeAlias = Callable[[Definition], Callable[..., Any]]

_choose: ContextVar[Choose | None] = ContextVar("choose", default=None)


@contextlib.contextmanager
def spelled_out(choose: Choose = lambda op: op.reference) -> Iterator[None]:
    """A call of any op runs the spelling that `choose` gives for it, and no kernel."""
    token = _choose.set(choose)
    try:
        yield
    finally:
        _choose.reset(token)


def spelling_of(op: Definition) -> Callable[..., Any] | None:
    """None outside `spelled_out`."""
    choose = _choose.get()
    return None if choose is None else choose(op)
