"""A copy that Inductor cannot remove, for values that a backward pass must find unchanged."""

from typing import Any

import torch
from torch import Tensor, fx

from mylib.compile_backend import guards, torch_private


def _copy(x: Tensor) -> Tensor:
    """An expanded axis stays expanded."""
    compact = x
    for dim, stride in enumerate(x.stride()):
        if guards.is_known(stride == 0) and guards.is_known(x.shape[dim] > 1):
            compact = compact.narrow(dim, 0, 1)
    return x.clone() if compact is x else compact.clone().expand(x.shape).detach()


# Defined on import, because a cached graph calls it with no pass having run.
_library = torch.library.Library("mylib_runtime", "FRAGMENT")
_library.define("snapshot(Tensor x) -> Tensor", tags=[torch.Tag.needs_exact_strides])
snapshot: Any = torch.ops.mylib_runtime.snapshot.default
_library.impl("snapshot", _copy, "CompositeExplicitAutograd")
torch.library.register_fake(snapshot, _copy, lib=_library)
torch.library.register_autograd(snapshot, lambda ctx, grad: grad, lib=_library)


def insert_snapshot(node: fx.Node) -> fx.Node:
    """As early as can be, so before anything writes to that memory."""
    later = node.next
    while later.op == "placeholder":
        later = later.next
    with node.graph.inserting_before(later):
        copy = node.graph.call_function(snapshot, (node,))
    torch_private.propagate(copy)
    return copy
