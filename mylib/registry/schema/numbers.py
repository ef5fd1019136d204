"""Numbers that change from call to call."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

_NEUTRAL = {operator.add: 0, operator.mul: 1}


def _arithmetic(function: Callable[[Any, Any], Any], swapped: bool = False) -> Any:
    def method(self: Varying, other: Any) -> Any:
        if not isinstance(other, int | float):
            return NotImplemented
        if other == _NEUTRAL.get(function):
            return self
        args = (other, self) if swapped else (self, other)
        return Varying(function(*map(float, args)), function, args)

    return method


class Varying(float):
    """A dynamic size or Python float, at its value in the first call.

    Arithmetic keeps a record, from which the graph computes each call's own value. It equals no
    other number, so that no rule takes a factor for 1 because it happens to be 1 now.
    """

    source: Any
    """The node that holds the number, or the function of `args` that gives it."""
    args: tuple[Any, ...]

    def __new__(cls, value: float, source: Any, args: tuple[Any, ...] = ()) -> Varying:
        self = super().__new__(cls, value)
        self.source, self.args = source, args
        return self

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Varying) and (self.source, self.args) == (other.source, other.args)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash((self.source, self.args))

    def __bool__(self) -> bool:
        return True

    def __neg__(self) -> float:
        return self * -1

    __add__, __radd__ = _arithmetic(operator.add), _arithmetic(operator.add)
    __mul__, __rmul__ = _arithmetic(operator.mul), _arithmetic(operator.mul)
    __sub__, __rsub__ = _arithmetic(operator.sub), _arithmetic(operator.sub, True)
    __truediv__, __rtruediv__ = _arithmetic(operator.truediv), _arithmetic(operator.truediv, True)
    __pow__ = _arithmetic(operator.pow)


def present(value: Any) -> Any:
    """A varying number as a plain one, and anything else as it is."""
    return float(value) if isinstance(value, Varying) else value
