"""How each ATen op is read. A rule is one entry of a table, and the tables add up to `RULES`.

A rule gives None for a call that it does not cover, which then keeps its ATen name.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

import torch

from mylib.compile_backend.form import algebra, shapes
from mylib.compile_backend.form.shapes import Shape
from mylib.compile_backend.form.terms import Term


@dataclass(frozen=True)
class Call:
    """One result of an op whose tensors are all dense."""

    given: dict[str, Any]
    """The arguments as the FX graph has them, by ATen's names and with defaults."""
    shape: Shape
    dtype: torch.dtype
    term: Callable[[Any], Term | None]
    """The term of an argument that is a tensor."""
    operand: Callable[[Any], Any]
    """The same, but a number where the value is known."""
    earlier: list[Shape]
    """The shapes of the op's results before this one."""

    @property
    def x(self) -> Term:
        """The first argument."""
        term = self.term(next(iter(self.given.values())))
        assert term is not None
        return term


Rule: TypeAlias = Callable[[Call], Term | None]

# Views


def _view(rule: Rule) -> Rule:
    """A view as another dtype reads the bits anew."""
    return lambda call: rule(call) if call.dtype == call.x.dtype else None


def _reshape(call: Call) -> Term:
    """A size that the call spells out is plain, where PyTorch may say `s // (s // 2)` for 2."""
    given = call.given.get("size") or call.given.get("shape") or call.shape
    sizes = zip(given, call.shape, strict=True)
    return call.x.reshape([n if isinstance(n, int) and n >= 0 else size for n, size in sizes])


def _slice(call: Call) -> Term:
    dim = call.given["dim"] % len(call.shape)
    start = shapes.clamped(call.given["start"], call.given["self"].meta["val"].shape[dim])
    return call.x.slice(dim, start, call.shape, shapes.plain(call.given["step"]))


def _split(call: Call) -> Term:
    dim = call.given["dim"] % len(call.shape)
    return call.x.slice(dim, sum(shape[dim] for shape in call.earlier), call.shape)


def _select(call: Call) -> Term | None:
    index = call.given["index"]
    return call.x.select(call.given["dim"], index) if isinstance(index, int) else None


COPIES = frozenset({"clone", "alias", "detach", "lift_fresh_copy"})
_RESHAPES = ("view", "_unsafe_view", "reshape", "squeeze", "unsqueeze")
VIEWS: dict[str, Rule] = {
    **dict.fromkeys(COPIES, _view(lambda call: call.x)),
    **dict.fromkeys(_RESHAPES, _view(_reshape)),
    **dict.fromkeys(("split", "split_with_sizes"), _split),
    "expand": lambda call: call.x.expand(call.shape),
    "permute": lambda call: call.x.permute(call.given["dims"]),
    "slice": _slice,
    "select": _select,
    "unbind": lambda call: call.x.select(call.given["dim"], len(call.earlier)),
    "view_as_complex": lambda call: None,
    "view_as_real": lambda call: algebra.complex_product(call.x),
}

# Elementwise steps


def _arithmetic(function: Callable[..., Term | None]) -> Rule:
    """`function` takes real terms and numbers, in ATen's order."""

    def rule(call: Call) -> Term | None:
        if call.dtype == torch.bool or call.dtype.is_complex:
            return None
        operands = list(map(call.operand, call.given.values()))
        if None in operands or not any(isinstance(x, Term) for x in operands[:2]):
            return None
        return function(*operands, dtype=call.dtype)

    return rule


def _add(left: Any, right: Any, alpha: Any = 1, *, dtype: torch.dtype) -> Term:
    scaled = algebra.mul(right, alpha, dtype) if isinstance(right, Term) else right * alpha
    return algebra.add(left, scaled, dtype)


def _subtract(left: Any, right: Any, alpha: Any = 1, *, dtype: torch.dtype) -> Term:
    return _add(left, right, -alpha, dtype=dtype)


def _divide(left: Any, right: Any, *rounding: Any, dtype: torch.dtype) -> Term | None:
    return None if rounding else algebra.mul(left, algebra.reciprocal(right, dtype), dtype)


def keep_quotient(product: Term, division: Call, device: torch.device) -> None:
    """Gives the term of a division its twin, since a product with the reciprocal rounds twice.

    That is exact for a power of two, and on CUDA eager divides by the host's numbers that way too.
    """
    dividend, divisor = list(division.given.values())[:2]
    left, right = division.operand(dividend), division.operand(divisor)
    is_from_host = division.term(divisor) is None or divisor.meta["val"].device != device
    is_power_of_two = not isinstance(right, Term) and abs(math.frexp(right)[0]) == 0.5
    if is_power_of_two or (device.type == "cuda" and is_from_host):
        return
    if product.node is None:
        args = tuple(x.cast(product.dtype) if isinstance(x, Term) else x for x in (left, right))
        product.twin = Term(product.graph, "div", args, {}, product.shape, product.dtype)


