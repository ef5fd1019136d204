"""Reading a layer of experts backwards, from its weighted sum.

Its products either gather a weight for each slot, or are grouped products of slots that were sorted
by expert. The indices are `t` for tokens, `k` for their slots, and `i` and `o` for a product's
input and output features.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from mylib.kernels.kit import steps as kit
from mylib.kernels.matmul import formats
from mylib.kernels.matmul.formats.reading import without
from mylib.kernels.moe.libraries import GROUPED_MATMULS
from mylib.registry.definition.axes import Named, named
from mylib.registry.definition.matcher import Found, Guess, Term

NO_WHOLE_LAYER = (
    "a grouped product is taken only in a whole layer: tokens sorted by expert, two products with "
    "steps between them, and the weighted sum"
)
_VIEWS = ("reshape", "permute", "expand")
_MOST_TERMS = 128  # between the products


class _Slots(NamedTuple):
    t: Any
    k: Any
    order: Term | None
    """The `sort` of their experts, if the products take them in that order."""


class _Product(NamedTuple):
    x: Named
    depth: Any
    weight: Term
    """[experts, o, i]"""
    bias: Term | None
    chosen: Term
    """[t, k]"""


def from_the_sum(anchor: Term) -> Iterator[Found | str]:
    outs = [anchor, *(user for user in anchor.users if user.op == "reshape")]
    for out in (out for out in outs if out.shape and out.dtype.is_floating_point):
        t, width = math.prod(out.shape[:-1]), out.shape[-1]
        for rows, factors, k in _weighted(named(anchor, t=t, o=width)):
            shares = factors.in_order(casts=True, t=t, k=k)
            layer = shares and _unsorted_layer(rows.source(casts=True), t, k, width)
            if isinstance(layer, str):
                yield layer
            elif shares and layer:
                slots = (*out.shape[:-1], k)
                layer |= {"x": layer["x"].reshape(out.shape), "shares": shares.reshape(slots)}
                layer["chosen"] = layer["chosen"].reshape(slots)
                results = [out, *(user for user in out.users if user.op == "cast")]
                yield from (Found(y, **layer) for y in results if y.dtype == layer["x"].dtype)


def from_the_scatter(anchor: Term) -> Iterator[Found | str]:
    """Each sorted slot's row, times its share, is added to its token's."""
    if (added := _added_rows(anchor)) is None or not _is_full_of(anchor.args[0], 0):
        return
    (token, rows), (t, width) = added, anchor.shape
    k, sort = token.attrs.get("other"), _sort_behind(token.args[0]) if token.args else None
    if sort is None or type(k) is not int or not _is_token_of(token, _Slots(t, k, sort)):
        return
    slots, total = _Slots(t, k, sort), named(without(rows, "cast"), t=t, k=k, o=width)
    pair = total.operands() if total and total.term.op == "mul" else []
    for results, factors in (pair, pair[::-1]) if len(pair) == 2 else ():
        picked = factors.in_order(casts=True, t=t, k=k) or rows
        shares = _rows_picked(without(picked, "cast"))
        if not shares or not _is_result(shares[1], sort, 1) or math.prod(shares[0].shape) != t * k:
            continue
        layer = _layer(results.source(casts=True), slots, width)
        if isinstance(layer, str):
            yield layer
        elif layer:
            outs = [anchor, *(user for user in anchor.users if user.op == "cast")]
            layer["shares"] = shares[0].reshape((t, k))
            # Such a cast may round to less than the op does.
            kind = Guess if "cast" in (rows.op, picked.op) else Found
            yield from (kind(y, **layer) for y in outs if y.dtype == layer["x"].dtype)


def _added_rows(call: Term) -> tuple[Term, Term] | None:
    """The indices and the rows, for `scatter_add` or `index_add` along a matrix's first axis."""
    if len(call.args) != 3 or len(call.shape) != 2 or call.args[2].shape[1:] != call.shape[1:]:
        return None
    if call.op == "index_put":
        is_plain = call.attrs["accumulate"] and call.attrs["indices"] == (torch.Tensor,)
    else:
        is_plain = call.attrs["dim"] == 0 and call.attrs.get("alpha", 1) == 1
    index, rows = call.args[1:]
    index = _one_for_each_row(index, rows.shape) if call.op == "scatter_add" else index
    return (index, rows) if is_plain and index and index.shape == rows.shape[:1] else None


