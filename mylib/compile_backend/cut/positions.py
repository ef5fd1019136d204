"""Terms that are computed from `arange` alone, as steps of `row` and `col`."""

from __future__ import annotations

import math
from typing import Any, NamedTuple, TypeAlias

import torch

from mylib.compile_backend.cut.reading import constant, read
from mylib.compile_backend.form.normalize import NormalForm
from mylib.compile_backend.form.terms import Shape, Term
from mylib.registry.steps.expression import LONGEST_AXIS, Step, number, step

_INTEGERS = (torch.int32, torch.int64)
_EXACT = 1 << 24  # integers below it are floats too
_DEEPEST = 16
# What integers may go through, with a bound on the result's size from those of the arguments.
_BOUNDS: dict[str, Any] = {
    **dict.fromkeys(("add", "sub"), sum),
    "mul": math.prod,
    **dict.fromkeys(("abs", "relu", "where", "cast", "maximum", "minimum"), max),
}


class _Value(NamedTuple):
    step: Step
    bound: float


_Axes: TypeAlias = list[_Value | None]
"""For each axis of a term, the index along it. None for one that steps cannot count along."""

_ZERO = _Value(number(0), 0)


def as_step(term: Term, shape: Shape, form: NormalForm) -> Step | None:
    """Where the term is broadcast to `shape`."""
    names = zip(("col", "row"), reversed(shape), strict=False)
    counted = [_Value(step(name), n if isinstance(n, int) else LONGEST_AXIS) for name, n in names]
    axes: _Axes = [*[None] * (len(shape) - 2), *reversed(counted)]
    found = _value(term, axes, form, _DEEPEST)
    return found and found.step


def _value(term: Term | float, outer: _Axes, form: NormalForm, depth: int) -> _Value | None:
    if not isinstance(term, Term):
        return _Value(number(term), abs(term))
    if depth == 0 or term.dtype not in (*_INTEGERS, torch.bool, torch.float32):
        return None
    if len(term.shape) > len(outer):
        return None
    own = outer[len(outer) - len(term.shape) :]
    axes = [_ZERO if size == 1 else index for size, index in zip(term.shape, own, strict=True)]
    if (filling := constant(term, form)) is not None:
        found = _filled(filling, term.dtype)
    elif term.op == "prims::iota":
        found = _stepped(axes[0], term.attrs["start"], term.attrs["step"])
    elif (inner := _through_view(term, axes)) is not None:
        found = _value(term.args[0], inner, form, depth - 1)
    else:
        found = _computed(term, axes, form, depth - 1)
    return None if found and term.dtype in _INTEGERS and not found.bound < _EXACT else found


def _filled(value: float, dtype: torch.dtype) -> _Value | None:
    if dtype == torch.float32:
        return _Value(number(value), math.inf)
    whole = value != 0 if dtype == torch.bool else int(value)
    return _Value(number(whole), abs(whole))


def _computed(term: Term, axes: _Axes, form: NormalForm, depth: int) -> _Value | None:
    if (reading := read(term)) is None:
        return None
    args = []
    for arg in reading.args:
        if (found := _value(arg, axes, form, depth)) is None:
            return None
        args.append(found)
    if reading.name != "cast":
        result = step(reading.name, *(arg.step for arg in args))
    else:
        result = step("ne", args[0].step, number(0)) if term.dtype == torch.bool else args[0].step
    if term.dtype not in _INTEGERS:
        return _Value(result, 1 if term.dtype == torch.bool else math.inf)
    bound = _BOUNDS.get(reading.name)
    return bound and _Value(result, bound([arg.bound for arg in args]))


def _through_view(view: Term, axes: _Axes) -> _Axes | None:
    """The indices into what is viewed."""
    if view.op == "expand":
        return axes
    if view.op == "permute":
        return [axes[view.attrs["dims"].index(dim)] for dim in range(len(axes))]
    if view.op == "slice":
        dim = view.attrs["dim"]
        index = _stepped(axes[dim], view.attrs["start"], view.attrs["step"])
        return [*axes[:dim], index, *axes[dim + 1 :]]
    if view.op == "reshape":
        inner = view.args[0].shape
        if [n for n in inner if n != 1] == [n for n in view.shape if n != 1]:
            kept = (index for index, n in zip(axes, view.shape, strict=True) if n != 1)
            return [_ZERO if n == 1 else next(kept) for n in inner]
    return None


def _stepped(index: _Value | None, start: Any, stride: Any) -> _Value | None:
    if index is None or not (isinstance(start, int) and isinstance(stride, int)):
        return None
    result = index.step if stride == 1 else step("mul", index.step, number(stride))
    result = result if start == 0 else step("add", result, number(start))
    return _Value(result, index.bound * abs(stride) + abs(start))
