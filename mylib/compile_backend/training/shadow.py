"""The shadow of a Dynamo graph: the same computation in ATen ops, for the matcher to read.

Each of Dynamo's nodes is traced alone, so equal layers share their traces, and each ATen node knows
where it came from. What cannot be traced faithfully becomes an opaque call.

Dynamo's graph names tensors, and the shadow names values. A tensor that is read without its
gradient, or read again after a write to its storage, gets a node of its own.
"""

from __future__ import annotations

import contextlib
import operator
from typing import Any

import torch
from torch import Tensor, fx

from mylib.compile_backend import dynamo_nodes, guards, torch_private
from mylib.compile_backend.form.normalize import detached, op_name, rewritten

aten = torch.ops.aten

_ANY_STORAGE = 0


@fx.node.has_side_effect
def opaque(*inputs: Any) -> Any:
    raise NotImplementedError("a shadow is never run")


class Shadow:
    def __init__(self, graph: fx.Graph, traces: dict[Any, fx.Graph | None]) -> None:
        self.source = graph
        self.graph = fx.Graph()
        self.origin: dict[fx.Node, fx.Node] = {}
        """For each of our nodes, the one of Dynamo's that it is a part of."""
        self.value: dict[fx.Node, Any] = {}
        """For each of Dynamo's nodes, ours that holds its result, or a list of them."""
        self.holder: dict[fx.Node, fx.Node] = {}
        """The reverse, as far as Dynamo's graph has the value."""
        self.unsafe: dict[fx.Node, str] = {}
        """Dynamo's nodes that no site may cover, and why."""
        self.autocast: dict[fx.Node, Any] = {}
        self.writes: list[fx.Node] = []
        """Our nodes that change a tensor in place, or might."""
        self.switches: list[fx.Node] = []
        """Our nodes that switch gradients on or off."""
        self.results: list[fx.Node] = []
        self.dead_ends: set[fx.Node] = set()
        """Dynamo's nodes that require a gradient and pass none on, as a view under `no_grad`."""
        self._traces = traces
        self._sizes: set[Any] = set()
        self._restyled = dynamo_nodes.restyled(graph)
        self._grad_modes = [torch.is_grad_enabled()]
        self._last_writes: dict[int, fx.Node] = {}
        """For each storage, the last of Dynamo's nodes that may have written to it."""
        self._current: dict[fx.Node, tuple[Any, fx.Node]] = {}
        """For each of Dynamo's nodes, what it holds now, and since which node."""
        with dynamo_nodes.restoring_autocast():
            for node in graph.nodes:
                self._add(node)
        # Sizes stay, since a match may need them to reshape its operands.
        self.graph.eliminate_dead_code(lambda n: n.is_impure() or op_name(n) == "sym_size")

    def storages(self, node: fx.Node) -> set[int]:
        value = dynamo_nodes.example(node)
        is_unknown = id(value) in self._restyled or dynamo_nodes.lacks_example(node)
        return dynamo_nodes.storages(value) | ({_ANY_STORAGE} if is_unknown else set())

    def last_write(self, storages: set[int]) -> fx.Node | None:
        found = map(self._last_writes.get, (*storages, _ANY_STORAGE) if storages else ())
        return max(filter(None, found), default=None)

    def _add(self, node: fx.Node) -> None:
        self.autocast[node] = dynamo_nodes.autocast_state()
        before = next(iter(reversed(self.graph.nodes)), None)
        if dynamo_nodes.switches_autocast(node):
            dynamo_nodes.replay(node)
        elif dynamo_nodes.is_number(node):  # a size or a float, whatever it was computed from
            self._hold(node, self._opaque(node, []))
        elif (piece := self._piece(node)) is not None:
            if node.all_input_nodes[0] in self.dead_ends:
                self.dead_ends.add(node)
            self._hold(node, piece, since=self._current[node.all_input_nodes[0]][1])
        else:
            self._call(node, [self._read(source, node) for source in node.all_input_nodes])
        for new in reversed(self.graph.nodes):
            if new is before:
                break
            self.origin[new] = node
            new.meta["stack_trace"] = node.meta.get("stack_trace")

    def _call(self, node: fx.Node, sources: list[Any]) -> None:
        inputs = [x for source in sources for x in _leaves(source)]
        if node.op == "output":
            self.graph.output(inputs)
            self.results = inputs
        elif (trace := self._trace(node, sources)) is not None:
            self._hold(node, self._copy(node, trace, sources))
        else:
            call = self._opaque(node, inputs)
            self._hold(node, call)
            if dynamo_nodes.switches_grad(node):
                self.switches.append(call)
                self._grad_modes = dynamo_nodes.grad_modes_after(node, self._grad_modes)
            elif inputs and dynamo_nodes.may_write(node):
                self.writes.append(call)
                self._note_write(node, node.all_input_nodes)

    def _read(self, source: fx.Node, reader: fx.Node) -> Any:
        value, since = self._current.get(source, (None, source))
        written = self.last_write(self.storages(source)) if isinstance(value, fx.Node) else None
        if written is not None and written >= since:
            value = self._derived(rewritten, value)
            self.holder[value] = source
            self._current[source] = value, reader
        return value

    def _note_write(self, node: fx.Node, targets: list[fx.Node]) -> None:
        for target in targets:
            self._last_writes |= dict.fromkeys(self.storages(target), node)

    def _opaque(self, node: fx.Node, inputs: list[fx.Node]) -> fx.Node:
        call = self.graph.call_function(opaque, tuple(inputs))
        is_known = id(dynamo_nodes.example(node)) not in self._restyled
        call.meta["val"] = dynamo_nodes.plain_value(node) if is_known else None
        return call

    def _piece(self, node: fx.Node) -> fx.Node | None:
        """One of the results of a call that has several."""
        if node.target is not operator.getitem or not isinstance(node.args[1], int):
            return None
        results = self.value.get(node.all_input_nodes[0])
        is_known = (
            isinstance(results, list) and id(dynamo_nodes.example(node)) not in self._restyled
        )
        return results[node.args[1]] if is_known else None  # type: ignore[index]

    def _trace(self, node: fx.Node, sources: list[Any]) -> fx.Graph | None:
        if id(dynamo_nodes.example(node)) in self._restyled:
            return None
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
            # Inductor will meet the same error, if it is one. Dynamo has made the needed guards.
            with contextlib.suppress(Exception), guards.no_guards():
                self._traces[key] = dynamo_nodes.trace(node, values)
        return self._traces[key]

    def _copy(self, node: fx.Node, trace: fx.Graph, sources: list[fx.Node]) -> Any:
        cuts = not self._grad_modes[-1] or dynamo_nodes.cuts_gradient(node)
        trained = set(filter(dynamo_nodes.needs_gradient, node.all_input_nodes))
        if dynamo_nodes.needs_gradient(node) and (cuts or trained <= self.dead_ends):
            self.dead_ends.add(node)
        if cuts:
            cut = trained - dynamo_nodes.handed_back(node)
            sources = [
                self._derived(detached, ours) if theirs in cut else ours
                for ours, theirs in zip(sources, node.all_input_nodes, strict=True)
            ]
        placeholders = trace.find_nodes(op="placeholder")
        copies = dict(zip(placeholders, sources, strict=True))
        result: Any = self.graph.graph_copy(trace, copies)
        inputs = dict(zip(placeholders, node.all_input_nodes, strict=True))
        for write in filter(torch_private.mutates, trace.nodes):
            self.writes.append(copies[write])
            target = inputs.get(write.all_input_nodes[0])
            self._note_write(node, [target] if target else node.all_input_nodes)
            self.unsafe[node] = "one of its steps works in place"
        if dynamo_nodes.has_subclass(node):
            self.unsafe[node] = "a tensor subclass or a torch.func transform takes part"
        elif "clamp_min" in map(op_name, trace.nodes):  # which the normal form calls relu
            self.unsafe[node] = "clamp and relu differ in their gradients at zero"
        if isinstance(result, fx.Node) and result in sources:
            result = self._derived(aten.alias.default, result)
        return result if isinstance(result, fx.Node) else list(result)

    def _hold(self, node: fx.Node, result: Any, since: fx.Node | None = None) -> None:
        self.value[node] = result
        self._current[node] = result, since or node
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
