"""The inputs and outputs of AOTAutograd's graphs."""

from __future__ import annotations

from typing import Any

from torch import Tensor, fx
from torch._functorch._aot_autograd.descriptors import PlainAOTInput, SubclassGetAttrAOTInput
from torch.utils import _pytree as pytree

from mylib.compile_backend.torch_private.schemas import mutates


def is_tangent(node: fx.Node) -> bool:
    return node.op == "placeholder" and "tangents" in node.name


def is_joint(graph: fx.Graph) -> bool:
    """Whether the graph holds a forward and a backward pass."""
    return any(map(is_tangent, graph.find_nodes(op="placeholder")))


def is_of_backward(node: fx.Node) -> bool:
    """In a joint graph."""
    return node.meta.get("partitioner_tag") == "is_backward"


def written_inputs(graph: fx.Graph) -> set[Any]:
    """Of a graph from AOTAutograd, which leaves some writes to its wrapper."""
    returned = pytree.tree_leaves(graph.output_node().meta.get("desc"))
    origins = [getattr(output, "mutated_input", None) for output in returned]
    inputs = graph.find_nodes(op="placeholder")
    by_wrapper = {node for node in inputs if node.meta.get("desc", node) in origins}
    return by_wrapper | {node.args[0] for node in graph.nodes if mutates(node)}


def written_in_backward(joint: fx.Graph) -> set[str]:
    """The names of those inputs, which they keep in the forward graph."""
    late = (x for x in joint.nodes if x.meta.get("partitioner_tag", "").endswith("backward"))
    return {x.all_input_nodes[0].name for x in late if mutates(x) and x.all_input_nodes}


def saved_results(forward: fx.Graph) -> dict[int, fx.Node]:
    """The tensors that a forward graph returns for its backward pass, by position."""
    output = forward.output_node()
    roles = map(type, pytree.tree_leaves(output.meta.get("desc")))
    results = enumerate(zip(pytree.tree_leaves(output.args), roles, strict=False))
    saved = {i: x for i, (x, role) in results if role.__name__.startswith("SavedForBackwards")}
    return {i: x for i, x in saved.items() if isinstance(x.meta.get("val"), Tensor)}


def input_position(placeholder: fx.Node) -> int | None:
    """Which of Dynamo's inputs this is, or is a part of."""
    origin = placeholder.meta.get("desc")
    while isinstance(origin, SubclassGetAttrAOTInput):
        origin = origin.base
    return origin.idx if isinstance(origin, PlainAOTInput) else None


def module_path(node: fx.Node) -> str:
    """The submodule in which a node runs, such as `layers.3.mlp`, or else nothing."""
    stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack")
    path = str(next(reversed(stack.values()))[0]) if stack else ""
    path = path.replace("._modules['", ".").replace("']", "")
    return path.partition(".")[2].removeprefix("__self__").lstrip(".")  # that of a bound method


def drop_dead_nodes(graph: fx.Graph) -> None:
    graph.eliminate_dead_code()
    if graph.owning_module is not None:
        graph.owning_module.recompile()
