"""The normal form: a view of an ATen graph in which equal spellings give equal terms.

It reads the FX graph and leaves it unchanged. Patterns and models both go through it.
"""

from __future__ import annotations

import contextlib
import math
import operator
from collections.abc import Callable
from typing import Any

import sympy
import torch
from torch import Tensor, fx

from mylib.compile_backend import guards, torch_private
from mylib.compile_backend.form import algebra
from mylib.compile_backend.form.terms import Queries, Shape, Term, TermGraph
from mylib.compile_backend.torch_private import expression
from mylib.registry.numbers import Varying

PYTHON_FLOAT = "mylib_python_float"
"""Marks an input that is a Python float in the user's code."""
COPIES = frozenset({"clone", "alias", "detach", "lift_fresh_copy"})
_RESHAPES = frozenset({"view", "_unsafe_view", "reshape", "squeeze", "unsqueeze"})
VIEWS = COPIES | _RESHAPES | {"permute", "expand", "slice", "select", "split", "split_with_sizes"}
_REDUCTIONS = frozenset({"sum", "mean", "amax", "amin"})
_SYNONYMS = {
    "prims::rev": "flip",
    "prims::convert_element_type": "convert_element_type",
    "aten::_scaled_dot_product_flash_attention_for_cpu": "sdpa",
    "aten::_scaled_dot_product_flash_attention": "sdpa",
    "aten::_scaled_dot_product_efficient_attention": "sdpa",
    "aten::_scaled_dot_product_cudnn_attention": "sdpa",
}
_IRRELEVANT = frozenset({"device", "layout", "pin_memory", "memory_format", "requires_grad"})
_PLACEMENT = _IRRELEVANT | {"dtype"}
# Python arithmetic on a dynamic size reaches the graph as these ops on 0-d tensors.
_FOLDED: dict[str, Callable[..., float]] = {
    **dict.fromkeys(("scalar_tensor", "full", "convert_element_type"), float),
    **dict.fromkeys(("div", "true_divide"), operator.truediv),
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "pow": math.pow,
    "sqrt": math.sqrt,
}
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


def detached(x: Tensor) -> Tensor:
    """Before autograd: `x`, where no gradient flows back to it."""
    return x.detach()


def rewritten(x: Tensor) -> Tensor:
    """Before autograd: `x`, once its storage may have been written to."""
    raise NotImplementedError("only Dynamo's graph has that value")


def op_name(node: fx.Node) -> str:
    if node.op != "call_function":
        return "constant" if node.op == "get_attr" else "input"
    if node.target in (operator.getitem, detached, rewritten):
        return node.target.__name__
    return short_name(torch_private.qualified_name(node.target) or "opaque")


def reads_values(node: fx.Node) -> bool:
    return op_name(node) != "sym_size" and bool(node.users or node.is_impure())


def short_name(qualified: str) -> str:
    return _SYNONYMS.get(qualified, qualified.removeprefix("aten::"))


