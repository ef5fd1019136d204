"""The activations that kernels apply, and the ways in which people write them."""

import math
from collections.abc import Callable, Iterator
from typing import Literal, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor

from mylib.registry.matcher import Term

Gating: TypeAlias = Literal["relu", "silu", "gelu", "gelu_tanh"]
Activation: TypeAlias = Literal["none", "relu", "silu", "gelu", "gelu_tanh"]


def _gelu_tanh(x: Tensor) -> Tensor:
    return F.gelu(x, approximate="tanh")


def _gelu_tanh_factored(x: Tensor) -> Tensor:
    return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * x * (1 + 0.044715 * x * x)))


_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": torch.relu,
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": _gelu_tanh,
}
_SPELLINGS = [*_FUNCTIONS.items(), ("gelu_tanh", _gelu_tanh_factored)]


def activate(x: Tensor, activation: str) -> Tensor:
    if activation == "none":
        return x
    if activation not in _FUNCTIONS:
        raise ValueError(f"`activation` must be none, {', '.join(_FUNCTIONS)}, not {activation!r}")
    return _FUNCTIONS[activation](x)


def slope(x: Tensor, activation: str) -> Tensor:
    """The derivative of `activate`."""
    ones = torch.ones_like(x)
    if activation == "relu":
        return ones.masked_fill(x <= 0, 0)
    if activation == "silu":
        return x.sigmoid() * (1 + x * (1 - x.sigmoid()))
    approximate = "tanh" if activation == "gelu_tanh" else "none"
    return torch.ops.aten.gelu_backward(ones, x, approximate=approximate)


def activations_of(term: Term) -> Iterator[tuple[str, Term]]:
    """Each activation that the graph applies to `term`, with its result."""
    for name, function in _SPELLINGS:
        if result := term.then(function):
            yield name, result
