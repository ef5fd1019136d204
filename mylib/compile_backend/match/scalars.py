"""Solving an op's `float` and `int` parameters from the constants in a graph.

The reference is traced at probe values, and again with one parameter nudged. That shows which
constants each parameter reaches, and how. A solution is a guess until a last trace confirms it.
"""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeAlias

from mylib.registry.schema.numbers import Varying

Values: TypeAlias = dict[str, float]


@dataclass(frozen=True)
class Constant:
    """One number in the pattern."""

    probed: float
    nudged: Values
    """Its value after each nudge that changed it."""
    actual: float


def probe(index: int) -> float:
    """A value that no rule of the normal form treats specially, and no two parameters share."""
    return 0.3183 + 0.1414 * index


def nudge(value: float) -> float:
    return value + 1 if isinstance(value, int) else value * 1.25


def solve(
    probes: Values, constants: list[Constant], known: Values | None = None
) -> Iterator[Values]:
    known = known or {}
    for constant in constants:
        unknown = constant.nudged.keys() - known.keys()
        if len(unknown) == 1:
            (name,) = unknown
            for value in dict.fromkeys(_guesses(name, constant, probes, known)):
                yield from solve(probes, constants, {**known, name: value})
            return
    yield known


def _guesses(name: str, constant: Constant, probes: Values, known: Values) -> Iterator[float]:
    varies = isinstance(constant.actual, Varying)
    if varies and isinstance(probes[name], int):
        return  # only floats are passed at run time
    if constant.probed == probes[name]:
        yield constant.actual if varies else type(probes[name])(constant.actual)
    for law in (_power_law, _linear_law):
        with contextlib.suppress(ArithmeticError, TypeError, ValueError):
            value = law(name, constant, probes, known)
            if not isinstance(value, Varying):
                yield round(value) if isinstance(probes[name], int) else float(f"{value:.13g}")
            if not isinstance(probes[name], int):
                yield value


def _power_law(name: str, constant: Constant, probes: Values, known: Values) -> float:
    """For a constant such as `scale / cap`."""
    powers = {
        key: round(math.log(value / constant.probed, nudge(probes[key]) / probes[key]), 6)
        for key, value in constant.nudged.items()
    }
    others = math.prod((known[k] / probes[k]) ** powers[k] for k in powers if k != name)
    value = probes[name] * (constant.actual / constant.probed / others) ** (1 / powers[name])
    if isinstance(value, complex):
        raise ValueError("no real number has that power")
    return value


def _linear_law(name: str, constant: Constant, probes: Values, known: Values) -> float:
    """For a constant such as `1 - decay`."""
    slopes = {
        key: (value - constant.probed) / (nudge(probes[key]) - probes[key])
        for key, value in constant.nudged.items()
    }
    others = sum((known[k] - probes[k]) * slopes[k] for k in slopes if k != name)
    return probes[name] + (constant.actual - constant.probed - others) / slopes[name]
