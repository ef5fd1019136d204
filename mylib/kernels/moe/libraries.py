"""The grouped matmuls of ATen and transformers, and the count that gives them their offsets."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mylib.registry.definition.library_calls import LibraryCall, Named


def _grouped_mm(self: Tensor, mat2: Tensor, offs: Tensor, **_: Any) -> Tensor:
    """ATen's takes neither float64 nor rows of any length."""
    if mat2.ndim == 2:  # the weights' gradient, whose sums are split into groups
        bounds = offs[:-1].tolist()
        pairs = zip(self.tensor_split(bounds, 1), mat2.tensor_split(bounds), strict=True)
        return torch.stack([left @ right for left, right in pairs])
    groups = self.tensor_split(offs[:-1].tolist())
    return torch.cat([rows @ weight for rows, weight in zip(groups, mat2, strict=True)])


def _histc(self: Tensor, **bins: Any) -> Tensor:
    """On the CPU, ATen's takes no integers."""
    return torch.histc(self.double(), **bins).to(self.dtype)


def _a_bin_for_each_index(given: Named, resize: Callable[[int], int]) -> Named:
    return {"max": resize(given["bins"]) - 1} if given["max"] == given["bins"] - 1 else {}


CALLS = (
    LibraryCall("_grouped_mm", is_grouped=True, stand_in=_grouped_mm, op="mylib::experts"),
    LibraryCall("transformers::grouped_mm_fallback", is_grouped=True, op="mylib::experts"),
    LibraryCall("histc", is_matmul=False, stand_in=_histc, resized=_a_bin_for_each_index),
)
GROUPED_MATMULS = tuple(call.name for call in CALLS if call.is_grouped)
