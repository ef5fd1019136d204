"""Attention that never holds the score matrix."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor, randn

from mylib.kernels.attention import matchers
from mylib.kernels.common.rules import FLOATS, broadcasts_to
from mylib.registry import machine
from mylib.registry.op import fused_op


def _examples() -> list[Any]:
    query, key, value = randn(2, 4, 19, 24), randn(2, 2, 21, 24), randn(2, 2, 21, 24)
    return [
        (query, key, value, randn(4, 19, 21), randn(2, 1, 19, 21) > -1, True, 0.2, 5.0),
        (query[:, :, :1], key, value),
    ]


@fused_op("mylib::attention", examples=_examples)
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None = None,
    keep: Tensor | None = None,
    causal: bool = False,
    scale: float | None = None,
    softcap: float | None = None,
    fill: float | None = None,
) -> Tensor:
    """`softmax(softcap * tanh(scale * query @ key.mT / softcap) + bias) @ value`, with masks.

    Tensors are [batch, heads, length, features]; key and value may have fewer heads. Where `keep`
    is false the score becomes `fill`. With `fill=None`, masks act as in
    `scaled_dot_product_attention`: a row with nothing to attend to gives zeros.
    """
    if query.ndim > 2 and key.ndim > 2 and key.shape[-3] not in (1, query.shape[-3]):
        key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    if not query.dtype == key.dtype == value.dtype:
        raise RuntimeError("query, key and value must have the same dtype")
    wide = torch.promote_types(query.dtype, torch.float32)
    scores = query.to(wide) @ key.to(wide).mT
    scores = scores * (1 / math.sqrt(query.shape[-1]) if scale is None else scale)
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    if bias is not None:
        scores = scores + bias
    if keep is not None and fill is None:
        scores = scores + torch.where(keep, 0.0, -math.inf)
    elif keep is not None and fill is not None:
        scores = scores.masked_fill(~keep, fill)
    if causal:
        later = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).triu(1)
        scores = scores.masked_fill(later, -math.inf)
    if fill is not None:
        return (scores.softmax(-1) @ value.to(wide)).to(query.dtype)
    empty = (scores == -math.inf).all(-1, keepdim=True)
    weights = scores.masked_fill(empty, 0).softmax(-1).masked_fill(empty, 0)
    return (weights @ value.to(wide)).to(query.dtype)


@attention.fake
def _(*arguments: Any) -> Tensor:
    """Heads are interleaved as the query's are, so that merging them afterwards is a view."""
    query, value = arguments[0], arguments[2]
    fits = _supports(*arguments) is True
    shape = (*query.shape[:-1], value.shape[-1]) if fits else attention.reference(*arguments).shape
    if len(shape) == query.ndim == 4 and query.stride(1) < query.stride(2):
        return query.new_empty(shape[0], shape[2], shape[1], shape[3]).transpose(1, 2)
    return query.new_empty(shape)


def _supports(*arguments: Any) -> bool | str:
    query, key, value, bias, keep = arguments[:5]
    if not 2 <= query.ndim <= 4 or not 2 <= key.ndim <= query.ndim or key.ndim != value.ndim:
        return "the kernel takes two to four axes"
    if not query.dtype == key.dtype == value.dtype:
        return "query, key and value differ in dtype"
    if key.shape[:-1] != value.shape[:-1] or key.shape[-1] != query.shape[-1]:
        return "the shapes of key and value do not fit each other or the query's"
    if key.numel() == 0 or value.numel() == 0:
        return "there are no keys"
    if key.ndim > 2 and query.shape[-3] % key.shape[-3] != 0:
        return "the keys' heads do not divide the queries'"
    if key.ndim == 4 and key.shape[0] not in (1, query.shape[0]):
        return "the query is broadcast over the batch"
    for mask, dtypes in ((bias, FLOATS), (keep, (torch.bool,))):
        if mask is not None and mask.dtype not in dtypes:
            return f"a mask is {mask.dtype}"
        if mask is not None and not broadcasts_to(mask, (*query.shape[:-1], key.shape[-2])):
            return "a mask is larger than the scores"
    return True


def _profitable(*arguments: Any) -> bool | str:
    vectorised = machine.instruction_set() in ("AVX2", "AVX512")
    return vectorised or "the portable kernel is not expected to beat PyTorch's"


attention.matcher(anchor="sdpa")(matchers.library_call)
attention.matcher(anchor="softmax")(matchers.by_hand)
attention.cpp_kernel("attention.cpp", dtypes=FLOATS, supports=_supports, profitable=_profitable)
