"""The normal form: a view of an ATen graph in which equal spellings give equal terms.

It reads the FX graph and leaves it unchanged. Patterns and models both go through it.
"""

from __future__ import annotations

import contextlib
import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from mylib.compile_backend import guards, torch_private
from mylib.compile_backend.form import rules, ties
from mylib.compile_backend.form.shapes import axes, plain, shape_of
from mylib.compile_backend.form.terms import Queries, Term, TermGraph
from mylib.compile_backend.torch_private import expression
from mylib.registry.schema.numbers import Varying

PYTHON_FLOAT = "mylib_python_float"
"""Marks an input that is a Python float in the user's code."""
COPIES = rules.COPIES
_GIVEN = ("input", "constant", "opaque")
VIEWS = frozenset(rules.VIEWS)
_SDPA_KERNELS = (
    *("flash_attention_for_cpu", "flash_attention"),
    *("efficient_attention", "cudnn_attention"),
)
_SYNONYMS = {
    "prims::rev": "flip",
    "prims::convert_element_type": "convert_element_type",
    **{
        f"aten::_scaled_dot_product_{kind}{suffix}": f"sdpa{suffix}"
        for kind in _SDPA_KERNELS
        for suffix in ("", "_backward")
    },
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


def op_name(node: fx.Node) -> str:
    if node.op != "call_function":
        return "constant" if node.op == "get_attr" else "input"
    if node.target is operator.getitem:
        return "getitem"
    return short_name(torch_private.qualified_name(node.target) or "opaque")


def is_given(node: fx.Node) -> bool:
    """Whether it computes nothing that a site could replace, or is one result of such a node."""
    return op_name(node.all_input_nodes[0] if op_name(node) == "getitem" else node) in _GIVEN


def reads_values(node: fx.Node) -> bool:
    """A size does not, nor does a slice of which only sizes are taken."""
    if op_name(node) == "slice":
        return any(map(reads_values, node.users))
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
        self.before_ties = ties.before_ties(graph)
        """The nodes that must give eager's bits."""
        self.emulates_casts = bool(torch_private.inductor_setting("emulate_precision_casts", {}))
        self.computed_by_steps: set[fx.Node] = set()
        """The nodes that have been read as steps, which give those bits where they must."""
        self._visible = self.before_ties | ties.before_results(graph)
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
        term.before_tie |= node in self.before_ties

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
        call, earlier = node, []
        if op_name(node) == "getitem":  # one result of several
            call = node.all_input_nodes[0]
        rule, given = rules.RULES.get(op_name(call)), torch_private.named_arguments(call)
        if not rule or not given or not all(map(_is_dense_or_number, call.all_input_nodes)):
            return None
        if call is not node:
            earlier = list(map(shape_of, call.meta["val"][: node.args[1]]))
        operand = functools.partial(self._operand, node)
        read = rules.Call(given, shape_of(value), value.dtype, self._term, operand, earlier)
        term = rule(read)
        if term is not None and op_name(node) == "div" and node in self._visible:
            rules.keep_quotient(term, read, value.device)
        return term

    def _term(self, arg: Any) -> Term | None:
        return self.term_of.get(arg) if isinstance(arg, fx.Node) else None

    def _verbatim(self, node: fx.Node, value: Any) -> Term:
        """Tensors become operands. All else becomes attributes, with defaults spelled out."""
        operands: list[Term] = []

        def attribute(arg: Any) -> Any:
            if isinstance(arg, list | tuple):
                return tuple(map(attribute, arg))
            if isinstance(arg, fx.Node) and arg in self.term_of:
                operands.append(self.term_of[arg])
                return Tensor
            return plain(arg)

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
                attrs[key] = axes(attrs[key], len(operands[0].shape), ordered=name != "permute")
        if not isinstance(value, Tensor):
            return self.terms.add(
                name, operands, attrs, (), operands[0].dtype if operands else torch.bool
            )
        attrs.pop("dtype", None)  # the term's own dtype says the same
        return self.terms.add(name, operands, attrs, shape_of(value), value.dtype)


def _is_dense(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout == torch.strided


def _is_dense_or_number(node: fx.Node) -> bool:
    value = node.meta.get("val")
    return _is_dense(value) or isinstance(value, (*_SYMBOLIC, int, float))
