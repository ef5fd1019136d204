"""Attention that never holds the score matrix."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, randn

from mylib.kernels.attention import formulas, libraries, matchers, rules, walks
from mylib.kernels.attention.layout import heads_like
from mylib.kernels.kit.autocast import lowered
from mylib.kernels.kit.cuda import triton_kernel
from mylib.kernels.kit.rules import FLOATS, both, of_inputs
from mylib.registry.declare.op import FusedOp, fused_op
from mylib.registry.definition import library_calls


def _examples() -> list[Any]:
    query, key, value = randn(2, 4, 19, 24), randn(2, 2, 21, 24), randn(2, 2, 21, 24)
    return [
        (query, key, value, randn(4, 19, 21), randn(2, 1, 19, 21) > -1, True, 0.2, 5.0),
        (query[:, :, :1], key, value),
        {"query": query[:, :2], "key": key, "value": value, "fill": -math.inf},
    ]


def _examples_with_steps() -> list[Any]:
    query, key, value = randn(2, 4, 19, 24), randn(2, 2, 21, 24), randn(2, 2, 21, 24)
    window = "d = col - row; where((d > 0) | (d < -7), -inf, x + a0 * d)"
    masks = randn(4, 19, 21), randn(2, 1, 19, 21) > -1
    return [
        (query, key, value, None, None, False, 0.2, window, [randn(4, 1, 1) / 4], -math.inf),
        (query, key, value, *masks, True, None, "x / (1 + abs(x)) * a0", [randn(19, 21)]),
        (query, key, value, None, None, True, None, "x", [], None, torch.rand(2, 4, 19, 2), 0.25),
    ]


def _cuda_examples() -> list[Any]:
    """They reach each tile: with masks, which take shared memory too, plain, and with a cap."""
    examples: list[Any] = []
    for width, queries in itertools.product((64, 128, 256), (1, 100)):
        tensors = randn(1, 2, queries, width), *[randn(1, 2, 1024, width)] * 2
        masks = randn(queries, 1024), torch.ones(queries, 1024, dtype=torch.bool)
        examples.append((*tensors, *masks))
        examples += [(*tensors, None, None, True, None, softcap) for softcap in (None, 30.0)]
    for width in (120, 248):  # heads that are no multiple of 16
        examples.append((randn(1, 2, 100, width), *[randn(1, 2, 1024, width)] * 2))
    return examples


def _cuda_examples_with_steps() -> list[Any]:
    """One operand as large as the scores is the most that a pipeline of several stages holds."""
    masked = (x for x in _cuda_examples() if len(x) == 5)
    return [(*x, False, None, "x * a0", [x[3]]) for x in masked]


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
    return formulas.attend(query, key, value, bias, keep, causal, scale, softcap, fill)


@fused_op("mylib::attention.steps", examples=_examples_with_steps)
def with_steps(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None = None,
    keep: Tensor | None = None,
    causal: bool = False,
    scale: float | None = None,
    steps: str = "x",
    operands: Sequence[Tensor] = (),
    fill: float | None = None,
    seeds: Tensor | None = None,
    dropout: float = 0.0,
) -> Tensor:
    """As `attention`, with any `steps` of `x = scale * query @ key.mT` in the soft cap's place.

    `row` counts the queries and `col` the keys. The operands broadcast to the scores. With `seeds`,
    two numbers from `torch.rand` for each query, a share `dropout` of the weights is dropped.
    """
    scoring = bias, keep, causal, scale, steps, operands, fill
    return formulas.attend(query, key, value, *scoring, seeds, dropout)


def _declare(op: FusedOp) -> tuple[FusedOp, FusedOp]:
    """What the two overloads share. Gives the ops of a training step."""

    @op.fake
    def _(*arguments: Any) -> Tensor:
        query, value = arguments[0], arguments[2]
        if rules.why_unfit(*arguments) is None:
            return heads_like(query, (*query.shape[:-1], value.shape[-1]))
        return heads_like(query, op.reference(*arguments).shape)

    @op.autocast
    def _(*arguments: Any) -> dict[str, Tensor]:
        """As for SDPA, but the bias is not rounded: the scores that it meets are float32."""
        return lowered(query=arguments[0], key=arguments[1], value=arguments[2])

    saving = op.saves(formulas.statistics)
    backward = op.backward(formulas.gradients)

    @backward.fake
    def _(grads: Any, inputs: Any, outputs: Any, saved: Any, needs_grad: Any) -> Any:
        def empty_like(x: Any) -> Any:
            return heads_like(x) if isinstance(x, Tensor) else [a.new_empty(a.shape) for a in x]

        return [
            empty_like(x) if needed else None for x, needed in zip(inputs, needs_grad, strict=True)
        ]

    return saving, backward


saving, backward = _declare(attention)
saving_with_steps, backward_with_steps = _declare(with_steps)

attention.matcher(anchor="sdpa")(matchers.library_call)
for _softmax in matchers.SOFTMAXES:
    attention.matcher(anchor=_softmax)(matchers.by_hand)
    with_steps.matcher(anchor=_softmax)(matchers.with_dropout)
with_steps.matcher(anchor="sdpa", yields=True)(walks.library_call)
with_steps.matcher(anchor="matmul", yields=True)(walks.by_hand)

for _op in (attention, saving, with_steps, saving_with_steps):
    _op.cpp_kernel(
        "attention.cpp",
        dtypes=FLOATS,
        supports=both(rules.supports, rules.builds),
        profitable=rules.profitable,
    )
for _op in (backward, backward_with_steps):
    _op.cpp_kernel(
        "backward.cpp",
        dtypes=FLOATS,
        supports=both(rules.supports_backward, of_inputs(rules.builds)),
        profitable=of_inputs(rules.profitable),
    )

_on_cuda = both(rules.fits_a_tile, rules.is_in_triton)
for _forward, _backward, _examples_on_cuda in (
    ((attention, saving), backward, _cuda_examples),
    ((with_steps, saving_with_steps), backward_with_steps, _cuda_examples_with_steps),
):
    for _op in _forward:
        triton_kernel(
            _op,
            "attention.triton_forward",
            supports=both(rules.supports, _on_cuda),
            profitable=rules.profitable_on_cuda,
            examples=_examples_on_cuda,
        )
    triton_kernel(
        _backward,
        "attention.triton_backward",
        supports=both(rules.supports_backward, of_inputs(_on_cuda)),
        examples=_examples_on_cuda,
    )
library_calls.declare(*libraries.CALLS)

from mylib.kernels.attention import sink  # noqa: E402, F401  (an overload follows its op)