def _one_for_each_row(index: Term, shape: tuple[Any, ...]) -> Term | None:
    """The vector that was expanded to the indices of `gather` or `scatter_add`."""
    column = without(index, "expand")
    fits = index.shape == shape and column.shape == (shape[0], *[1] * (len(shape) - 1))
    return column.reshape(shape[:1]) if fits else None


def _rows_picked(term: Term) -> tuple[Term, Term] | None:
    """The table and a vector of indices, however its rows are picked."""
    if _picks_rows(term):
        table, index = term.args
        return (table, index.reshape(index.shape[:1])) if set(index.shape[1:]) <= {1} else None
    if term.op != "gather" or term.attrs["dim"] != 0 or term.shape[1:] != term.args[0].shape[1:]:
        return None
    index = _one_for_each_row(term.args[1], term.shape)
    return (term.args[0], index) if index else None


def _is_full_of(term: Term, value: int) -> bool:
    return term.op == "full" and term.attrs["fill_value"] == value


def _weighted(total: Named | None) -> Iterator[tuple[Named, Named, Any]]:
    """Each reading as rows times their shares, with the number of slots."""
    if total is None:
        return
    term, pair = total.term, []
    if _is_matmul(term):
        pair, k = total.factors("k"), term.args[0].shape[-1]
    elif term.op == "sum" and len(dims := term.attrs["dim"]) == 1:
        product, k = total.summands("k").source(casts=True), term.args[0].shape[dims[0]]
        pair = product.operands() if product.term.op == "mul" else []
    if len(pair) == 2:
        yield from ((pair[0], pair[1], k), (pair[1], pair[0], k))


def _unsorted_layer(rows: Named, t: Any, k: Any, width: Any) -> dict[str, Any] | str | None:
    slots, results = _Slots(t, k, None), rows
    if rows.term.op == "index_put" and rows.is_in_order(t=t, k=k, o=width):
        slots = _Slots(t, k, _unsorted_by(rows.term))
        if slots.order is None or rows.term.shape != (t * k, width):
            return None
        results = Named(rows.term.args[2], rows.axes)
    return _layer(results, slots, width)


def _layer(results: Named, slots: _Slots, width: Any) -> dict[str, Any] | str | None:
    """The op's arguments, but for the shares."""
    (t, k), down = slots[:2], _product(results, slots, width)
    if down is None or not (hidden := down.x.in_order(t=t, k=k, i=down.depth)):
        return None
    gate = _gate(hidden, down.depth)
    if gate is None:
        return "what lies between the experts' products is not steps of the first alone"
    read = (named(y, t=t, k=k, o=y.shape[-1]) for y in gate.results)
    first = [y and _product(y, slots, y.term.shape[-1]) for y in read]
    products = [product for product in first if product and product.depth == width]
    tokens = {_tokens(product.x, slots, width) for product in products}
    if len(products) != len(first) or len(tokens) != 1 or (x := tokens.pop()) is None:
        return None
    weights = [product.weight for product in (*products, down)]
    if len({w.shape[0] for w in weights}) > 1 or any(p.chosen is not down.chosen for p in products):
        return None
    if len(products) == 2 and (products[0].bias or products[1].bias):
        return "the experts' gates have a weight of their own, and a bias"
    if not (stored := _stored(weights)):
        return "the experts' weights differ in format"
    format, (*gates, up, last) = stored
    biases = {"up_bias": products[0].bias, "down_bias": down.bias}
    return biases | {
        "x": x,
        "chosen": down.chosen,
        "up": up,
        "down": last,
        "gate": gates[0] if gates else (),
        "steps": gate.steps,
        "format": format,
        "interleaved": gate.interleaved,
        # A grouped product has no group for such a slot. Gathering its bias would raise.
        "drops": slots.order is not None and not any(biases.values()),
    }


def _stored(weights: list[Term]) -> tuple[str, list[list[Term]]] | None:
    """Their one format, and the tensors of each, which start with an axis of experts."""
    found = [_stored_alone(weight) for weight in weights]
    names = {format for format, _ in found}
    return (names.pop(), [parts for _, parts in found]) if len(names) == 1 else None


