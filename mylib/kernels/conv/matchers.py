"""Finding a convolution with any zeros before it, and any crop, norm and steps after it."""

from collections.abc import Iterator
from itertools import chain
from typing import Any

from torch import Tensor

from mylib.kernels.kit import steps as kit
from mylib.registry.definition.matcher import Found, Term, holds


def conv(anchor: Term) -> Iterator[Found | str]:
    attrs, axes = anchor.attrs, len(anchor.shape) - 2
    if attrs["transposed"] or axes > 2:
        yield "transposed and three-axis convolutions are left to Inductor"
        return
    lists = {name: [*attrs[name]] * axes for name in ("stride", "padding", "dilation")}
    numbers = {name: values[:axes] for name, values in lists.items()}
    if not all(isinstance(n, int) for n in [attrs["groups"], *chain(*numbers.values())]):
        yield "its stride, padding, dilation or groups change from call to call"
        return
    x, weight, *bias = anchor.args
    given = numbers | {"weight": weight, "groups": attrs["groups"]}
    given |= {"bias": bias[0]} if attrs["bias"] is Tensor else {}
    sides = [side for side in numbers["padding"] for _ in range(2)]
    for source, padded in _inputs(x, sides):
        for out, padding in _crops(anchor, padded, numbers["stride"]):
            plain = padding[::2] if padding[::2] == padding[1::2] else padding
            yield from _endings(out, given | {"x": source, "padding": plain})


def _inputs(x: Term, sides: list[int]) -> Iterator[tuple[Term, list[int]]]:
    """As it is, and from before a padding with zeros."""
    yield x, sides
    if x.op == "constant_pad_nd" and x.attrs["value"] == 0:
        last_first = [*x.attrs["pad"], *[0] * (len(sides) - len(x.attrs["pad"]))]
        if len(last_first) == len(sides) and all(type(n) is int and n >= 0 for n in last_first):
            extra = last_first[2:] + last_first[:2]
            yield x.args[0], [a + b for a, b in zip(sides, extra, strict=True)]


def _crops(out: Term, sides: list[int], stride: list[int]) -> Iterator[tuple[Term, list[int]]]:
    """As it is, and without its last outputs, which is how a causal convolution is written."""
    yield out, sides
    last = len(out.shape) - 1
    for user in (user for user in out.users if user.op == "slice"):
        after = sides[-1] - (out.shape[-1] - user.shape[-1]) * stride[-1]
        is_head = [user.attrs[key] for key in ("dim", "start", "step")] == [last, 0, 1]
        if is_head and getattr(after, "is_number", True) and after >= 0 and user.shape[-1] != 0:
            yield user, [*sides[:-1], int(after)]


def _endings(out: Term, arguments: dict[str, Any]) -> Iterator[Found]:
    if (found := _batch_norm(out)) and not found[0].before_tie:  # folding it changes the last bit
        yield Found(out, **arguments)
        out, arguments = found[0], arguments | found[1]
    for cut in out.cuts():
        widens = cut.out.op == "cast" and holds(cut.out.dtype, cut.out.args[0].dtype)
        if cut.out.shape == out.shape and not widens and not kit.has_positions(cut.steps):
            yield Found(cut.out, **arguments, steps=cut.steps, operands=cut.operands)


def _batch_norm(out: Term) -> tuple[Term, dict[str, Any]] | None:
    """`(out - mean) * rsqrt(variance + eps) * weight + bias`, where the last two may be missing."""
    y = next((u for u in out.users if u.op == "cast" and holds(u.dtype, out.dtype)), out)
    others: list[Term] = []
    for op in ("add", "mul", "mul", "add"):
        user = y.users[0] if len(y.users) == 1 else None
        if user is None or user.op != op or user.shape != out.shape:
            break
        other = user.other(y)
        if not others:
            is_negated = isinstance(other, Term) and other.op == "mul" and other.args[1] == -1
            other = other.args[0] if is_negated else None
        if (vector := _per_channel(other, out)) is None:
            break
        y, others = user, [*others, vector]
    y = next((u for u in y.users if u.op == "cast" and u.dtype == out.dtype), y)
    match others:
        case [mean, Term(op="rsqrt", args=(Term(op="add", args=(variance, eps)),)), *affine] if (
            type(eps) is float and y.dtype == out.dtype
        ):
            return y, {"norm": [mean, _narrowest(variance), *affine], "eps": eps}
    return None


def _per_channel(value: Any, out: Term) -> Term | None:
    """The vector of which `value` is a view along the channels of `out`."""
    column = (out.shape[1], *[1] * (len(out.shape) - 2))
    if not isinstance(value, Term) or value.shape not in (column, (1, *column)):
        return None
    view = _narrowest(value)
    is_vector = view.op == "reshape" and view.args[0].shape == column[:1]
    return _narrowest(view.args[0]) if is_vector else None


def _narrowest(term: Term) -> Term:
    while term.op == "cast" and holds(term.dtype, term.args[0].dtype):
        term = term.args[0]
    return term
