"""Finding a convolution with any zeros before it, and any crop, norm and steps after it."""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

from torch import Tensor

from mylib.kernels.kit import steps as kit
from mylib.registry.definition.matcher import Found, Term, holds

VARYING_WINDOW = "its stride, padding, dilation or groups change from call to call"


def conv(anchor: Term) -> Iterator[Found | str]:
    attrs, axes = anchor.attrs, len(anchor.shape) - 2
    if attrs["transposed"]:
        return
    if axes > 2:
        yield "three-axis convolutions are left to Inductor"
        return
    lists = {name: [*attrs[name]] * axes for name in ("stride", "padding", "dilation")}
    numbers = {name: values[:axes] for name, values in lists.items()}
    if not all(isinstance(n, int) for n in [attrs["groups"], *chain(*numbers.values())]):
        yield VARYING_WINDOW
        return
    x, weight, *bias = anchor.args
    given = numbers | {"weight": weight, "groups": attrs["groups"]}
    given |= {"bias": bias[0]} if attrs["bias"] is Tensor else {}
    sides = [side for side in numbers["padding"] for _ in range(2)]
    for source, padded in _inputs(x, sides):
        for out, crop, found in _cropped_endings(anchor):
            padding = [*padded[:-1], padded[-1] - crop * numbers["stride"][-1]]
            if getattr(padding[-1], "is_number", True) and padding[-1] >= 0:
                padding = list(map(int, padding))
                plain = padding[::2] if padding[::2] == padding[1::2] else padding
                yield Found(out, **given | found | {"x": source, "padding": plain})


def _inputs(x: Term, sides: list[int]) -> Iterator[tuple[Term, list[int]]]:
    """As it is, and from before a padding with zeros."""
    yield x, sides
    if x.op == "constant_pad_nd" and x.attrs["value"] == 0:
        last_first = [*x.attrs["pad"], *[0] * (len(sides) - len(x.attrs["pad"]))]
        if len(last_first) == len(sides) and all(type(n) is int and n >= 0 for n in last_first):
            extra = last_first[2:] + last_first[:2]
            yield x.args[0], [a + b for a, b in zip(sides, extra, strict=True)]


Ending = tuple[Term, dict[str, Any]]
"""A result with the convolution's own axes, and the arguments that lead to it."""


def _cropped_endings(anchor: Term) -> Iterator[tuple[Term, Any, dict[str, Any]]]:
    """With how many of the last outputs are dropped, which is how a causal one is written."""
    for out, arguments in endings(anchor):
        yield out, 0, arguments
        # A crop may follow the steps, where no operand is as long as the result.
        if all(x.shape[-1:] in ((), (1,)) for x in arguments.get("operands", ())):
            for part, order in _crops(out):
                yield part.permute(order), anchor.shape[-1] - part.shape[order[-1]], arguments
    for part, order in _crops(anchor):
        crop = anchor.shape[-1] - part.shape[order[-1]]
        yield from ((out, crop, arguments) for out, arguments in endings(part, order))


def _crops(out: Term) -> Iterator[tuple[Term, list[int]]]:
    """The slices from the start of its last axis, each with the permute back to its order."""
    axes = list(range(len(out.shape)))
    for view in [out, *(user for user in out.users if user.op == "permute")]:
        order = axes if view is out else sorted(axes, key=view.attrs["dims"].__getitem__)
        for part in [user for user in view.users if user.op == "slice"]:
            is_head = [part.attrs[key] for key in ("dim", "start", "step")] == [order[-1], 0, 1]
            if is_head and 0 not in part.shape:
                yield part, order


def endings(out: Term, order: Sequence[int] | None = None) -> Iterator[Ending]:
    """With a batch norm and with steps. `order` permutes `out` to a convolution's axes."""
    arguments: dict[str, Any] = {}
    rank = len(out.shape)
    order = order or range(rank)
    is_plain = list(order) == sorted(order)
    # Folding a norm changes the last bit.
    if is_plain and (found := _batch_norm(out)) and not found[0].before_tie:
        yield out, {}
        out, arguments = found
    for cut in out.cuts():
        widens = cut.out.op == "cast" and holds(cut.out.dtype, cut.out.args[0].dtype)
        if cut.out.shape == out.shape and not widens and not kit.has_positions(cut.steps):
            operands = [
                x if is_plain else x.reshape((1,) * (rank - len(x.shape)) + x.shape).permute(order)
                for x in cut.operands
            ]
            yield cut.out.permute(order), arguments | {"steps": cut.steps, "operands": operands}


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
