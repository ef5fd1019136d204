"""Walking outward from a product. Each matcher gives every length of walk; the backend picks."""

import itertools
from collections.abc import Iterator
from typing import Any

from mylib.kernels.kit.activations import activations_of
from mylib.kernels.matmul import formats
from mylib.registry.definition.matcher import Found, Term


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
    matmuls = [user for user in x.users if user.op == "matmul" and user.args[0] is x]
    siblings = list(itertools.islice(filter(_has_float_weight, matmuls), 4))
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
    format, parts = formats.stored(weight.mT)
    if format != "int8":
        return
    arguments = {"x": x, **dict(zip(("weight", "scale", "zero_point"), parts, strict=False))}
    yield from _epilogues(product, arguments)
    for out in (user for user in product.users if user.op == "mul" and len(parts) == 1):
        if _is_row(scale := out.other(product), weight.shape[1]):
            yield from _epilogues(out, arguments | {"scale": scale})


def _has_float_weight(product: Term) -> bool:
    """Ops that take only floats would need a float copy of any other weight."""
    weight = product.args[1]
    return len(weight.shape) == 2 and formats.stored(weight.mT).format == "float"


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
