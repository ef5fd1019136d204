"""PyTorch's own attention kernels, which the normal form calls `sdpa`."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mylib.kernels.attention import matchers
from mylib.registry.definition.library_calls import LibraryCall, Named, Shape

_OP = "mylib::attention"
_MOST_SAVED = 8
_SCORES_HELD = 8  # about how many tensors of the scores' size plain attention makes


def _attention(query: Tensor, key: Tensor, value: Tensor, mask: Any, given: Named) -> Tensor:
    grouped = query.shape[1] != key.shape[1]
    how = {"is_causal": given["is_causal"], "scale": given["scale"], "enable_gqa": grouped}
    return F.scaled_dot_product_attention(query, key, value, mask, given["dropout_p"], **how)


def _forward(query: Tensor, key: Tensor, value: Tensor, **given: Any) -> tuple[Any, ...]:
    """The other results serve only the backward pass, whose stand-in needs none."""
    mask = given.get("attn_mask", given.get("attn_bias"))
    return _attention(query, key, value, mask, given), *[None] * _MOST_SAVED


def _backward(query: Tensor, key: Tensor, value: Tensor, **given: Any) -> tuple[Any, ...]:
    """Only one of the kernels has a gradient for its bias, and takes a mask of what is needed."""
    mask = given.get("attn_mask", given.get("attn_bias"))
    query, key, value = inputs = [x.detach().requires_grad_() for x in (query, key, value)]
    if mask is not None and given.get("grad_input_mask", [False])[-1]:
        inputs.append(mask := mask.detach().requires_grad_())
    with torch.enable_grad():
        out = _attention(query, key, value, mask, given)
    return torch.autograd.grad(out, inputs, given.get("grad_out", given.get("grad_out_")))


def _scores(operands: Sequence[Shape], result: Shape) -> int:
    query, key = operands[:2]
    return _SCORES_HELD * math.prod(query[:-1]) * key[-2]


CALLS = (
    LibraryCall("sdpa", stand_in=_forward, workspace=_scores, op=_OP),
    LibraryCall(
        "sdpa_backward",
        is_matmul=False,
        stand_in=_backward,
        op=_OP,
        why_left=lambda _: "it is the backward pass of PyTorch's own kernel",
    ),
    *(
        LibraryCall(x, is_matmul=False, op=_OP, why_left=matchers.why_left)
        for x in matchers.SOFTMAXES
    ),
)
