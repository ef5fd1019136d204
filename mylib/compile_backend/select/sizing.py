"""Smaller sizes for a site that would take too much memory to compare or to time."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor

Sizing: TypeAlias = Callable[[Any], Any]
"""Gives a fake tensor plain sizes, or a symbol its number."""

_SHORTEST = 16


@dataclass(frozen=True)
class _Halved:
    """Halves one size wherever it occurs, also in its multiples and in sizes close to those.

    So a packed weight keeps its ratio to the input, and a convolution's result its margin.
    """

    before: Sizing
    size: int

    def __call__(self, fake: Any) -> Any:
        x = self.before(fake)
        if not isinstance(x, Tensor):
            return x
        shape, strides, step = [self._shortened(n) for n in x.shape], [0] * x.ndim, 1
        for dim in sorted(range(x.ndim), key=lambda dim: (x.stride(dim), -dim)):
            if x.stride(dim) != 0:
                strides[dim], step = step, step * max(shape[dim], 1)
        return torch.empty_strided(shape, strides, dtype=x.dtype, device=x.device)

    def _shortened(self, length: int) -> int:
        times = round(length / self.size)
        is_close = abs(length - times * self.size) <= self.size // 16
        return length - times * ((self.size + 1) // 2) if is_close else length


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
            smaller = (_Halved(sizing, size) for size in sorted(sizes, reverse=True))
            if (found := next(filter(is_valid, smaller), None)) is None:
                return None
            sizing = found
    return sizing
