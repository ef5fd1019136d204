"""Reading one term as a primitive of its arguments."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from mylib.compile_backend.form.normalize import NormalForm
from mylib.compile_backend.form.terms import Term
from mylib.registry.schema.numbers import Varying
from mylib.registry.steps import primitives
from mylib.registry.steps.syntax import is_number

_ARITHMETIC = ("add", "mul", "reciprocal", "rsqrt", "sigmoid")
"""Without a node, these are a part of one op of eager's, such as `add` with `alpha`."""


class Reading(NamedTuple):
    name: str
    """A primitive's, or "cast"."""
    args: tuple[Term | float, ...]

    @property
    def terms(self) -> list[Term]:
        return [arg for arg in self.args if isinstance(arg, Term)]


def read(term: Term) -> Reading | None:
    """None also where the primitive would not give the bits that a later comparison needs."""
    reading = _reading(term.twin if term.twin and term.twin.op == "div" else term)
    if reading is None or not term.before_tie:
        return reading
    is_one_step = not any(x.node is None and x.op in _ARITHMETIC for x in reading.terms)
    return reading if is_one_step and reading.name in (*primitives.EXACT, "cast") else None


def _reading(term: Term) -> Reading | None:
    args = _arguments(term)
    if args is None:
        return None
    if term.op == "cast":
        return Reading("cast", args)
    if term.op.startswith("bitwise") and term.dtype != torch.bool:
        return None
    # The normal form took these two apart.
    for other, inner in (args, args[::-1]) if len(args) == 2 else ():
        if isinstance(inner, Term) and inner.node is None:
            if (term.op, inner.op) == ("mul", "reciprocal"):
                return Reading("div", (other, inner.args[0]))
            if (term.op, inner.op) == ("add", "mul") and inner.args[1] == -1:
                return Reading("sub", (other, inner.args[0]))
    fitting = (p for p in primitives.table() if term.op in p.terms and p.arity == len(args))
    return next((Reading(primitive.name, args) for primitive in fitting), None)


def constant(term: Term, form: NormalForm) -> float | None:
    """The one value that fills the term in every call."""
    value = form.constant(term.node) if term.node else None
    if value is None and term.op in ("full", "scalar_tensor"):
        value = term.attrs.get("fill_value", term.attrs.get("s"))
    return float(value) if _is_number(value) and not isinstance(value, Varying) else None  # type: ignore[arg-type]


def _arguments(term: Term) -> tuple[Any, ...] | None:
    """In ATen's order. None if one is a list or a choice."""
    tensors = iter(term.args)
    given = [next(tensors) if x is Tensor else x for x in term.attrs.values()] or term.args
    return tuple(given) if all(isinstance(x, Term) or _is_number(x) for x in given) else None


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and is_number(value)
