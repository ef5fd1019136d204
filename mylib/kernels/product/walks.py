"""Finding products with steps. Each walk gives every cut, and the backend picks."""

import math
from collections.abc import Iterator
from typing import Any

from mylib.kernels.kit import steps as kit
from mylib.kernels.product import formats
from mylib.registry.matcher import Cut, Found, Term, holds


def linear(product: Term) -> Iterator[Found]:
    yield from (found for found in _single(product) if found.arguments["format"] != "int8")


def int8_linear(product: Term) -> Iterator[Found]:
    yield from (found for found in _single(product) if found.arguments["format"] == "int8")


def gated_linear(product: Term) -> Iterator[Found]:
    if not _has_weight(product):
        return
    format, gate = _stored(product)
    siblings = _siblings(product)
    later = siblings[siblings.index(product) + 1 :]
    for up in [other for other in later if other.shape == product.shape][:1]:
        weights = {"gate_weight": gate, "up_weight": _stored(up).parts}
        yield from (_found(product, cut, **weights, format=format) for cut in _cuts(product, up))
    yield from _packed(product)


def qkv_linear(product: Term) -> Iterator[Found]:
    siblings = _siblings(product) if _has_weight(product) else []
    if len(siblings) != 3 or product is not siblings[0]:
        return
    cuts = [cut for sibling in siblings for cut in _by_column(sibling)[-1:]]
    if len(cuts) != 3 or len({cut.out.shape[:-1] for cut in cuts}) != 1:
        return
    arguments: dict[str, Any] = {"format": _stored(product).format}
    for name, sibling, cut in zip("qkv", siblings, cuts, strict=True):
        arguments[f"{name}_weight"] = _stored(sibling).parts
        arguments |= {f"{name}_steps": cut.steps, f"{name}_operands": cut.operands}
    yield Found(*(cut.out for cut in cuts), x=_input(product, cuts[0]), **arguments)


def _single(product: Term) -> Iterator[Found]:
    if _has_weight(product):
        format, parts = _stored(product)
        yield from (_found(product, cut, weight=parts, format=format) for cut in _cuts(product))


def _packed(product: Term) -> Iterator[Found]:
    """One weight holds the gate's rows and the others, and the result is cut in halves."""
    (format, parts), features = _stored(product), product.shape[-1]
    for before in _by_column(product):
        pieces = [user for user in before.out.users if _is_half(user, features)]
        halves = {piece.attrs["start"]: piece for piece in pieces}
        half = features // 2
        if halves.keys() != {0, half} or before.out.dtype != product.dtype:
            continue
        x, y = (_columns(before, start, half) for start in (0, half))
        gate, up = ([part.narrow(0, start, half) for part in parts] for start in (0, half))
        for after in _cuts(halves[0], halves[half]):
            if cut := kit.chained(after, x=x, y=y):
                yield _found(product, cut, gate_weight=gate, up_weight=up, format=format)


def _is_half(term: Term, features: Any) -> bool:
    if term.op != "slice" or not isinstance(features, int):
        return False
    along_features = term.attrs["dim"] == len(term.shape) - 1 and term.attrs["step"] == 1
    return along_features and 2 * term.shape[-1] == features


def _columns(cut: Cut, start: int, count: int) -> Cut:
    operands = [x if math.prod(x.shape) == 1 else x.narrow(-1, start, count) for x in cut.operands]
    return cut._replace(operands=operands)


def _cuts(*anchors: Term) -> list[Cut]:
    """None ends by widening its result: what reads that next can widen it, from fewer bytes."""
    return [
        cut
        for cut in anchors[0].cuts(*anchors[1:])
        if cut.out.op != "cast" or not holds(cut.out.dtype, cut.out.args[0].dtype)
    ]


def _by_column(product: Term) -> list[Cut]:
    """The cuts that treat all rows alike, as scales and biases do."""
    return [
        cut
        for cut in _cuts(product)
        if all(set(x.shape[:-1]) <= {1} for x in cut.operands) and not kit.has_positions(cut.steps)
    ]


def _found(product: Term, cut: Cut, **weights: Any) -> Found:
    return Found(cut.out, x=_input(product, cut), steps=cut.steps, operands=cut.operands, **weights)


def _input(product: Term, cut: Cut) -> Term:
    x = product.args[0]
    return x.reshape(cut.out.shape[:-1] + x.shape[-1:])


def _has_weight(product: Term) -> bool:
    return len(product.args[1].shape) == 2


def _stored(product: Term) -> formats.Stored:
    return formats.stored(product.args[1].mT)


def _siblings(product: Term) -> list[Term]:
    """The products of its input with weights of its format, itself among them."""
    x, format = product.args[0], _stored(product).format
    products = (user for user in x.users if user.op == "matmul" and user.args[0] is x)
    return [other for other in products if _has_weight(other) and _stored(other).format == format]