class NormalForm:
    def __init__(self, graph: fx.Graph, queries: Callable[[NormalForm], Queries]) -> None:
        self.terms = TermGraph(queries(self))
        self.term_of: dict[fx.Node, Term] = {}
        self.sizes: dict[Any, fx.Node | tuple[fx.Node, int]] = {}
        """For each symbolic size, a node that is that size or a tensor axis that has it."""
        self.varying: set[fx.Node] = set()
        """The nodes whose terms hold a number that changes from call to call."""
        self._numbers: dict[fx.Node, float] = {}
        for node in graph.nodes:
            self._read(node)

    def constant(self, node: fx.Node) -> float | None:
        """The value of a 0-d tensor that is the same in every call."""
        number = self._numbers.get(node)
        return None if isinstance(number, Varying) else number

    def _read(self, node: fx.Node) -> None:
        value: Any = node.meta.get("val")
        if isinstance(value, torch.SymInt) and not isinstance(
            self.sizes.get(expression(value)), fx.Node
        ):
            self.sizes[expression(value)] = node
        if node.op == "output" or isinstance(value, (*_SYMBOLIC, int, float)):
            return
        if isinstance(value, Tensor):
            for dim, size in enumerate(value.shape):
                if isinstance(size, torch.SymInt):
                    self.sizes.setdefault(expression(size), (node, dim))
            if value.ndim == 0:
                self._note_number(node, value)
        term = self._simplified(node, value) if _is_dense(value) else None
        term = self.term_of[node] = term or self._verbatim(node, value)
        term.node = term.node or node

    def _note_number(self, node: fx.Node, value: Tensor) -> None:
        """A 0-d tensor whose value is known counts as that number."""
        name = op_name(node)
        if node.op == "placeholder":
            if (symbol := node.meta.get(PYTHON_FLOAT)) is not None:
                self._numbers[node] = Varying(torch_private.hint(symbol), node)
        elif name in _FOLDED and value.is_floating_point() and node.kwargs.keys() <= _PLACEMENT:
            args = [
                self._operand(node, arg)
                for arg in node.args
                if not isinstance(arg, list | tuple | torch.dtype)
            ]
            with contextlib.suppress(ArithmeticError, TypeError, ValueError):
                if all(isinstance(arg, int | float) for arg in args):
                    number = torch_private.rounded(_FOLDED[name](*args), value.dtype)
                    self._numbers[node] = Varying(number, node) if node in self.varying else number

    def _operand(self, user: fx.Node, arg: Any) -> Any:
        """A number where the value is known, else a term, else None."""
        if not isinstance(arg, fx.Node):
            return arg if isinstance(arg, int | float) else None
        value = arg.meta.get("val")
        if arg in self._numbers:
            number = self._numbers[arg]
        elif isinstance(value, (*_SYMBOLIC, int, float)):
            number = torch_private.hint(value)
            if number is not None and guards.is_dynamic(value):
                number = Varying(number, arg)
        else:
            return self.term_of[arg]
        if isinstance(number, Varying):
            self.varying.add(user)
        return number

    def _simplified(self, node: fx.Node, value: Tensor) -> Term | None:
        name, shape = op_name(node), _shape(value)
        if name == "getitem":
            return self._piece(node, shape)
        if name == "detached":
            return self.term_of[node.all_input_nodes[0]].detach()
        given = torch_private.named_arguments(node)
        if not given or not all(map(_is_dense_or_number, node.all_input_nodes)):
            return None
        if name in _ARITHMETIC and value.dtype != torch.bool and not value.is_complex():
            operands = [self._operand(node, arg) for arg in given.values()]
            if None not in operands and any(isinstance(x, Term) for x in operands[:2]):
                return _ARITHMETIC[name](*operands, dtype=value.dtype)
            return None
        first = self.term_of.get(node.args[0]) if isinstance(node.args[0], fx.Node) else None
        return first and self._structural(node, name, first, given, shape, value.dtype)

    def _structural(
        self,
        node: fx.Node,
        name: str,
        x: Term,
        given: dict[str, Any],
        shape: Shape,
        dtype: torch.dtype,
    ) -> Term | None:
        if name == "convert_element_type":
            return x.cast(dtype)
        if name == "copy":  # what an assignment leaves in a functional graph
            source = self.term_of.get(given["src"])
            return source.cast(dtype) if source and source.shape == shape else None
        if name == "where" and len(given) == 3:
            values = [self._operand(node, arg) for arg in node.args[1:]]
            return None if None in values else algebra.where(x, values[0], values[1], dtype)
        if name in ("mm", "bmm", "addmm", "baddbmm"):
            return self._product(node, given, shape, dtype)
        if name in _REDUCTIONS and x.shape:
            dims = _axes(given.get("dim") or range(len(x.shape)), len(x.shape))
            kept = tuple(1 if dim in dims else size for dim, size in enumerate(x.shape))
            return self.terms.add(name, (x.cast(dtype),), {"dim": dims}, kept, dtype).reshape(shape)
        if dtype != x.dtype:
            return None
        if name in COPIES:
            return x
        if name in _RESHAPES:
            return x.reshape(shape)
        if name == "expand":
            return x.expand(shape)
        if name == "permute":
            return x.permute(given["dims"])
        if name in ("bitwise_not", "logical_not") and dtype == torch.bool:
            return ~x
        if name == "slice":
            dim = given["dim"] % len(shape)
            start = _clamped(given["start"], node.all_input_nodes[0].meta["val"].shape[dim])
            return x.slice(dim, start, shape, _plain(given["step"]))
        return None

    def _product(
        self, node: fx.Node, given: dict[str, Any], shape: Shape, dtype: torch.dtype
    ) -> Term | None:
        *addends, left, right = (self.term_of[x] for x in node.args if isinstance(x, fx.Node))
        alpha, beta = given.get("alpha", 1), given.get("beta", 1)
        scalable = len(shape) == 3 and all(isinstance(x, int | float) for x in (alpha, beta))
        if left.dtype != dtype or not (alpha == beta == 1 or (scalable and alpha != 0)):
            return None
        product = self.terms.add("matmul", (left, right.unbroadcast()), {}, shape, dtype)
        product = algebra.mul(product, alpha, dtype)
        if not addends or beta == 0:  # then not even a NaN gets through
            return product
        return algebra.add(product, addends[0] if beta == 1 else addends[0] * beta, dtype)

    def _piece(self, node: fx.Node, shape: Shape) -> Term | None:
        """One result of a split is a slice."""
        split, index = node.args
        assert isinstance(split, fx.Node)
        if op_name(split) not in ("split", "split_with_sizes"):
            return None
        x, dim = self.term_of[split].args[0], self.term_of[split].attrs["dim"]
        return x.slice(dim, sum(_shape(p)[dim] for p in split.meta["val"][:index]), shape)

    def _verbatim(self, node: fx.Node, value: Any) -> Term:
        """Tensors become operands. All else becomes attributes, with defaults spelled out."""
        operands: list[Term] = []

        def attribute(arg: Any) -> Any:
            if isinstance(arg, list | tuple):
                return tuple(map(attribute, arg))
            if isinstance(arg, fx.Node) and arg in self.term_of:
                operands.append(self.term_of[arg])
                return Tensor
            return _plain(arg)

        given = torch_private.named_arguments(node)
        if given is None:
            given = {str(index): arg for index, arg in enumerate(node.args)} | dict(node.kwargs)
        name = op_name(node)
        if name in ("constant", "opaque"):  # these are told apart by what they are
            given["value"] = (
                torch_private.constant_value(node) if name == "constant" else node.target
            )
        attrs = {key: attribute(arg) for key, arg in given.items() if key not in _IRRELEVANT}
        if (
            operands
            and operands[0].shape
            and name not in ("unsqueeze", "stack")
            and "::" not in name
        ):
            for key in attrs.keys() & {"dim", "dims"}:
                attrs[key] = _axes(attrs[key], len(operands[0].shape), ordered=name != "permute")
        if not isinstance(value, Tensor):
            return self.terms.add(
                name, operands, attrs, (), operands[0].dtype if operands else torch.bool
            )
        attrs.pop("dtype", None)  # the term's own dtype says the same
        return self.terms.add(name, operands, attrs, _shape(value), value.dtype)