def _power(base: Any, exponent: Any, *, dtype: torch.dtype) -> Term | None:
    return None if isinstance(exponent, Term) else algebra.power(base, exponent, dtype)


def _clamp_min(x: Term, floor: Any, *, dtype: torch.dtype) -> Term | None:
    return algebra.unary("relu", x, dtype) if floor == 0 else None


def _where(call: Call) -> Term | None:
    if len(call.given) != 3:
        return None
    _, chosen, otherwise = call.given.values()
    values = [call.operand(chosen), call.operand(otherwise)]
    return None if None in values else algebra.where(call.x, values[0], values[1], call.dtype)


def _copy(call: Call) -> Term | None:
    """What an assignment to all of a tensor leaves in a functional graph."""
    source = call.term(call.given["src"])
    return source.cast(call.dtype) if source and source.shape == call.shape else None


def _glu(call: Call) -> Term:
    dim = call.given["dim"] % len(call.shape)
    first, second = (call.x.slice(dim, start, call.shape) for start in (0, call.shape[dim]))
    return algebra.mul(first, algebra.unary("sigmoid", second, call.dtype), call.dtype)


def _not(call: Call) -> Term | None:
    return ~call.x if call.dtype == call.x.dtype == torch.bool else None


_FUNCTIONS = ("relu", "sigmoid", "sqrt", "rsqrt")
_ELEMENTWISE: dict[str, Rule] = {
    "add": _arithmetic(_add),
    "sub": _arithmetic(_subtract),
    "mul": _arithmetic(algebra.mul),
    "div": _arithmetic(_divide),
    "neg": _arithmetic(lambda x, dtype: algebra.mul(x, -1, dtype)),
    "pow": _arithmetic(_power),
    "reciprocal": _arithmetic(algebra.reciprocal),
    "clamp_min": _arithmetic(_clamp_min),
    **{name: _arithmetic(partial(algebra.unary, name)) for name in _FUNCTIONS},
    **dict.fromkeys(("bitwise_not", "logical_not"), _not),
    "where": _where,
    "glu": _glu,
    "convert_element_type": lambda call: call.x.cast(call.dtype),
    **dict.fromkeys(("copy", "slice_scatter"), _copy),
}

# Products


def _product(call: Call) -> Term | None:
    *addends, left, right = filter(None, map(call.term, call.given.values()))
    alpha, beta, dtype = call.given.get("alpha", 1), call.given.get("beta", 1), call.dtype
    scalable = len(call.shape) == 3 and all(isinstance(x, int | float) for x in (alpha, beta))
    if left.dtype != dtype or not (alpha == beta == 1 or (scalable and alpha != 0)):
        return None
    product = left.graph.add("matmul", (left, right.unbroadcast()), {}, call.shape, dtype)
    product = algebra.mul(product, alpha, dtype)
    if not addends or beta == 0:  # then not even a NaN gets through
        return product
    return algebra.add(product, addends[0] if beta == 1 else addends[0] * beta, dtype)


_PRODUCTS: dict[str, Rule] = dict.fromkeys(("mm", "bmm", "addmm", "baddbmm"), _product)

# Reductions


def _reduction(function: Callable[[Term, tuple[int, ...]], Term]) -> Rule:
    """`function` keeps the axes that it reduces."""

    def rule(call: Call) -> Term:
        rank = len(call.x.shape)  # a scalar has no axis, though ATen accepts 0 and -1 for it
        dims = shapes.axes(call.given.get("dim") or range(rank), rank) if rank else ()
        return function(call.x.cast(call.dtype), dims).reshape(call.shape)

    return rule


def _moment(call: Call) -> Term | None:
    """The plain variance, and the mean that `var_mean` gives after it."""
    if call.given.get("correction") != 0 or call.dtype != call.x.dtype:
        return None
    return _REDUCTIONS["mean"](call) if call.earlier else _reduction(algebra.variance)(call)


_REDUCTIONS: dict[str, Rule] = {
    **{n: _reduction(partial(algebra.reduction, n)) for n in ("sum", "mean", "amax", "amin")},
    **dict.fromkeys(("var", "var_mean"), _moment),
}

RULES = VIEWS | _ELEMENTWISE | _PRODUCTS | _REDUCTIONS
