"""Keeping int8 weights int8 between the forward and the backward pass."""

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from mylib.compile_backend.normalize import VIEWS, op_name

_DECODING = VIEWS | {"convert_element_type", "sub", "mul"}


def decode_weights_again(joint: fx.Graph) -> None:
    """Inductor would save the float copy that a product reads, and no kernel could then spare it.

    A decoded weight is what views, casts, offsets and scales make of an int8 input and other
    inputs.
    """
    from_inputs: set[fx.Node] = set()
    decoded: set[fx.Node] = set()
    for node in joint.nodes:
        sources = node.all_input_nodes
        if node.op == "placeholder" and "tangents" not in node.name:
            from_inputs.add(node)
            if getattr(node.meta.get("val"), "dtype", None) == torch.int8:
                decoded.add(node)
        elif op_name(node) in _DECODING and from_inputs.issuperset(sources):
            from_inputs.add(node)
            if not decoded.isdisjoint(sources):
                decoded.add(node)
                node.meta.setdefault("recompute", CheckpointPolicy.MUST_RECOMPUTE)
                node.meta.setdefault("ac_graph_id", 0)