def _subtract(left: Any, right: Any, alpha: Any = 1, *, dtype: torch.dtype) -> Term:
    return _add(left, right, -alpha, dtype=dtype)


def _add(left: Any, right: Any, alpha: Any = 1, *, dtype: torch.dtype) -> Term:
    scaled = algebra.mul(right, alpha, dtype) if isinstance(right, Term) else right * alpha
    return algebra.add(left, scaled, dtype)


def _divide(left: Any, right: Any, *rounding: Any, dtype: torch.dtype) -> Term | None:
    return None if rounding else algebra.mul(left, algebra.reciprocal(right, dtype), dtype)


def _power(base: Any, exponent: Any, *, dtype: torch.dtype) -> Term | None:
    return None if isinstance(exponent, Term) else algebra.power(base, exponent, dtype)


def _clamp_min(x: Term, floor: Any, *, dtype: torch.dtype) -> Term | None:
    return algebra.unary("relu", x, dtype) if floor == 0 else None


def _function(name: str) -> Callable[..., Term]:
    return lambda x, *, dtype: algebra.unary(name, x, dtype)


_ARITHMETIC: dict[str, Callable[..., Term | None]] = {
    "add": _add,
    "sub": _subtract,
    "mul": algebra.mul,
    "div": _divide,
    "neg": lambda x, *, dtype: algebra.mul(x, -1, dtype),
    "pow": _power,
    "reciprocal": algebra.reciprocal,
    "clamp_min": _clamp_min,
    **{name: _function(name) for name in ("relu", "sigmoid", "sqrt", "rsqrt")},
}


def _clamped(start: Any, size: Any) -> Any:
    """Where a slice begins, counted from the front of its axis."""
    start = start.meta["val"] if isinstance(start, fx.Node) else start or 0
    known = guards.is_known
    if known(start < 0):
        start = start + size
        if known(start >= 0):
            return expression(start)
        return 0 if known(start <= 0) else sympy.Max(0, expression(start))
    if not known(start >= 0):
        return sympy.Dummy()  # it equals nothing
    if known(start <= size):
        return expression(start)
    return expression(size) if known(start >= size) else sympy.Min(*map(expression, (start, size)))


def _axes(dims: Any, rank: int, ordered: bool = True) -> Any:
    if isinstance(dims, int):
        return dims % rank
    if not isinstance(dims, tuple | list | range) or not all(isinstance(d, int) for d in dims):
        return dims
    axes = [dim % rank for dim in dims]
    return tuple(sorted(axes) if ordered else axes)


def _plain(arg: Any) -> Any:
    return expression(arg.meta.get("val", arg)) if isinstance(arg, fx.Node) else arg


def _shape(value: Tensor) -> Shape:
    return tuple(map(expression, value.shape))


def _is_dense(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout == torch.strided


def _is_dense_or_number(node: fx.Node) -> bool:
    value = node.meta.get("val")
    return _is_dense(value) or isinstance(value, (*_SYMBOLIC, int, float))
