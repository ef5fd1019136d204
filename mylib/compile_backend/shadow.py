"""The shadow of a Dynamo graph: the same computation in ATen ops, for the matcher to read.

Each of Dynamo's nodes is traced alone, so equal layers share their traces, and each ATen node knows
where it came from. What cannot be traced faithfully becomes an opaque call.
"""

from __future__ import annotations

import contextlib
import operator
from typing import Any

import torch
from torch import Tensor, fx

from mylib.compile_backend import dynamo_nodes, torch_private
from mylib.compile_backend.normalize import op_name

aten = torch.ops.aten


@fx.node.has_side_effect
def opaque(*inputs: Any) -> Any:
    raise NotImplementedError("a shadow is never run")


class Shadow:
    def __init__(self, graph: fx.Graph, traces: dict[Any, fx.Graph | None]) -> None:
        self.graph = fx.Graph()
        self.origin: dict[fx.Node, fx.Node] = {}
        """For each of our nodes, the one of Dynamo's that it is a part of."""
        self.value: dict[fx.Node, Any] = {}
        """For each of Dynamo's nodes, ours that holds its result, or a list of them."""
        self.holder: dict[fx.Node, fx.Node] = {}
        """The reverse, as far as Dynamo's graph has the value."""
        self.unsafe: dict[fx.Node, str] = {}
        """Dynamo's nodes whose gradient is not that of their ATen ops, and why."""
        self.autocast: dict[fx.Node, Any] = {}
        self.writes: list[fx.Node] = []
        """Our nodes that change a tensor in place, or might."""
        self.grad_switches: list[fx.Node] = []
        self._traces = traces
        self._sizes: set[Any] = set()
        with dynamo_nodes.restoring_autocast():
            for node in graph.nodes:
                self._add(node)
        # Sizes stay, since a match may need them to reshape its operands.
        self.graph.eliminate_dead_code(lambda n: n.is_impure() or op_name(n) == "sym_size")

    def _add(self, node: fx.Node) -> None:
        self.autocast[node] = dynamo_nodes.autocast_state()
        inputs = [x for source in node.all_input_nodes for x in _leaves(self.value.get(source))]
        before = next(iter(reversed(self.graph.nodes)), None)
        if node.op == "output":
            self.graph.output(inputs)
        elif dynamo_nodes.switches_autocast(node):
            dynamo_nodes.replay(node)
        elif dynamo_nodes.is_number(node):  # a size or a float, whatever it was computed from
            self._hold(node, self._opaque(node, []))
        elif (piece := self._piece(node)) is not None:
            self._hold(node, piece)
        elif (trace := self._trace(node)) is not None:
            self._hold(node, self._copy(node, trace))
        else:
            call = self._opaque(node, inputs)
            self._hold(node, call)
            if dynamo_nodes.switches_grad(node):
                self.grad_switches.append(call)
            elif inputs and dynamo_nodes.may_write(node):
                self.writes.append(call)
        for new in reversed(self.graph.nodes):
            if new is before:
                break
            self.origin[new] = node
            new.meta["stack_trace"] = node.meta.get("stack_trace")

    def _opaque(self, node: fx.Node, inputs: list[fx.Node]) -> fx.Node:
        call = self.graph.call_function(opaque, tuple(inputs))
        call.meta["val"] = dynamo_nodes.plain_value(node)
        return call

    def _piece(self, node: fx.Node) -> fx.Node | None:
        """One of the results of a call that has several."""
        if node.target is not operator.getitem or not isinstance(node.args[1], int):
            return None
        results = self.value.get(node.all_input_nodes[0])
        return results[node.args[1]] if isinstance(results, list) else None

    def _trace(self, node: fx.Node) -> fx.Graph | None:
        sources = [self.value.get(source) for source in node.all_input_nodes]
        if not dynamo_nodes.is_pytorchs(node) or not all(isinstance(x, fx.Node) for x in sources):
            return None
        values = [source.meta["val"] for source in sources if source is not None]
        if not all(isinstance(x, Tensor) or torch_private.is_symbolic(x) for x in values):
            return None
        places = {source: index for index, source in enumerate(node.all_input_nodes)}
        spelled = fx.map_arg((node.args, node.kwargs), lambda source: f"<input {places[source]}>")
        key = node.target, repr((spelled, list(map(_layout, values)))), self.autocast[node]
        if key not in self._traces:
            self._traces[key] = None
            with contextlib.suppress(Exception):  # Inductor will meet the same error, if it is one
                self._traces[key] = dynamo_nodes.trace(node, values)
        return self._traces[key]

    def _copy(self, node: fx.Node, trace: fx.Graph) -> Any:
        sources = [self.value[source] for source in node.all_input_nodes]
        copies = dict(zip(trace.find_nodes(op="placeholder"), sources, strict=True))
        result: Any = self.graph.graph_copy(trace, copies)
        added = [copy for copy in copies.values() if copy not in sources]
        self.writes += sorted(filter(torch_private.mutates, added))
        if reason := dynamo_nodes.why_gradient_differs(node):
            self.unsafe[node] = reason
        elif "clamp_min" in map(op_name, added):  # which the normal form calls relu
            self.unsafe[node] = "clamp and relu differ in their gradients at zero"
        if isinstance(result, fx.Node) and result in sources:
            result = self._derived(aten.alias.default, result)
        return result if isinstance(result, fx.Node) else list(result)

    def _hold(self, node: fx.Node, result: Any) -> None:
        self.value[node] = result
        if isinstance(result, fx.Node):
            self.holder.setdefault(result, node)
            for dim, size in enumerate(getattr(result.meta["val"], "shape", ())):
                if torch_private.is_symbolic(size) and str(size) not in self._sizes:
                    self._sizes.add(str(size))
                    self._derived(aten.sym_size.int, result, dim, value=size)

    def _derived(self, target: Any, source: fx.Node, *args: Any, value: Any = None) -> fx.Node:
        node = self.graph.call_function(target, (source, *args))
        node.meta["val"] = source.meta["val"] if value is None else value
        return node


def _leaves(value: Any) -> list[fx.Node]:
    nodes: list[fx.Node] = []
    fx.map_arg(value, nodes.append)
    return nodes


def _layout(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype, value.device
    return value
