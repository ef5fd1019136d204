"""Attention with a sink: one more score in each softmax, whose weight goes to no value."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor, randn

from mylib.kernels.attention import formulas, matchers, rules
from mylib.kernels.attention.layout import heads_like
from mylib.kernels.kit.autocast import lowered
from mylib.kernels.kit.formulas import wide
from mylib.kernels.kit.rules import FLOATS, broadcasts_to
from mylib.registry.declare.op import fused_op


def _examples() -> list[Any]:
    query, key, value = randn(2, 4, 19, 24), randn(2, 2, 21, 24), randn(2, 2, 21, 24)
    return [
        (query, key, value, randn(4, 1, 1), randn(19, 21), None, False, 0.2, None, -math.inf),
        (query[:, :, :1], key, value, randn(4, 1, 1)),
    ]


@fused_op("mylib::attention.sink", examples=_examples)
def with_a_sink(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sink: Tensor,
    bias: Tensor | None = None,
    keep: Tensor | None = None,
    causal: bool = False,
    scale: float | None = None,
    softcap: float | None = None,
    fill: float | None = None,
) -> Tensor:
    """As `attention`, with `sink` as one more column of the scores, whose weight is dropped."""
    call = formulas.Call.of((query, key, value, bias, keep, causal, scale, softcap, fill))
    scores = formulas.scores_of(call, formulas.products_of(call))
    column = wide(sink).to(scores.dtype).expand(*scores.shape[:-1], 1)
    weights = formulas.weights_of(torch.cat([scores, column], -1), fill)[..., :-1]
    return (weights @ formulas.per_query_head(value, query)).to(query.dtype)


def _without_sink(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    return *arguments[:3], *arguments[4:]


def _why_unfit(*arguments: Any) -> str | None:
    query, sink = arguments[0], arguments[3]
    if sink.dtype not in FLOATS or not broadcasts_to(sink, (*query.shape[:-1], 1)):
        return "the sink is not one float for each query"
    return rules.why_unfit(*_without_sink(arguments))


@with_a_sink.fake
def _(*arguments: Any) -> Tensor:
    query, value = arguments[0], arguments[2]
    if _why_unfit(*arguments):
        return heads_like(query, with_a_sink.reference(*arguments).shape)
    return heads_like(query, (*query.shape[:-1], value.shape[-1]))


@with_a_sink.autocast
def _(*arguments: Any) -> dict[str, Tensor]:
    return lowered(query=arguments[0], key=arguments[1], value=arguments[2])


with_a_sink.matcher(anchor="softmax")(matchers.with_a_sink)
with_a_sink.cpp_kernel(
    "attention.cpp",
    dtypes=FLOATS,
    supports=lambda *given: _why_unfit(*given) or rules.builds(*_without_sink(given)),
    profitable=lambda *given: rules.profitable(*_without_sink(given)),
)
