"""A stretch of Dynamo's graph as a graph of its own."""

from __future__ import annotations

from typing import Any

from torch import Tensor, fx, nn

from mylib.compile_backend import dynamo_nodes, torch_private
from mylib.compile_backend.dynamo_nodes import example, has_order, inverse, memory_order
from mylib.compile_backend.report.decisions import places_in
from mylib.compile_backend.split import nodes
from mylib.compile_backend.split.dataflow import Dataflow
from mylib.compile_backend.split.modes import Mode
from mylib.compile_backend.split.symbols import Inexpressible, Numbers


class Boundaries:
    """What the parts of one graph must agree on."""

    def __init__(self, flow: Dataflow, modes: list[Mode], cuts: list[int]) -> None:
        self.flow, self.modes = flow, modes
        self.symbols = nodes.symbol_inputs(flow.graph)
        self.returned = dict.fromkeys(flow.operands(flow.graph.output_node()))
        self.cuts = cuts
        self._convolves = any(dynamo_nodes.name_of(node) == "conv2d" for node in flow.calls)

    def axes(self, node: fx.Node) -> list[int]:
        """The order in memory in which a computed tensor crosses a cut.

        It is the order that Inductor and our kernels would choose within a whole graph.
        """
        value = example(node)
        (storage,) = dynamo_nodes.storages(value)
        first_cut = min(cut for cut in self.cuts if cut > self.flow.position[node])
        if storage in self.flow.exposed or self.flow.last_write.get(storage, -1) >= first_cut:
            # A copy would not do.
            return memory_order(value)
        if self._convolves and value.ndim == 4 and has_order(value, [0, 1, 2, 3]):
            return [0, 2, 3, 1]
        return memory_order(value) if self._convolves else list(range(value.ndim))


