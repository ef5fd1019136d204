"""Keeping int8 weights int8 between the forward and the backward pass."""

from collections.abc import Collection

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from mylib.compile_backend import torch_private
from mylib.compile_backend.form.normalize import VIEWS, op_name
from mylib.compile_backend.training.snapshots import snapshot

_DECODING = VIEWS | {"convert_element_type", "sub", "mul"}


def decode_weights_again(joint: fx.Graph, steady: Collection[int]) -> None:
    """Inductor would save the float copy that a product reads, and no kernel could then spare it.

    Eager saves that copy too, so its inputs may change before the backward pass. The decoding
    therefore reads snapshots of all but the `steady` ones.
    """
    steps = _decoding_for_backward(joint)
    for node in steps:
        node.meta.setdefault("recompute", CheckpointPolicy.MUST_RECOMPUTE)
        node.meta.setdefault("ac_graph_id", 0)
    written = torch_private.written_inputs(joint)
    for node in joint.find_nodes(op="placeholder"):
        readers = steps.intersection(node.users)
        is_steady = torch_private.input_position(node) in steady and node not in written
        if readers and not is_steady and isinstance(node.meta["val"], torch.Tensor):
            _read_snapshot(node, readers)


def _decoding_for_backward(joint: fx.Graph) -> set[fx.Node]:
    """The views, casts, offsets and scales between an int8 input and a backward product."""
    from_inputs: set[fx.Node] = set()
    decoded: set[fx.Node] = set()
    from_tangents: set[fx.Node] = set()
    waiting: list[fx.Node] = []
    for node in joint.nodes:
        sources = node.all_input_nodes
        if torch_private.is_tangent(node) or not from_tangents.isdisjoint(sources):
            from_tangents.add(node)
            if op_name(node) in ("mm", "bmm"):
                waiting += decoded.intersection(sources)
        elif node.op == "placeholder" or torch_private.is_symbolic(node.meta.get("val")):
            from_inputs.add(node)
            if getattr(node.meta.get("val"), "dtype", None) == torch.int8:
                decoded.add(node)
        elif op_name(node) in _DECODING and from_inputs.issuperset(sources):
            from_inputs.add(node)
            if not decoded.isdisjoint(sources):
                decoded.add(node)
    steps: set[fx.Node] = set()
    while waiting:
        if (node := waiting.pop()) not in steps and op_name(node) in _DECODING:
            steps.add(node)
            waiting += node.all_input_nodes
    return steps


def _read_snapshot(source: fx.Node, readers: set[fx.Node]) -> None:
    """Made right after the inputs, so before anything writes to them."""
    first = next(node for node in source.graph.nodes if node.op != "placeholder")
    with source.graph.inserting_before(first):
        copy = source.graph.call_function(snapshot, (source,))
    torch_private.propagate(copy)
    copy.meta |= {"recompute": CheckpointPolicy.MUST_SAVE, "partitioner_tag": "is_forward"}
    source.replace_all_uses_with(copy, readers.__contains__)
