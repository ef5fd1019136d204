"""Finding ops in a graph.

A sketch proposes operands. The reference is then traced on those very operands, and the match
stands only if that trace equals the graph in every constant, axis, shape and dtype.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, cast

from mylib.compile_backend import guards
from mylib.compile_backend.form.normalize import NormalForm
from mylib.compile_backend.form.terms import Term
from mylib.compile_backend.match import integers, scalars
from mylib.compile_backend.match.near_misses import NearMiss, near_miss
from mylib.compile_backend.match.patterns import Pattern, trace_key, trace_on, upstream
from mylib.compile_backend.match.sketches import Sketch, sketches
from mylib.compile_backend.match.unify import Alignment, Fact, Unifier
from mylib.registry.declare.op import FusedOp
from mylib.registry.definition.matcher import Found, Guess, Walk
from mylib.registry.lists import gathered, on_entries, spread
from mylib.registry.schema.signature import Arguments, bind, invoke

_MOST_READINGS = 32


@dataclass(frozen=True)
class Match:
    op: FusedOp
    outputs: tuple[Term, ...]
    arguments: Arguments
    """Terms, lists of terms, and plain values."""
    proved: bool
    """Whether a trace of the reference equals the graph. Anything else is a claim."""
    if_returned: str = ""
    yields: bool = False
    is_guess: bool = False


def find(op: FusedOp, form: NormalForm) -> Iterator[Match | NearMiss]:
    if not op.spec.match:
        return
    for walk in op.matchers:
        anchors = list(form.terms.by_op.get(walk.anchor, ()))
        results = (result for term in anchors for result in _from_matcher(op, walk, term))
        distinct = {_identity(result): result for result in results}.values()
        yield from _proved(distinct, form) if walk.traced else distinct
    for sketch in sketches(op, form):
        if sketch.pattern.ops <= form.terms.by_op.keys():
            yield from _Search(sketch, form).run()


def _identity(result: Match | NearMiss) -> object:
    """A product is an anchor in each shape that it has, and those may give the same match."""
    if isinstance(result, NearMiss):
        return id(result)
    return result.outputs, *spread(result.arguments).items()


def _from_matcher(op: FusedOp, walk: Walk, anchor: Term) -> Iterator[Match | NearMiss]:
    answer = walk.matcher(anchor)
    for found in [answer] if isinstance(answer, Found | str) else answer or ():
        if isinstance(found, str):
            yield NearMiss(op, anchor, anchor, found)
        else:
            outputs = cast(tuple[Term, ...], found.outputs)
            yield Match(
                op,
                outputs,
                bind(op.spec, (), found.arguments),
                False,
                walk.if_returned,
                walk.yields,
                isinstance(found, Guess),
            )


def _proved(guesses: Iterable[Match | NearMiss], form: NormalForm) -> Iterator[Match | NearMiss]:
    """Those for which the reference's trace is the graph. Equal layers share one trace."""
    traces: dict[Any, Pattern | None] = {}
    for guess in guesses:
        if isinstance(guess, NearMiss):
            yield guess
            continue
        op, entries = guess.op, spread(guess.arguments)
        if (key := tuple((name, trace_key(x)) for name, x in entries.items())) not in traces:
            reference = on_entries(functools.partial(invoke, op.reference, op.spec))
            traces[key] = trace_on(reference, entries, form)
        if (pattern := traces[key]) is None:
            continue
        operands = {own: entries[name] for name, own in pattern.inputs.items()}
        unifier, states = Unifier.exact(operands.values(), pattern.outputs), [Alignment(operands)]
        for wanted, output in zip(pattern.outputs, guess.outputs, strict=False):
            states = [after for state in states for after in unifier.unify(wanted, output, state)]
        misses = sorted((state.broken() for state in states), key=len)
        if any(
            guards.guard_equal(((f.expected, f.actual) for f in m), form.term_of) for m in misses
        ):
            yield replace(guess, proved=True)
        elif misses and (miss := near_miss(op, guess.outputs[0], misses[0])):
            yield miss


def _is_wrapper(term: Term) -> bool:
    """Whether a reference has these depends on its operands' dtypes and ranks."""
    return term.op in ("cast", "reshape")


