"""A joint graph, taken apart into its forward pass and the derivative of each call."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, fx

from mylib.compile_backend import dynamo_nodes, torch_private
from mylib.compile_backend.form.normalize import op_name


@dataclass(eq=False)
class Call:
    """A differentiable ATen call, as the nodes that it and its derivative decompose into."""

    forward: list[fx.Node] = field(default_factory=list)
    """In the copy of the forward pass."""
    backward: list[fx.Node] = field(default_factory=list)
    """Those that compute gradients. An addition has none."""


def opaque(*inputs: Any) -> Any:
    """Stands for a node whose gradient may be another than its op's, so that nothing matches it."""
    raise NotImplementedError("only the joint graph has that call")


class JointGraph:
    def __init__(self, graph: fx.Graph) -> None:
        self.graph = graph
        self.gradients = _from_tangents(graph)
        """The tensors that the backward pass computes from its tangents."""
        self.forward = fx.Graph(graph.owning_module)
        """A copy of the forward pass, which the matchers read and no rewrite changes."""
        self.copy_of: dict[fx.Node, fx.Node] = {}
        self._copy_forward()
        self.original = {copy: node for node, copy in self.copy_of.items()}
        self.call_of: dict[fx.Node, Call] = {}
        """For the nodes of the copy that autograd differentiates."""
        self.orphans: set[fx.Node] = set()
        """The derivatives of views that functionalization has dropped, and replayed later."""
        self._group_by_call()
        self.trained = self._may_need_gradients()

    def readers(self, gradient: fx.Node) -> list[fx.Node]:
        return [user for user in gradient.users if user in self.gradients or user.op == "output"]

    def sources(self, gradient: fx.Node) -> list[fx.Node]:
        return [source for source in gradient.all_input_nodes if source in self.gradients]

    def _copy_forward(self) -> None:
        output = self.graph.output_node()
        results = [x for x in output.all_input_nodes if self._is_of_forward(x)]
        effects = [x for x in self.graph.nodes if x.is_impure() and self._is_of_forward(x)]
        ends = {*results, *effects}
        for node in sorted(ends | reachable(ends, lambda node: node.all_input_nodes)):
            copy = self.copy_of[node] = self.forward.node_copy(node, self.copy_of.__getitem__)
            if node.op == "call_function" and _may_have_own_gradient(node):
                copy.target, copy.args, copy.kwargs = opaque, tuple(copy.all_input_nodes), {}
        self.forward.output([self.copy_of[node] for node in results])

    def _is_of_forward(self, node: fx.Node) -> bool:
        is_late = node in self.gradients or torch_private.is_of_backward(node)
        return node.op != "output" and not is_late

    def _group_by_call(self) -> None:
        """A call that makes no autograd node repeats the number of the last one that did."""
        calls: defaultdict[int, Call] = defaultdict(Call)
        first: dict[int, object] = {}
        for node in self.graph.nodes:
            if (number := torch_private.sequence_number(node)) is None:
                continue
            if node in self.gradients:
                if torch_private.is_of_derivative(node):
                    calls[number].backward.append(node)
            elif self._is_of_forward(node) and _may_be_differentiable(node):
                call = torch_private.aten_call(node)
                if first.setdefault(number, call) == call and node in self.copy_of:
                    calls[number].forward.append(self.copy_of[node])
        for number in calls.keys() - first.keys():
            # A write to a view is differentiated by the next two nodes: the base's and the view's.
            if "new_empty_strided" in map(op_name, calls[number].backward):
                for part in (calls[number], calls[number + 1]):
                    calls[number - 1].backward += part.backward
                    part.backward = []
        self.orphans = {x for number in calls.keys() - first.keys() for x in calls[number].backward}
        self.call_of = {node: call for call in calls.values() for node in call.forward}

    def _may_need_gradients(self) -> set[fx.Node]:
        """In the copy. `no_grad` does not show, so these may be too many."""
        inputs = filter(holds_floats, self.forward.find_nodes(op="placeholder"))
        found = set(filter(torch_private.may_require_grad, inputs))
        for node in self.forward.nodes:
            passes_on = holds_floats(node) and not torch_private.is_detach(node)
            if passes_on and not found.isdisjoint(node.all_input_nodes):
                found.add(node)
        return found


def holds_floats(node: fx.Node) -> bool:
    tensors = torch_private.tensors_within(node.meta.get("val"))
    return any(x.is_floating_point() or x.is_complex() for x in tensors)


def _from_tangents(graph: fx.Graph) -> set[fx.Node]:
    found = set(filter(torch_private.is_tangent, graph.find_nodes(op="placeholder")))
    for node in graph.nodes:
        is_tensor = node.op != "output" and not torch_private.is_symbolic(node.meta.get("val"))
        if is_tensor and not found.isdisjoint(node.all_input_nodes):
            found.add(node)
    return found


def reachable(
    start: Iterable[fx.Node],
    neighbours: Callable[[fx.Node], Iterable[fx.Node]],
    admits: Callable[[fx.Node], bool] = lambda node: True,
) -> set[fx.Node]:
    """The admitted nodes to which such nodes lead from the start."""
    found: set[fx.Node] = set()
    waiting = list(start)
    while waiting:
        new = {x for x in neighbours(waiting.pop()) if x not in found and admits(x)}
        found |= new
        waiting += new
    return found


def _may_be_differentiable(node: fx.Node) -> bool:
    is_tensor = isinstance(node.meta.get("val"), Tensor | tuple | list)
    return is_tensor and not (torch_private.is_detach(node) or torch_private.is_replayed_view(node))


def _may_have_own_gradient(node: fx.Node) -> bool:
    """As within an `autograd.Function`. A custom op's node is known by its name in any case."""
    call = node.all_input_nodes[0] if op_name(node) == "getitem" else node
    sources = torch_private.source_calls(node)
    is_tensor = not torch_private.is_symbolic(node.meta.get("val"))
    return is_tensor and any(dynamo_nodes.may_hide_gradient(x, call.target) for x in sources)
