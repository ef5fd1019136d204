"""Interval arithmetic on expressions, in float32 as the kernels compute them."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeAlias

import numpy as np

from mylib.registry.steps.expression import LONGEST_AXIS, Expression, Step, number, step


class Range(NamedTuple):
    """No NaN, and nothing outside these bounds."""

    low: float
    high: float


Ranges: TypeAlias = dict[Step, Range | None]
"""None where a value may be anything."""

DISTANCE = "col - row"
"""Its range may be given beside those of the inputs."""

_FALSE, _EITHER, _TRUE = Range(0, 0), Range(0, 1), Range(1, 1)
_EXACT = 1 << 24  # integers up to it are floats too


def ranges(expression: Expression, given: Mapping[str, Range]) -> Ranges:
    """For each step. An input that is not given may be anything, but for the positions."""
    distance = given.get(DISTANCE, Range(-LONGEST_AXIS, LONGEST_AXIS))
    inputs = {**dict.fromkeys(("row", "col"), Range(0, LONGEST_AXIS)), **given}
    sums = _sums(expression)
    found: Ranges = {}
    for value in expression.steps:
        args = [found[arg] for arg in value.args]
        sides = [sums[arg] for arg in value.args if arg in sums]
        if value.name == "number":
            found[value] = _hull(value.number)
        elif not args:
            found[value] = inputs.get(value.name)
        elif value in sums and (known := sums[value].within(distance)):
            found[value] = known
        elif value.name in _COMPARISONS and len(sides) == 2:
            apart = sides[0].plus(sides[1], -1).within(distance)
            found[value] = _apply(value.name, [apart, _FALSE] if apart else args)
        else:
            found[value] = _apply(value.name, args)
    return found


def simplified(expression: Expression, given: Mapping[str, Range]) -> Expression:
    """One that is equal where the inputs are in these ranges, without the choices they settle."""
    found = ranges(expression, given)
    new: dict[Step, Step] = {}
    for old in expression.steps:
        args, known = [new[arg] for arg in old.args], found[old]
        if known and known.low == known.high and old.name != "number":
            new[old] = number(known.low)
        elif old.name == "where" and (truth := _truth(found[old.args[0]])) != _EITHER:
            new[old] = args[1 if truth == _TRUE else 2]
        elif old.name == "add" and number(0) in args:
            new[old] = args[args[0] is number(0)]
        else:
            new[old] = step(old.name, *args) if args else old
    return Expression(*map(new.__getitem__, expression.outputs))


class _Sum(NamedTuple):
    """Whole multiples of `row`, `col` and 1."""

    row: float
    col: float
    one: float

    def plus(self, other: _Sum, times: float) -> _Sum:
        return _Sum(*(a + times * b for a, b in zip(self, other, strict=True)))

    def within(self, distance: Range) -> Range | None:
        """None unless it depends on `col - row` alone."""
        return (
            None if self.row != -self.col else _hull(*(self.col * d + self.one for d in distance))
        )


def _sums(expression: Expression) -> dict[Step, _Sum]:
    """The steps that are such sums, and that float32 holds exactly."""
    zero = _Sum(0, 0, 0)
    found = {step("row"): _Sum(1, 0, 0), step("col"): _Sum(0, 1, 0)}
    for value in expression.steps:
        match value.name, [found.get(arg) for arg in value.args]:
            case "number", _ if value.number.is_integer():
                result = _Sum(0, 0, value.number)
            case "add" | "sub", [_Sum() as a, _Sum() as b]:
                result = a.plus(b, 1 if value.name == "add" else -1)
            case "neg", [_Sum() as a]:
                result = zero.plus(a, -1)
            case "mul", [_Sum() as a, _Sum(0, 0, times)] | [_Sum(0, 0, times), _Sum() as a]:
                result = zero.plus(a, times)
            case _:
                continue
        if (abs(result.row) + abs(result.col)) * LONGEST_AXIS + abs(result.one) <= _EXACT:
            found[value] = result
    return found


def _apply(name: str, args: list[Range | None]) -> Range | None:
    if name == "where":
        truth = _truth(args[0])
        if truth != _EITHER:
            return args[1 if truth == _TRUE else 2]
        return args[1] and args[2] and _hull(*args[1], *args[2])
    if name in _LOGIC:
        return _at_corners(_LOGIC[name], *map(_truth, args))
    known = [arg for arg in args if arg]
    if len(known) < len(args):
        return _EITHER if name in _COMPARISONS else None
    return _RULES[name](*known) if name in _RULES else None


def _truth(a: Range | None) -> Range:
    return _FALSE if a == _FALSE else _TRUE if a and not _has_zero(a) else _EITHER


def _has_zero(a: Range) -> bool:
    return a.low <= 0 <= a.high


def _hull(*values: float) -> Range | None:
    if any(map(math.isnan, values)):
        return None
    with np.errstate(over="ignore"):
        return Range(float(np.float32(min(values))), float(np.float32(max(values))))


def _at_corners(function: Callable[..., float], *args: Range) -> Range | None:
    """For a function that is monotonic in each argument."""
    return _hull(*itertools.starmap(function, itertools.product(*args)))


def _monotonic(function: Callable[..., float]) -> Callable[..., Range | None]:
    return lambda *args: _at_corners(function, *args)


def _product(a: Range, b: Range) -> Range | None:
    is_nan = any(_has_zero(p) and any(map(math.isinf, q)) for p, q in ((a, b), (b, a)))
    return None if is_nan else _at_corners(operator.mul, a, b)


def _equal(a: Range, b: Range) -> Range:
    return _FALSE if a.high < b.low or b.high < a.low else _TRUE if len({*a, *b}) == 1 else _EITHER


def _rounded(largest: float, a: Range) -> Range | None:
    """To a half type, of which bfloat16 has the fewer digits and float16 the fewer exponents."""

    def outwards(end: float, way: float) -> float:
        if math.isinf(end) or end in (0, 1):
            return end
        end += way * (abs(end) / 128 + 1e-7)
        return way * math.inf if way * end > largest else max(-largest, min(end, largest))

    return _hull(outwards(a.low, -1), outwards(a.high, 1))


def _slow_growth(least: float) -> Callable[[Range], Range | None]:
    """A loose bound for roots and logarithms, which are finite from `least` on."""
    return lambda a: _hull(-128, 2 * a.high + 2) if a.low >= least else None


_LOGIC: dict[str, Callable[..., float]] = {
    "logical_and": min,
    "logical_or": max,
    "logical_not": lambda a: 1 - a,
}
_COMPARISONS: dict[str, Callable[..., Range | None]] = {
    **{name: _monotonic(getattr(operator, name)) for name in ("lt", "le", "gt", "ge")},
    "eq": _equal,
    "ne": lambda a, b: _apply("logical_not", [_equal(a, b)]),
}
_RULES: dict[str, Callable[..., Range | None]] = {
    **_COMPARISONS,
    **{name: _monotonic(getattr(operator, name)) for name in ("add", "sub", "neg")},
    "maximum": _monotonic(max),
    "minimum": _monotonic(min),
    **dict.fromkeys(("tanh", "sigmoid", "erf"), lambda a: Range(-1.001, 1.001)),
    "mul": _product,
    "scaled_tanh": lambda a, b, c: _product(a, c) and _product(b, Range(-1.001, 1.001)),
    "div": lambda a, b: None if _has_zero(b) else _at_corners(operator.truediv, a, b),
    "abs": lambda a: _hull(*map(abs, a), *[0] * _has_zero(a)),
    "relu": _monotonic(lambda a: max(a, 0)),
    "sqrt": _slow_growth(0),
    "log1p": _slow_growth(0),
    "log": _slow_growth(1e-30),
    "float32": lambda a: a,
    "bfloat16": lambda a: _rounded(3.38e38, a),
    "float16": lambda a: _rounded(65504, a),
}
