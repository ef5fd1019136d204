"""Smaller sizes for a site that would take too much memory or time to compare or to time."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor

Sizing: TypeAlias = Callable[[Any], Any]
"""Gives a fake tensor plain sizes, or a symbol its number."""

_SHORTEST = 16


@dataclass(frozen=True)
class _Resized:
    before: Sizing
    shortened: Callable[[int], int]

    def __call__(self, fake: Any) -> Any:
        x = self.before(fake)
        if not isinstance(x, Tensor):
            return x
        shape, strides, step = [self.shortened(n) for n in x.shape], [0] * x.ndim, 1
        for dim in sorted(range(x.ndim), key=lambda dim: (x.stride(dim), -dim)):
            if x.stride(dim) != 0:
                strides[dim], step = step, step * max(shape[dim], 1)
        return torch.empty_strided(shape, strides, dtype=x.dtype, device=x.device)


def _halved(before: Sizing, size: int) -> Sizing:
    """Halves one size wherever it occurs, also in its multiples and in sizes close to those.

    So a packed weight keeps its ratio to the input, and a convolution's result its margin.
    """

    def shortened(length: int) -> int:
        times = round(length / size)
        is_close = abs(length - times * size) <= size // 16
        return length - times * ((size + 1) // 2) if is_close else length

    return _Resized(before, shortened)


def half_the_batch(before: Sizing, fakes: Iterable[Tensor]) -> Sizing | None:
    """Halves the first tensor's outermost axis, also where a reshape has folded others into it.

    Gives None if another axis has one of those sizes, since that would change too.
    """
    first, *others = (list(before(x).shape) for x in fakes)
    leading = list(itertools.dropwhile(lambda size: size == 1, first[:-1]))
    if not leading:
        return None
    batch, halved = leading[0], (leading[0] + 1) // 2
    swaps = {n: n // batch * halved for n in itertools.accumulate(leading, operator.mul)}
    for shape in (first, *others):
        _, *inner = [size for size in shape if size != 1] or [1]
        if not swaps.keys().isdisjoint(inner):
            return None
    return _Resized(before, lambda size: swaps.get(size, size))


def fitting(
    start: Sizing,
    fakes: Iterable[Tensor],
    is_valid: Callable[[Sizing], bool],
    cost: Callable[[Sizing], int],
    most: int,
) -> Sizing | None:
    """`start` itself if it costs no more than `most`. The longest axes are halved first."""
    sizing, fakes = start, list(fakes)
    while (excess := cost(sizing) / most) > 1:
        for _ in range(math.ceil(math.log(excess, 4))):  # one halving seldom saves more
            sizes = {n for x in fakes for n in sizing(x).shape if n >= _SHORTEST}
            smaller = (_halved(sizing, size) for size in sorted(sizes, reverse=True))
            if (found := next(filter(is_valid, smaller), None)) is None:
                return None
            sizing = found
    return sizing
