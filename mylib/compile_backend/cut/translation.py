"""Terms as steps: those that follow from the anchors, and what stands beside them."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import fx

from mylib.compile_backend import torch_private
from mylib.compile_backend.cut import positions
from mylib.compile_backend.cut.reading import Reading, constant, read
from mylib.compile_backend.form.normalize import NormalForm
from mylib.compile_backend.form.terms import Shape, Term
from mylib.registry.definition.kernel import dtype_name
from mylib.registry.definition.matcher import holds
from mylib.registry.schema.numbers import Varying
from mylib.registry.steps.expression import Expression, Step, number, step
from mylib.registry.steps.meaning import CASTS
from mylib.registry.steps.primitives import CHEAP, COMPARISONS

_DTYPES = (*CASTS.values(), torch.bool)
_HALVES = (torch.bfloat16, torch.float16)
_WITHOUT_ROUNDING = ("relu", "abs", "neg")
_TERM_VIEWS = ("reshape", "permute", "expand", "slice")
_LARGEST_SIDE = 32
_LONGEST_DETOUR = 6


class Unknown(Exception):
    """The steps end before this term."""


class Translation:
    def __init__(
        self,
        form: NormalForm,
        dtype: torch.dtype,
        anchors: dict[Term, Step],
        nodes: Iterable[fx.Node] = (),
    ) -> None:
        self._form = form
        self.dtype = dtype
        self.anchors = [value.name for value in anchors.values()]
        self.nodes = set(nodes)
        """Those that have been added, or are known to come."""
        self.left_shared_work = False
        self._inside: dict[Term, Step | None] = {
            term: step(dtype_name(dtype), value) if self.rounds_as_eager(term) else value
            for term, value in anchors.items()
        }
        """None within a function that is only known as a whole."""
        self._beside: dict[tuple[Term, Shape], Step] = {}
        self.operands: dict[str, tuple[Term, Shape]] = {}
        """By a provisional name, each with the shape to which it is broadcast."""
        self.counted: set[Shape] = set()
        """The shapes along whose last axis but one `row` counts."""

    def add(self, node: fx.Node, term: Term, whole: tuple[str, Term] | None) -> Step:
        """For a node that reads the anchors or an earlier one. `whole` is a primitive of that."""
        self.nodes.add(node)
        try:
            result = step(whole[0], self._within(whole[1], node)) if whole else None
            result = result or self._within(term, node)
        except Unknown:
            self._inside[term] = None
            raise
        if whole and self.rounds_as_eager(term):
            result = step(dtype_name(term.dtype), result)
        self._inside[term] = result
        self._form.computed_by_steps.add(node)
        return result

    def _follows(self, term: Term | float, node: fx.Node) -> bool:
        """Earlier nodes have all been added, if they follow from the anchors."""
        if not isinstance(term, Term):
            return False
        if term in self._inside or term.source in self._inside:
            return True
        is_earlier = term.node is not None and term.node < node
        return not is_earlier and any(self._follows(arg, node) for arg in term.operands)

    def _within(self, term: Term, node: fx.Node) -> Step:
        for known in (term, term.source):
            if known in self._inside:
                return self._inside[known] or _give_up()
        if term.op == "reshape" and term.shape[-1:] == term.args[0].shape[-1:]:
            return self._within(term.args[0], node)
        reading = read(term) or _give_up()
        own = [arg for arg in reading.terms if self._follows(arg, node)]
        if not own or any(squeezed(arg.shape) != squeezed(term.shape) for arg in own):
            raise Unknown
        is_rounded = any(arg.dtype != torch.float32 for arg in reading.terms)
        if reading.name in ("eq", "ne") and is_rounded:
            raise Unknown  # in the tile, what rounds to one value still differs

        def argument(arg: Term) -> Step:
            if arg in own:
                return self._within(arg, node)
            return self.beside(arg, term.shape)

        return self._apply(term, reading, argument)

    def _apply(self, term: Term, reading: Reading, argument: Callable[[Term], Step]) -> Step:
        if term.dtype not in _DTYPES:
            raise Unknown
        if reading.name in COMPARISONS and any(map(self._is_narrow, reading.terms)):
            raise Unknown  # eager rounds the other side too
        if _rounds_an_argument(term, reading):
            raise Unknown
        args = [argument(x) if isinstance(x, Term) else self._number(x) for x in reading.args]
        if term.node is not None:
            self._form.computed_by_steps.add(term.node)
        if reading.name != "cast":
            result, rounds = step(reading.name, *args), self._is_narrow(term)
        elif term.dtype == torch.bool:
            result, rounds = step("ne", args[0], number(0)), False
        else:
            source = reading.terms[0].dtype
            is_count = source not in _DTYPES and term.dtype != torch.float32
            result, rounds = args[0], self._is_narrow(term) or is_count
        rounds |= self.rounds_as_eager(term) and reading.name not in _WITHOUT_ROUNDING
        return step(dtype_name(term.dtype), result) if rounds else result

    def _number(self, value: float) -> Step:
        """One that changes from call to call is an operand, so the text stays the same."""
        if isinstance(value, Varying):
            return self._operand(self._form.terms.scalar(value), ())
        return number(value)

    def rounds_as_eager(self, term: Term) -> bool:
        """Elsewhere the tile holds half precision in float32, and rounds only its result."""
        stored = term if term.node else term.source
        if term.dtype not in _HALVES or stored is None or stored.node is None:
            return False
        return stored.before_tie or term.before_tie or self._form.emulates_casts

    def _is_narrow(self, term: Term) -> bool:
        """Whether it has less precision than the product, so that its rounding is meant."""
        return term.dtype.is_floating_point and not holds(term.dtype, self.dtype)

    # Beside the product

    def beside(self, term: Term, shape: Shape) -> Step:
        """For a term that does not follow from the anchors, and is broadcast to `shape`."""
        return self._aside(term, shape, self._taken_with(term, shape))

    def _aside(self, term: Term, shape: Shape, taken: set[Term]) -> Step:
        if (term, shape) not in self._beside:
            self._beside[term, shape] = self._computed(term, shape, taken) or self._operand(
                term, shape
            )
        return self._beside[term, shape]

    def _computed(self, term: Term, shape: Shape, taken: set[Term]) -> Step | None:
        if found := positions.as_step(term, shape, self._form):
            self.counted.update([shape] if "row" in Expression(found).inputs else [])
            return found
        if term.dtype in CASTS.values() and (filling := constant(term, self._form)) is not None:
            found = number(filling)
            rounds = self._is_narrow(term) or self.rounds_as_eager(term)
            return step(dtype_name(term.dtype), found) if rounds else found
        reading = read(term)
        if reading is None or not (term in taken or _is_free(term)) or self._is_round_trip(term):
            return None
        if reading.name in COMPARISONS and any(x.dtype != torch.float32 for x in reading.terms):
            return None
        try:
            found = self._apply(term, reading, lambda arg: self._aside(arg, shape, taken))
        except Unknown:
            return None
        # Eager sums a broadcast value's gradient before it rounds that. The tile would round first.
        is_broadcast = squeezed(term.shape) != squeezed(shape)
        return None if is_broadcast and self._is_narrow(term) and self._has_floats(found) else found

    def _is_round_trip(self, term: Term) -> bool:
        """Through the product's own dtype. The tile would skip that rounding, but it is meant."""
        if term.dtype != torch.float32:
            return False
        while term.op == "cast":
            source = term.args[0]
            is_lossy = source.dtype in CASTS.values() and not holds(term.dtype, source.dtype)
            if is_lossy and term.dtype.is_floating_point and not self._is_narrow(term):
                return True
            term = source
        return False

    def _has_floats(self, value: Step) -> bool:
        used = (
            self.operands[name][0] for name in Expression(value).inputs if name in self.operands
        )
        return any(term.dtype.is_floating_point for term in used)

    def _operand(self, term: Term, shape: Shape) -> Step:
        if term.dtype not in _DTYPES:
            raise Unknown
        name = f"operand {len(self.operands)}"
        self.operands[name] = term, shape
        return step(name)

    def _taken_with(self, top: Term, shape: Shape) -> set[Term]:
        """The terms before `top` that the tile computes too, as nothing else reads them.

        They must start from the graph's inputs or from positions. The end of some other
        computation, such as a norm's, is better left with that. Cheap steps from positions are
        taken even where others read them, as all layers do one mask.
        """
        cone, leaves = [top], []
        for term in cone:
            reading = read(term) if len(cone) < _LARGEST_SIDE else None
            cone += [arg for arg in reading.terms if arg not in cone] if reading else []
            leaves += [] if reading else [term]
        known = [term for term in leaves if positions.as_step(term, shape, self._form)]
        counted = {term for term in known if constant(term, self._form) is None}
        if not counted and not all(term in known or _is_given(term) for term in leaves):
            return set()
        readers, taken = set(self.nodes), set()
        computed = {term.node: term for term in cone if term.node and term not in leaves}
        for node in sorted(computed, reverse=True):
            if _feeds_only(node, readers, {term.node for term in cone}, _LONGEST_DETOUR):
                readers.add(node)
                taken.add(computed[node])
        for term in (computed[node] for node in sorted(computed)):
            reading = read(term)
            if reading and reading.name in (*CHEAP, "cast") and _reads_any(term, counted):
                counted.add(term)
                taken.add(term)
        self.left_shared_work |= len(taken) < len(computed)
        return taken