class Part:
    """It leaves the grad mode and autocast as it finds them, unless it is the last."""

    def __init__(self, boundaries: Boundaries, start: int, stop: int) -> None:
        self.start, self.stop = start, stop
        self._subgraphs = nn.Module()
        self.graph = fx.Graph(self._subgraphs)  # type: ignore[arg-type]
        self.arguments: list[fx.Node] = []
        """The nodes of the whole graph that its inputs stand for."""
        self.passed: list[fx.Node] = []
        """The nodes whose tensors it returns for later parts, in the order of `Boundaries.axes`."""
        self.returned: list[fx.Node] = []
        """Those that it returns after them, as results of the whole graph."""
        self.numbers = Numbers(self._symbol, self._call)
        self._boundaries, self._flow = boundaries, boundaries.flow
        self._copies: dict[fx.Node, fx.Node] = {}
        self.graph.output(())
        self._build()
        self.places = places_in(self.graph)

    def module(self) -> fx.GraphModule:
        whole = self._flow.graph.owning_module
        assert whole is not None
        return torch_private.part_of(whole, fx.GraphModule(self._subgraphs, self.graph))

    def example_inputs(self, given: dict[fx.Node, Any]) -> list[Any]:
        """`given` has those of the whole graph."""
        inputs = zip(self.arguments, self.graph.find_nodes(op="placeholder"), strict=True)
        return [
            given[node] if node in given else torch_private.as_backend_input(example(own))
            for node, own in inputs
        ]

    def _build(self) -> None:
        flow, modes = self._flow, self._boundaries.modes
        calls, output = flow.calls[self.start : self.stop], self.graph.output_node()
        is_last = self.stop == len(flow.calls)
        with self.graph.inserting_before(output):
            for node in calls:  # in the grad mode of the whole graph
                for operand in flow.operands(node):
                    if flow.position.get(operand, -1) < self.start:
                        self._import(operand)
            self._switch(modes[0], modes[self.start])
            for node in calls:
                self._copy(node)
            if not is_last:
                self._switch(modes[self.stop], modes[0])
            output.args = (tuple(self._results(calls, is_last)),)

    def _results(self, calls: list[fx.Node], is_last: bool) -> list[Any]:
        boundaries, flow = self._boundaries, self._flow
        tensors = [node for node in calls if isinstance(example(node), Tensor)]
        needed = (node for node in tensors if flow.last_use.get(node, -1) >= self.stop)
        self.passed = [node for node in needed if not flow.is_view(node)]
        self.returned = [node for node in calls if node in boundaries.returned]
        if is_last:
            results = flow.graph.output_node().all_input_nodes
            self.returned += filter(nodes.is_size, results)
        passed = [self._dense(self._copies[x], boundaries.axes(x)) for x in self.passed]
        return [*passed, *map(self._value, self.returned)]

    def _switch(self, old: Mode, new: Mode) -> None:
        for entered in reversed(old.regions):
            self.graph.call_function(nodes.EXIT_AUTOCAST, (self._copies[entered],))
        if new.has_grad != old.has_grad:
            self.graph.call_function(nodes.SET_GRAD_MODE, (new.has_grad,))
        for entered in new.regions:
            self._copy(entered)

    def _import(self, node: fx.Node) -> None:
        for needed in self._flow.chain(node):
            if needed in self._copies or needed.target is nodes.ENTER_AUTOCAST:
                continue
            if needed.op == "placeholder":
                self._given(needed)
            elif needed.op == "get_attr":
                name = f"subgraph{len(self.graph.find_nodes(op='get_attr'))}"
                self._subgraphs.add_module(name, dynamo_nodes.attribute(needed))
                self._copies[needed] = self.graph.create_node("get_attr", name)
            elif self._flow.is_view(needed):
                self._copy(needed)
            else:
                self._computed(needed)

    def _given(self, node: fx.Node) -> fx.Node:
        if node not in self._copies:
            self._copies[node] = self._placeholder(node)
            torch_private.copy_input(node, self._copies[node])
            self.numbers.require(dynamo_nodes.sizes_of(example(node)))
        return self._copies[node]

    def _computed(self, node: fx.Node) -> None:
        """An input from an earlier part. Later calls count on the strides that it has in eager."""
        value, axes = example(node), self._boundaries.axes(node)
        own = self._placeholder(node)
        dynamo_nodes.set_example(
            own, torch_private.empty_fake([value.shape[a] for a in axes], value)
        )
        self.numbers.require(value.shape)
        own = self._permuted(own, inverse(axes))
        if not has_order(value, axes):
            eagers = memory_order(value)
            own = self._permuted(self._dense(own, eagers), inverse(eagers))
        self._copies[node] = own

    def _placeholder(self, node: fx.Node) -> fx.Node:
        inputs = self.graph.find_nodes(op="placeholder")
        with self.graph.inserting_after(inputs[-1]) if inputs else self.graph.inserting_before():
            own = self.graph.placeholder(f"input{len(inputs)}")
        torch_private.copy_input(None, own)
        self.arguments.append(node)
        return own

    def _symbol(self, symbol: Any) -> fx.Node:
        """Dynamo passes a float as a tensor."""
        if symbol not in self._boundaries.symbols:
            raise Inexpressible(str(symbol))
        own = self._given(self._boundaries.symbols[symbol])
        return self._call("item", own) if isinstance(example(own), Tensor) else own

    def _value(self, node: fx.Node) -> Any:
        if nodes.is_size(node):
            return self.numbers.value(example(node))
        return self._copies.get(node) or self._copies[self._flow.origin(node)]

    def _copy(self, node: fx.Node) -> None:
        args, kwargs = fx.map_arg((node.args, node.kwargs), self._value)
        self._copies[node] = self.graph.create_node(node.op, node.target, args, kwargs)
        self._copies[node].meta = dict(node.meta)

    def _dense(self, node: fx.Node, axes: list[int]) -> fx.Node:
        return self._call("contiguous", self._permuted(node, axes))

    def _permuted(self, node: fx.Node, axes: list[int]) -> fx.Node:
        return node if axes == sorted(axes) else self._call("permute", node, *axes)

    def _call(self, target: Any, *args: Any) -> fx.Node:
        return dynamo_nodes.add_call(self.graph, target, *args)
