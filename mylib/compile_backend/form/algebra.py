"""Arithmetic in the normal form: only `add`, `mul` and a few functions, with explicit casts.

Sums and products stay binary, as the user grouped them. The unifier looks through the grouping.
Each new term is held against `_IDENTITIES`, which name what several steps together compute.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mylib.compile_backend.form import shapes
from mylib.compile_backend.form.terms import Term
from mylib.registry.definition.matcher import holds
from mylib.registry.schema.numbers import Varying

_LARGEST_UNROLLED_POWER = 3


def add(left: Any, right: Any, dtype: torch.dtype) -> Term:
    return _commutative("add", 0, left, right, dtype)


def mul(left: Any, right: Any, dtype: torch.dtype) -> Term:
    return _commutative("mul", 1, left, right, dtype)


def reciprocal(x: Any, dtype: torch.dtype) -> Any:
    if isinstance(x, Term):
        return unary("reciprocal", x, dtype)
    if float(x) != 0:
        return 1 / x
    infinity = math.copysign(math.inf, x)
    return Varying(infinity, operator.truediv, (1, x)) if isinstance(x, Varying) else infinity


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
    return _elementwise(op, [x.cast(dtype)], dtype)


def where(condition: Term, chosen: Any, otherwise: Any, dtype: torch.dtype) -> Term:
    values = [x.cast(dtype) if isinstance(x, Term) else x for x in (chosen, otherwise)]
    return _elementwise("where", [condition, *values], dtype)


def reduction(op: str, x: Term, dims: tuple[int, ...]) -> Term:
    kept = tuple(1 if dim in dims else size for dim, size in enumerate(x.shape))
    return x.graph.add(op, (x,), {"dim": dims}, kept, x.dtype)


def variance(x: Term, dims: tuple[int, ...]) -> Term:
    centred = add(x, _negated(reduction("mean", x, dims)), x.dtype)
    return reduction("mean", mul(centred, centred, x.dtype), dims)


def complex_product(product: Term) -> Term | None:
    """`view_as_real(product)` in real arithmetic."""
    if product.op != "mul" or [x.dtype for x in product.operands] != [product.dtype] * 2:
        return None
    if any(map(_is_conjugate, product.operands)):  # which has no view as real numbers
        return None
    (a, b), (c, d) = ([x.as_real().select(-1, i) for i in (0, 1)] for x in product.operands)
    dtype = a.dtype
    real = add(mul(a, c, dtype), _negated(mul(b, d, dtype)), dtype)
    imaginary = add(mul(a, d, dtype), mul(b, c, dtype), dtype)
    parts = [part.reshape((*product.shape, 1)) for part in (real, imaginary)]
    attrs = {"tensors": (Tensor, Tensor), "dim": len(product.shape)}
    return product.graph.add("cat", parts, attrs, (*product.shape, 2), dtype)


def _is_conjugate(x: Term) -> bool:
    while x.op in ("reshape", "permute", "expand"):
        x = x.args[0]
    return x.node is None or x.node.meta["val"].is_conj()


def _negated(x: Term) -> Term:
    if x.op == "mul" and not isinstance(x.args[1], Term):
        return mul(x.args[0], -x.args[1], x.dtype)
    return mul(x, -1, x.dtype)


def _commutative(op: str, identity: int, left: Any, right: Any, dtype: torch.dtype) -> Term:
    if not isinstance(left, Term):
        left, right = right, left
    if isinstance(right, Term):
        return _elementwise(op, [left.cast(dtype), right.cast(dtype)], dtype)
    if right == identity:
        return left.cast(dtype)
    return _elementwise(op, [left.cast(dtype), right], dtype)


def _elementwise(op: str, args: list[Any], dtype: torch.dtype) -> Term:
    """Drops the views of operands that broadcasting makes needless."""
    shape = _broadcast(args)
    for index in reversed(range(len(args))):
        while _only_broadcasts(arg := args[index]):
            plainer = [*args[:index], arg.args[0], *args[index + 1 :]]
            if _broadcast(plainer) != shape:
                break
            args = plainer
    term = Term(args[0].graph, op, tuple(args), {}, shape, dtype)  # the graph may never hold it
    simpler = (identity(term) for identity in _IDENTITIES.get(op, ()))
    return next(filter(None, simpler), None) or term.graph.add(op, args, {}, shape, dtype)


def _broadcast(args: list[Any]) -> shapes.Shape:
    return shapes.broadcast(*(arg.shape for arg in args if isinstance(arg, Term)))


def _only_broadcasts(arg: Any) -> bool:
    if not isinstance(arg, Term) or arg.op not in ("expand", "reshape"):
        return False
    inner = arg.args[0].shape
    return arg.op == "expand" or arg.shape == (1,) * (len(arg.shape) - len(inner)) + inner


# Identities. Each gives a simpler term with the same value, or None.


def _as_rsqrt(inverse: Term) -> Term | None:
    (x,) = inverse.args
    return unary("rsqrt", x.args[0], x.dtype) if x.op == "sqrt" else None


def _as_sigmoid(inverse: Term) -> Term | None:
    match inverse.args[0]:
        case Term(op="add", args=(Term(op="exp", args=(x,)), 1)):
            return unary("sigmoid", _negated(x), inverse.dtype)
    return None


def _as_mean(product: Term) -> Term | None:
    total, factor = product.args
    if total.op != "sum" or type(factor) is not float:
        return None
    count = math.prod(total.args[0].shape[dim] for dim in total.attrs["dim"])
    if not isinstance(count, int) or not math.isclose(count * factor, 1, rel_tol=1e-12):
        return None
    return total.graph.add("mean", total.args, total.attrs, total.shape, total.dtype)


def _as_softmax(product: Term) -> Term | None:
    """exp(x - max(x)) / sum(exp(x - max(x))), as ATen decomposes a softmax."""
    match product.args:
        case (
            Term(op="exp", args=(shifted,)) as e,
            Term(op="reciprocal", args=(Term(op="sum", attrs={"dim": (dim,)}) as total,)),
        ) if total.args[0] is e and (x := _before_shift(shifted, dim)):
            # People subtract the maximum themselves too, which a softmax does not notice.
            narrow = x.args[0] if x.op == "cast" and holds(x.dtype, x.args[0].dtype) else x
            x = (_before_shift(narrow, dim) or x).cast(x.dtype)
            return x.graph.add("softmax", (x,), {"dim": dim}, x.shape, x.dtype)
    return None


def _before_shift(shifted: Term, dim: int) -> Term | None:
    """The `x` of `x - max(x)`."""
    match shifted:
        case Term(op="add", args=(x, Term(op="mul", args=(peak, -1)))):
            if peak.op == "getitem" and peak.attrs["1"] == 0 and peak.args[0].op == "max":
                peak = peak.args[0]
                fits = peak.attrs["dim"] == dim and peak.attrs["keepdim"]
            else:
                fits = peak.op == "amax" and peak.attrs["dim"] == (dim,)
            return x if fits and peak.args[0] is x else None
    return None


def _without_not(choice: Term) -> Term | None:
    condition, chosen, otherwise = choice.args
    return where(~condition, otherwise, chosen, choice.dtype) if condition.op == "not" else None


def _with_numbers(choice: Term) -> Term | None:
    """A tensor of zeros or of -inf is that number, unless it gives the shape."""
    if not choice.dtype.is_floating_point:
        return None
    for index, x in enumerate(choice.args[1:], 1):
        if isinstance(x, Term) and x.op == "full" and x.attrs["fill_value"] in (0, -math.inf):
            args = [*choice.args[:index], float(x.attrs["fill_value"]), *choice.args[index + 1 :]]
            if _broadcast(args) == choice.shape:
                return _elementwise("where", args, choice.dtype)
    return None


def _as_safe_softmax(choice: Term) -> Term | None:
    """Zeros for a row that is all -inf, as in the path of SDPA that has no kernel."""
    match choice.args:
        case (
            Term(op="any", args=(Term(op="not", args=(Term(op="eq") as hidden,)),)) as seen,
            Term(op="softmax", args=(x,), attrs={"dim": dim}),
            0,
        ) if hidden.args == (x,) and hidden.attrs["other"] == -math.inf:
            if seen.attrs.get("dim") == dim and seen.attrs["keepdim"]:
                return x.graph.add("_safe_softmax", (x,), {"dim": dim}, x.shape, x.dtype)
    return None


_IDENTITIES: dict[str, tuple[Callable[[Term], Term | None], ...]] = {
    "mul": (_as_softmax, _as_mean),
    "reciprocal": (_as_rsqrt, _as_sigmoid),
    "where": (_without_not, _with_numbers, _as_safe_softmax),
}
