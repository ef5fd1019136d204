"""Running a function in float64, as the oracle does."""

from __future__ import annotations

from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from mylib.numerics import torch_private

T = TypeVar("T")

NARROW = (torch.float16, torch.bfloat16, torch.float32)
_CASTS = (Tensor.half, Tensor.bfloat16, Tensor.float)


def widened(tree: T) -> T:
    return torch_private.map_tensors(lambda x: x.double() if x.is_floating_point() else x, tree)


class NoNarrowing(TorchFunctionMode):
    """A function that calls `x.float()` is still computed in float64."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def widen(value: Any) -> Any:
            return torch.float64 if isinstance(value, torch.dtype) and value in NARROW else value

        if func is Tensor.view:  # which reinterprets bits
            return func(*args, **(kwargs or {}))
        keywords = {name: widen(value) for name, value in (kwargs or {}).items()}
        return (Tensor.double if func in _CASTS else func)(*map(widen, args), **keywords)
