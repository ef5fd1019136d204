"""What a library's file says about a model: the methods through which calls enter it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

if TYPE_CHECKING:
    from mylib.integrations.methods import Method

Axes = Iterator[tuple[Tensor, Sequence[int]]]
"""Tensors, each with the axes whose sizes change from call to call."""


def batch_and_length(value: Any) -> Axes:
    """Ids and masks have a length after the batch, and so do sequences of vectors."""
    if isinstance(value, Tensor) and not isinstance(value, nn.Parameter):
        has_length = value.ndim == 3 or not value.is_floating_point()
        yield value, range(min(value.ndim, 2 if has_length else 1))
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from batch_and_length(item)


def compiled(method: Method, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return method.function(method.__wrapped__, args, kwargs)


@dataclass(frozen=True)
class Entry:
    module: nn.Module
    name: str = "forward"
    dynamic_axes: Callable[[Any], Axes] = batch_and_length
    """Is given a call's positional arguments, and then its keywords."""
    call: Callable[[Method, tuple[Any, ...], dict[str, Any]], Any] = compiled
    """What a call of the method does."""
