"""Attention and its gradients in plain PyTorch."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mylib.kernels.kit.formulas import like, wide


class Scores(NamedTuple):
    values: Tensor
    slope: Tensor | float
    """Their derivative by `query @ key.mT`, masks aside."""


def per_query_head(x: Tensor, query: Tensor) -> Tensor:
    if query.ndim > 2 and x.ndim > 2 and x.shape[-3] not in (1, query.shape[-3]):
        x = x.repeat_interleave(query.shape[-3] // x.shape[-3], -3)
    return wide(x)


def scores_of(*arguments: Any) -> Scores:
    query, key, value, bias, keep, causal, scale, softcap, fill = arguments
    if not query.dtype == key.dtype == value.dtype:
        raise RuntimeError("query, key and value must have the same dtype")
    slope = 1 / torch.sym_sqrt(query.shape[-1]) if scale is None else scale
    scores = wide(query) @ per_query_head(key, query).mT * slope
    if softcap is not None:
        bent = torch.tanh(scores / softcap)
        scores, slope = softcap * bent, slope * (1 - bent * bent)
    if bias is not None:
        scores = scores + bias
    if keep is not None and fill is None:
        scores = scores + torch.where(keep, 0.0, -math.inf)
    elif keep is not None:
        scores = scores.masked_fill(~keep, fill)
    if causal:
        scores = scores.masked_fill(_later(scores), -math.inf)
    return Scores(scores, slope)


def weights_of(scores: Tensor, fill: float | None) -> Tensor:
    if fill is not None:
        return scores.softmax(-1)
    empty = (scores == -math.inf).all(-1, keepdim=True)
    return scores.masked_fill(empty, 0).softmax(-1).masked_fill(empty, 0)


def statistics(*arguments: Any) -> Tensor:
    """Each row's peak, and the inverse of its sum of `exp(score - peak)`.

    Their logarithm in one number would lose the sum beside a peak such as -1e9.
    """
    scores = scores_of(*arguments).values
    lowest = scores.new_full((*scores.shape[:-1], 1), torch.finfo(scores.dtype).min)
    peak = torch.cat([scores, lowest], -1).amax(-1, keepdim=True)
    total = (scores - peak).exp().sum(-1, keepdim=True)
    inverse = torch.where(total == 0, 0, 1 / total) if arguments[-1] is None else 1 / total
    return torch.cat([peak, inverse], -1)


def gradients(grads: Any, inputs: Any, outputs: Any, saved: Any, needs_grad: Any) -> Any:
    query, key, value, bias, keep = inputs[:5]
    scores, slope = scores_of(*inputs)
    weights, upstream = weights_of(scores, inputs.fill), wide(grads[0])
    of_weights = upstream @ per_query_head(value, query).mT
    of_scores = weights * (of_weights - (weights * of_weights).sum(-1, keepdim=True))
    if keep is not None and inputs.fill is not None:
        of_scores = of_scores.masked_fill(~keep, 0)
    if inputs.causal:
        of_scores = of_scores.masked_fill(_later(scores), 0)
    raw = of_scores * slope
    return (
        like(raw @ per_query_head(key, query), query) if needs_grad.query else None,
        _per_key_head(raw.mT @ wide(query), key) if needs_grad.key else None,
        _per_key_head(weights.mT @ upstream, value) if needs_grad.value else None,
        like(of_scores, bias) if needs_grad.bias else None,
    )


def _per_key_head(gradient: Tensor, x: Tensor) -> Tensor:
    if x.ndim > 2 and x.shape[-3] not in (1, gradient.shape[-3]):
        gradient = gradient.unflatten(-3, (x.shape[-3], -1)).sum(-3)
    return like(gradient, x)


def _later(scores: Tensor) -> Tensor:
    return torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).triu(1)
