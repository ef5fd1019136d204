"""Where the C++ convolutions are expected to win, if they are not timed."""

import torch
from torch import Tensor

from mylib.registry.host import machine

_FEWEST_CHANNELS = 16  # of a group. With fewer, most lanes of the tile are idle
_LEAST_WORK = 1 << 16  # multiply-adds


def profitable(x: Tensor, weight: Tensor, groups: int) -> bool | str:
    if machine.instruction_set() not in ("AVX2", "AVX512"):
        return "the portable kernel is not expected to beat the library"
    if x.dtype == torch.bfloat16 and machine.has_feature("avx512_bf16"):
        return "oneDNN multiplies bfloat16 natively here"
    if groups > 1 and groups != len(weight) and len(weight) < _FEWEST_CHANNELS * groups:
        return "its groups are too narrow for the tile"
    is_large = x.numel() // x.shape[1] * weight.numel() >= _LEAST_WORK
    return is_large or "it is too small to gain from"


def profitable_transposed(x: Tensor, weight: Tensor) -> bool | str:
    return profitable(x, weight, 1)
