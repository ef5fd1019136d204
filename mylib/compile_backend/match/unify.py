"""Lining a pattern's terms up with a graph's.

The unifier demands only the same structure. It records every constant, axis, shape and dtype that
it meets as a `Fact`, and the caller decides which facts must hold, or solves them for a parameter.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from mylib.compile_backend.form.terms import Term
from mylib.registry.definition.matcher import holds

_IDENTITY = {"add": 0, "mul": 1}


@dataclass(frozen=True)
class Fact:
    pattern: Term
    term: Term
    name: str
    expected: Any
    actual: Any

    def holds(self) -> bool:
        if not _are_numbers(self.expected, self.actual) or not self.term.dtype.is_floating_point:
            return bool(self.expected == self.actual)
        if isinstance(self.expected, int) and self.name != "constant":
            return bool(self.expected == self.actual)
        # People write constants to 7 or 8 digits: as many as float32 can tell apart.
        precision = 1e-15 if self.term.dtype == torch.float64 else 1.2e-7
        return math.isclose(self.expected, self.actual, rel_tol=precision)


@dataclass(frozen=True)
class Alignment:
    terms: dict[Term, Term] = field(default_factory=dict)
    """For each term of the pattern, the graph's."""
    facts: tuple[Fact, ...] = ()

    def broken(self) -> list[Fact]:
        """Causes first: a wrong shape follows from a wrong axis."""
        facts = [fact for fact in self.facts if not fact.holds()]
        return sorted(facts, key=lambda fact: fact.name == "shape")

    def bound(self, pattern: Term, term: Term, *facts: Fact) -> Alignment:
        return Alignment({**self.terms, pattern: term}, self.facts + facts)


