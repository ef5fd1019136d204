"""How to get a matched operand from the nodes that the FX graph has.

An operand may be a view that the user never wrote, such as the transpose of a weight.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from mylib.compile_backend import torch_private
from mylib.compile_backend.form.normalize import NormalForm
from mylib.compile_backend.form.terms import Term
from mylib.registry.schema.numbers import Varying

aten, prims = torch.ops.aten, torch.ops.prims

REPEATABLE = ("reshape", "permute", "expand", "cast")
"""Terms that the rewrite can make again, even if the graph has them."""
_ON_TENSORS = {
    operator.add: aten.add.Tensor,
    operator.sub: aten.sub.Tensor,
    operator.mul: aten.mul.Tensor,
    operator.truediv: aten.div.Tensor,
    operator.pow: aten.pow.Tensor_Tensor,
}


@dataclass(frozen=True)
class Step:
    """A call that the graph does not have yet. Its arguments may be nodes and further steps."""

    target: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)


def evaluate(recipe: Any, leaf: Callable[[fx.Node], Any], call: Callable[..., Any]) -> Any:
    if isinstance(recipe, Step):
        args = (evaluate(arg, leaf, call) for arg in recipe.args)
        return call(recipe.target, *args, **recipe.kwargs)
    if isinstance(recipe, list):
        return [evaluate(item, leaf, call) for item in recipe]
    return leaf(recipe) if isinstance(recipe, fx.Node) else recipe


def fake_value(recipe: Any) -> Any:
    return evaluate(recipe, lambda node: node.meta["val"], lambda f, *args, **kw: f(*args, **kw))


def nodes_in(recipe: Any) -> list[fx.Node]:
    nodes: list[fx.Node] = []
    evaluate(recipe, nodes.append, lambda *_, **__: None)
    return nodes


def derived_from(term: Term) -> list[Term]:
    """The terms from which a cheap step gives this one."""
    if term.source is not None:
        return [term.source]
    if term.op in ("reshape", "permute", "expand", "not", "new add", "new mul") or (
        term.op in ("cast", "slice", "select", "view_as_real") and not term.node
    ):
        return term.operands
    return term.operands if is_inside_addmm(term) or _is_unstored_multiple(term) else []


def _is_unstored_multiple(term: Term) -> bool:
    """As the negated bias in `scores - bias`."""
    return term.op == "mul" and term.node is None and len(term.operands) == 1


def is_inside_addmm(term: Term) -> bool:
    """The one term with real work that we compute anew, so that an op can take the bias."""
    return term.op == "matmul" and not (term.node or term.source) and len(term.shape) == 2


def recipe_for(term: Term, entries: Mapping[Term, fx.Node], form: NormalForm) -> Any | None:
    if term in entries:
        return entries[term]
    if term.op == "new scalar":
        return _scalar_recipe(term, max(entries.items(), key=lambda x: len(x[0].shape))[1])
    earlier = term.operands if term.op in REPEATABLE else derived_from(term)
    sources = [recipe_for(source, entries, form) for source in earlier]
    if not sources or None in sources:
        return None
    if term.source is not None or term.op in ("reshape", "expand"):
        target = aten.expand.default if term.op == "expand" else aten.reshape.default
        return Step(target, (*sources, shape_recipe(term, form)))
    if term.op == "permute":
        return Step(aten.permute.default, (*sources, list(term.attrs["dims"])))
    if term.op == "slice":
        dim, start, end = (term.attrs[key] for key in ("dim", "start", "end"))
        if term.attrs["step"] != 1:
            return None
        end = end if isinstance(end, int) or end in form.sizes else end - term.args[0].shape[dim]
        if not all(isinstance(x, int) or x.is_number or x in form.sizes for x in (start, end)):
            return None
        bounds = _size(start, form), _size(end, form)
        return Step(aten.slice.Tensor, (*sources, dim, *bounds))
    if term.op == "select":
        index = _size(term.attrs["index"], form)
        return Step(aten.select.int, (*sources, term.attrs["dim"], index))
    if term.op == "view_as_real":
        return Step(aten.view_as_real.default, tuple(sources))
    if term.op == "cast":
        return Step(prims.convert_element_type.default, (*sources, term.dtype))
    if term.op == "not":
        return Step(aten.logical_not.default, tuple(sources))
    if term.op in ("new mul", "mul"):
        factor = term.attrs.get("factor", term.args[-1])
        factor = number_recipe(factor) if isinstance(factor, Varying) else factor
        return Step(aten.mul.Tensor, (*sources, factor))
    return Step(aten.add.Tensor if term.op == "new add" else aten.mm.default, tuple(sources))


def number_recipe(number: float) -> Step:
    """A 0-d tensor with each call's value. As a plain argument, a float would be specialised."""
    if not isinstance(number, Varying):
        where = {"dtype": torch.float64, "device": torch.device("cpu")}
        return Step(aten.scalar_tensor.default, (number,), where)
    if not isinstance(number.source, fx.Node):
        return Step(_ON_TENSORS[number.source], tuple(map(number_recipe, number.args)))
    return Step(aten.mul.Tensor, (number_recipe(1.0), number.source))


def _scalar_recipe(term: Term, beside: fx.Node) -> Step:
    where = {"dtype": torch.float64, "device": torch_private.device_of(beside)}
    one = Step(aten.scalar_tensor.default, (1.0,), where)
    value = Step(aten.mul.Tensor, (one, number_recipe(term.attrs["value"])))
    return Step(prims.convert_element_type.default, (value, term.dtype))


def empty_like(term: Term, form: NormalForm) -> torch.Tensor:
    """A fake tensor of the term's shape and dtype."""
    stored = term
    while stored.node is None:
        stored = stored.source or stored.operands[0]
    shape = fake_value(shape_recipe(term, form))
    return torch.empty(shape, dtype=term.dtype, device=torch_private.device_of(stored.node))


def undoing(view: Term, source: Term, form: NormalForm) -> list[Any]:
    """The op that gives `source` from its view, and that op's list."""
    if view.op != "permute":
        return [aten.reshape.default, shape_recipe(source, form)]
    dims = view.attrs["dims"]
    return [aten.permute.default, sorted(range(len(dims)), key=dims.__getitem__)]


def shape_recipe(term: Term, form: NormalForm) -> list[Any]:
    return [_size(size, form) for size in term.shape]


def _size(size: Any, form: NormalForm) -> Any:
    if isinstance(size, int) or size.is_number:
        return int(size)
    if size not in form.sizes and size.is_Mul:  # of axes that a matcher has merged
        first, rest = size.as_two_terms()
        return Step(operator.mul, (_size(first, form), _size(rest, form)))
    found = form.sizes[size]
    return found if isinstance(found, fx.Node) else Step(aten.sym_size.int, found)
