"""Expressions: inputs, numbers and primitives of those."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

MOST_STEPS = 64
MOST_OPERANDS = 16
LONGEST_AXIS = 1 << 22
"""Along which positions count. A few sums of them are still exact in float32."""

OPERANDS = tuple(f"a{index}" for index in range(MOST_OPERANDS))
INPUTS = ("x", "y", "g", "row", "col", *OPERANDS)
"""The tile's one or two values, a gradient, the positions on the last two axes, and tensors.

In the order of `Slot` in steps.h.
"""


@dataclass(frozen=True, eq=False)
class Step:
    """Made by `step` and `number`, so that equal ones are one object."""

    name: str
    """An input's, a primitive's, or "number"."""
    args: tuple[Step, ...] = ()
    number: float = 0.0


_made: weakref.WeakValueDictionary[Any, Step] = weakref.WeakValueDictionary()


def step(name: str, *args: Step) -> Step:
    return _made.setdefault((name, args), Step(name, args))


def number(value: float) -> Step:
    return _made.setdefault(float(value).hex(), Step("number", (), float(value)))


class Expression:
    def __init__(self, *outputs: Step) -> None:
        self.outputs = outputs

    @functools.cached_property
    def steps(self) -> list[Step]:
        """Each once, after its arguments."""
        order: dict[Step, None] = {}

        def visit(value: Step) -> None:
            if value not in order:
                for arg in value.args:
                    visit(arg)
                order[value] = None

        for output in self.outputs:
            visit(output)
        return list(order)

    @functools.cached_property
    def inputs(self) -> frozenset[str]:
        return frozenset(s.name for s in self.steps if not s.args and s.name != "number")

    @property
    def calls(self) -> list[Step]:
        """The steps that do work."""
        return [value for value in self.steps if value.args]

    def given(self, values: Mapping[str, Step]) -> Expression:
        """With these in the place of the inputs that they are named for."""
        new: dict[Step, Step] = {}
        for old in self.steps:
            args = map(new.__getitem__, old.args)
            new[old] = step(old.name, *args) if old.args else values.get(old.name, old)
        return Expression(*map(new.__getitem__, self.outputs))
