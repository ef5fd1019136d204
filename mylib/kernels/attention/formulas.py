"""Attention and its gradients in plain PyTorch."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mylib.kernels.kit import steps as kit
from mylib.kernels.kit.formulas import like, wide
from mylib.registry.steps import rng


class Call(NamedTuple):
    """The arguments of `attention.steps`."""

    query: Tensor
    key: Tensor
    value: Tensor
    bias: Tensor | None
    keep: Tensor | None
    causal: bool
    scale: float | None
    steps: str
    operands: Sequence[Tensor]
    fill: float | None
    seeds: Tensor | None
    dropout: float

    @staticmethod
    def of(arguments: Sequence[Any]) -> "Call":
        """From those of either overload."""
        if len(arguments) == len(Call._fields):
            return Call(*arguments)
        *others, softcap, fill = arguments
        return Call._make([*others, *kit.soft_cap(softcap, others[0]), fill, None, 0.0])

    @property
    def factor(self) -> float:
        return 1 / torch.sym_sqrt(self.query.shape[-1]) if self.scale is None else self.scale

    def dropped(self, weights: Tensor) -> Tensor:
        return weights if self.seeds is None else rng.dropped(weights, self.seeds, self.dropout)


def per_query_head(x: Tensor, query: Tensor) -> Tensor:
    if query.ndim > 2 and x.ndim > 2 and x.shape[-3] not in (1, query.shape[-3]):
        x = x.repeat_interleave(query.shape[-3] // x.shape[-3], -3)
    return wide(x)


def attend(*arguments: Any) -> Tensor:
    call = Call.of(arguments)
    weights = call.dropped(weights_of(scores_of(call, products_of(call)), call.fill))
    return (weights @ per_query_head(call.value, call.query)).to(call.query.dtype)


def products_of(call: Call) -> Tensor:
    if not call.query.dtype == call.key.dtype == call.value.dtype:
        raise RuntimeError("query, key and value must have the same dtype")
    return wide(call.query) @ per_query_head(call.key, call.query).mT * call.factor


def scores_of(call: Call, products: Tensor) -> Tensor:
    scores = kit.value(call.steps, products, call.operands)
    if call.bias is not None:
        scores = scores + call.bias
    if call.keep is not None and call.fill is None:
        scores = scores + torch.where(call.keep, 0.0, -math.inf)
    elif call.keep is not None and call.fill is not None:
        scores = scores.masked_fill(~call.keep, call.fill)
    return scores.masked_fill(_later(scores), -math.inf) if call.causal else scores


def weights_of(scores: Tensor, fill: float | None) -> Tensor:
    if fill is not None:
        return scores.softmax(-1)
    empty = (scores == -math.inf).all(-1, keepdim=True)
    return scores.masked_fill(empty, 0).softmax(-1).masked_fill(empty, 0)


def statistics(*arguments: Any) -> Tensor:
    """Each row's peak, and the inverse of its sum of `exp(score - peak)`.

    Their logarithm in one number would lose the sum beside a peak such as -1e9.
    """
    call = Call.of(arguments)
    scores = scores_of(call, products_of(call))
    lowest = scores.new_full((*scores.shape[:-1], 1), torch.finfo(scores.dtype).min)
    peak = torch.cat([scores, lowest], -1).amax(-1, keepdim=True)
    total = (scores - peak).exp().sum(-1, keepdim=True)
    inverse = torch.where(total == 0, 0, 1 / total) if call.fill is None else 1 / total
    return torch.cat([peak, inverse], -1)


def gradients(grads: Any, inputs: Any, outputs: Any, saved: Any, needs_grad: Any) -> Any:
    call = Call.of(inputs)
    query, key, value, bias, keep = call[:5]
    products = products_of(call)
    scores = scores_of(call, products)
    weights, upstream = weights_of(scores, inputs.fill), wide(grads[0])
    of_weights = call.dropped(upstream @ per_query_head(value, query).mT)
    of_scores = weights * (of_weights - (weights * of_weights).sum(-1, keepdim=True))
    if keep is not None and inputs.fill is not None:
        of_scores = of_scores.masked_fill(~keep, 0)
    if inputs.causal:
        of_scores = of_scores.masked_fill(_later(scores), 0)
    learned = getattr(needs_grad, "operands", False)
    of_products, of_operands = kit.gradients(
        call.steps, products, call.operands, of_scores, learned
    )
    raw = of_products * call.factor
    found = (
        like(raw @ per_query_head(key, query), query) if needs_grad.query else None,
        _per_key_head(raw.mT @ wide(query), key) if needs_grad.key else None,
        _per_key_head(call.dropped(weights).mT @ upstream, value) if needs_grad.value else None,
        like(of_scores, bias) if bias is not None and needs_grad.bias else None,
    )
    if not hasattr(needs_grad, "operands"):
        return found
    return (*found, None, None, None, None, of_operands if learned else None, None, None)


def _per_key_head(gradient: Tensor, x: Tensor) -> Tensor:
    if x.ndim > 2 and x.shape[-3] not in (1, gradient.shape[-3]):
        gradient = gradient.unflatten(-3, (x.shape[-3], -1)).sum(-3)
    return like(gradient, x)


def _later(scores: Tensor) -> Tensor:
    return torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).triu(1)
