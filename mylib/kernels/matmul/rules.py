"""Where the product's kernels are expected to win."""

from typing import Any

import torch

from mylib.registry.host import machine

# On Zen 4, a call of ours costs about 3 us more than Inductor's call of MKL.
_LEAST_WEIGHT = 128 * 128
_FEWEST_FEATURES = 32


def profitable(*arguments: Any) -> bool | str:
    x, weight = arguments[:2]
    if not machine.is_vectorised() and x.dtype == torch.float32:
        return "the portable kernel is not expected to beat the BLAS library"
    if x.dtype == torch.bfloat16 and x.numel() > 8 * x.shape[-1]:
        if machine.has_feature("amx_bf16"):
            return "oneDNN has AMX for this"
        if machine.has_feature("bf16"):
            return "oneDNN has Arm's bfloat16 matmul for this"
    if weight.dtype == torch.bfloat16 and machine.multiplies_bfloat16():
        is_row = x.numel() == x.shape[-1]
        if not is_row and (weight.stride(-1) != 1 or min(weight.shape) <= 128):
            return "oneDNN is faster in bfloat16 on a weight that is thin or input-major"
    if weight.numel() < _LEAST_WEIGHT or min(weight.shape) < _FEWEST_FEATURES:
        return "the weight is too small to gain from"
    return True


def products_are_enough(*arguments: Any) -> str:
    return "in training, `linear` and Inductor's loop for the gate are as fast"
