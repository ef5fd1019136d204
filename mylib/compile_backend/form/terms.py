"""The values of the normal form, and the rules that make equal views one term."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import fx

from mylib.compile_backend.form import shapes
from mylib.compile_backend.form.shapes import Shape
from mylib.registry.definition import matcher
from mylib.registry.definition.matcher import holds


@dataclass(eq=False, repr=False)
class Term(matcher.Term):
    graph: TermGraph
    op: str
    args: tuple[Any, ...]
    attrs: dict[str, Any]
    shape: Shape
    dtype: torch.dtype
    users: list[Term] = field(default_factory=list)
    node: fx.Node | None = None
    """The first FX node that holds this value, if any does."""
    source: Term | None = None
    """For a product that was raised to another shape: the term that it is a reshape of."""
    twin: Term | None = None
    """The same value as the graph spells it, if that is by another op. A pattern may fit either."""
    before_tie: bool = False
    """Whether a comparison, a rounding or an index follows it, with no sum between."""

    def __repr__(self) -> str:
        return f"{self.op}{list(self.shape)}"

    @property
    def operands(self) -> list[Term]:
        return [arg for arg in self.args if isinstance(arg, Term)]

    def downstream(self, depth: int) -> Iterator[Term]:
        """The terms at most `depth` steps after this one, nearest first."""
        seen, level = {self}, [self]
        for _ in range(depth):
            level = list(dict.fromkeys(u for term in level for u in term.users if u not in seen))
            seen.update(level)
            yield from level

    def then(self, function: Callable[[torch.Tensor], torch.Tensor]) -> Term | None:
        return self.graph.queries.follow(self, function)

    def equals(self, function: Callable[..., torch.Tensor], *args: Any) -> bool:
        return self.graph.queries.equals(self, function, args)

    def cuts(self, second: Any = None) -> list[matcher.Cut]:
        return self.graph.queries.cuts([self] if second is None else [self, second])

    def as_steps(self, shape: Sequence[Any]) -> matcher.Cut | None:
        return self.graph.queries.as_steps(self, tuple(shape))

    def narrow(self, dim: int, start: Any, length: Any) -> Term:
        dim %= len(self.shape)
        if isinstance(start, int) and start < 0:
            start += self.shape[dim]
        return self.slice(dim, start, (*self.shape[:dim], length, *self.shape[dim + 1 :]))

    def __invert__(self) -> Term:
        return self.args[0] if self.op == "not" else self._shared("not", {}, self.shape)

    def __add__(self, other: Any) -> Term:
        shape = shapes.broadcast(self.shape, other.shape)
        dtype = torch.promote_types(self.dtype, other.dtype)
        return self.graph.add("new add", (self, other), {}, shape, dtype)

    def __mul__(self, factor: float) -> Term:
        return self._shared("new mul", {"factor": factor}, self.shape)

    def cast(self, dtype: torch.dtype) -> Term:
        if dtype == self.dtype:
            return self
        if self.op == "cast" and holds(self.dtype, self.args[0].dtype):
            return self.args[0].cast(dtype)
        return self._shared("cast", {}, self.shape, dtype)

    def expand(self, shape: Sequence[Any]) -> Term:
        shape = tuple(shape)
        if shapes.same_but_for_units(shape, self.shape):
            return self.reshape(shape)
        return (self.args[0] if self.op == "expand" else self)._shared("expand", {}, shape)

    def permute(self, dims: Sequence[int]) -> Term:
        order = tuple(dim % len(self.shape) for dim in dims)
        if self.op == "permute":
            return self.args[0].permute([self.attrs["dims"][dim] for dim in order])
        if order == tuple(sorted(order)):
            return self
        if self.op == "reshape" and (view := self.args[0]._permute_last(self.shape)):
            return view.permute(order)
        return self._shared("permute", {"dims": order}, tuple(self.shape[dim] for dim in order))

    def slice(self, dim: int, start: Any, shape: Shape, step: Any = 1) -> Term:
        """`start` lies within the axis."""
        if shape == self.shape:
            return self
        end = start + (shape[dim] - 1) * step + 1 if shape[dim] != 0 else start
        attrs = {"dim": dim, "start": start, "end": end, "step": step}
        return self._shared("slice", attrs, shape)

    def select(self, dim: int, index: int) -> Term:
        dim %= len(self.shape)
        index += self.shape[dim] if index < 0 else 0
        shape = self.shape[:dim] + self.shape[dim + 1 :]
        picked = self._shared("select", {"self": torch.Tensor, "dim": dim, "index": index}, shape)
        last = len(shape) - 1
        if dim < last or (whole := self._before_split()) is None:
            return picked
        # One half of an axis, or every other element of it, is a slice.
        start, step = (index * shape[-1], 1) if dim == last else (index, self.shape[-1])
        part = whole.slice(last, start, shape, step)
        part.twin = picked
        return part

    def _before_split(self) -> Term | None:
        """This view with its last two axes as one, if it is what took those apart."""
        if self.op != "reshape" or len(self.shape) < 2 or 1 in self.shape[-2:]:
            return None
        base, leading = self.args[0], self.shape[:-2]
        if base.shape[-1:] == self.shape[-1:]:
            return None
        views = [base, *(user for user in base.users if user.op == "reshape")]
        return next((view for view in views if view.shape and view.shape[:-1] == leading), None)

    def as_real(self) -> Term:
        if self.op == "view_as_complex":
            return self.args[0]
        return self._shared("view_as_real", {}, (*self.shape, 2), self.dtype.to_real())

    def reshape(self, shape: Sequence[Any]) -> Term:
        shape = tuple(shape)
        if shape == self.shape:
            return self
        if self.op == "reshape":
            return self.args[0].reshape(shape)
        if self.source is not None and (
            shape == self.source.shape or self.source._raises_to(shape)
        ):
            return self.source.reshape(shape)
        if self._raises_to(shape):
            return self.graph.shared((self, "raised", shape), lambda: self._raised(shape))
        # einsum pads its operands with axes of size 1 and permutes them. These drop them again.
        if self.op == "permute" and shapes.moves_only_units(self.args[0].shape, self.attrs["dims"]):
            return self.args[0].reshape(shape)
        if len(shape) < len(self.shape) and (view := self._permute_last(shape)):
            return view
        return self._shared("reshape", {}, shape)

    def _raises_to(self, shape: Shape) -> bool:
        """ATen folds the batch axes of a product and unfolds its result. Raising undoes that."""
        if self.op == "add" and self.node is not None and self.args[0].node is None:  # addmm
            product, bias = self.args
            is_row = isinstance(bias, Term) and len(bias.shape) <= 1
            return is_row and product.op == "matmul" and product._raises_to(shape)
        if self.op != "matmul":
            return False
        left, right = self.args
        if len(right.shape) == 2:
            return shape[-1:] == self.shape[-1:]
        if left.shape[:-2] != right.shape[:-2] or shape[-1:] != self.shape[-1:]:
            return False
        unfolds_rows = shapes.batch_rank(right.shape[:-2], shape) is not None
        return shape[-2:] == self.shape[-2:] or unfolds_rows

    def _raised(self, shape: Shape) -> Term:
        left, right = self.args
        if self.op == "add":
            args = left.reshape(shape), right
        else:
            left = left.reshape(shape[:-1] + left.shape[-1:])
            if len(right.shape) > 2:
                # Where rows are unfolded too, as for heads that share their keys, it is broadcast.
                batch = shape[:-2][: shapes.batch_rank(right.shape[:-2], shape)]
                batch += (1,) * (len(shape) - 2 - len(batch))
                right = right.reshape(batch + right.shape[-2:]).unbroadcast()
            args = left, right
        raised = self.graph.add(self.op, args, {}, shape, self.dtype)
        raised.source = self.source or self
        return raised

    def unbroadcast(self) -> Term:
        """The one matrix that this batch of matrices repeats, if it does."""
        term = self
        while term.op in ("expand", "reshape") and term.args[0].shape[-2:] == self.shape[-2:]:
            term = term.args[0]
        return term.reshape(self.shape[-2:]) if set(term.shape[:-2]) <= {1} else self

    def _permute_last(self, shape: Shape) -> Term | None:
        """This permute with other unit axes, as a permute of a reshape."""
        if self.op != "permute" or not shapes.same_but_for_units(shape, self.shape):
            return None
        between, order = shapes.permute_last(self.args[0].shape, self.attrs["dims"], shape)
        return self.args[0].reshape(between).permute(order)

    def _shared(
        self, op: str, attrs: dict[str, Any], shape: Shape, dtype: torch.dtype | None = None
    ) -> Term:
        result = dtype or self.dtype
        key = (self, op, *attrs.values(), shape, result)
        return self.graph.shared(key, lambda: self.graph.add(op, (self,), attrs, shape, result))


class Queries(Protocol):
    """The methods of a term that are built on the normal form."""

    def follow(self, start: Term, function: Any) -> Term | None: ...

    def equals(self, term: Term, function: Any, args: tuple[Any, ...]) -> bool: ...

    def cuts(self, anchors: list[Term]) -> list[matcher.Cut]: ...

    def as_steps(self, term: Term, shape: Shape) -> matcher.Cut | None: ...


class TermGraph:
    """The terms of one FX graph. Views and casts are shared: equal ones are the same object."""

    def __init__(self, queries: Queries) -> None:
        self.queries = queries
        self.by_op: dict[str, list[Term]] = {}
        self._shared: dict[tuple[Any, ...], Term] = {}

    def add(
        self, op: str, args: Sequence[Any], attrs: dict[str, Any], shape: Shape, dtype: torch.dtype
    ) -> Term:
        term = Term(self, op, tuple(args), attrs, shape, dtype)
        self.by_op.setdefault(op, []).append(term)
        for operand in dict.fromkeys(term.operands):
            operand.users.append(term)
        return term

    def scalar(self, value: float) -> Term:
        """A tensor that holds a number, which the graph need not have."""
        attrs = {"value": value}
        return self.shared((value,), lambda: self.add("new scalar", (), attrs, (), torch.float32))

    def shared(self, key: tuple[Any, ...], make: Callable[[], Term]) -> Term:
        if key not in self._shared:
            self._shared[key] = make()
        return self._shared[key]
