"""The inputs and outputs of AOTAutograd's graphs.

Safety copies rest on these answers. So nothing here reads a private field with a default: after a
rename it raises, and plain Inductor compiles the graph.
"""

from __future__ import annotations

import re
from typing import Any

import torch
from torch import Tensor, fx
from torch._functorch import config as functorch_config
from torch._functorch._aot_autograd import descriptors
from torch._functorch.partitioners import (
    _has_tag_is_backward,
    _has_tag_must_be_in_backward,
    _is_tangent,
)
from torch._higher_order_ops.auto_functionalize import auto_functionalized, auto_functionalized_v2
from torch.utils import _pytree as pytree

from mylib.compile_backend.torch_private.schemas import mutates

_SAVED = descriptors.SavedForBackwardsAOTOutput, descriptors.SavedForBackwardsNoVcCheckAOTOutput
_LEAST_BUDGET = 1e-9
_OF_SUBCLASS = descriptors.SubclassGetAttrAOTInput, descriptors.SubclassGetAttrAOTOutput

_CONTROL_FLOW = ("cond", "switch", "while_loop", "scan", "map_impl", "invoke_subgraph")


def is_tangent(node: fx.Node) -> bool:
    return _is_tangent(node)


def is_joint(graph: fx.Graph) -> bool:
    """Whether the graph holds a forward and a backward pass."""
    return any(map(is_tangent, graph.find_nodes(op="placeholder")))


def is_outermost(graph: fx.Graph) -> bool:
    """AOTAutograd describes the whole graph's inputs. A partitioned region has its outputs only."""
    return "desc" in [*graph.find_nodes(op="placeholder"), graph.output_node()][0].meta


def is_of_backward(node: fx.Node) -> bool:
    """In a joint graph."""
    return _has_tag_is_backward(node) or _has_tag_must_be_in_backward(node)


def written_by_forward_alone(joint: fx.Graph) -> set[str]:
    """The names of those inputs, which they keep in the forward graph.

    AOTAutograd leaves some writes to its wrapper, and those are no nodes.
    """
    roles = map(_whole, pytree.tree_leaves(joint.output_node().meta["desc"]))
    updates = [x.mutated_input for x in roles if isinstance(x, descriptors.InputMutationAOTOutput)]
    inputs = joint.find_nodes(op="placeholder")
    by_wrapper = {node.name for node in inputs if _whole(node.meta["desc"]) in updates}
    writes = {x: x.all_input_nodes[0].name for x in joint.nodes if mutates(x) and x.all_input_nodes}
    by_backward = {name for write, name in writes.items() if is_of_backward(write)}
    return by_wrapper.union(writes.values()) - by_backward


def saved_results(forward: fx.Graph) -> dict[int, fx.Node]:
    """The tensors that a forward graph may return for its backward pass, by position."""
    output = forward.output_node()
    results = dict(enumerate(pytree.tree_leaves(output.args)))
    # To return a generator's state too, the partitioner makes a new output node without the roles.
    if not any(map(_keeps_generator_state, forward.nodes)):
        roles = enumerate(pytree.tree_leaves(output.meta["desc"]))
        results = {index: results[index] for index, role in roles if isinstance(role, _SAVED)}
    nodes = {index: x for index, x in results.items() if isinstance(x, fx.Node)}
    return {index: x for index, x in nodes.items() if isinstance(x.meta["val"], Tensor)}


def is_functionalized_write(node: fx.Node) -> bool:
    """A mutating custom op, as a call that returns its arguments' new values."""
    return node.target in (auto_functionalized, auto_functionalized_v2)


def _keeps_generator_state(node: fx.Node) -> bool:
    ops = torch.ops.higher_order
    return node.target in (ops.run_and_save_rng_state, ops.graphsafe_run_with_rng_state)


def input_position(placeholder: fx.Node) -> int | None:
    """Which of Dynamo's inputs this is, or is a part of. For the outermost graph."""
    origin = _whole(placeholder.meta["desc"])
    return origin.idx if isinstance(origin, descriptors.PlainAOTInput) else None


def will_be_frozen(node: fx.Node) -> bool:
    """Under freezing, whether it is computed from parameters and buffers alone."""
    if is_joint(node.graph):
        return False
    needed = [node]
    for each in needed:
        needed += [source for source in each.all_input_nodes if source not in needed]
    kinds = descriptors.ParamAOTInput, descriptors.BufferAOTInput
    return all(isinstance(x.meta.get("desc"), kinds) for x in needed if x.op == "placeholder")


def _whole(descriptor: Any) -> Any:
    """For an inner tensor of a subclass, the descriptor of the subclass's instance."""
    while isinstance(descriptor, _OF_SUBCLASS):
        descriptor = descriptor.base
    return descriptor


def lift_zero_budget(joint: fx.Graph) -> None:
    """Under a memory budget of exactly 0, the partitioner ignores what is marked to be saved."""
    if functorch_config.activation_memory_budget == 0:
        joint.output_node().meta["memory_budget"] = _LEAST_BUDGET
    modules = joint.owning_module.modules() if joint.owning_module else ()
    for node in (x for own in modules if isinstance(own, fx.GraphModule) for x in own.graph.nodes):
        for notes in (node.meta, node.meta.get("custom", {})):
            budgets = [key for key in notes if str(key).endswith("memory_budget")]
            notes.update({key: _LEAST_BUDGET for key in budgets if notes[key] == 0})


def module_path(node: fx.Node) -> str:
    """The submodule in which a node runs, such as `layers.3.mlp`, or else nothing."""
    stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack")
    path = str(next(reversed(stack.values()))[0]) if stack else ""
    path = (
        path.replace(".__dict__['_modules']", "._modules")
        .replace("._modules['", ".")
        .replace("']", "")
    )
    path = re.sub(r"\.\w+\.__wrapped__\.__self__", "", path)  # a method under `mylib.compile`
    return path.partition(".")[2].removeprefix("__self__").lstrip(".")  # that of a bound method


def drop_dead_nodes(graph: fx.Graph) -> None:
    graph.eliminate_dead_code()
    if graph.owning_module is not None:
        graph.owning_module.recompile()


def control_flow_of(node: fx.Node) -> str | None:
    """The name of a higher-order op that Inductor's wrapper spells in Python."""
    is_higher_order = isinstance(node.target, torch._ops.HigherOrderOperator)
    name = getattr(node.target, "__name__", "")
    return name if is_higher_order and name.startswith(_CONTROL_FLOW) else None


def makes_number_from_data(node: fx.Node) -> bool:
    return bool(node.meta.get("unbacked_bindings"))
