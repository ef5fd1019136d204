"""Which losses the kernels take, and where they are expected to win."""

from typing import Any

import torch
from torch import Tensor

from mylib.kernels.kit import steps as kit
from mylib.kernels.kit.rules import FLOATS, why_no_features, why_not_like
from mylib.kernels.loss.formulas import Settings
from mylib.registry import machine
from mylib.registry.kernel import IF_TIMED_FASTER, Rule

TOKENS_ON_CUDA = 2048  # in smaller chunks, the passes over the weight's gradient cost too much
_FEWEST_CLASSES = 256
_FEWEST_LOGITS = 1 << 16
# Fewer logits take under 256 MB, so their memory is no reason to pay for more launches.
_FEWEST_LOGITS_ON_CUDA = 1 << 26


def supports(*arguments: Any) -> bool | str:
    logits, target = arguments[:2]
    return why_no_features(logits) or _why_not(logits, logits.shape[-1], target, arguments) or True


def supports_linear(*arguments: Any) -> bool | str:
    x, weight, target, bias = arguments[:4]
    if weight.ndim != 2 or weight.shape[0] == 0:
        return "the weight is not a matrix with a row for each class"
    classes = weight.shape[0]
    return (
        why_no_features(x)
        or why_not_like("weight", weight, (classes, x.shape[-1]), x.dtype)
        or why_not_like("bias", bias, (classes,), x.dtype)
        or _why_not(x, classes, target, arguments)
        or True
    )


def builds(*arguments: Any) -> bool | str:
    return Settings.of(arguments).softcap is None or kit.why_not_built(kit.SOFT_CAP) or True


def for_saving(rule: Rule) -> Rule:
    def of_saving(*arguments: Any, needs_grad: Any) -> bool | str:
        return "the class weights need a gradient" if needs_grad.class_weight else rule(*arguments)

    return of_saving


def many_logits(logits: Tensor, *_: Any) -> bool | str:
    return _are_many(logits, logits.shape[-1], _FEWEST_LOGITS)


def many_logits_on_cuda(logits: Tensor, *_: Any) -> bool | str:
    answer = _are_many(logits, logits.shape[-1], _FEWEST_LOGITS_ON_CUDA)
    return IF_TIMED_FASTER if answer is True else answer


def large_head(x: Tensor, weight: Tensor, *_: Any) -> bool | str:
    if machine.instruction_set() not in ("AVX2", "AVX512") and x.dtype == torch.float32:
        return "the portable kernel is not expected to beat the BLAS library"
    if x.dtype == torch.bfloat16 and machine.has_feature("avx512_bf16"):
        return "oneDNN has bfloat16 products for this"
    return _are_many(x, weight.shape[0], _FEWEST_LOGITS)


def large_head_on_cuda(x: Tensor, weight: Tensor, *_: Any) -> bool | str:
    """The gain is memory, which needs no timing."""
    if x.numel() // x.shape[-1] < 2 * TOKENS_ON_CUDA:
        return "one chunk holds most of the logits, so little memory is saved"
    return _are_many(x, weight.shape[0], _FEWEST_LOGITS_ON_CUDA)


def _are_many(x: Tensor, classes: int, fewest: int) -> bool | str:
    many = classes >= _FEWEST_CLASSES and x.numel() // x.shape[-1] * classes >= fewest
    return many or "there are too few logits to gain from"


def _why_not(x: Tensor, classes: int, target: Tensor, arguments: tuple[Any, ...]) -> str | None:
    settings = Settings.of(arguments)
    if x.dtype not in FLOATS:
        return f"the input is {x.dtype}"
    if not 0 <= settings.label_smoothing <= 1:
        return "`label_smoothing` is not between 0 and 1"
    dtype = torch.float32 if settings.upcast else x.dtype
    unlike = why_not_like("class_weight", settings.class_weight, (classes,), dtype)
    return unlike or why_not_like("target", target, x.shape[:-1], torch.int64)
