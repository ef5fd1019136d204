"""Keeping quantised weights as bytes between the forward and the backward pass."""

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from mylib.compile_backend import torch_private
from mylib.compile_backend.form.normalize import op_name
from mylib.compile_backend.match.sites import is_view
from mylib.compile_backend.training.snapshots import insert_snapshot

_BYTES = (torch.int8, torch.uint8, torch.float8_e4m3fn, torch.float8_e5m2)
_UNPACKING = {"__rshift__", "__lshift__", "bitwise_and", "bitwise_or", "index", "cat"}
_SHIFTS = {"prims::iota", "lift_fresh_copy"}
_DECODING = _UNPACKING | _SHIFTS | {"convert_element_type", "add", "sub", "mul", "div"}


def decode_weights_again(joint: fx.Graph) -> None:
    """Inductor would save the float copy that a product reads, and no kernel could then spare it.

    Where eager saves that copy too, the bytes may change before the backward pass. The decoding
    then reads snapshots of them.
    """
    steps = _decoding_for_backward(joint)
    saved_by_eager = _saved_by_eager(steps)
    for node in joint.find_nodes(op="placeholder"):
        if isinstance(node.meta["val"], torch.Tensor) and not saved_by_eager.isdisjoint(node.users):
            parts, selections = _parts_read(node, steps)
            steps -= selections
            for part in parts:
                _read_snapshot(part, steps)
    for node in steps:
        node.meta.setdefault("recompute", CheckpointPolicy.MUST_RECOMPUTE)
        node.meta.setdefault("ac_graph_id", 0)


def _may_decode(node: fx.Node) -> bool:
    return is_view(node) or op_name(node) in _DECODING


def _saved_by_eager(steps: set[fx.Node]) -> set[fx.Node]:
    """The steps of the forward pass whose result reaches the backward pass.

    A checkpoint, or a backward pass that decodes for itself, reads the bytes late in eager too.
    """
    found: set[fx.Node] = set()
    for node in sorted(steps, reverse=True):
        is_early = not torch_private.is_of_backward(node) and "recompute" not in node.meta
        if is_early and any(x in found or torch_private.is_of_backward(x) for x in node.users):
            found.add(node)
    return found


def _parts_read(source: fx.Node, steps: set[fx.Node]) -> tuple[list[fx.Node], set[fx.Node]]:
    """The input, or the rows that the steps pick from it, and then the nodes that pick those."""
    picked = {source}
    for node in sorted(steps):
        if node.args[0] in picked and (is_view(node) or _picks_rows(node)):
            picked.add(node)
    parts = [x for x in sorted(picked) if any(user not in picked for user in steps & {*x.users})]
    if parts and sum(map(_bytes, parts)) < _bytes(source):
        return parts, picked - {source}
    return [source], set()


def _picks_rows(node: fx.Node) -> bool:
    return op_name(node) == "index" and _bytes(node) < _bytes(node.all_input_nodes[0])


def _bytes(node: fx.Node) -> int:
    values = torch_private.tensors_within(node.meta["val"])
    return sum(torch_private.hint(x.numel() * x.element_size()) or 0 for x in values)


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
        elif node.op in ("placeholder", "get_attr") or torch_private.is_symbolic(
            node.meta.get("val")
        ):
            from_inputs.add(node)
            if getattr(node.meta.get("val"), "dtype", None) in _BYTES:
                bytes_of[node] = {node}
        elif _may_decode(node) and from_inputs.issuperset(sources):
            from_inputs.add(node)
            bytes_of[node] = set().union(*(bytes_of.get(source, ()) for source in sources))
    operands = [(node, x) for node in products for x in node.all_input_nodes if bytes_of.get(x)]
    needed = set().union(*(bytes_of[x] for node, x in operands if node in from_tangents))
    waiting = [x for _, x in operands if bytes_of[x] <= needed]
    steps: set[fx.Node] = set()
    while waiting:
        if (node := waiting.pop()) not in steps and _may_decode(node):
            steps.add(node)
            waiting += node.all_input_nodes
    return steps


def _read_snapshot(source: fx.Node, readers: set[fx.Node]) -> None:
    copy = insert_snapshot(source)
    copy.meta |= {"recompute": CheckpointPolicy.MUST_SAVE, "partitioner_tag": "is_forward"}
    source.replace_all_uses_with(copy, readers.__contains__)