def _stored_alone(weight: Term) -> tuple[str, list[Term]]:
    count, features, depth = weight.shape
    format, parts = formats.stored(weight.reshape((count * features, depth)))
    if format == "float" or not formats.named(format).is_by_row:
        return "float", [weight]
    return format, [part.reshape((count, features, *part.shape[1:])) for part in parts]


# One product


def _product(result: Named, slots: _Slots, width: Any) -> _Product | None:
    result = result.source()
    if result.term.op == "add" and len(pair := result.operands()) == 2:
        for plain, addend in (pair, pair[::-1]):
            product, bias = _product(plain, slots, width), _gathered(addend, slots, o=width)
            if product and bias and product.bias is None and bias[1] is product.chosen:
                fits = bias[0].shape[0] == product.weight.shape[0]
                return product._replace(bias=bias[0]) if fits else None
    if slots.order is not None:
        is_plain = result.is_in_order(t=slots.t, k=slots.k, o=width)
        is_grouped = result.term.op in GROUPED_MATMULS
        return _grouped(result.term, slots) if is_plain and is_grouped else None
    if not _is_matmul(result.term):
        return None
    pair, depth = result.factors("i"), result.term.args[0].shape[-1]
    for x, weight in (pair, pair[::-1]):
        if found := _gathered(weight, slots, o=width, i=depth):
            return _Product(x, depth, found[0], None, found[1])
        if found := _gathered(weight, slots, i=depth, o=width):
            return _Product(x, depth, found[0].mT, None, found[1])
    return None


def _is_matmul(term: Term) -> bool:
    return term.op == "matmul" and len(term.shape) >= 2


def _gathered(value: Named, slots: _Slots, **sizes: Any) -> tuple[Term, Term] | None:
    """The table and the experts, if each slot has its expert's entry."""
    value = value.source()
    if not _picks_rows(value.term) or not value.is_in_order(t=slots.t, k=slots.k, **sizes):
        return None
    table, ids = value.term.args
    if slots.order is not None:
        if not _is_result(ids, slots.order, 0):
            return None
        ids = slots.order.args[0]
    return (table, ids.reshape(slots[:2])) if table.shape[1:] == (*sizes.values(),) else None


def _picks_rows(term: Term) -> bool:
    is_plain = term.op == "index" and term.attrs["indices"] == (torch.Tensor,)
    return is_plain and term.args[1].dtype in (torch.int32, torch.int64)


def _tokens(value: Named, slots: _Slots, width: Any) -> Term | None:
    """The layer's input, if each slot has its token's row."""
    if slots.order is None:
        return value.in_order(t=slots.t, i=width)
    rows = value.term.args[0] if value.term.op == "cast" else value.term
    x, token = _rows_picked(rows) or (None, None)
    if x and token and x.shape == (slots.t, width) and _is_token_of(token, slots):
        return x.cast(value.term.dtype)
    return None


def _is_token_of(token: Term, slots: _Slots) -> bool:
    """Whether it is `order // k`."""
    assert slots.order is not None
    is_floor = token.op == "floor_divide" or token.attrs.get("rounding_mode") in ("floor", "trunc")
    return (
        is_floor and token.attrs["other"] == slots.k and _is_result(token.args[0], slots.order, 1)
    )


# Sorted slots


def _unsorted_by(scatter: Term) -> Term | None:
    """The sort that `blank[order] = rows` undoes."""
    if scatter.attrs["indices"] != (torch.Tensor,) or scatter.attrs["accumulate"]:
        return None
    _, order, rows = scatter.args
    sort = _sort_behind(order)
    return (
        sort
        if sort and sort.args[0].shape == scatter.shape[:1] and rows.shape == scatter.shape
        else None
    )


def _sort_behind(order: Term) -> Term | None:
    """The ascending sort of a vector of integers, of which these are the indices."""
    sort = order.args[0] if order.op == "getitem" else order
    if sort.op != "sort" or sort.attrs["descending"] or not _is_result(order, sort, 1):
        return None
    ids = sort.args[0]
    return sort if len(ids.shape) == 1 and ids.dtype in (torch.int32, torch.int64) else None


