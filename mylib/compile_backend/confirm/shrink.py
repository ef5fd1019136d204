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
_MOST_DIVIDED, _MOST_GUESSES = 16, 48
_MOST_FREE = 6  # sizes that no reshape ties to others


@dataclass(frozen=True)
class Resizing:
    """Puts a small size in the place of a large one, wherever that occurs.

    With 24 for 512, a batch of 8 x 512 tokens becomes 8 x 24, and after a shift by one 8 x 23.
    """

    swaps: tuple[tuple[int, int], ...] = ()
    divisor: int | None = None
    """A size on which constants are taken to rest, as `smoothing / classes` does."""
    exactly: bool = False
    """Whether only the very sizes are swapped."""

    def __call__(self, size: int) -> int:
        if self.exactly:
            return dict(self.swaps).get(size, size)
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
    """The same sizes each time, with another guess at what the constants rest on."""
    longest_first = sorted((size for size in sizes if size >= _SHORTEST), reverse=True)
    resizing = Resizing()
    for size in longest_first:
        if size < _LONG and fits(resizing):
            break
        if resizing(size) == size:
            new = _replacement(size, sizes) + 2 * len(resizing.swaps)  # so that axes stay apart
            tried = Resizing((*resizing.swaps, (size, new)))
            if new < size and all(tried.keeps_count(*reshape) for reshape in reshapes):
                resizing = tried
    if fits(resizing):
        for divisor in [None, *longest_first][:_MOST_TRIES]:
            yield Resizing(resizing.swaps, divisor)


def divisions(
    sizes: set[int], reshapes: Sequence[tuple[Shape, Shape]], fits: Callable[[Resizing], bool]
) -> Iterator[Resizing]:
    """For sizes that stand in a ratio, as a packed weight's do to its input's and its scales'.

    Some are divided by one factor, and a product of two such by its square. Which, only running
    tells for sure, so the simplest guesses come first.
    """
    long = sorted((size for size in sizes if size >= _SHORTEST), reverse=True)
    changes = {(a, b) for a, b in reshapes if _long_axes(a) != _long_axes(b)}
    tied = {size for pair in changes for shape in pair for size in shape}
    free = [size for size in long if size not in tied][:_MOST_FREE]
    largest = [size for size in long if size in tied or size in free][:_MOST_DIVIDED]

    def choices(powers: tuple[int, ...] = ()) -> Iterator[tuple[int, ...]]:
        """Those that keep each reshape's count of elements."""
        known = dict(zip(largest, powers, strict=False))
        for pair in changes:
            is_settled = all(size in known or size not in largest for size in pair[0] + pair[1])
            before, after = (sum(known.get(size, 0) for size in shape) for shape in pair)
            if is_settled and before != after:
                return
        if len(powers) == len(largest):
            yield powers
        else:
            for power in range(3):
                yield from choices((*powers, power))

    def divided(powers: Sequence[int], factor: int) -> Resizing | None:
        parts = [
            (size, factor**power) for size, power in zip(largest, powers, strict=True) if power
        ]
        if any(size % part or size == part for size, part in parts):
            return None
        return Resizing(tuple((size, size // part) for size, part in parts), exactly=True)

    def complexity(powers: Sequence[int]) -> tuple[int, ...]:
        untied = sum(power for size, power in zip(largest, powers, strict=True) if size in free)
        return max(powers), untied, sum(powers)

    def guesses(factors: Sequence[int], each: int) -> Iterator[Resizing]:
        usable = (powers for powers in choices() if 1 in powers and powers[0])
        for powers in sorted(usable, key=complexity):
            smaller = filter(None, (divided(powers, factor) for factor in factors))
            yield from itertools.islice(filter(fits, smaller), each)

    yield from itertools.islice(guesses([1 << shift for shift in range(1, 16)], 1), _MOST_GUESSES)
    # A row of 9 or 12 blocks must stay whole blocks.
    yield from itertools.islice(guesses([x for x in range(3, 65) if x & x - 1], 3), _MOST_GUESSES)


def _long_axes(shape: Shape) -> list[int]:
    return sorted(size for size in shape if size >= _SHORTEST)


def _replacement(size: int, sizes: set[int]) -> int:
    """Even, and smaller for a size that is a factor of much larger ones."""
    times = max(other // size for other in sizes if other % size == 0)
    return 24 if size >= _LONG and times <= 8 else 2
