"""Inputs that a forward graph both overwrites and saves for its backward pass.

The partitioner may save an input in place of a value made from it, even if the graph writes to that
input. The backward pass then raises, or reads the new values. Any rewrite can tip that choice.
"""

from collections.abc import Collection

from torch import fx

from mylib.compile_backend import torch_private
from mylib.compile_backend.match.sites import is_view
from mylib.compile_backend.training.snapshots import snapshot


def save_old_values(forward: fx.Graph, written_again: Collection[str]) -> None:
    """A backward pass that writes to an input too needs that very tensor: `written_again`."""
    written = {x for x in torch_private.written_inputs(forward) if x.name not in written_again}
    output = forward.output_node()
    for index, saved in torch_private.saved_results(forward).items():
        if _base(saved) in written:
            results = list(output.args[0])  # type: ignore[arg-type]
            results[index] = _copied(saved)
            output.update_arg(0, tuple(results))


def _base(node: fx.Node) -> fx.Node:
    while node.all_input_nodes and (is_view(node) or getattr(node.target, "is_view", False)):
        node = node.all_input_nodes[0]
    return node


def _copied(node: fx.Node) -> fx.Node:
    """As early as can be, so before the write."""
    later = node.next
    while later.op == "placeholder":
        later = later.next
    with node.graph.inserting_before(later):
        copy = node.graph.call_function(snapshot, (node,))
    torch_private.propagate(copy)
    return copy
