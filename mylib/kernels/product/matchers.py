"""Walking outward from a product. Each matcher gives every length of walk; the backend picks."""

from collections.abc import Iterator
from typing import Any

import torch

from mylib.kernels.kit.activations import activations_of
from mylib.registry.matcher import Found, Term, holds


def linear(product: Term) -> Iterator[Found]:
    x, weight = product.args
    if len(weight.shape) == 2:
        yield from _epilogues(product, {"x": x, "weight": weight.mT})


def gated_linear(product: Term) -> Iterator[Found]:
    x, weight = product.args
    if not _has_float_weight(product):
        return
    for gate, gate_bias in _biased(product):
        for activation, gated in activations_of(gate):
            for out in (user for user in gated.users if user.op == "mul"):
                up, up_bias = _without_bias(out.other(gated))
                if (
                    up is not None
                    and up.args[0] is x
                    and up.args[1].shape == weight.shape
                    and _has_float_weight(up)
                ):
                    yield Found(
                        out,
                        x=x,
                        gate_weight=weight.mT,
                        up_weight=up.args[1].mT,
                        gate_bias=gate_bias,
                        up_bias=up_bias,
                        activation=activation,
                    )


def qkv_linear(product: Term) -> Iterator[Found]:
    x = product.args[0]
    siblings = [u for u in x.users if u.op == "matmul" and u.args[0] is x and _has_float_weight(u)]
    if len(siblings) != 3 or product is not siblings[0]:
        return
    outputs = []
    arguments: dict[str, Term | None] = {}
    for name, sibling in zip("qkv", siblings, strict=True):
        *_, (out, bias) = _biased(sibling)
        outputs.append(out)
        arguments |= {f"{name}_weight": sibling.args[1].mT, f"{name}_bias": bias}
    yield Found(*outputs, x=x, **arguments)


def int8_linear(product: Term) -> Iterator[Found]:
    x, weight = product.args
    if len(weight.shape) != 2:
        return
    features = weight.shape[1]
    if stored := _int8_behind(weight.mT):
        # It is scaled after the product, or in a backward pass before it.
        yield from _epilogues(product, {"x": x, "weight": stored})
        for out in (user for user in product.users if user.op == "mul"):
            if _is_row(scale := out.other(product), features):
                yield from _epilogues(out, {"x": x, "weight": stored, "scale": scale})
    elif decoded := _decoded(weight.mT):
        yield from _epilogues(product, {"x": x, **decoded})


def _has_float_weight(product: Term) -> bool:
    """An int8 weight is left to `int8_linear`: any other op would need a float copy of it."""
    weight = product.args[1]
    return len(weight.shape) == 2 and not (_int8_behind(weight.mT) or _decoded(weight.mT))


def _epilogues(out: Term, arguments: dict[str, Any]) -> Iterator[Found]:
    """The product alone, and with each further step: bias, activation, residual."""
    x = arguments["x"]
    yield Found(out, **arguments | {"x": x.reshape(out.shape[:-1] + x.shape[-1:])})
    if not arguments.keys() & {"activation", "residual"}:
        for name, result in activations_of(out):
            yield from _epilogues(result, arguments | {"activation": name})
    for user in out.users:
        if (
            user.op == "reshape"
            and user.shape[-1:] == out.shape[-1:]
            and "residual" not in arguments
        ):
            yield from _epilogues(user, arguments)
        elif (
            user.op == "add"
            and user.shape == (1,) * (len(user.shape) - len(out.shape)) + out.shape
            and isinstance(addend := user.other(out), Term)
        ):
            if _is_row(addend, out.shape[-1]) and not arguments.keys() & {"bias", "activation"}:
                yield from _epilogues(user, arguments | {"bias": addend})
            elif addend.shape == user.shape and addend is not out and "residual" not in arguments:
                yield from _epilogues(user, arguments | {"residual": addend})


def _biased(product: Term) -> Iterator[tuple[Term, Term | None]]:
    yield product, None
    for user in product.users:
        if user.op == "add" and _is_row(bias := user.other(product), product.shape[-1]):
            yield user, bias


def _without_bias(term: Any) -> tuple[Term | None, Term | None]:
    if isinstance(term, Term) and term.op == "matmul":
        return term, None
    if isinstance(term, Term) and term.op == "add":
        for arg in term.args:
            if (
                isinstance(arg, Term)
                and arg.op == "matmul"
                and _is_row(term.other(arg), arg.shape[-1])
            ):
                return arg, term.other(arg)
    return None, None


def _is_row(value: Any, features: Any) -> bool:
    return isinstance(value, Term) and value.shape == (features,)


def _int8_behind(term: Any) -> Term | None:
    """The int8 tensor that `term` is a cast of, whether it was transposed before or after."""
    if isinstance(term, Term) and term.op == "permute" and len(term.shape) == 2:
        stored = _int8_behind(term.args[0])
        return stored and stored.mT
    while isinstance(term, Term) and term.op == "cast" and _holds_int8(term.dtype):
        term = term.args[0]
        if term.dtype == torch.int8:
            return term
    return None


def _holds_int8(dtype: torch.dtype) -> bool:
    """And any difference of two."""
    return dtype.is_floating_point and dtype.itemsize > 1


def _decoded(weight: Term) -> dict[str, Term] | None:
    """The parts of `(int8 - zero_point) * scale`, in groups along each row."""
    rows, scaled = weight.shape[0], weight
    while scaled.op == "reshape" or (scaled.op == "cast" and scaled.dtype == weight.dtype):
        scaled = scaled.args[0]
    if scaled.op != "mul" or len(scaled.shape) not in (2, 3) or scaled.shape[0] != rows:
        return None
    if not holds(scaled.dtype, weight.dtype):  # the kernel would leave out that rounding
        return None
    per_group, groups = (*scaled.shape[:-1], 1), (rows, *scaled.shape[1:-1])
    for values in scaled.args:
        scale = scaled.other(values)
        if not isinstance(scale, Term) or not isinstance(values, Term) or scale.shape != per_group:
            continue
        parts = {"scale": scale.reshape(groups)}
        while values.op == "cast" and values.args[0].op == "add" and _holds_int8(values.dtype):
            values = values.args[0]
        if values.op == "add" and _is_negated(values.args[1]):
            values, zero_point = values.args[0], _int8_behind(values.args[1].args[0])
            if zero_point is None or zero_point.shape != per_group:
                continue
            parts["zero_point"] = zero_point.reshape(groups)
        if (stored := _int8_behind(values)) and stored.shape == scaled.shape:
            return {"weight": stored.reshape(weight.shape), **parts}
    return None


def _is_negated(value: Any) -> bool:
    return isinstance(value, Term) and value.op == "mul" and value.args[1] == -1
