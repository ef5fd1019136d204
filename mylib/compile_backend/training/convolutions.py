"""Convolutions in a joint graph. Each of their gradients is made a node, to be chosen by itself."""

from __future__ import annotations

import operator

import torch
from torch import fx

from mylib.compile_backend import torch_private
from mylib.registry.declare.op import FusedOp

aten = torch.ops.aten


def has_convolutions(graph: fx.Graph, ops: list[FusedOp]) -> bool:
    targets = [aten.convolution.default, *(op.registration.overload for op in ops)] if ops else []
    return any(graph.find_nodes(op="call_function", target=target) for target in targets)


def split_gradients(graph: fx.Graph) -> None:
    """oneDNN computes the input's and the weight's apart anyway. The bias's becomes a sum."""
    for node in graph.find_nodes(op="call_function", target=aten.convolution_backward.default):
        *arguments, wanted = node.args
        on_cpu = torch_private.device_of(node.all_input_nodes[0]).type == "cpu"
        if not on_cpu or node.kwargs or sum(wanted) < 2:
            continue
        for piece in list(node.users):
            with graph.inserting_before(node):
                if (index := piece.args[1]) == 2:
                    axes = [0, *range(2, node.all_input_nodes[0].meta["val"].ndim)]
                    new = _call(node, aten.sum.dim_IntList, arguments[0], axes)
                else:
                    alone = _call(node, node.target, *arguments, [i == index for i in range(3)])
                    new = _call(node, operator.getitem, alone, index)
            piece.replace_all_uses_with(new)
            graph.erase_node(piece)
        graph.erase_node(node)


def _call(origin: fx.Node, target: object, *args: object) -> fx.Node:
    node = origin.graph.call_function(target, args)  # type: ignore[arg-type]
    node.meta.update(origin.meta)
    torch_private.propagate(node)
    return node
