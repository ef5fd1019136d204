"""Pieces of the ops' autocast rules."""

import torch
from torch import Tensor

from mylib.kernels.kit.rules import FLOATS


def lowered(**operands: Tensor | None) -> dict[str, Tensor]:
    """As autocast converts the operands of a product. It leaves float64 and integers alone."""
    given = {name: x for name, x in operands.items() if x is not None}
    dtype = torch.get_autocast_dtype(next(iter(given.values())).device.type)
    return {name: x.to(dtype) for name, x in given.items() if x.dtype in FLOATS}