@dataclass(frozen=True)
class Unifier:
    transparent: Callable[[Term], bool] = lambda term: False
    """Unary terms to look through, on both sides."""
    outputs: Sequence[Term] = ()
    """The graph must hold these terms of the pattern as values, not dissolved into a larger sum."""
    precision: torch.dtype | None = None
    """The graph may compute in as little as this where the pattern computes in more."""

    @classmethod
    def exact(cls, operands: Collection[Term], outputs: Sequence[Term]) -> Unifier:
        """Looks only through casts that keep the precision of the first operand and the outputs."""
        dtypes = [term.dtype for term in (next(iter(operands)), *outputs)]
        least = max(dtypes, key=lambda dtype: dtype.itemsize)
        if not all(holds(least, dtype) for dtype in dtypes):
            return cls(outputs=outputs)

        def keeps_precision(term: Term) -> bool:
            is_cast = term.op == "cast" and term.args[0].dtype.is_floating_point
            return is_cast and holds(term.dtype, least) and term not in operands

        return cls(keeps_precision, outputs, least)

    def strip(self, term: Term) -> Term:
        while self.transparent(term):
            term = term.args[0]
        return term

    def unify(self, pattern: Term, term: Term, so_far: Alignment) -> Iterator[Alignment]:
        if self.precision and pattern in self.outputs and pattern.dtype != term.dtype:
            return
        pattern = self.strip(pattern)
        known = so_far.terms.get(pattern)
        if known is not None and self.strip(known) is self.strip(term):
            yield so_far
        elif pattern.op == "input":
            if known is None:
                yield so_far.bound(pattern, term)
        elif _reshapes_an_operand(pattern, self.strip(term), so_far):
            yield so_far.bound(pattern, term)
        elif _transposes_an_input(pattern, self.strip) and len(term.shape) >= 2:
            yield from self.unify(pattern.args[0], term.mT, so_far)
        elif pattern.op in _IDENTITY:
            yield from self._commutative(pattern, self.strip(term), so_far)
        else:
            yield from self._in_order(pattern, self.strip(term), so_far)

    def _in_order(self, pattern: Term, term: Term, so_far: Alignment) -> Iterator[Alignment]:
        if term.twin is not None and term.twin.op == pattern.op:
            term = term.twin
        kinds = [[isinstance(arg, Term) for arg in side.args] for side in (pattern, term)]
        if pattern.op != term.op or kinds[0] != kinds[1]:
            return
        facts = [
            Fact(pattern, term, name, pattern.attrs.get(name), term.attrs.get(name))
            for name in pattern.attrs | term.attrs
        ]
        facts += [
            Fact(pattern, term, f"value {index}", float(expected), actual)
            for index, (expected, actual) in enumerate(zip(pattern.args, term.args, strict=True))
            if not isinstance(expected, Term)
        ]
        states = [so_far.bound(pattern, term, *facts, *self._type_facts(pattern, term))]
        for wanted, operand in zip(pattern.operands, term.operands, strict=True):
            states = [after for state in states for after in self.unify(wanted, operand, state)]
        yield from states

    def _commutative(self, pattern: Term, term: Term, so_far: Alignment) -> Iterator[Alignment]:
        op = pattern.op
        expected, wanted = self._flatten(op, pattern.args)
        wanted.sort(key=lambda operand: self.strip(operand).op == "input")  # fail early
        for actual, operands in self._cuts(op, [term], len(wanted)):
            constant = Fact(pattern, term, "constant", expected, actual)
            state = so_far.bound(pattern, term, constant, *self._type_facts(pattern, term))
            yield from self._any_order(wanted, operands, state)

    def _type_facts(self, pattern: Term, term: Term) -> tuple[Fact, ...]:
        shape = Fact(pattern, term, "shape", pattern.shape, term.shape)
        least, dtype = self.precision, term.dtype
        if least and holds(pattern.dtype, dtype) and holds(dtype, least):
            return (shape,)
        return Fact(pattern, term, "dtype", pattern.dtype, dtype), shape

    def _any_order(
        self, wanted: list[Term], operands: list[Term], so_far: Alignment
    ) -> Iterator[Alignment]:
        if not wanted:
            yield so_far
        for index, operand in enumerate(operands):
            if operand not in operands[:index]:
                rest = operands[:index] + operands[index + 1 :]
                for state in self.unify(wanted[0], operand, so_far):
                    yield from self._any_order(wanted[1:], rest, state)

    def _flatten(self, op: str, args: Sequence[Any]) -> tuple[Any, list[Term]]:
        """A pattern's sum or product as one constant and a list of operands."""
        constant, operands = _IDENTITY[op], []
        for arg in args:
            if not isinstance(arg, Term):
                constant = _combine(op, constant, arg)
            elif (inner := self.strip(arg)).op == op and inner not in map(self.strip, self.outputs):
                inner_constant, inner_operands = self._flatten(op, inner.args)
                constant = _combine(op, constant, inner_constant)
                operands += inner_operands
            else:
                operands.append(arg)
        return constant, operands

    def _cuts(self, op: str, args: Sequence[Any], count: int) -> Iterator[tuple[Any, list[Term]]]:
        """Each way to read a graph's sum or product as one constant and exactly `count` operands.

        It is not simply flattened, because an operand of the op may be a sum or product itself.
        """
        if sum(isinstance(arg, Term) for arg in args) > count:
            return
        if not args:
            if count == 0:
                yield _IDENTITY[op], []
            return
        first, *rest = args
        if not isinstance(first, Term):
            for constant, operands in self._cuts(op, rest, count):
                yield _combine(op, constant, first), operands
            return
        if (inner := self.strip(first)).op == op:
            yield from self._cuts(op, [*inner.args, *rest], count)
        for constant, operands in self._cuts(op, rest, count - 1):
            yield constant, [first, *operands]


def _combine(op: str, left: Any, right: Any) -> Any:
    return left + right if op == "add" else left * right


def _transposes_an_input(pattern: Term, strip: Callable[[Term], Term]) -> bool:
    """Any matrix is the transpose of another, so `x @ w` fits an op that computes `x @ w.T`."""
    if pattern.op != "permute" or strip(pattern.args[0]).op != "input":
        return False
    return pattern.args[0].mT is pattern


def _reshapes_an_operand(pattern: Term, term: Term, so_far: Alignment) -> bool:
    """Where the operand is a reshape itself, the graph's form has one in place of two."""
    if pattern.op != "reshape" or pattern.args[0].op != "input" or pattern.shape != term.shape:
        return False
    operand = so_far.terms.get(pattern.args[0])
    if operand is None or operand.op != "reshape" or operand.shape != pattern.args[0].shape:
        return False
    return operand.reshape(term.shape) is term


def _are_numbers(*values: Any) -> bool:
    return all(isinstance(value, int | float) for value in values)
