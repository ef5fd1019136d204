"""PyTorch's own attention kernels, which the normal form calls `sdpa`."""

import math
from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from mylib.registry.definition.library_calls import LibraryCall, Shape

_SCORES_HELD = 8  # about how many tensors of the scores' size plain attention makes


def _on_any_device(query: Tensor, key: Tensor, value: Tensor, **given: Any) -> tuple[Tensor]:
    mask, grouped = given.get("attn_mask", given.get("attn_bias")), query.shape[1] != key.shape[1]
    how = {"is_causal": given["is_causal"], "scale": given["scale"], "enable_gqa": grouped}
    return (F.scaled_dot_product_attention(query, key, value, mask, given["dropout_p"], **how),)


def _scores(operands: Sequence[Shape], result: Shape) -> int:
    query, key = operands[:2]
    return _SCORES_HELD * math.prod(query[:-1]) * key[-2]


CALLS = (LibraryCall("sdpa", stand_in=_on_any_device, workspace=_scores),)
