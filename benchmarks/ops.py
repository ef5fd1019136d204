"""Single ops, written as users write them."""

import math
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, randn
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import mylib
from benchmarks import quantised
from benchmarks.case import Case


def linear(rows: int, dtype: torch.dtype = torch.float32) -> Case:
    """768 -> 3072 with bias and GELU."""
    args = randn(rows, 768).to(dtype), (randn(3072, 768) / 28).to(dtype), randn(3072).to(dtype)
    return Case(lambda x, w, b: F.gelu(F.linear(x, w, b)), args, flops=2 * rows * 768 * 3072)


def cold_linear(rows: int) -> Case:
    """Forty weights in turn, 377 MB, so that none is in cache."""
    weights = [randn(3072, 768) for _ in range(40)]
    size = sum(weight.nbytes for weight in weights)
    return Case(
        lambda x, ws: [F.linear(x, w) for w in ws], (randn(rows, 768), weights), weight_bytes=size
    )


def soft_capped(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return (30 * torch.tanh(q @ k.mT / 8 / 30)).softmax(-1) @ v


def attention(function: Callable[..., Tensor], share: float = 1.0) -> Case:
    args = tuple(randn(2, 12, 512, 64) for _ in range(3))
    return Case(lambda q, k, v: function(q, k, v), args, flops=share * 4 * 24 * 512 * 512 * 64)


def windowed(length: int = 2048, window: int = 256) -> Case:
    """A bias by distance, and a causal window. Only the scores within it count as work."""
    q, k, v = (randn(1, 12, length, 64) for _ in range(3))
    slopes = 2 ** (-8 * torch.arange(1, 13) / 12)

    def by_hand(q: Tensor, k: Tensor, v: Tensor, slopes: Tensor) -> Tensor:
        distance = torch.arange(length) - torch.arange(length)[:, None]
        scores = q @ k.mT / 8 + slopes.view(-1, 1, 1) * distance
        return scores.masked_fill((distance > 0) | (distance <= -window), -math.inf).softmax(-1) @ v

    def biased(score: Tensor, item: Tensor, head: Tensor, row: Tensor, col: Tensor) -> Tensor:
        return score + slopes[head] * (col - row)

    def is_seen(item: Tensor, head: Tensor, row: Tensor, col: Tensor) -> Tensor:
        return (col <= row) & (col > row - window)

    blocks = create_block_mask(is_seen, None, None, length, length, device="cpu")
    flex = partial(torch.compile(flex_attention, dynamic=False), q, k, v, biased, blocks)
    seen = length * window - window * (window - 1) // 2
    return Case(by_hand, (q, k, v, slopes), flops=4 * 12 * seen * 64, extras={"flex": flex})


def scan(shape: tuple[int, int], dim: int) -> Case:
    x = randn(shape)
    return Case(lambda x: x.flip(dim).cumsum(dim).flip(dim), (x,), extras={"copy": x.clone})


def discounted(dim: int, ends: bool) -> Case:
    """No graph spells this op, so the contenders get the plain scan, which does less."""
    case = scan((2048, 1024), dim)
    x = case.args[0]
    discount = 0.99 * (torch.rand_like(x) > 0.01) if ends else 0.99
    case.extras["discounted"] = partial(mylib.ops.discounted_cumsum, x, discount, dim)
    return case


CASES: dict[str, Callable[[], Case]] = {
    "linear-128": partial(linear, 128),
    "linear-512": partial(linear, 512),
    "linear-512-bf16": partial(linear, 512, torch.bfloat16),
    "linear-512-fp16": partial(linear, 512, torch.float16),
    **quantised.CASES,
    "linear-1-cold": partial(cold_linear, 1),
    "linear-8-cold": partial(cold_linear, 8),
    "attention": partial(attention, F.scaled_dot_product_attention),
    "attention-causal": partial(
        attention, partial(F.scaled_dot_product_attention, is_causal=True), 0.5
    ),
    "attention-soft-cap": partial(attention, soft_capped),
    "attention-window": windowed,
    "scan-first-axis": partial(scan, (2048, 1024), 0),
    "scan-last-axis": partial(scan, (1024, 2048), 1),
    "discounted-first-axis": partial(discounted, 0, ends=False),
    "discounted-last-axis": partial(discounted, 1, ends=False),
    "discounted-with-ends": partial(discounted, 0, ends=True),
}
