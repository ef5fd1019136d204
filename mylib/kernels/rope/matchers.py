"""Finding a rotation around the `cat` that puts the two members of each pair together."""

from collections.abc import Iterator
from itertools import permutations
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mylib.kernels.rope.formulas import turned
from mylib.registry.definition.matcher import Found, Term, holds


class _Member(NamedTuple):
    """The first or the second member of each pair of features."""

    x: Term
    place: int
    interleaved: bool


class _Product(NamedTuple):
    sign: int
    member: _Member
    table: Term


def by_pairs(cat: Term) -> Iterator[Found]:
    """`a * cos - b * sin` beside `a * sin + b * cos`, with either sign of the sines."""
    if not (joined := _joined(cat)):
        return
    parts, interleaved = joined
    first, second = map(_two_products, parts)
    if not first or not second:
        return
    (a_cos, b_sin), (a_sin, b_cos) = first, second
    x, cos, sin = a_cos.member.x, a_cos.table, a_sin.table
    if (
        all(p.member.x is x and p.member.interleaved == interleaved for p in (*first, *second))
        and (a_cos.sign, b_cos.sign, b_sin.sign) == (1, 1, -a_sin.sign)
        and (b_cos.table, b_sin.table) == (cos, sin)
        and all(part.shape[:-1] == x.shape[:-1] for part in parts)
    ):
        how = {"interleaved": interleaved, "reverse": a_sin.sign == -1}
        for out, source in _ends(cat, x):
            yield Found(out, x=source, cos=cos, sin=sin, **how)


def by_features(cat: Term) -> Iterator[Found]:
    """`x * cos + turned(x) * sin`, where that is not the plain op's own spelling."""
    if not (joined := _joined(cat)) or not (member := _member(_signed(joined[0][1])[1])):
        return
    x, interleaved, is_back = member.x, joined[1], _signed(joined[0][1])[0] == -1
    for view in _later(cat):
        for product in (user for user in view.users if _multiplies_tensors(user)):
            sin = _narrowest(product.other(view))
            for total, cos in _sums_with(product, x):
                if not view.equals(_turned_back if is_back else turned, x, interleaved):
                    continue
                how = {"interleaved": interleaved, "reverse": is_back}
                for out, source in _ends(total, x):
                    if is_back or not total.dtype == source.dtype == cos.dtype == sin.dtype:
                        yield Found(out, x=source, cos=cos, sin=sin, **how)


def _turned_back(x: Tensor, interleaved: bool) -> Tensor:
    if interleaved:
        return torch.stack((x[..., 1::2], -x[..., ::2]), -1).flatten(-2)
    half = x.shape[-1] // 2
    return torch.cat((x[..., half:], -x[..., :half]), -1)


def _sums_with(product: Term, x: Term) -> Iterator[tuple[Term, Term]]:
    """Each `x * table + product`, with its table."""
    for total in product.users:
        if total.op == "add" and _multiplies_tensors(other := total.other(product)):
            for factor, table in permutations(other.args):
                if _narrowest(factor) is x and total.shape[:-1] == x.shape[:-1]:
                    yield total, _narrowest(table)


def _joined(cat: Term) -> tuple[list[Term], bool] | None:
    """The two parts, and whether they are stacked and so become neighbours."""
    if len(cat.args) != 2 or cat.attrs["dim"] != len(cat.shape) - 1:
        return None
    if cat.shape[-1] == 2 and all(part.op == "reshape" for part in cat.args):
        return [part.reshape(cat.shape[:-1]) for part in cat.args], True
    return list(cat.args), False


def _two_products(total: Term) -> list[_Product] | None:
    """A sum of a product with each member, in the members' order."""
    total = _narrowest(total)
    if total.op != "add":
        return None
    products = [p for arg in total.args if isinstance(arg, Term) and (p := _product(arg))]
    products.sort(key=lambda product: product.member.place)
    return products if [product.member.place for product in products] == [0, 1] else None


def _product(term: Term) -> _Product | None:
    sign, term = _signed(term)
    if not _multiplies_tensors(term):
        return None
    found = []
    for (own, factor), (other, table) in permutations(map(_signed, term.args)):
        member = _member(factor)
        if member and factor.shape == term.shape and table.shape[-1:] not in ((), (1,)):
            found.append(_Product(sign * own * other, member, table))
    return found[0] if found else None


def _member(term: Term) -> _Member | None:
    if term.op != "slice" or term.attrs["dim"] != len(term.shape) - 1:
        return None
    whole, start, step = term.args[0], term.attrs["start"], term.attrs["step"]
    length, width = term.shape[-1], whole.shape[-1]
    # Of a dynamic width there are several ways to say half. They agree wherever the graph runs.
    is_half = 2 * length == width or (not isinstance(width, int) and _halves(length, width))
    if not is_half or step not in (1, 2):
        return None
    if start != 0 and not (start == 1 if step == 2 else start + length == width):
        return None
    return _Member(_narrowest(whole), int(start != 0), step == 2)


def _halves(length: Any, width: Any) -> bool:
    """Whether `length` is half of an even `width`, as far as a few sizes tell."""
    gap = 2 * length - width
    return all(gap.subs(dict.fromkeys(width.free_symbols, size)) == 0 for size in (4, 6, 1000))


def _ends(term: Term, x: Term) -> Iterator[tuple[Term, Term]]:
    """Each later form of `term` that is like `x` or a wider copy of it, with that."""
    sources = [x, *(user for user in x.users if user.op == "cast" and holds(user.dtype, x.dtype))]
    for out in _later(term, x.dtype):
        if len(out.shape) == len(x.shape) and out.shape[:-1] == x.shape[:-1]:
            yield from ((out, source) for source in sources if source.dtype == out.dtype)


def _later(term: Term, least: torch.dtype | None = None) -> Iterator[Term]:
    """It and its reshapes and casts, down to the dtype `least`."""
    yield term
    for user in list(term.users):
        is_cast = user.op == "cast" and holds(user.dtype, least or term.dtype)
        if is_cast or user.op == "reshape":
            yield from _later(user, least)


def _signed(term: Term) -> tuple[int, Term]:
    sign = 1
    while (term := _narrowest(term)).op == "mul" and term.args[1] == -1:
        sign, term = -sign, term.args[0]
    return sign, term


def _narrowest(term: Term) -> Term:
    while term.op == "cast" and holds(term.dtype, term.args[0].dtype):
        term = term.args[0]
    return term


def _multiplies_tensors(term: Any) -> bool:
    return isinstance(term, Term) and term.op == "mul" and isinstance(term.args[1], Term)
