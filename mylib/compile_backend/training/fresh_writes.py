"""Writes to a tensor that nothing has seen yet, as calls that make a new one.

No site before autograd may hold a write. Layers of experts have two that need not be: a bias that
is added in place, and rows that are put back in order in a blank tensor.
"""

from __future__ import annotations

import torch
from torch import Tensor, fx

from mylib.compile_backend import dynamo_nodes

_WRITES = {"add_": "add", "index_copy_": "index_copy"}
_MAKERS = ("empty_like", "bmm", "_grouped_mm", "grouped_mm_fallback")


def leave_fresh_tensors_alone(module: fx.GraphModule) -> None:
    graph = module.graph
    restyled = dynamo_nodes.restyled(graph)
    writes = [node for name in _WRITES for node in graph.find_nodes(op="call_method", target=name)]
    for write in writes:
        target = write.all_input_nodes[0]
        if _is_fresh(target, write) and _gives_the_same(write, restyled):
            write.target = _WRITES[str(write.target)]
            target.replace_all_uses_with(write, lambda user, write=write: user is not write)
    if writes:
        module.recompile()


def _is_fresh(node: fx.Node, write: fx.Node) -> bool:
    """Whether no other name has its memory, and no call has read it before the write."""
    if min(node.users) is not write or write.args.count(node) != 1:
        return False
    if dynamo_nodes.name_of(node) == "squeeze" and len(node.all_input_nodes[0].users) == 1:
        node = node.all_input_nodes[0]
    if dynamo_nodes.name_of(node) not in _MAKERS or not dynamo_nodes.is_pytorchs(node):
        return False
    if "out" in node.kwargs:
        return False
    while node is not write and not dynamo_nodes.switches_grad(node):
        node = node.next
    return node is write  # under `no_grad`, a write keeps the gradient that a new tensor loses


def _gives_the_same(write: fx.Node, restyled: set[int]) -> bool:
    """A new tensor takes its dtype and layout from all operands."""
    tensors = [x for x in map(dynamo_nodes.example, write.all_input_nodes) if isinstance(x, Tensor)]
    target = tensors[0]
    floats = [x for x in tensors if x.dtype != torch.int64]
    is_alike = all(x.dtype == target.dtype and x.shape == target.shape for x in floats)
    is_dense = all(x.is_contiguous() for x in floats)
    return dynamo_nodes.is_plain(write, restyled) and is_alike and is_dense
