"""Smaller sizes for a site that is too large to run on samples."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

Shape = tuple[int, ...]

_SHORTEST = 64  # shorter axes are heads and features, on which constants tend to rest
_MOST_TRIES = 8


@dataclass(frozen=True)
class Resizing:
    """Puts a small size in the place of a large one, wherever that occurs.

    With 24 for 512, a batch of 8 x 512 tokens becomes 8 x 24, and after a shift by one 8 x 23.
    """

    swaps: tuple[tuple[int, int], ...] = ()
    kept: int | None = None

    def __call__(self, size: int) -> int:
        if size < 0:
            return -self(-size)
        for old, new in self.swaps if size != self.kept else ():
            times = round(size / old)
            if times and abs(size - times * old) <= times:
                return size - times * (old - new)
        return size

    def keeps_count(self, before: Shape, after: Shape) -> bool:
        return math.prod(map(self, before)) == math.prod(map(self, after))


def resizings(
    sizes: set[int], reshapes: Sequence[tuple[Shape, Shape]], fits: Callable[[Resizing], bool]
) -> Iterator[Resizing]:
    """A constant may rest on a size, as `smoothing / classes` does. So later ones keep a size."""
    long = sorted((size for size in sizes if size >= _SHORTEST), reverse=True)
    for kept in [None, *long][:_MOST_TRIES]:
        resizing = Resizing((), kept)
        for size in long:
            if size != kept and resizing(size) == size:
                # Each gets its own size, so that axes stay apart.
                tried = Resizing((*resizing.swaps, (size, 24 + 4 * len(resizing.swaps))), kept)
                if all(tried.keeps_count(*reshape) for reshape in reshapes):
                    resizing = tried
        if fits(resizing):
            yield resizing
