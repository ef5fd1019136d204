"""Arithmetic on shapes, whose sizes are ints or SymPy expressions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import sympy
from torch import Tensor, fx

from mylib.compile_backend import guards
from mylib.compile_backend.torch_private import expression

Shape: TypeAlias = tuple[Any, ...]


def shape_of(value: Tensor) -> Shape:
    return tuple(map(expression, value.shape))


def plain(arg: Any) -> Any:
    """An argument that may be a node with a size."""
    return expression(arg.meta.get("val", arg)) if isinstance(arg, fx.Node) else arg


def broadcast(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes))
    columns = zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True)
    return tuple(next((size for size in column if size != 1), 1) for column in columns)


def same_but_for_units(first: Shape, second: Shape) -> bool:
    return [size for size in first if size != 1] == [size for size in second if size != 1]


def moves_only_units(shape: Shape, dims: Sequence[int]) -> bool:
    moved = [dim for dim in dims if shape[dim] != 1]
    return moved == sorted(moved)


def permute_last(shape: Shape, dims: Sequence[int], result: Shape) -> tuple[Shape, list[int]]:
    """For a permute that is followed by adding or dropping unit axes: the same the other way round.

    Gives the shape in between, and a permute that leaves the unit axes where they are.
    """
    moved = [dim for dim in dims if shape[dim] != 1]
    places = [place for place, size in enumerate(result) if size != 1]
    between, order = list(result), list(range(len(result)))
    for place, dim in zip(places, moved, strict=True):
        order[place] = places[sorted(moved).index(dim)]
        between[order[place]] = result[place]
    return tuple(between), order


def batch_rank(batch: Shape, shape: Shape) -> int | None:
    """How many leading axes of `shape` are `batch` unfolded, if the others are rows and columns."""
    ranks = reversed(range(len(shape) - 1))
    return next((rank for rank in ranks if math.prod(shape[:rank]) == math.prod(batch)), None)


def axes(dims: Any, rank: int, ordered: bool = True) -> Any:
    if isinstance(dims, int):
        return dims % rank
    if not isinstance(dims, tuple | list | range) or not all(isinstance(d, int) for d in dims):
        return dims
    positive = [dim % rank for dim in dims]
    return tuple(sorted(positive) if ordered else positive)


def clamped(start: Any, size: Any) -> Any:
    """Where a slice begins, counted from the front of its axis."""
    start = start.meta["val"] if isinstance(start, fx.Node) else start or 0
    known = guards.is_known
    if known(start < 0):
        start = start + size
        if known(start >= 0):
            return expression(start)
        return 0 if known(start <= 0) else sympy.Max(0, expression(start))
    if not known(start >= 0):
        return sympy.Dummy()  # it equals nothing
    if known(start <= size):
        return expression(start)
    return expression(size) if known(start >= size) else sympy.Min(*map(expression, (start, size)))
