"""A matrix of the input's own dtype."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor

from mylib.kernels.kit.rules import why_not_like
from mylib.kernels.product.formats.table import Format, declare


def _multiply(x: Tensor, weight: Sequence[Tensor]) -> Tensor:
    if len(weight) != 1:
        raise ValueError(f"a float weight is one tensor, not {len(weight)}")
    return F.linear(x, weight[0])


def why_not(x: Tensor, weight: Sequence[Tensor]) -> str | None:
    if len(weight) != 1 or weight[0].ndim != 2:
        return "the weight is not a matrix"
    return why_not_like("weight", weight[0], (weight[0].shape[0], x.shape[-1]), x.dtype)


_TRITON = f"{__package__}.triton_floats"
declare(Format("float", _multiply, lambda weight: [weight], why_not, None, _TRITON, is_by_row=True))
