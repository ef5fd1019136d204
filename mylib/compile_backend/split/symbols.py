"""The size symbols of a part. Each layer's KV cache may have its own, so they go by position."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import sympy
from torch import fx

from mylib.compile_backend import guards, torch_private


class Inexpressible(Exception):
    """A part could not compute one of its numbers from the graph's inputs."""


class Numbers:
    """Computes a part's sizes and floats from its own inputs.

    Dynamo computes each expression once, in whichever layer needs it first.
    """

    def __init__(self, input_for: Callable[[Any], fx.Node], call: Callable[..., fx.Node]) -> None:
        self.symbols: list[Any] = []
        self._input_for, self._call = input_for, call
        self._renaming: dict[Any, Any] = {}
        self._nodes: dict[Any, fx.Node] = {}

    def require(self, numbers: Iterable[Any]) -> None:
        """Makes inputs of their symbols: Inductor's cache guards no others."""
        for number in numbers:
            hints = guards.symbols_in(number)
            for symbol in sorted(hints.keys() - self._renaming, key=lambda x: (hints[x], x.name)):
                name = f"t{len(self.symbols)}"
                self._renaming[symbol] = sympy.Symbol(name, **symbol.assumptions0)
                self.symbols.append(symbol)
                self._nodes[self._renaming[symbol]] = self._input_for(symbol)

    def renamed(self, number: Any) -> Any:
        """A plain number, or an expression that is equal for the same size in an equal part."""
        expression = torch_private.expression(number)
        return expression.xreplace(self._renaming) if guards.is_dynamic(number) else expression

    def value(self, number: Any) -> Any:
        """A plain number or a node, or a tuple of those for a shape."""
        if isinstance(number, tuple):
            return tuple(map(self.value, number))
        if not guards.is_dynamic(number):
            return torch_private.hint(number)
        self.require([number])
        if (expression := self.renamed(number)) not in self._nodes:
            try:
                node = torch_private.size_node(expression, self._nodes, self._call)
            except Exception as problem:  # torch has no Python for some of its functions
                raise Inexpressible(str(number)) from problem
            self._nodes[expression] = node
        return self._nodes[expression]
