"""Saying how a graph differs from an op that it nearly is."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from mylib.compile_backend.form.terms import Term
from mylib.compile_backend.match.unify import Fact
from mylib.registry.declare.op import FusedOp
from mylib.registry.definition.kernel import dtype_name


@dataclass(frozen=True)
class NearMiss:
    op: FusedOp
    root: Term
    """The term that the op would have given, or a matcher's anchor."""
    culprit: Term
    reason: str
    differences: int = 1


def near_miss(op: FusedOp, root: Term, broken: list[Fact]) -> NearMiss:
    """`broken` has the causes first. Shapes that follow from those are not counted."""
    reason = _sentence(broken[0], op.spec.short_name)
    differences = max(sum(fact.name != "shape" for fact in broken), 1)
    more = f", and {differences - 1} more differ" if differences > 1 else ""
    culprit = broken[0].term if broken[0].term.node else root
    return NearMiss(op, root, culprit, reason + more, differences)


def _sentence(fact: Fact, op: str) -> str:
    step, theirs, ours = fact.pattern.op, fact.actual, fact.expected
    if fact.name in ("dim", "dims") and step != "permute" and None not in (theirs, ours):
        rank = len(fact.term.operands[0].shape)
        return f"takes the {step} over {_axes(theirs, rank)}; {op} takes {_axes(ours, rank)}"
    if fact.name == "constant":
        verb = "adds" if step == "add" else "multiplies by"
        return f"{verb} {_value(theirs)}; {op} {verb} {_value(ours)}"
    if fact.name == "dtype":
        return f"computes the {step} in {dtype_name(theirs)}; {op} in {dtype_name(ours)}"
    if fact.name == "shape":
        return f"gets the shape {list(theirs)} from the {step}; {op} gets {list(ours)}"
    return f"calls {step} with {fact.name} {_value(theirs)}; {op} uses {_value(ours)}"


def _axes(dims: Any, rank: int) -> str:
    dims = dims if isinstance(dims, tuple) else (dims,)
    if dims == (rank - 1,):
        return "the last axis"
    return f"axis {dims[0]}" if len(dims) == 1 else f"the axes {list(dims)}"


def _value(value: Any) -> str:
    return f"{value:.9g}" if isinstance(value, float) else str(value)
