"""Arithmetic in the normal form: only `add`, `mul` and a few functions, with explicit casts.

Sums and products stay binary, as the user grouped them. The unifier looks through the grouping.
"""

import math
import operator
from typing import Any

import torch

from mylib.compile_backend.form.terms import Term, adds_leading_units, broadcast_shape
from mylib.registry.numbers import Varying

_LARGEST_UNROLLED_POWER = 3


def add(left: Any, right: Any, dtype: torch.dtype) -> Term:
    return _commutative("add", 0, left, right, dtype)


def mul(left: Any, right: Any, dtype: torch.dtype) -> Term:
    product = _commutative("mul", 1, left, right, dtype)
    return _as_softmax(product) or _as_mean(product) or product


def reciprocal(x: Any, dtype: torch.dtype) -> Any:
    if not isinstance(x, Term):
        if float(x) != 0:
            return 1 / x
        infinity = math.copysign(math.inf, x)
        return Varying(infinity, operator.truediv, (1, x)) if isinstance(x, Varying) else infinity
    x = x.cast(dtype)
    if x.op == "sqrt":
        return unary("rsqrt", x.args[0], dtype)
    if x.op == "add" and x.args[1] == 1 and x.args[0].op == "exp":
        return unary("sigmoid", _negated(x.args[0].args[0]), dtype)
    return unary("reciprocal", x, dtype)


def power(x: Term, exponent: float, dtype: torch.dtype) -> Term | None:
    if exponent < 0 and (positive := power(x, -exponent, dtype)):
        return reciprocal(positive, dtype)
    if exponent == 0.5:
        return unary("sqrt", x, dtype)
    if exponent not in range(1, _LARGEST_UNROLLED_POWER + 1):
        return None
    result = x.cast(dtype)
    for _ in range(int(exponent) - 1):
        result = mul(result, x, dtype)
    return result


def unary(op: str, x: Term, dtype: torch.dtype) -> Term:
    return x.graph.add(op, (x.cast(dtype),), {}, x.shape, dtype)


def where(condition: Term, chosen: Any, otherwise: Any, dtype: torch.dtype) -> Term:
    if condition.op == "not":
        return where(~condition, otherwise, chosen, dtype)
    values = [x.cast(dtype) if isinstance(x, Term) else x for x in (chosen, otherwise)]
    return _broadcasting("where", [condition, *values], dtype)


def _negated(x: Term) -> Term:
    if x.op == "mul" and not isinstance(x.args[1], Term):
        return mul(x.args[0], -x.args[1], x.dtype)
    return mul(x, -1, x.dtype)


def _commutative(op: str, identity: int, left: Any, right: Any, dtype: torch.dtype) -> Term:
    if not isinstance(left, Term):
        left, right = right, left
    if isinstance(right, Term):
        return _broadcasting(op, [left.cast(dtype), right.cast(dtype)], dtype)
    if right == identity:
        return left.cast(dtype)
    return _broadcasting(op, [left.cast(dtype), right], dtype)


def _broadcasting(op: str, args: list[Any], dtype: torch.dtype) -> Term:
    """Drops the views of operands that broadcasting makes needless."""
    shape = broadcast_shape(args)
    for index in reversed(range(len(args))):
        while _only_broadcasts(arg := args[index]):
            plainer = [*args[:index], arg.args[0], *args[index + 1 :]]
            if broadcast_shape(plainer) != shape:
                break
            args = plainer
    return args[0].graph.add(op, args, {}, shape, dtype)


def _only_broadcasts(arg: Any) -> bool:
    if not isinstance(arg, Term):
        return False
    return arg.op == "expand" or (arg.op == "reshape" and adds_leading_units(arg))


def _as_mean(product: Term) -> Term | None:
    total, factor = product.args if product.op == "mul" else (product, None)
    if total.op != "sum" or type(factor) is not float:
        return None
    count = math.prod(total.args[0].shape[dim] for dim in total.attrs["dim"])
    if not isinstance(count, int) or not math.isclose(count * factor, 1, rel_tol=1e-12):
        return None
    return total.graph.add("mean", total.args, total.attrs, total.shape, total.dtype)


def _as_softmax(product: Term) -> Term | None:
    """exp(x - max(x)) / sum(exp(x - max(x))), as ATen decomposes a softmax."""
    match product.op, product.args:
        case "mul", (
            Term(op="exp", args=(Term(op="add", args=(x, Term(op="mul", args=(peak, -1)))),)) as e,
            Term(op="reciprocal", args=(Term(op="sum") as total,)),
        ) if total.args[0] is e and peak.op == "amax" and peak.args[0] is x:
            dims = total.attrs["dim"]
            if len(dims) == 1 and peak.attrs["dim"] == dims:
                return x.graph.add("softmax", (x,), {"dim": dims[0]}, x.shape, x.dtype)
    return None
