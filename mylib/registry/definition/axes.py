"""Following named axes back through a graph's views and products.

`einsum` and `bmm` fold, permute and pad their operands in ways that depend on the sizes. With names
on the axes, all those read alike.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from mylib.registry.definition.matcher import Term, holds


class Run(NamedTuple):
    """A named index, or a factor of it: `size` values at a distance of `step`."""

    name: str
    size: Any
    step: Any = 1


Axis = tuple[Run, ...]
Group = Mapping[str, Any]
"""The indices that one axis folds, outermost first, with their sizes."""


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
        for run in self.runs:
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
        return [broadcast(term, self.axes) for term in terms]

    def factors(self, name: str) -> list[Named]:
        """Of a matmul, whose sum runs over a new index."""
        (left, right), (*batch, rows, columns) = self.term.args, self.axes
        summed = tuple(_runs({name: left.shape[-1]}))
        return [
            broadcast(left, (*batch, rows, summed)),
            broadcast(right, (*batch, summed, columns)),
        ]

    def summands(self, name: str) -> Named:
        """Of a sum over one axis, which is a new index."""
        (term,), (dim,) = self.term.args, self.term.attrs["dim"]
        summed = tuple(_runs({name: term.shape[dim]}))
        return Named(term, (*self.axes[:dim], summed, *self.axes[dim + 1 :]))

    @property
    def runs(self) -> list[Run]:
        return [run for axis in self.axes for run in axis]

    def has(self, name: str) -> bool:
        return any(run.name == name for run in self.runs)

    def ahead(self, user: Term) -> Named | None:
        """A user that is a reshape or a permute."""
        if user.op == "permute":
            return Named(user, tuple(self.axes[dim] for dim in user.attrs["dims"]))
        return _regrouped(user, self.runs) if user.op == "reshape" else None

    def arranged(self, *groups: Group) -> Term | None:
        """A view with an axis for each group. One along which it does not vary has size 1."""
        own = self.runs
        axes = [_covering(own, group) for group in groups]
        wanted = [run for axis in axes for run in axis or ()]
        if None in axes or not set(own) <= set(wanted):
            return None
        shape = [math.prod(run.size for run in axis or ()) for axis in axes]
        if own == wanted:
            return self.term.reshape(shape)
        if own == [run for axis in (*axes[:-2], *axes[:-3:-1]) for run in axis or ()]:
            return self.term.reshape([*shape[:-2], *shape[:-3:-1]]).mT
        term = self.term.reshape([run.size for run in own])
        term = term.permute([own.index(run) for run in wanted if run in own])
        term = term.reshape([run.size if run in own else 1 for run in wanted])
        return term.expand([run.size for run in wanted]).reshape(shape)

    def broadcasting_to(self, *groups: Group) -> Term | None:
        """As `arranged`, but the term itself where only leading axes of size 1 would be added."""
        term, own = self.arranged(*groups), self.term.shape
        is_same = term and term.shape == (1,) * (len(groups) - len(own)) + own
        return self.term if term and is_same and term is self.term.reshape(term.shape) else term

    def _behind(self, casts: bool) -> Named | None:
        op, source = self.term.op, self.term.args[0] if self.term.args else self.term
        if op == "reshape":
            return _regrouped(source, self.runs)
        if op == "permute":
            dims = self.term.attrs["dims"]
            return Named(source, tuple(self.axes[dims.index(i)] for i in range(len(dims))))
        if op == "expand" or (op == "cast" and casts and holds(self.term.dtype, source.dtype)):
            return broadcast(source, self.axes)
        return None


def named(term: Term, **sizes: Any) -> Named | None:
    """If its elements can run through these indices."""
    return _regrouped(term, _runs(sizes))


def by_axis(shape: Sequence[Any]) -> list[Group]:
    """Each axis is named by its position."""
    return [{str(axis): size} for axis, size in enumerate(shape)]


def operand_of(operand: Term, shape: Sequence[Any], groups: Sequence[Group]) -> Named | None:
    """What is broadcast to `shape`, whose elements run through the groups' indices."""
    runs = [run for group in groups for run in _runs(group)]
    axes = _axes_for(shape, runs)
    return None if axes is None or len(operand.shape) > len(shape) else broadcast(operand, axes)


def _covering(runs: list[Run], group: Group) -> list[Run] | None:
    """Those of a group in its order, with new ones where they leave a gap."""
    if not any(run.name in group for run in runs):
        return []
    covered: list[Run] = []
    for name, size in reversed([*group.items()]):
        left, step = [run for run in runs if run.name == name], 1
        while step != size:
            ends = [*(run.step for run in left), size]
            gaps = [
                gap
                for end in ends
                if all(_quotient(x, end) for x in ends)
                if (gap := _quotient(end, step))
            ]
            if not gaps:
                return None
            run = next((x for x in left if x.step == step), Run(name, gaps[0], step))
            left, step = [x for x in left if x != run], step * run.size
            covered.insert(0, run)
    return covered


def _runs(sizes: Group) -> list[Run]:
    return [Run(name, size) for name, size in sizes.items() if size != 1]


def broadcast(term: Term, axes: Sequence[Axis]) -> Named:
    own = zip(term.shape, axes[len(axes) - len(term.shape) :], strict=True)
    return Named(term, tuple(() if size == 1 else axis for size, axis in own))


def _regrouped(term: Term, runs: list[Run]) -> Named | None:
    axes = _axes_for(term.shape, runs)
    return None if axes is None else Named(term, axes)


def _axes_for(shape: Sequence[Any], runs: list[Run]) -> tuple[Axis, ...] | None:
    if 0 in shape or math.prod(shape) != math.prod(run.size for run in runs):
        return None
    axes: list[Axis] = []
    for left in reversed(shape):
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
    return tuple(axes)


def _quotient(a: Any, b: Any) -> Any:
    """None unless it is whole at any value of a symbol."""
    if isinstance(a, int) and isinstance(b, int):
        return a // b if a % b == 0 else None
    ratio = a / b
    return (int(ratio) if ratio.is_number else ratio) if ratio.is_integer else None