def _is_result(term: Term, sort: Term, index: int) -> bool:
    return term.op == "getitem" and term.args[0] is sort and term.attrs["1"] == index


def _grouped(call: Term, slots: _Slots) -> _Product | None:
    assert slots.order is not None
    if len(call.args) != 3 or call.attrs.get("bias") or len(call.args[1].shape) != 3:
        return None
    x, weight, ends = call.args
    rows = named(x, t=slots.t, k=slots.k, i=weight.shape[1])
    if not rows or call.dtype != x.dtype or not _counts(ends, slots.order, weight.shape[0]):
        return None
    return _Product(rows, weight.shape[1], weight.mT, None, slots.order.args[0].reshape(slots[:2]))


def _counts(ends: Term, sort: Term, experts: Any) -> bool:
    """Whether it tells where each expert's slots end."""
    counts = _uncast(_uncast(ends).args[0]) if _uncast(ends).op == "cumsum" else ends
    if counts.op == "scatter_add" and counts.shape == (experts,):
        blank, ids, ones = counts.args
        fits = _is_full_of(blank, 0) and _is_full_of(ones, 1) and counts.dtype.itemsize >= 4
    elif counts.op == "histc" and experts != 1:  # one bin would take its range from the data
        ids, bins = counts.args[0], [counts.attrs[key] for key in ("bins", "min", "max")]
        # With the higher limit, the last expert would also get an index that is past it.
        is_in_range = bins[2] == experts and _picks_among(sort.args[0], experts)
        fits = bins[:2] == [experts, 0] and (bins[2] == experts - 1 or is_in_range)
    else:
        return False
    return fits and (_uncast(ids) is sort.args[0] or _is_result(_uncast(ids), sort, 0))


def _picks_among(ids: Term, experts: Any) -> bool:
    ids = without(ids, "reshape", "cast")
    choice = ids.args[0] if ids.op == "getitem" else ids
    return (
        choice.op == "topk"
        and _is_result(ids, choice, 1)
        and choice.args[0].shape[choice.attrs["dim"]] == experts
    )


def _uncast(term: Term) -> Term:
    """Fewer than 32 bits might not hold a count."""
    while term.op == "cast" and term.dtype.itemsize >= 4:
        term = term.args[0]
    return term


# Between the products


class _Gate(NamedTuple):
    results: list[Term]
    """Of the one or two first products."""
    steps: str
    interleaved: bool


def _gate(hidden: Term, width: Any) -> _Gate | None:
    inputs = _inputs_of(hidden)
    if not 1 <= len(inputs) <= 2 or any(y.shape[-1:] != (width,) for y in inputs):
        return None
    results, interleaved = inputs, False
    if all(y.op == "slice" for y in inputs):
        inputs = sorted(inputs, key=lambda y: y.attrs["start"] != 0)
        whole = inputs[0].args[0]
        places = [(y.attrs["start"], y.attrs["step"]) for y in inputs if y.args[0] is whole]
        results, interleaved = [whole], places == [(0, 2), (1, 2)]
        if whole.shape != (*inputs[0].shape[:-1], 2 * width) or not (
            interleaved or places == [(0, 1), (width, 1)]
        ):
            return None
    for cut in inputs[0].cuts(*inputs[1:]):
        is_plain = not cut.operands and not kit.has_positions(cut.steps)
        if cut.out is hidden and is_plain and hidden.dtype == inputs[0].dtype:
            return _Gate(results, cut.steps, interleaved)
    return None


def _inputs_of(hidden: Term) -> list[Term]:
    """The products, or the halves of one, that elementwise work before this term starts from."""
    seen, inputs = [hidden], []
    for term in seen:
        args = [arg for arg in term.args if isinstance(arg, Term) and arg.shape]
        has_bias = term.op == "add" and any(_picks_rows(without(x, *_VIEWS)) for x in args)
        if has_bias or term.op in (*_VIEWS, *GROUPED_MATMULS, "slice", "matmul"):
            inputs.append(term)
        elif len(seen) < _MOST_TERMS:
            seen += [arg for arg in args if arg not in seen]
    return inputs
