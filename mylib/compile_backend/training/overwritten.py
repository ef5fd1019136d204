"""Inputs that a forward graph both overwrites and saves for its backward pass.

The partitioner may save an input in place of a value made from it, even if the graph writes to that
input. The backward pass then raises, or reads the new values. Any rewrite can tip that choice.
"""

import operator
from collections.abc import Collection

from torch import fx

from mylib.compile_backend import torch_private
from mylib.compile_backend.match.sites import is_view
from mylib.compile_backend.training.snapshots import insert_snapshot


def save_old_values(forward: fx.GraphModule, overwritten: Collection[str]) -> None:
    """`overwritten` leaves out the inputs that the backward pass writes to: it needs those."""
    written = {x for x in forward.graph.find_nodes(op="placeholder") if x.name in overwritten}
    output = forward.graph.output_node()
    for index, saved in torch_private.saved_results(forward.graph).items():
        if _may_lie_in(saved, written):
            results = list(output.args[0])  # type: ignore[arg-type]
            results[index] = insert_snapshot(saved)
            output.update_arg(0, tuple(results))
            forward.recompile()


def _may_lie_in(node: fx.Node, inputs: Collection[fx.Node]) -> bool:
    """Inductor removes copies, and lets a mutating custom op write to the input itself."""
    if node.all_input_nodes and (is_view(node) or getattr(node.target, "is_view", False)):
        return _may_lie_in(node.all_input_nodes[0], inputs)
    if node.target is operator.getitem:
        call = node.all_input_nodes[0]
        is_mutating = torch_private.is_functionalized_write(call)
        return is_mutating and any(_may_lie_in(x, inputs) for x in call.all_input_nodes)
    return node in inputs
