"""Finding the live tokens of a batch, before its graph runs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from mylib.compile_backend import torch_private
from mylib.compile_backend.dynamo_nodes import example, name_of
from mylib.compile_backend.split import nodes
from mylib.compile_backend.split.symbols import Inexpressible, Numbers
from mylib.compile_backend.unpad import axes, masks
from mylib.compile_backend.unpad.conditions import Condition

FEWEST = 2
"""torch compiles sizes of 0 and 1 apart."""


class Tokens:
    """Runs the graph's own calls for the masks, in eager."""

    def __init__(
        self, graph: fx.Graph, sizes: Sequence[Any], conditions: Sequence[Condition]
    ) -> None:
        self._conditions = conditions
        self._graph = fx.Graph()
        inputs = graph.find_nodes(op="placeholder")
        self._copies = {node: self._graph.placeholder(node.name) for node in inputs}
        self._symbols = nodes.symbol_inputs(graph)
        self._numbers = Numbers(self._symbol, self._call)
        self._sources = list(dict.fromkeys(x for own in conditions for x in own.sources()))
        shape = tuple(map(torch_private.expression, sizes))
        states = [self._copies[x] for x in inputs if _is_hidden_state(x, shape)]
        results = self._numbers.value(tuple(sizes)), list(map(self._copy, self._sources)), states
        self._graph.output(results)
        self._run = fx.GraphModule(torch.nn.Module(), self._graph).forward

    def live(self, inputs: Sequence[Any]) -> Tensor:
        shape, found, states = self._run(*inputs)
        values = dict(zip(self._sources, found, strict=True))
        live = torch.zeros(shape, dtype=torch.bool, device="cpu")
        for condition in self._conditions:
            condition.mark(live, lambda given: fx.map_arg(given, values.__getitem__))
        for state in states:  # in eager, a NaN spreads from behind a mask
            live |= ~state.sum(-1).isfinite()
        live[0, :FEWEST] = True
        return live

    def operands(self, inputs: Sequence[Any]) -> tuple[Any, ...]:
        """The number of live tokens, the sequence and the position of each, and two tensors of the
        batch's shape: each token's place among the live ones, and whether it is dead.
        """
        live = self.live(inputs)
        sequences, positions = (x.clone() for x in live.nonzero().T.contiguous())
        places = live.flatten().cumsum(0).sub_(1).view(live.shape)
        return len(positions), sequences, positions, places, ~live

    def _copy(self, node: fx.Node) -> Any:
        if node.op != "placeholder" and nodes.is_size(node):
            return self._numbers.value(example(node))
        if node not in self._copies:
            if name_of(node) in masks.READ_FOR_THEIR_TYPE:
                source, like = self._copy(node.all_input_nodes[0]), example(node)
                expanded = self._call("expand", source, self._numbers.value(tuple(like.shape)))
                self._copies[node] = self._call("to", expanded, like.dtype)
            else:
                self._copies[node] = self._graph.node_copy(node, self._copy)
        return self._copies[node]

    def _symbol(self, symbol: Any) -> fx.Node:
        if symbol not in self._symbols:
            raise Inexpressible(str(symbol))
        node = self._symbols[symbol]
        return (
            self._call("item", self._copies[node]) if axes.is_tensor(node) else self._copies[node]
        )

    def _call(self, target: Any, *args: Any) -> fx.Node:
        kind = "call_method" if isinstance(target, str) else "call_function"
        return self._graph.create_node(kind, target, args)


def _is_hidden_state(node: fx.Node, sizes: tuple[Any, ...]) -> bool:
    is_float = axes.is_tensor(node) and example(node).is_floating_point()
    return is_float and axes.shape_of(node)[:-1] == sizes
