"""How values flow through Dynamo's graph: what is computed, what is a view, and what is written."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator

from torch import Tensor, fx

from mylib.compile_backend import dynamo_nodes
from mylib.compile_backend.dynamo_nodes import example, storages
from mylib.compile_backend.split import nodes
from mylib.compile_backend.torch_private import tensors_within


class Dataflow:
    """Only a computed tensor passes from part to part. Sizes and views are cheap to make again."""

    def __init__(self, graph: fx.Graph) -> None:
        self.graph = graph
        self.inputs = graph.find_nodes(op="placeholder")
        self.calls = [
            node for node in graph.nodes if node.op.startswith("call_") and not nodes.is_size(node)
        ]
        self.position = {node: index for index, node in enumerate(self.calls)}
        self.exposed = storages(list(map(example, graph.output_node().all_input_nodes)))
        """The storages of the graph's results."""
        self.restyled = dynamo_nodes.restyled(graph)
        tensors = (x for node in graph.nodes for x in tensors_within(example(node)))
        self._written = storages([x for x in tensors if nodes.may_have_been_written(x)])
        self.is_view = functools.cache(self._is_view)
        self.origin = functools.cache(self._origin)

    def operands(self, node: fx.Node) -> list[fx.Node]:
        """The origins of its arguments, without sizes."""
        return [self.origin(x) for x in node.all_input_nodes if not nodes.is_size(x)]

    def chain(self, node: fx.Node) -> Iterator[fx.Node]:
        """The node, after the views that lead to it and the tensors that those rest on."""
        if self.is_view(node):
            for operand in self.operands(node):
                yield from self.chain(operand)
        yield node

    @functools.cached_property
    def last_use(self) -> dict[fx.Node, int]:
        """For each call that a later one needs, the position of the last, even through a view."""
        return {
            needed: index
            for index, node in enumerate(self.calls)
            for operand in self.operands(node)
            for needed in self.chain(operand)
            if needed in self.position
        }

    @functools.cached_property
    def last_write(self) -> dict[int, int]:
        """For each storage that may change, the position of the last call that may change it."""
        return {x: index for index, node in enumerate(self.calls) for x in self._writes(node)}

    def _writes(self, node: fx.Node) -> set[int]:
        """The storages that a call may change."""
        hidden = storages(nodes.written_without_a_trace(node))
        operands = tensors_within([example(x) for x in node.all_input_nodes])
        if not (suspects := [x for x in operands if storages(x) & self._written]):
            return hidden
        if dynamo_nodes.is_pytorchs(node):  # such a function returns what it has written to
            results = set(map(id, tensors_within(example(node))))
            suspects = [x for x in suspects if id(x) in results]
        return hidden | storages(suspects)

    def _origin(self, node: fx.Node) -> fx.Node:
        """The first name of a tensor that a needless cast or a write in place has handed on."""
        if isinstance(example(node), Tensor) and dynamo_nodes.is_pytorchs(node):
            for source in node.all_input_nodes:
                if example(source) is example(node):
                    return self.origin(source)
        return node

    def _is_view(self, node: fx.Node) -> bool:
        if not node.all_input_nodes or not dynamo_nodes.is_pytorchs(node):
            return False
        source = node.all_input_nodes[0]
        if not isinstance(example(source), Tensor):
            return node.target is operator.getitem and self.is_view(source)
        is_alias = storages(example(node)) == storages(example(source))
        return is_alias and not dynamo_nodes.handed_back(node)
