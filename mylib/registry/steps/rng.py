"""A counter-based generator, so that a mask can be made again wherever it is needed.

Each row of a tensor has two seeds from torch's generator, 48 bits in all, and the counter is the
position along the last axis. uniform.h and `triton_math.uniform` give the same bits.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_BITS = 24  # as many as `torch.rand` gives, and as float32 holds
_LARGEST_WORD = 1 << 30


def uniform(first: Tensor, second: Tensor, counter: Tensor) -> Tensor:
    """A float32 in [0, 1) for each pair of seeds and each whole number."""
    one, other = (_word(seed.float() * 2.0**_BITS) for seed in (first, second))
    bits = _mixed(_mixed(_word(counter) ^ one) + other)
    return _shifted(bits, 32 - _BITS).float() * 2.0**-_BITS


def _word(x: Tensor) -> Tensor:
    """Processors convert a NaN or a huge value in different ways."""
    return torch.where(x.abs() < _LARGEST_WORD, x, 0).to(torch.int32)


def _mixed(word: Tensor) -> Tensor:
    """The last round of MurmurHash3, in which each bit affects all others."""
    word = (word ^ _shifted(word, 16)) * (0x85EBCA6B - (1 << 32))
    word = (word ^ _shifted(word, 13)) * (0xC2B2AE35 - (1 << 32))
    return word ^ _shifted(word, 16)


def _shifted(word: Tensor, places: int) -> Tensor:
    """As an unsigned number."""
    return (word >> places) & ((1 << 32 - places) - 1)


def _fake(*operands: Tensor) -> Tensor:
    shape = torch.broadcast_shapes(*(x.shape for x in operands))
    return operands[0].new_empty(shape, dtype=torch.float32)


_library = torch.library.Library("mylib_runtime", "FRAGMENT")
_library.define("uniform(Tensor first, Tensor second, Tensor counter) -> Tensor")
_library.impl("uniform", lambda *given: uniform(*given).contiguous(), "CompositeExplicitAutograd")
torch.library.register_fake("mylib_runtime::uniform", _fake, lib=_library)
as_one_node: Any = torch.ops.mylib_runtime.uniform.default
TERM = "mylib_runtime::uniform"


def gain(rate: float) -> float:
    """The factor of what dropout keeps."""
    return 1 / (1 - rate) if rate < 1 else 0.0


def dropped(x: Tensor, seeds: Tensor, rate: float, draw: Callable[..., Tensor] = uniform) -> Tensor:
    """Dropout of `x`. `seeds` has its leading axes, and a last one of 2."""
    counter = torch.arange(x.shape[-1], dtype=torch.int32, device=x.device)
    kept = draw(seeds[..., :1], seeds[..., 1:], counter) >= rate
    return x * kept * gain(rate)


def dropped_in_graph(x: Tensor, seeds: Tensor, rate: float) -> Tensor:
    """As the backend spells it for the matchers."""
    return dropped(x, seeds, rate, as_one_node)
