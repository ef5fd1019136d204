"""What AOTAutograd notes on the nodes of a joint graph. A node without notes joins no site."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from torch import fx
from torch._functorch._aot_autograd import descriptors
from torch.utils.checkpoint import CheckpointPolicy

_OF_FORWARD = ("recompute", "ac_graph_id", "source_fn_stack")


def sequence_number(node: fx.Node) -> int | None:
    """In the forward pass, that of the latest autograd node. In the backward, of the running one.

    A node that torch has rewritten to read a dynamic float has lost it.
    """
    return node.meta.get("seq_nr")


def aten_call(node: fx.Node) -> Hashable:
    """Equal for the nodes into which one differentiable call was decomposed."""
    origins = tuple(source.name for source in node.meta.get("from_node", ()))
    return sequence_number(node), _aten_op(node), origins


def _aten_op(node: fx.Node) -> str:
    """Each node has a copy of the overload, and those do not compare equal."""
    return str(node.meta.get("original_aten"))


def is_of_derivative(node: fx.Node) -> bool:
    """Whether an autograd node made it. The engine's sums and users' hooks lie between those."""
    notes = node.meta
    is_in_node = notes.get("autograd_backward") or notes.get("stack_trace")
    is_between = is_accumulation(node) or "source_fn_stack" in notes
    return notes.get("partitioner_tag") == "is_backward" and bool(is_in_node) and not is_between


def is_accumulation(node: fx.Node) -> bool:
    return bool(node.meta.get("is_gradient_acc"))


def is_replayed_view(node: fx.Node) -> bool:
    """Functionalization makes a view again after a write to its base."""
    return bool(node.meta.get("is_functional_regenerated"))


def is_detach(node: fx.Node) -> bool:
    return _aten_op(node) == "aten.detach.default"


def may_require_grad(placeholder: fx.Node) -> bool:
    """An inner tensor does not show whether its subclass's instance does."""
    is_inner = isinstance(placeholder.meta["desc"], descriptors.SubclassGetAttrAOTInput)
    return is_inner or getattr(placeholder.meta.get("tensor_meta"), "requires_grad", False)


def source_calls(node: fx.Node) -> list[Any]:
    """The targets of the calls in Dynamo's graph that it is a part of, outermost first."""
    return [target for _, target in node.meta.get("source_fn_stack") or ()]


def checkpoint_of(node: fx.Node) -> tuple[Any, CheckpointPolicy | None]:
    """The checkpoint that holds it, and what that does with its result."""
    return node.meta.get("ac_graph_id"), node.meta.get("recompute")


def mark_as_backward(node: fx.Node) -> None:
    """For a new node that has the notes of its forward one."""
    for key in _OF_FORWARD:
        node.meta.pop(key, None)
    node.meta["fwd_nn_module_stack"] = node.meta.pop("nn_module_stack", None)
    node.meta["partitioner_tag"] = "is_backward"


def mark_as_accumulation(node: fx.Node) -> None:
    node.meta["is_gradient_acc"] = True
