"""Following a product's value through the graph, for as long as steps can compute what follows."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import fx

from mylib.compile_backend.cut.translation import Translation, Unknown, squeezed
from mylib.compile_backend.form.normalize import VIEWS, NormalForm, op_name, reads_values
from mylib.compile_backend.form.terms import Shape, Term
from mylib.registry.definition.axes import by_axis, operand_of
from mylib.registry.definition.kernel import dtype_name
from mylib.registry.definition.matcher import Cut, holds
from mylib.registry.steps import primitives
from mylib.registry.steps.expression import MOST_STEPS, OPERANDS, Expression, Step, step
from mylib.registry.steps.meaning import CASTS, result_dtype
from mylib.registry.steps.syntax import MOST_CHARACTERS, spell


def cuts(form: NormalForm, anchors: Sequence[Term]) -> list[Cut]:
    starts = [_first_node(anchor) for anchor in anchors]
    if None in starts or anchors[0].dtype not in CASTS.values() or not anchors[0].shape:
        return []
    if any(x.op == "cast" and (x.before_tie or form.emulates_casts) for x in anchors):
        return []  # the tile would skip the rounding before that cast
    values = dict(zip(anchors, map(step, "xy"), strict=False))
    translation = Translation(form, anchors[0].dtype, values)
    found = list(_walk(form, translation, set(filter(None, starts))))
    if found and translation.left_shared_work:
        # Now that it is known how far the steps go, what several of them read may be theirs too.
        last = found[-1].out.node  # type: ignore[attr-defined]
        readers = {node for node in translation.nodes if node <= last}
        translation = Translation(form, anchors[0].dtype, values, readers)
        found = list(_walk(form, translation, set(filter(None, starts))))
    return found


def as_steps(form: NormalForm, term: Term, shape: Shape) -> Cut | None:
    if term.dtype not in CASTS.values():
        return None
    translation = Translation(form, term.dtype, {}, term.node.users if term.node else ())
    expression = Expression(translation.beside(term, shape))
    fits = len(expression.calls) <= MOST_STEPS
    return _cut(translation, term, shape, expression) if fits else None


def _walk(form: NormalForm, translation: Translation, waiting: set[fx.Node]) -> Iterator[Cut]:
    """Takes the nodes in the graph's order. Wherever one holds all that is left, there is a cut."""
    wholes = _Wholes(translation.dtype)
    while waiting:
        waiting.remove(node := min(waiting))
        if (term := form.term_of.get(node)) is None:
            return
        try:
            result = translation.add(node, term, wholes.ending.get(term))
        except Unknown:
            # einsum moves axes of size 1 to and fro, so a later view may be the product again.
            if node not in wholes.inner and op_name(node) not in VIEWS:
                return
        else:
            expression = Expression(result)
            if len(expression.calls) > MOST_STEPS:
                return
            is_last = not waiting and node is term.node
            if is_last and (cut := _cut(translation, term, term.shape, expression)):
                yield cut
            wholes.look_from(term, node)
        waiting.update(filter(reads_values, node.users))


def _first_node(anchor: Term) -> fx.Node | None:
    """The product in an addmm has none of its own."""
    return next((term.node for term in (anchor, *anchor.downstream(2)) if term.node), None)


class _Wholes:
    """The primitives that the graph spells in several nodes."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._spellings = [
            (primitive.name, function)
            for primitive in primitives.table()
            if primitive.arity == 1 and not primitive.terms
            for function in (primitive.meaning, *primitive.spellings)
        ]
        self.ending: dict[Term, tuple[str, Term]] = {}
        """For the last term of one: its name and its argument."""
        self.inner: set[fx.Node] = set()

    def look_from(self, term: Term, node: fx.Node) -> None:
        for name, function in self._spellings if holds(term.dtype, self._dtype) else ():
            if (result := term.then(function)) and result.node and not result.before_tie:
                self.ending.setdefault(result, (name, term))
                between = list(result.node.all_input_nodes)
                for each in between:
                    if each > node and each not in self.inner:
                        self.inner.add(each)
                        between += each.all_input_nodes


def _cut(translation: Translation, out: Term, shape: Shape, expression: Expression) -> Cut | None:
    if out.dtype == torch.bool or not expression.inputs.issuperset(translation.anchors):
        return None
    if "row" in expression.inputs and any(s[-2:] != shape[-2:] for s in translation.counted):
        return None
    names: dict[str, Step] = {}
    operands: list[Term] = []
    for name in (value.name for value in expression.steps if value.name in translation.operands):
        operand = _broadcasting_to(shape, *translation.operands[name])
        if operand is None or len(operands) == len(OPERANDS):
            return None
        operands += [] if operand in operands else [operand]
        names[name] = step(OPERANDS[operands.index(operand)])
    expression = expression.given(names)
    if (last := expression.outputs[0]).name == dtype_name(out.dtype):
        expression = Expression(*last.args)  # storing the result rounds it
    if result_dtype(expression, translation.dtype) != out.dtype:
        expression = Expression(step(dtype_name(out.dtype), *expression.outputs))
    text = spell(expression)
    return Cut(out, text, [*operands]) if len(text) <= MOST_CHARACTERS else None


def _broadcasting_to(shape: Shape, operand: Term, earlier: Shape) -> Term | None:
    """The operand of a step that came before a reshape from `earlier`."""
    kept = 0
    while kept < min(len(shape), len(earlier)) and shape[-1 - kept] == earlier[-1 - kept]:
        kept += 1
    if squeezed(shape) == squeezed(earlier) and len(operand.shape) <= len(shape):
        return operand
    if len(squeezed(operand.shape)) <= kept:
        return operand.reshape(squeezed(operand.shape))
    if kept and squeezed(operand.shape[:-kept]) == squeezed(earlier[:-kept]):
        return operand.reshape((*shape[:-kept], *operand.shape[-kept:]))
    # It varies along a part of an axis, as a mask for each window does along a batch of windows.
    named = operand_of(operand, earlier, by_axis(shape)) if kept >= 2 else None
    found: Any = named and named.arranged(*by_axis(shape))
    return found if found and (found.shape != shape or found.dtype == torch.bool) else None
