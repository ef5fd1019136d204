"""Following named axes back through a graph's views and products.

`einsum` and `bmm` fold, permute and pad their operands in ways that depend on the sizes. With names
on the axes, all those read alike.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from mylib.registry.definition.matcher import Term, holds


class Run(NamedTuple):
    """A named index, or a factor of it: `size` values at a distance of `step`."""

    name: str
    size: Any
    step: Any = 1


Axis = tuple[Run, ...]


class Named(NamedTuple):
    """A term, and for each of its axes the runs that it folds, outermost first."""

    term: Term
    axes: tuple[Axis, ...]

    def views(self, casts: bool = False) -> Iterator[Named]:
        """This one, and each that it is a view of. With `casts`, also through those that widen."""
        named: Named | None = self
        while named is not None:
            yield named
            named = named._behind(casts)

    def source(self, casts: bool = False) -> Named:
        return [*self.views(casts)][-1]

    def is_in_order(self, **sizes: Any) -> bool:
        """Whether its elements run through exactly these indices, the first one slowest."""
        merged: list[Run] = []
        for run in (run for axis in self.axes for run in axis):
            last = merged[-1] if merged else None
            if last and last.name == run.name and last.step == run.size * run.step:
                merged[-1] = run._replace(size=last.size * run.size)
            else:
                merged.append(run)
        return merged == _runs(sizes)

    def in_order(self, casts: bool = False, **sizes: Any) -> Term | None:
        """The earliest of its views for which `is_in_order` holds."""
        fitting = [view.term for view in self.views(casts) if view.is_in_order(**sizes)]
        return fitting[-1] if fitting else None

    def operands(self) -> list[Named]:
        """Of an elementwise term."""
        terms = [arg for arg in self.term.args if isinstance(arg, Term)]
        return [_broadcast(term, self.axes) for term in terms]

    def factors(self, name: str) -> list[Named]:
        """Of a matmul, whose sum runs over a new index."""
        (left, right), (*batch, rows, columns) = self.term.args, self.axes
        summed = tuple(_runs({name: left.shape[-1]}))
        return [
            _broadcast(left, (*batch, rows, summed)),
            _broadcast(right, (*batch, summed, columns)),
        ]

    def summands(self, name: str) -> Named:
        """Of a sum over one axis, which is a new index."""
        (term,), (dim,) = self.term.args, self.term.attrs["dim"]
        summed = tuple(_runs({name: term.shape[dim]}))
        return Named(term, (*self.axes[:dim], summed, *self.axes[dim + 1 :]))

    def _behind(self, casts: bool) -> Named | None:
        op, source = self.term.op, self.term.args[0] if self.term.args else self.term
        if op == "reshape":
            return _regrouped(source, [run for axis in self.axes for run in axis])
        if op == "permute":
            dims = self.term.attrs["dims"]
            return Named(source, tuple(self.axes[dims.index(i)] for i in range(len(dims))))
        if op == "expand" or (op == "cast" and casts and holds(self.term.dtype, source.dtype)):
            return _broadcast(source, self.axes)
        return None


def named(term: Term, **sizes: Any) -> Named | None:
    """If its elements can run through these indices."""
    return _regrouped(term, _runs(sizes))


def _runs(sizes: dict[str, Any]) -> list[Run]:
    return [Run(name, size) for name, size in sizes.items() if size != 1]


def _broadcast(term: Term, axes: Sequence[Axis]) -> Named:
    own = zip(term.shape, axes[len(axes) - len(term.shape) :], strict=True)
    return Named(term, tuple(() if size == 1 else axis for size, axis in own))


def _regrouped(term: Term, runs: list[Run]) -> Named | None:
    if 0 in term.shape or math.prod(term.shape) != math.prod(run.size for run in runs):
        return None
    axes: list[Axis] = []
    for left in reversed(term.shape):
        axis: list[Run] = []
        while left != 1:
            run = runs.pop()
            if (outer := _quotient(run.size, left)) not in (None, 1):
                runs.append(Run(run.name, outer, run.step * left))
                run = run._replace(size=left)
            if (left := _quotient(left, run.size)) is None:
                return None
            axis.insert(0, run)
        axes.insert(0, tuple(axis))
    return Named(term, tuple(axes))


def _quotient(a: Any, b: Any) -> Any:
    """None unless it is whole at any value of a symbol."""
    if isinstance(a, int) and isinstance(b, int):
        return a // b if a % b == 0 else None
    ratio = a / b
    return (int(ratio) if ratio.is_number else ratio) if ratio.is_integer else None
