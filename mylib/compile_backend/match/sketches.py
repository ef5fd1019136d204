"""Sketches: an op's patterns as traced on its examples, one for each variant.

A sketch finds an op's operands by structure alone. It says nothing of shapes, dtypes or constants.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import torch

from mylib.compile_backend import torch_private
from mylib.compile_backend.form.normalize import NormalForm
from mylib.compile_backend.match import scalars, sinking
from mylib.compile_backend.match.patterns import Pattern, trace, upstream
from mylib.registry.declare import traces
from mylib.registry.declare.op import FusedOp
from mylib.registry.definition import examples, nested
from mylib.registry.definition.op import Definition
from mylib.registry.fingerprint import fingerprint
from mylib.registry.lists import gathered, map_tensors, on_entries, parameter_of, spread
from mylib.registry.schema.kinds import Matching
from mylib.registry.schema.signature import Arguments, invoke

_USUAL_LENGTHS = (2, 3, 4)  # a longer sum can be lined up in too many ways
_LONGEST_LIST = 64
_MOST_NESTED_SPELLINGS = 16


@dataclass(frozen=True, eq=False)
class Sketch:
    op: FusedOp
    spelling: Callable[[Arguments], Any]
    """A function of the entries."""
    is_reference: bool
    arguments: Arguments
    """By entry: fake tensors, this variant's choices, and probe values for the numbers."""
    pattern: Pattern

    def numbers(self, arguments: Arguments, matching: Matching) -> dict[str, Any]:
        """The entries that are found in this way, and that the variant leaves open."""
        names = {
            p.name
            for p in self.op.spec.parameters
            if p.traits.matching == matching and not p.choices
        }
        return {
            key: value
            for key, value in arguments.items()
            if parameter_of(key) in names and isinstance(value, int | float)
        }

    @cached_property
    def nudged(self) -> dict[str, Pattern | None]:
        """For each int, the pattern with that one changed, if the example allows that."""
        probes = self.numbers(self.arguments, "solved")
        found: dict[str, Pattern | None] = {}
        for key, value in probes.items():
            if isinstance(value, int):
                with torch_private.fresh_fake_mode():
                    given = map_tensors(_empty_like, self.arguments | {key: scalars.nudge(value)})
                    try:
                        found[key] = trace(self.spelling, given)
                    except Exception:
                        found[key] = None
        return found


@dataclass
class _Known:
    version: str
    by_length: dict[int | None, list[Sketch]] = field(default_factory=dict)
    """Under None, with the lists as long as the examples have them."""
    called: dict[Definition, int] = field(default_factory=dict)
    """The ops that the spellings call, and how many spellings each of those had."""

    def is_stale(self) -> bool:
        return any(
            op.registration.overload is None or len(op.spellings) != count
            for op, count in self.called.items()
        )


_known: dict[FusedOp, _Known] = {}


def sketches(op: FusedOp, form: NormalForm) -> list[Sketch]:
    # A matcher replaces the reference.
    spellings = op.spellings[1:] if op.matchers else op.spellings
    if not spellings:
        return []
    version = fingerprint(*spellings, traces.digest_of(op))  # what they read may have changed
    if op not in _known or _known[op].version != version or _known[op].is_stale():
        _known[op] = _Known(version)
    known = _known[op]

    def with_length(length: int | None) -> list[Sketch]:
        if length not in known.by_length:
            known.by_length[length] = _trace_all(op, spellings, length, known.called)
        return known.by_length[length]

    shown = with_length(None)
    return shown + [sketch for length in _lengths(shown, form) for sketch in with_length(length)]


def _lengths(shown: list[Sketch], form: NormalForm) -> list[int]:
    """The other lengths at which to look for an op that takes a list of tensors."""
    lengths: set[int] = set()
    for sketch in shown:
        for own in map(len, _open_lists(sketch.op, gathered(sketch.arguments)).values()):
            lengths.update(_USUAL_LENGTHS)
            for term in upstream(*sketch.pattern.outputs):
                if term.op == "cat":  # which may take more than the list
                    others = form.terms.by_op.get("cat", ())
                    lengths.update(own + len(x.operands) - len(term.operands) for x in others)
    return sorted(length for length in lengths if 0 < length <= _LONGEST_LIST)


def _open_lists(op: FusedOp, arguments: Arguments) -> Arguments:
    names = (p.name for p in op.spec.parameters if p.is_tensor_list and p.length is None)
    return {name: arguments[name] for name in names if arguments[name]}


def _variants(op: FusedOp, length: int | None) -> list[Arguments]:
    with torch_private.outside_tracing():
        variants = examples.variants(op.spec, op.examples(), scalars.probe, torch.Tensor.dim)
    if length is None:
        return variants
    return [
        variant | {name: [*xs, *[xs[-1]] * length][:length] for name, xs in lists.items()}
        for variant in variants
        for lists in [_open_lists(op, variant)]
        if any(len(xs) != length for xs in lists.values())
    ]


def _trace_all(
    op: FusedOp,
    spellings: list[Callable[..., Any]],
    length: int | None,
    called: dict[Definition, int],
) -> list[Sketch]:
    variants = _variants(op, length)
    distinct: dict[Any, Sketch] = {}
    failures = []
    with torch_private.fresh_fake_mode():
        for spelling, arguments in itertools.product(spellings, variants):
            choices = [
                value if p.choices or p.traits.matching == "kept" else value is None
                for p, value in zip(op.spec.parameters, arguments.values(), strict=True)
            ]
            try:
                for sketch in _traced(op, spelling, map_tensors(_empty_like, arguments), called):
                    structure = [term.op for term in upstream(*sketch.pattern.outputs)]
                    distinct.setdefault((spelling, *choices, *structure), sketch)
            except Exception as problem:  # a reference may refuse some combinations of choices
                failures.append(problem)
    if not distinct and length is None:
        raise RuntimeError(
            f"the reference of {op.name} cannot be traced ({failures[0]}); "
            "declare it with match=False"
        )
    return list(distinct.values())


def _traced(
    op: FusedOp, spelling: Callable[..., Any], fakes: Arguments, called: dict[Definition, int]
) -> Iterator[Sketch]:
    """A model may call the ops that `spelling` calls, or have any of their spellings."""
    entries = spread(fakes, numbers=True)
    as_written = on_entries(partial(invoke, spelling, op.spec))
    inner: dict[Definition, None] = {}

    def sketch(function: Callable[[Arguments], Any], has_references: bool = True) -> Sketch:
        is_reference = has_references and spelling is op.reference
        return Sketch(op, function, is_reference, entries, trace(function, entries))

    def note(other: Definition) -> Callable[..., Any]:
        inner[other] = None
        called[other] = len(other.spellings)
        return other.reference

    yield (plain := sketch(nested.spelled_out(note)(as_written)))
    if sinking.may_sink(plain.pattern):
        yield sketch(sinking.sunk(plain.spelling))
    if inner:
        yield sketch(as_written)
        ops = list(inner)
        ways = itertools.product(*(other.spellings for other in ops))
        for way in itertools.islice(ways, 1, _MOST_NESTED_SPELLINGS):
            choose = partial(_chosen, dict(zip(ops, way, strict=True)))
            yield sketch(nested.spelled_out(choose)(as_written), has_references=False)


def _chosen(way: dict[Definition, Callable[..., Any]], op: Definition) -> Callable[..., Any]:
    return way.get(op, op.reference)


def _empty_like(x: torch.Tensor) -> torch.Tensor:
    return torch.empty(x.shape, dtype=x.dtype)
