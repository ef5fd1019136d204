"""Which scores an expression rules out by their position, so that kernels can skip them."""

from __future__ import annotations

import bisect
import functools
import math
from typing import Any, NamedTuple

import torch

from mylib.registry.steps.expression import INPUTS, LONGEST_AXIS, OPERANDS
from mylib.registry.steps.ranges import DISTANCE, Range, ranges, simplified
from mylib.registry.steps.syntax import MOST_CHARACTERS, parse, spell

MODERATE = 1e12
"""The size that `x` and the operands must stay below for a band to hold. As in head.h."""
ERASING = 104.0
"""A score this far below its row's peak has a weight of zero in float32."""

_MODERATE_INPUTS = dict.fromkeys(("x", *OPERANDS), Range(-MODERATE, MODERATE))


class Band(NamedTuple):
    """Scores are ruled out unless `first <= col - row <= last`.

    A kernel takes the band first. It may skip the rest if `ceiling`, after any bias and fill, lies
    `ERASING` below the peak of each row. Otherwise the rest counts, as in a row that sees no key.
    """

    first: int
    """-LONGEST_AXIS where there is no bound."""
    last: int
    """LONGEST_AXIS where there is no bound."""
    ceiling: float
    """Outside the band, the steps give no more than this, and no NaN."""
    relies_on: tuple[str, ...]
    """The inputs that must be moderate for that. A mask that is added lets a NaN through."""
    inside: str
    """Steps with fewer choices, and the same values and gradients within the band."""

    @property
    def is_bounded(self) -> bool:
        return self.first > -LONGEST_AXIS or self.last < LONGEST_AXIS


@functools.lru_cache(maxsize=1024)
def band_of(steps: str) -> Band:
    expression = parse(steps)
    everything = Band(-LONGEST_AXIS, LONGEST_AXIS, -math.inf, (), steps)
    if not expression.inputs.issuperset(("row", "col")):
        return everything

    def ceiling(side: Range, given: dict[str, Range] = _MODERATE_INPUTS) -> float:
        found = ranges(expression, given | {DISTANCE: side})[expression.outputs[0]]
        return found.high if found else math.inf

    def reach(way: int) -> int:
        """The farthest distance in one direction that is not ruled out."""
        distances = range(-LONGEST_AXIS, LONGEST_AXIS)
        place = bisect.bisect(distances, False, key=lambda d: ceiling(_beyond(d, way)) < -ERASING)
        return place - LONGEST_AXIS

    first, last = -reach(-1), reach(1)
    sides = [_beyond(d, way) for d, way in ((-first, -1), (last, 1)) if d < LONGEST_AXIS]
    inside = spell(simplified(expression, {DISTANCE: Range(first, last)}))
    if not sides or first > last or len(inside) > MOST_CHARACTERS:
        return everything
    highest, needed = max(map(ceiling, sides)), _MODERATE_INPUTS
    for name in _MODERATE_INPUTS:
        fewer = {key: value for key, value in needed.items() if key != name}
        if all(ceiling(side, fewer) <= highest for side in sides):
            needed = fewer
    return Band(first, last, highest, tuple(needed), inside)


def _beyond(distance: int, way: int) -> Range:
    return Range(*sorted((way * (distance + 1), way * LONGEST_AXIS)))


def is_tame(steps: str) -> bool:
    """Whether moderate inputs give no NaN, and nothing too large for an added mask to hide."""
    expression = parse(steps)
    found = ranges(expression, _MODERATE_INPUTS)[expression.outputs[0]]
    return found is not None and found.high < 1e20


def _for_cpp(steps: str) -> tuple[Any, ...]:
    first, last, ceiling, relies_on, inside = band_of(steps)
    return first, last, ceiling, [*map(INPUTS.index, relies_on)], inside, is_tame(steps)


_library = torch.library.Library("mylib_runtime", "FRAGMENT")
_library.define("band(str steps) -> (int, int, float, int[], str, bool)")
_library.impl("band", _for_cpp, "CompositeExplicitAutograd")