class _Search:
    """The matches of one sketch in one graph."""

    def __init__(self, sketch: Sketch, form: NormalForm) -> None:
        self._sketch = sketch
        self._form = form
        self._traces: dict[Any, Pattern | None] = {}
        self._first_probed: dict[Any, Arguments] = {}

    def run(self) -> Iterator[Match | NearMiss]:
        pattern = self._sketch.pattern
        loose = Unifier(_is_wrapper, pattern.outputs)
        for root in self._roots(loose.strip(_main_output(pattern))):
            tried = set()
            results: list[Match | NearMiss] = []
            alignments = (alignment for alignment, _ in _align(pattern, root, loose, Alignment()))
            for alignment in sorted(alignments, key=self._unlikeness):
                for operands in self._readings(alignment):
                    if (key := tuple(operands.values())) not in tried:
                        tried.add(key)
                        if result := self._prove(operands, root, alignment):
                            results.append(result)
                        if isinstance(result, Match):
                            break
            yield from [result for result in results if isinstance(result, Match)] or results

    def _roots(self, top: Term) -> list[Term]:
        ops = {top.op}
        while top.op in ("add", "mul") and len(top.operands) == 1:  # the graph may lack this step
            top = Unifier(_is_wrapper).strip(top.operands[0])
            ops.add(top.op)
        found = [
            term for op in sorted(ops - {"input"}) for term in self._form.terms.by_op.get(op, ())
        ]
        for term in found:
            found += [user for user in term.users if _is_wrapper(user)]
        return [term for term in found if term.node is not None]

    def _unlikeness(self, alignment: Alignment) -> int:
        """Of `x + bias` and `bias + x`, prefer the operands that compare as the example's do."""
        pairs = [(p, t) for p, t in alignment.terms.items() if p.op == "input"]
        return sum(
            (len(p.shape) < len(q.shape)) != (len(t.shape) < len(u.shape))
            or (p.shape.count(1) > q.shape.count(1)) != (t.shape.count(1) > u.shape.count(1))
            for (p, t), (q, u) in itertools.permutations(pairs, 2)
        )

    def _readings(self, alignment: Alignment) -> Iterator[dict[str, Term]]:
        """An operand under casts and reshapes could be any of those terms."""
        inputs = self._sketch.pattern.inputs
        if all(term in alignment.terms for term in inputs.values()):
            options = [_layers(alignment.terms[term]) for term in inputs.values()]
            for terms in itertools.islice(itertools.product(*options), _MOST_READINGS):
                yield dict(zip(inputs, terms, strict=True))

    def _prove(
        self, operands: dict[str, Term], root: Term, loose: Alignment
    ) -> Match | NearMiss | None:
        misses = []
        starts = integers.starts(self._sketch, self._moved, loose)
        guesses = (self._guesses(start | operands, read, operands, root) for start, read in starts)
        for arguments in itertools.chain.from_iterable(guesses):
            pattern = self._trace(arguments)
            for alignment, outputs in self._exact(pattern, operands, root):
                broken = alignment.broken()
                if guards.guard_equal(((f.expected, f.actual) for f in broken), self._form.term_of):
                    op = self._sketch.op
                    given = bind(op.spec, (), gathered(arguments))
                    return Match(op, outputs, given, self._sketch.is_reference)
                misses.append(broken)
        return near_miss(self._sketch.op, root, min(misses, key=len)) if misses else None

    @functools.cached_property
    def _moved(self) -> integers.Moved:
        """Where the sketch's pattern changes with each int."""
        pattern = self._sketch.pattern
        return {
            key: None if nudged is None else self._changes(pattern, nudged)
            for key, nudged in self._sketch.nudged.items()
        }

    def _changes(self, pattern: Pattern, nudged: Pattern) -> list[Fact]:
        pairs = self._exact(pattern, nudged.inputs, _main_output(nudged))
        return min((alignment.broken() for alignment, _ in pairs), key=len, default=[])

    def _guesses(
        self, start: Arguments, read: set[str], operands: dict[str, Term], root: Term
    ) -> Iterator[Arguments]:
        """With each axis, and with the numbers that were not `read` solved for."""
        axes = self._sketch.numbers(start, "each axis")
        numbers = self._sketch.numbers(start, "solved")
        probes = {key: value for key, value in numbers.items() if key not in read}
        rank = len(next(iter(operands.values())).shape)
        for chosen in itertools.product(range(rank), repeat=len(axes)):
            probed = start | dict(zip(axes, chosen, strict=True))
            if not probes:
                yield probed
                continue
            for traced in self._to_probe(probed):
                pattern = self._trace(traced)
                for alignment, _ in self._exact(pattern, operands, root):
                    assert pattern is not None
                    constants = self._constants(pattern, alignment, traced, probes)
                    yield from (probed | values for values in scalars.solve(probes, constants))

    def _to_probe(self, probed: Arguments) -> list[Arguments]:
        """Constants seldom depend on sizes, so the traces at an earlier site's come first."""
        key = tuple(x.dtype if isinstance(x, Term) else x for x in probed.values())
        first = self._first_probed.setdefault(key, probed)
        return [probed] if first is probed else [first, probed]

    def _constants(
        self, pattern: Pattern, alignment: Alignment, probed: Arguments, probes: dict[str, Any]
    ) -> list[scalars.Constant]:
        moved: dict[Any, dict[str, float]] = {}
        for name, value in probes.items():
            if nudged := self._trace(probed | {name: scalars.nudge(value)}):
                for fact in self._changes(pattern, nudged):
                    for slot, _, actual in _numbers(fact):
                        moved.setdefault(slot, {})[name] = actual
        return [
            scalars.Constant(
                expected, {k: v for k, v in moved[slot].items() if v != expected}, actual
            )
            # A shape comes last: it follows from several numbers, and with rounding.
            for fact in sorted(alignment.facts, key=lambda fact: fact.name == "shape")
            for slot, expected, actual in _numbers(fact)
            if slot in moved
        ]

    def _exact(
        self, pattern: Pattern | None, operands: dict[str, Term], root: Term
    ) -> Iterable[tuple[Alignment, tuple[Term, ...]]]:
        if pattern is None:
            return ()
        begun = Alignment({pattern.inputs[name]: term for name, term in operands.items()})
        return _align(pattern, root, Unifier.exact(operands.values(), pattern.outputs), begun)

    def _trace(self, arguments: Arguments) -> Pattern | None:
        """Equal layers share one trace."""
        key = tuple((name, trace_key(x)) for name, x in arguments.items())
        if key not in self._traces:
            self._traces[key] = trace_on(self._sketch.spelling, arguments, self._form)
        return self._traces[key]


