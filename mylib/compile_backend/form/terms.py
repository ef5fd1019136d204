"""The values of the normal form, and the rules that make equal views one term."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeAlias

import torch
from torch import fx

from mylib.registry import matcher
from mylib.registry.matcher import holds

Shape: TypeAlias = tuple[Any, ...]

BARRIERS = {
    "detached": "the gradient is cut inside it",
    "rewritten": "a tensor is changed in place midway",
}
"""Terms that keep a value apart from its lookalike, and why no site may hold one."""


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

    def narrow(self, dim: int, start: Any, length: Any) -> Term:
        dim %= len(self.shape)
        if isinstance(start, int) and start < 0:
            start += self.shape[dim]
        return self.slice(dim, start, (*self.shape[:dim], length, *self.shape[dim + 1 :]))

    def __invert__(self) -> Term:
        return self.args[0] if self.op == "not" else self._shared("not", {}, self.shape)

    def __add__(self, other: Any) -> Term:
        shape, dtype = broadcast_shape([self, other]), torch.promote_types(self.dtype, other.dtype)
        return self.graph.add("new add", (self, other), {}, shape, dtype)

    def __mul__(self, factor: float) -> Term:
        return self._shared("new mul", {"factor": factor}, self.shape)

    def detach(self) -> Term:
        return self if self.op == "detached" else self._shared("detached", {}, self.shape)

    def cast(self, dtype: torch.dtype) -> Term:
        if dtype == self.dtype:
            return self
        if self.op == "cast" and holds(self.dtype, self.args[0].dtype):
            return self.args[0].cast(dtype)
        return self._shared("cast", {}, self.shape, dtype)

    def expand(self, shape: Shape) -> Term:
        if _without_units(shape) == _without_units(self.shape):
            return self.reshape(shape)
        return (self.args[0] if self.op == "expand" else self)._shared("expand", {}, shape)

    def permute(self, dims: Sequence[int]) -> Term:
        order = tuple(dim % len(self.shape) for dim in dims)
        if self.op == "permute":
            return self.args[0].permute([self.attrs["dims"][dim] for dim in order])
        if order == tuple(sorted(order)):
            return self
        return self._shared("permute", {"dims": order}, tuple(self.shape[dim] for dim in order))

    def slice(self, dim: int, start: Any, shape: Shape, step: Any = 1) -> Term:
        """`start` lies within the axis."""
        if shape == self.shape:
            return self
        end = start + (shape[dim] - 1) * step + 1 if shape[dim] != 0 else start
        attrs = {"dim": dim, "start": start, "end": end, "step": step}
        return self._shared("slice", attrs, shape)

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
        if self.op == "permute" and (view := self._reshape_below_permute(shape)):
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
        return left.shape[:-2] == right.shape[:-2] and shape[-2:] == self.shape[-2:]

    def _raised(self, shape: Shape) -> Term:
        left, right = self.args
        if self.op == "add":
            args = left.reshape(shape), right
        else:
            left = left.reshape(shape[:-1] + left.shape[-1:])
            if len(right.shape) > 2:
                right = right.reshape(shape[:-2] + right.shape[-2:]).unbroadcast()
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

    def _reshape_below_permute(self, shape: Shape) -> Term | None:
        """einsum pads its operands with axes of size 1 and permutes them. This drops them again."""
        inner, dims = self.args[0], self.attrs["dims"]
        kept: list[int] = []
        for dim in dims:
            if shape[len(kept) : len(kept) + 1] == (inner.shape[dim],):
                kept.append(dim)
            elif inner.shape[dim] != 1:
                break
        else:
            if len(kept) == len(shape):
                order = sorted(kept)
                narrowed = inner.reshape([inner.shape[dim] for dim in order])
                return narrowed.permute([order.index(dim) for dim in kept])
        moved = [dim for dim in dims if inner.shape[dim] != 1]
        return inner.reshape(shape) if moved == sorted(moved) else None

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

    def shared(self, key: tuple[Any, ...], make: Callable[[], Term]) -> Term:
        if key not in self._shared:
            self._shared[key] = make()
        return self._shared[key]


def broadcast_shape(args: list[Any]) -> Shape:
    shapes = [arg.shape for arg in args if isinstance(arg, Term)]
    rank = max(map(len, shapes))
    columns = zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True)
    return tuple(next((size for size in column if size != 1), 1) for column in columns)


def adds_leading_units(view: Term) -> bool:
    inner = view.args[0].shape
    return view.shape == (1,) * (len(view.shape) - len(inner)) + inner


def _without_units(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)
