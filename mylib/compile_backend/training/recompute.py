"""Keeping quantised weights as bytes between the forward and the backward pass."""

from collections.abc import Collection

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from mylib.compile_backend import torch_private
from mylib.compile_backend.form.normalize import VIEWS, op_name
from mylib.compile_backend.training.snapshots import snapshot

_BYTES = (torch.int8, torch.uint8, torch.float8_e4m3fn, torch.float8_e5m2)
_UNPACKING = {"__rshift__", "bitwise_and", "index", "cat"}
_DECODING = VIEWS | _UNPACKING | {"convert_element_type", "add", "sub", "mul", "div"}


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
    """The steps between an input of bytes and its products, if one of those is a backward one.

    Where both passes decode it, the partitioner merges them into the forward pass's nodes.
    """
    from_inputs: set[fx.Node] = set()
    bytes_of: dict[fx.Node, set[fx.Node]] = {}
    from_tangents: set[fx.Node] = set()
    products: list[fx.Node] = []
    for node in joint.nodes:
        sources = node.all_input_nodes
        products += [node] * (op_name(node) in ("mm", "addmm", "bmm"))
        if torch_private.is_tangent(node) or not from_tangents.isdisjoint(sources):
            from_tangents.add(node)
        elif node.op == "placeholder" or torch_private.is_symbolic(node.meta.get("val")):
            from_inputs.add(node)
            if getattr(node.meta.get("val"), "dtype", None) in _BYTES:
                bytes_of[node] = {node}
        elif op_name(node) in _DECODING and from_inputs.issuperset(sources):
            from_inputs.add(node)
            bytes_of[node] = set().union(*(bytes_of.get(source, ()) for source in sources))
    operands = [(node, x) for node in products for x in node.all_input_nodes if bytes_of.get(x)]
    needed = set().union(*(bytes_of[x] for node, x in operands if node in from_tangents))
    waiting = [x for _, x in operands if bytes_of[x] <= needed]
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