def _main_output(pattern: Pattern) -> Term:
    if len(pattern.outputs) == 1:
        return pattern.outputs[0]
    return max(pattern.outputs, key=lambda output: len(upstream(output)))


def _align(
    pattern: Pattern, root: Term, unifier: Unifier, begun: Alignment
) -> list[tuple[Alignment, tuple[Term, ...]]]:
    """Each way to line the pattern up with its main output at `root`, and the graph's outputs."""
    main = _main_output(pattern)
    states = [(alignment, {main: root}) for alignment in unifier.unify(main, root, begun)]
    for output in pattern.outputs:
        if output is not main:
            states = [
                (after, {**found, output: term})
                for before, found in states
                for term in _candidates(unifier.strip(output), before, pattern.size)
                if term.node is not None and term not in found.values()
                for after in unifier.unify(output, term, before)
            ]
    return [(alignment, tuple(found[y] for y in pattern.outputs)) for alignment, found in states]


def _candidates(output: Term, alignment: Alignment, depth: int) -> list[Term]:
    """A further output was met on the way to the main one, or follows something that was."""
    if output in alignment.terms:
        return [alignment.terms[output]]
    shared = next((term for term in upstream(output) if term in alignment.terms), None)
    return list(alignment.terms[shared].downstream(depth)) if shared else []


def _layers(term: Term) -> list[Term]:
    """Innermost cast first, since that match covers most; outermost reshape first."""
    layers = [term]
    while _is_wrapper(layers[0]):
        layers.insert(0, layers[0].args[0])
    return sorted(layers, key=lambda layer: layer.shape != term.shape)


def _numbers(fact: Any) -> Iterator[tuple[Any, float, float]]:
    """The finite numbers in a fact, each with a key for its place in the pattern."""
    expected, actual = (x if isinstance(x, tuple) else (x,) for x in (fact.expected, fact.actual))
    for index, pair in enumerate(zip(expected, actual, strict=False)):
        if all(isinstance(x, int | float) for x in pair) and math.isfinite(pair[0]):
            yield (fact.pattern, fact.name, index), *pair
