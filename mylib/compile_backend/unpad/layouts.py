"""The two forms in which a tensor holds only some tokens. Both keep its axes."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from torch import fx

from mylib.compile_backend.dynamo_nodes import example
from mylib.compile_backend.unpad.axes import Axes, shape_of

Call: TypeAlias = Callable[..., fx.Node]
"""Adds a call of a function, or of a method by its name."""


@dataclass(frozen=True)
class OneToken:
    """The length is 1."""

    index: int

    def shape(self, full: Sequence[Any], axes: Axes) -> list[Any]:
        return _with_sizes(full, {axes.length: 1})

    def pack(self, x: fx.Node, axes: Axes, call: Call) -> fx.Node:
        is_broadcast = axes.sizes(shape_of(x))[1] == 1
        return x if is_broadcast else call("narrow", x, axes.length, self.index, 1)

    def unpack(self, x: fx.Node, axes: Axes, shape: Sequence[Any], call: Call) -> fx.Node:
        return call("expand", x, shape)


@dataclass(frozen=True)
class Packed:
    """The live tokens of all sequences are one sequence. The fields are `Tokens.operands`."""

    count: fx.Node
    sequences: fx.Node
    positions: fx.Node
    places: fx.Node
    dead: fx.Node

    def shape(self, full: Sequence[Any], axes: Axes) -> list[Any]:
        return _with_sizes(full, {axes.batch: 1, axes.length: example(self.count)})

    def pack(self, x: fx.Node, axes: Axes, call: Call) -> fx.Node:
        batch, length = axes.sizes(shape_of(x))
        if batch == 1:
            return x if length == 1 else call("index_select", x, axes.length, self.positions)
        if (missing := -axes.length - example(x).ndim) > 0:
            x = call(operator.getitem, x, (None,) * missing)
        if length == 1:
            return call("transpose", call("index_select", x, axes.batch, self.sequences), *axes)
        in_front = call("movedim", x, axes.present, (0, 1))
        rows = call(operator.getitem, in_front, (self.sequences, self.positions))
        return call("movedim", call("unsqueeze", rows, 0), (0, 1), axes.present)

    def unpack(self, x: fx.Node, axes: Axes, shape: Sequence[Any], call: Call) -> fx.Node:
        """Dead tokens get zeros."""
        front = (0, 1)[: len(axes.present)]
        rows = call("flatten", call("movedim", x, axes.present, front), 0, front[-1])
        spread = call(operator.getitem, rows, self.places)
        dead = call(operator.getitem, self.dead, (..., *[None] * (example(spread).ndim - 2)))
        spread = call("masked_fill", spread, dead, 0)
        spread = call("squeeze", spread, 0) if axes.batch is None else spread
        return call("movedim", spread, front, axes.present)


Layout: TypeAlias = OneToken | Packed


def _with_sizes(shape: Sequence[Any], sizes: dict[Any, Any]) -> list[Any]:
    return [sizes.get(axis, size) for axis, size in enumerate(shape, -len(shape))]
