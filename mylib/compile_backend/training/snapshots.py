"""A copy that Inductor cannot remove, for values that a backward pass must find unchanged."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mylib.compile_backend import guards, torch_private

_LARGEST_COPIED_WEIGHT = 1 << 20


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


def steady_inputs(inputs: Sequence[Any]) -> frozenset[int]:
    """The positions of the weights. Copying those would double a model's memory.

    Autograd raises if one of them changes between the passes, as it does for any eager layer.
    """
    return frozenset(
        index
        for index, x in enumerate(inputs)
        if isinstance(x, torch.nn.Parameter)
        and (torch_private.hint(x.numel()) or 0) * x.element_size() > _LARGEST_COPIED_WEIGHT
    )
