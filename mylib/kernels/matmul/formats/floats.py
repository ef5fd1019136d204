"""A matrix of the input's own dtype."""

import torch.nn.functional as F
from torch import Tensor

from mylib.kernels.kit.rules import why_not_like
from mylib.kernels.matmul.formats.record import Format, Weight
from mylib.kernels.matmul.formats.table import declare
from mylib.registry.definition import library_calls
from mylib.registry.definition.library_calls import LibraryCall


def _multiply(x: Tensor, weight: Weight) -> Tensor:
    if len(weight) != 1:
        raise ValueError(f"a float weight is one tensor, not {len(weight)}")
    return F.linear(x, weight[0])


def why_not(x: Tensor, weight: Weight) -> str | None:
    if len(weight) != 1 or weight[0].ndim != 2:
        return "the weight is not a matrix"
    return why_not_like("weight", weight[0], (weight[0].shape[0], x.shape[-1]), x.dtype)


declare(
    Format(
        "float",
        lambda weight, dtype: weight[0].to(dtype),
        triton=f"{__package__}.triton_floats",  # the C++ matmul has floats built in
        why_not=why_not,
        multiply=_multiply,
        find=lambda weight: [weight],
        shape=lambda weight: weight[0].shape,
        is_by_row=True,
    )
)
_BATCHED = "both factors are batches of matrices, and it is no part of a layer that an op has taken"
library_calls.declare(
    *map(LibraryCall, ("mm", "addmm")),
    *(LibraryCall(name, why_left=lambda _: _BATCHED) for name in ("bmm", "baddbmm")),
)
