"""The additions with which autograd accumulates a tensor's gradient from all its readers."""

from __future__ import annotations

import torch
from torch import fx

from mylib.compile_backend import torch_private
from mylib.compile_backend.form.shapes import shape_of
from mylib.compile_backend.joint.graph import JointGraph


def is_sum(node: fx.Node, joint: JointGraph) -> bool:
    if node.target is not torch.ops.aten.add.Tensor or not torch_private.is_accumulation(node):
        return False
    values = [x.meta["val"] for x in _addends(node) if x in joint.gradients]
    kinds = {(shape_of(x), x.dtype) for x in values}
    return len(values) == 2 and len(kinds) == 1 and not node.kwargs


def sums_with(term: fx.Node, joint: JointGraph) -> list[fx.Node]:
    """The last addition of each sum that has this term once."""
    found = []
    for node in joint.readers(term):
        if is_sum(node, joint) and not _doubles(node):
            while _is_partial(node, joint):
                (node,) = joint.readers(node)
            found.append(node)
    return found


def taken_apart(whole: fx.Node, joint: JointGraph) -> tuple[list[fx.Node], list[fx.Node]]:
    """A sum's terms, and the additions before its last."""
    terms, partial, waiting = [], [], _addends(whole)
    while waiting:
        if _is_partial(node := waiting.pop(), joint):
            partial.append(node)
            waiting += _addends(node)
        else:
            terms.append(node)
    return sorted(terms), partial


def _is_partial(node: fx.Node, joint: JointGraph) -> bool:
    readers = joint.readers(node)
    is_read_once = len(readers) == 1 and not _doubles(readers[0])
    return is_read_once and is_sum(node, joint) and is_sum(readers[0], joint)


def _addends(total: fx.Node) -> list[fx.Node]:
    return [arg for arg in total.args if isinstance(arg, fx.Node)]


def _doubles(total: fx.Node) -> bool:
    return len(total.all_input_nodes) == 1