def _give_up() -> Any:
    raise Unknown


def _rounds_an_argument(term: Term, reading: Reading) -> bool:
    """Whether eager may round a number or a scalar to half precision, before a tie.

    Which ops do depends on the device. A product and a quotient never do.
    """
    halves = [x.dtype for x in reading.terms if x.dtype in _HALVES]
    matters = term.before_tie or reading.name in COMPARISONS
    if not halves or not matters or reading.name == "cast":
        return False
    if reading.name in COMPARISONS and len({x.dtype for x in reading.terms}) > 1:
        return True
    numbers = [x for x in reading.args if not isinstance(x, Term)]
    is_scaling = reading.name in ("mul", "div")
    return not is_scaling and any(torch_private.rounded(x, halves[0]) != x for x in numbers)


def _is_free(term: Term) -> bool:
    """Whether to compute it again takes nothing from the graph."""
    return term.node is None or term.op in ("cast", "not")


def _reads_any(term: Term, terms: set[Term]) -> bool:
    return any(x in terms or (x.node is None and _reads_any(x, terms)) for x in term.operands)


def _is_given(term: Term) -> bool:
    while term.op in _TERM_VIEWS:
        term = term.args[0]
    return term.op in ("input", "constant")


def _feeds_only(node: fx.Node, readers: set[fx.Node], known: set[Any], detour: int) -> bool:
    """Perhaps by way of nodes that the normal form leaves out, such as the root in `1 / sqrt`."""
    return bool(node.users) and all(
        user in readers
        or (detour and user not in known and _feeds_only(user, readers, known, detour - 1))
        for user in node.users
    )


def squeezed(shape: Shape) -> Shape:
    """Without leading axes of size 1."""
    while shape[:1] == (1,):
        shape = shape[1:]
    return shape
