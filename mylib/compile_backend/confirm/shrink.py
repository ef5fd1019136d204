"""Smaller sizes for a site that is too large to run on samples."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

Shape = tuple[int, ...]

_LONG = 64  # shorter axes are heads, groups and features, on which constants tend to rest
_SHORTEST = 8
_MOST_TRIES = 8


@dataclass(frozen=True)
class Resizing:
    """Puts a small size in the place of a large one, wherever that occurs.

    With 24 for 512, a batch of 8 x 512 tokens becomes 8 x 24, and after a shift by one 8 x 23.
    """

    swaps: tuple[tuple[int, int], ...] = ()
    divisor: int | None = None
    """A size on which constants are taken to rest, as `smoothing / classes` does."""

    def __call__(self, size: int) -> int:
        if size < 0:
            return -self(-size)
        for old, new in self.swaps:
            times = round(size / old)
            if times and abs(size - times * old) <= (times if old >= _LONG else 0):
                return size - times * (old - new)
        return size

    def constant(self, value: Any) -> Any:
        if self.divisor is None or type(value) not in (int, float):
            return value
        if value == self.divisor:
            return type(value)(self(self.divisor))
        is_share = isinstance(value, float) and abs(value) * self.divisor <= 1
        return value * self.divisor / self(self.divisor) if is_share else value

    def keeps_count(self, before: Shape, after: Shape) -> bool:
        return math.prod(map(self, before)) == math.prod(map(self, after))


def resizings(
    sizes: set[int], reshapes: Sequence[tuple[Shape, Shape]], fits: Callable[[Resizing], bool]
) -> Iterator[Resizing]:
    """With all long axes short, each time with another guess at what the constants rest on.

    Then with as few as need be, since one size may be the half of another.
    """
    longest_first = sorted((size for size in sizes if size >= _SHORTEST), reverse=True)
    stages = [Resizing()]
    for size in longest_first:
        resizing = stages[-1]
        if size < _LONG and fits(resizing):
            break
        if resizing(size) == size:
            new = _replacement(size, sizes) + 2 * len(resizing.swaps)  # so that axes stay apart
            tried = Resizing((*resizing.swaps, (size, new)))
            if new < size and all(tried.keeps_count(*reshape) for reshape in reshapes):
                stages.append(tried)
    if fits(stages[-1]):
        for divisor in [None, *longest_first][:_MOST_TRIES]:
            yield Resizing(stages[-1].swaps, divisor)
        yield from itertools.islice(filter(fits, stages[:-1]), 1)


def _replacement(size: int, sizes: set[int]) -> int:
    """Even, and smaller for a size that is a factor of much larger ones."""
    times = max(other // size for other in sizes if other % size == 0)
    return 24 if size >= _LONG and times <= 8 else 2
