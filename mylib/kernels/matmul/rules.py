"""Which products the kernels take, and where they are expected to win."""

from typing import Any

import torch
from torch import Tensor

from mylib.kernels.kit.rules import why_no_features, why_not_like
from mylib.kernels.matmul import formats
from mylib.registry.host import machine

# On Zen 4, a call of ours costs about 3 us more than Inductor's call of MKL.
_LEAST_WEIGHT = 128 * 128
_FEWEST_FEATURES = 32


def supports_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, activation: str, residual: Tensor | None
) -> bool | str:
    return _why_not(x, [weight], bias, residual) or True


def supports_gated(
    x: Tensor,
    gate_weight: Tensor,
    up_weight: Tensor,
    gate_bias: Tensor | None,
    up_bias: Tensor | None,
    activation: str,
) -> bool | str:
    unlike = why_not_like("up_weight", up_weight, gate_weight.shape, x.dtype)
    return (
        unlike or _why_not(x, [gate_weight], gate_bias) or _why_not(x, [up_weight], up_bias) or True
    )


def supports_qkv(
    x: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
    v_weight: Tensor,
    q_bias: Tensor | None,
    k_bias: Tensor | None,
    v_bias: Tensor | None,
) -> bool | str:
    pairs = (q_weight, q_bias), (k_weight, k_bias), (v_weight, v_bias)
    return next(filter(None, (_why_not(x, [weight], bias) for weight, bias in pairs)), True)


def supports_int8(
    x: Tensor,
    weight: Tensor,
    scale: Tensor | None,
    zero_point: Tensor | None,
    bias: Tensor | None,
    activation: str,
    residual: Tensor | None,
) -> bool | str:
    return _why_not(x, [weight, scale, zero_point], bias, residual, "int8") or True


def profitable(*arguments: Any) -> bool | str:
    x, weight = arguments[:2]
    if machine.instruction_set() not in ("AVX2", "AVX512") and x.dtype == torch.float32:
        return "the portable kernel is not expected to beat the BLAS library"
    if (
        x.dtype == torch.bfloat16
        and machine.has_feature("amx_bf16")
        and x.numel() > 8 * x.shape[-1]
    ):
        return "oneDNN has AMX for this"
    if weight.numel() < _LEAST_WEIGHT or min(weight.shape) < _FEWEST_FEATURES:
        return "the weight is too small to gain from"
    return True


def products_are_enough(*arguments: Any) -> str:
    return "in training, `linear` and Inductor's loop for the gate are as fast"


def _why_not(
    x: Tensor,
    weight: list[Any],
    bias: Tensor | None,
    residual: Tensor | None = None,
    format: str = "float",
) -> str | None:
    if reason := why_no_features(x) or formats.named(format).why_not(x, weight):
        return reason
    features = weight[0].shape[0]
    unlike = why_not_like("bias", bias, (features,), x.dtype)
    return unlike or why_not_like("residual", residual, (*x.shape[:-1], features), x.dtype)
