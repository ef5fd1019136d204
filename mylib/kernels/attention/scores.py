"""Reading hand-written attention on both sides of its softmax, with its axes in any order."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from mylib.registry.definition.axes import Axis, Group, Named, Run, broadcast, by_axis, named
from mylib.registry.definition.matcher import Term, holds

_FEATURES, _VALUES = "features", "values"
_MOST_VIEWS = 4  # between the weights and their product


class Frame(NamedTuple):
    """The softmax's axes, and how the op's operands fold them."""

    axes: tuple[Axis, ...]
    batch: list[Group]
    queries: Group
    keys: Group

    @staticmethod
    def plain(scores: Term) -> Frame | None:
        """With the queries and the keys on the last two axes."""
        if len(scores.shape) < 2 or (found := _named(scores)) is None:
            return None
        *batch, queries, keys = by_axis(scores.shape)
        return Frame(found.axes, batch, queries, keys)

    def mask(self, operand: Named) -> Term | None:
        return operand.broadcasting_to(*self.batch, self.queries, self.keys)


def scoring(scores: Term, dim: int) -> tuple[Frame, dict[str, Any]] | None:
    """Walks back from a softmax over `dim`: fills, biases, soft cap, scale, product."""
    if (start := _named(scores)) is None:
        return None
    walk, arguments = _Walk(start), {"fill": -math.inf}
    keeps, fills = walk.fills()
    biases, scale = walk.biases(), walk.scale()
    if walk.at.term.op == "tanh" and scale:
        arguments["softcap"] = scale
        walk.step_to(walk.at.operands()[0])
        scale *= walk.scale()
    product = walk.at.term
    is_whole = math.prod(product.shape) == math.prod(scores.shape) and len(product.shape) > 1
    if product.op != "matmul" or not is_whole or len(set(fills)) > 1:
        return None
    query, key = sorted(walk.at.factors(_FEATURES), key=lambda factor: factor.has(str(dim)))
    frame, features = _frame(start, dim, key), {_FEATURES: product.args[0].shape[-1]}
    operands = {
        "query": query.arranged(*frame.batch, frame.queries, features),
        "key": key.arranged(*frame.batch, frame.keys, features),
    }
    masks = [frame.mask(keep) for keep, _ in keeps], list(map(frame.mask, biases))
    is_exact = all(holds(dtype, product.dtype) for dtype in walk.dtypes)
    if None in (*operands.values(), *masks[0], *masks[1]) or not is_exact:
        return None
    if keeps:
        hidden: Any = [
            ~x if x and kept else x for x, (_, kept) in zip(masks[0], keeps, strict=True)
        ]
        arguments |= {"keep": ~sum(hidden[1:], hidden[0]), "fill": fills[0]}
    terms: Any = masks[1][::-1]
    arguments |= {"bias": sum(terms[1:], terms[0])} if terms else {}
    return frame, arguments | operands | {"scale": scale}


def products_with(weights: Term, frame: Frame) -> Iterator[tuple[Term, Term | None]]:
    """Each product of the weights with values, and those. None if it sums over another axis."""
    views = [Named(weights, frame.axes)]
    for _ in range(_MOST_VIEWS):
        ahead = (view.ahead(user) for view in views for user in view.term.users)
        views = list({view.term: view for view in (*views, *filter(None, ahead))}.values())
    for view in views:
        for product in [user for user in view.term.users if user.op == "matmul"]:
            is_shared = math.prod(view.term.shape[:-2]) != math.prod(product.shape[:-2])
            if len(view.axes) > 1 and not is_shared:
                yield from _with_values(view, product, frame)


def _with_values(weights: Named, product: Term, frame: Frame) -> Iterator[tuple[Term, Term | None]]:
    is_left = weights.term is product.args[0]
    *batch, rows, columns = weights.axes
    free, summed = (rows, columns) if is_left else (columns, rows)
    if summed != tuple(Run(name, size) for name, size in frame.keys.items() if size != 1):
        yield product, None
        return
    width = product.shape[-1 if is_left else -2]
    own, padding = (
        (Run(_VALUES, width),) * (width != 1),
        [()] * (len(product.shape) - len(batch) - 2),
    )
    order = 1 if is_left else -1
    value = broadcast(product.args[is_left], (*padding, *batch, *(summed, own)[::order]))
    result = Named(product, (*padding, *batch, *(free, own)[::order]))
    out = result.arranged(*frame.batch, frame.queries, {_VALUES: width})
    if out and (values := value.arranged(*frame.batch, frame.keys, {_VALUES: width})):
        yield out, values


def _named(term: Term) -> Named | None:
    return named(term, **{str(axis): size for axis, size in enumerate(term.shape)})


def _frame(scores: Named, dim: int, key: Named) -> Frame:
    """The queries are on an axis along which the keys do not vary. The op has two more at most."""
    others = by_axis(scores.term.shape)
    keys = others.pop(dim)
    shared = [group for group in others if not key.has(*group)]
    is_plain = dim == len(others) and shared[-1:] == others[-1:]
    longer = [] if is_plain else [group for group in shared if 1 not in group.values()]
    queries = (longer or shared or [{}])[-1]
    batch = [group for group in others if group is not queries]
    if len(batch) > 2:
        batch = [{name: size for group in batch[:-1] for name, size in group.items()}, batch[-1]]
    return Frame(scores.axes, batch, queries, keys)


class _Walk:
    """It passes through every view, and every cast between floats."""

    def __init__(self, start: Named) -> None:
        self.dtypes = [start.term.dtype]
        self.step_to(start)

    def step_to(self, at: Named) -> None:
        while _is_float_cast((at := at.source()).term):
            (at,) = at.operands()
            self.dtypes.append(at.term.dtype)
        self.at = at

    def fills(self) -> tuple[list[tuple[Named, bool]], list[float]]:
        """Each mask with whether it is true where scores are kept, and the numbers."""
        keeps, fills = [], []
        while self.at.term.op == "where" and len(operands := self.at.operands()) == 2:
            _, chosen, otherwise = self.at.term.args
            keeps.append((operands[0], kept := isinstance(chosen, Term)))
            fills.append(1.0 * (otherwise if kept else chosen))
            self.step_to(operands[1])
        return keeps, fills

    def biases(self) -> list[Named]:
        biases = []
        while self.at.term.op == "add" and len(pair := self.at.operands()) == 2:
            scores, bias = pair if _leads_to_product(pair[0].term) else pair[::-1]
            biases.append(bias)
            self.step_to(scores)
        return biases

    def scale(self) -> float:
        factor = 1.0
        while self.at.term.op == "mul" and len(operands := self.at.operands()) == 1:
            factor *= self.at.term.args[1]
            self.step_to(operands[0])
        return factor


def _is_float_cast(term: Term) -> bool:
    return term.op == "cast" and term.args[0].dtype.is_floating_point


def _leads_to_product(term: Term, sums: int = 2) -> bool:
    while (
        term.op in ("tanh", "reshape", "permute")
        or _is_float_cast(term)
        or (term.op == "mul" and not isinstance(term.args[1], Term))
    ):
        term = term.args[0]
    if term.op == "add" and sums and isinstance(term.args[1], Term):
        return any(_leads_to_product(arg, sums - 1) for arg in term.args)
    return term.op == "matmul"
