"""Patterns: plain PyTorch functions, traced and put in normal form."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from mylib.compile_backend import guards, torch_private
from mylib.compile_backend.cut.cuts import as_steps, cuts
from mylib.compile_backend.form.normalize import NormalForm
from mylib.compile_backend.form.terms import Term
from mylib.compile_backend.match.operands import empty_like
from mylib.compile_backend.match.unify import Alignment, Unifier
from mylib.registry.definition.matcher import Cut, holds
from mylib.registry.schema.numbers import present
from mylib.registry.schema.signature import Arguments, as_tuple


@dataclass(frozen=True)
class Pattern:
    inputs: dict[str, Term]
    outputs: tuple[Term, ...]
    ops: frozenset[str]
    """The ops that any graph with this pattern must have."""
    size: int


_DISPENSABLE = {"input", "add", "mul", "cast", "reshape", "permute", "expand"}


def normal_form(graph: fx.Graph) -> NormalForm:
    return NormalForm(graph, _Queries)


def trace(function: Callable[[Arguments], Any], arguments: Arguments) -> Pattern:
    """`arguments` holds fake tensors, each a distinct object."""
    names = [name for name, value in arguments.items() if isinstance(value, Tensor)]

    def run(*tensors: Tensor) -> tuple[Tensor, ...]:
        return as_tuple(function(arguments | dict(zip(names, tensors, strict=True))))

    graph = torch_private.trace_to_aten(run, [arguments[name] for name in names]).graph
    form = normal_form(graph)
    placeholders = graph.find_nodes(op="placeholder")
    results: Any = graph.output_node().args[0]
    outputs = tuple(form.term_of[node] for node in results)
    terms = upstream(*outputs)
    return Pattern(
        inputs={name: form.term_of[node] for name, node in zip(names, placeholders, strict=True)},
        outputs=outputs,
        ops=frozenset(term.op for term in terms) - _DISPENSABLE,
        size=len(terms),
    )


def trace_on(
    function: Callable[[Arguments], Any], arguments: Arguments, form: NormalForm
) -> Pattern | None:
    """On tensors like the terms among `arguments`.

    None if the function does not take those, or would go another way at another size.
    """
    try:
        with torch_private.fake_mode_of(form.term_of), guards.no_guards() as undecided:
            pattern = trace(
                function,
                {
                    name: empty_like(x, form) if isinstance(x, Term) else present(x)
                    for name, x in arguments.items()
                },
            )
    except Exception:
        return None
    return None if any(map(guards.may_flip, undecided)) else pattern


def trace_key(argument: Any) -> Any:
    return (argument.shape, argument.dtype) if isinstance(argument, Term) else present(argument)


def upstream(*roots: Term) -> list[Term]:
    found = list(dict.fromkeys(roots))
    for term in found:
        found += [operand for operand in dict.fromkeys(term.operands) if operand not in found]
    return found


@functools.lru_cache(maxsize=256)
def _elementwise(function: Callable[[Tensor], Tensor]) -> Pattern:
    with torch_private.fresh_fake_mode():
        return trace(lambda arguments: function(arguments["x"]), {"x": torch.empty(8)})


class _Queries:
    """`Term.then`, `Term.equals`, `Term.cuts` and `Term.as_steps`."""

    def __init__(self, form: NormalForm) -> None:
        self._form = form
        self._traces: dict[Any, Pattern | None] = {}
        self._followed: dict[tuple[Term, Any], Term | None] = {}
        self._cuts: dict[tuple[Term, ...], list[Cut]] = {}

    def follow(self, start: Term, function: Callable[[Tensor], Tensor]) -> Term | None:
        if (start, function) not in self._followed:  # the steps of many matmuls may pass one sum
            self._followed[start, function] = self._follow(start, function)
        return self._followed[start, function]

    def _follow(self, start: Term, function: Callable[[Tensor], Tensor]) -> Term | None:
        pattern = _elementwise(function)
        unifier = _through_casts_from(start)
        begun = Alignment({pattern.inputs["x"]: start})
        nearby = _elementwise_after(start, 2 * pattern.size)
        if not pattern.ops <= {term.op for term in nearby}:
            return None
        for term in nearby:
            if term.dtype == start.dtype and term.node is not None:
                for alignment in unifier.unify(pattern.outputs[0], term, begun):
                    if all(fact.name in ("shape", "dtype") for fact in alignment.broken()):
                        return term
        return None

    def cuts(self, anchors: list[Term]) -> list[Cut]:
        key = tuple(anchor.source or anchor for anchor in anchors)
        if key not in self._cuts:  # several ops ask, and at each shape that a product has
            self._cuts[key] = cuts(self._form, key)
        return list(self._cuts[key])

    def as_steps(self, term: Term, shape: tuple[Any, ...]) -> Cut | None:
        return as_steps(self._form, term, shape)

    def equals(self, term: Term, function: Any, args: tuple[Any, ...]) -> bool:
        arguments = {str(index): arg for index, arg in enumerate(args)}
        key = function, *map(trace_key, args)
        if key not in self._traces:
            self._traces[key] = trace_on(
                lambda given: function(*given.values()), arguments, self._form
            )
        if (pattern := self._traces[key]) is None:
            return False
        begun = Alignment({own: arguments[name] for name, own in pattern.inputs.items()})
        unifier = _through_casts_from(next(x for x in args if isinstance(x, Term)))
        return any(
            all(fact.name == "dtype" for fact in alignment.broken())
            for alignment in unifier.unify(pattern.outputs[0], term, begun)
        )


def _through_casts_from(start: Term) -> Unifier:
    return Unifier(lambda t: t.op == "cast" and t is not start and holds(t.dtype, start.dtype))


def _elementwise_after(start: Term, most: int) -> list[Term]:
    """The terms that are computed from `start` alone, nearest first."""
    found = [start]
    for term in found:
        if len(found) > 4 * most:
            break
        found += [
            user
            for user in term.users
            if user.shape == start.shape and user not in found and set(user.operands) <= set(found)
        ]
    return found[1:]
