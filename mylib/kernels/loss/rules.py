"""Which losses the kernels take, and where they are expected to win."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from mylib.kernels.kit import steps as kit
from mylib.kernels.kit.cuda import must_beat_inductor, why_not_in_triton
from mylib.kernels.kit.rules import FLOATS, why_no_features, why_not_like
from mylib.kernels.loss.formulas import Settings
from mylib.registry.definition.advice import Measure
from mylib.registry.definition.kernel import Rule
from mylib.registry.host import machine

Workspace: TypeAlias = Callable[[Tensor, Tensor, Any], int]
"""The bytes that a head's kernel holds beside the gradients' sums."""

TOKENS_ON_CUDA = 2048  # in smaller chunks, the passes over the weight's gradient cost too much
_CHUNKS_ON_CUDA, _ALIGNMENT_ON_CUDA = 8, 128
_NEGLIGIBLE_BYTES = 1 << 20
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
    return kit.why_not_built(Settings.of(arguments).steps) or True


def is_in_triton(*arguments: Any) -> bool | str:
    return why_not_in_triton(Settings.of(arguments).steps) or True


def for_each_pass(rule: Rule, held: Workspace | None = None) -> tuple[Rule, Rule, Rule]:
    """For inference, and for the two passes of training. With `held`, a head's memory counts."""

    def of_saving(*arguments: Any, needs_grad: Any) -> bool | str | Measure:
        if needs_grad.class_weight or needs_grad.operands:
            return "the class weights or the operands of its steps need a gradient"
        if (answer := rule(*arguments)) is not True or held is None:
            return answer
        fits = _fits_inductors_memory(arguments[0], arguments[1], needs_grad, held)
        return fits or "with so few tokens it would need more memory than Inductor"

    def of_backward(grads: Any, inputs: Any, outputs: Any, saved: Any, needs_grad: Any) -> Any:
        return "the operands of its steps need a gradient" if needs_grad.operands else rule(*inputs)

    return rule, of_saving, of_backward


def many_logits(logits: Tensor, *_: Any) -> bool | str:
    return _are_many(logits, logits.shape[-1], _FEWEST_LOGITS)


def many_logits_on_cuda(logits: Tensor, *_: Any) -> bool | str | Measure:
    answer = _are_many(logits, logits.shape[-1], _FEWEST_LOGITS_ON_CUDA)
    return must_beat_inductor() if answer is True else answer


def large_head(x: Tensor, weight: Tensor, *_: Any) -> bool | str:
    if not machine.is_vectorised() and x.dtype == torch.float32:
        return "the portable kernel is not expected to beat the BLAS library"
    if x.dtype == torch.bfloat16 and machine.multiplies_bfloat16():
        return "oneDNN has bfloat16 products for this"
    return _are_many(x, weight.shape[0], _FEWEST_LOGITS)


def large_head_on_cuda(x: Tensor, weight: Tensor, *_: Any) -> bool | str:
    """The gain is memory, which needs no timing."""
    if _tokens(x) < 2 * TOKENS_ON_CUDA:
        return "one chunk holds most of the logits, so little memory is saved"
    return _are_many(x, weight.shape[0], _FEWEST_LOGITS_ON_CUDA)


def chunk_on_cuda(tokens: int) -> int:
    step = _CHUNKS_ON_CUDA * _ALIGNMENT_ON_CUDA
    return max(-(-tokens // step) * _ALIGNMENT_ON_CUDA, TOKENS_ON_CUDA)


def workspace(x: Tensor, weight: Tensor, needs_grad: Any) -> int:
    """As head.h allocates it."""
    classes, features = weight.shape
    chunk = min(max(_tokens(x) // 2, 64), 256) + 32  # with its padding
    # The input is packed twice, and its gradient is summed in parts.
    parts = max(torch.get_num_threads(), 8) if needs_grad.x else 0
    floats = chunk * (classes + (3 + parts) * features)
    if features % 16:  # the sums are padded, and then copied
        floats += _trained(x, weight, needs_grad)
    return 4 * floats


def workspace_on_cuda(x: Tensor, weight: Tensor, needs_grad: Any) -> int:
    return chunk_on_cuda(_tokens(x)) * len(weight) * x.element_size()


def _fits_inductors_memory(x: Tensor, weight: Tensor, needs_grad: Any, held: Workspace) -> bool:
    """We sum the gradients in float32, and round them later. Inductor holds all logits."""
    size, trained = x.element_size(), _trained(x, weight, needs_grad)
    rounded = size * trained if size < 4 else 0
    ours = 4 * trained + max(held(x, weight, needs_grad), rounded)
    return ours <= size * (_tokens(x) * len(weight) + trained) + _NEGLIGIBLE_BYTES


def _trained(x: Tensor, weight: Tensor, needs_grad: Any) -> int:
    """How many elements get a gradient."""
    return (x.numel() if needs_grad.x else 0) + (weight.numel() if needs_grad.weight else 0)


def _tokens(x: Tensor) -> int:
    return x.numel() // x.shape[-1]


def _are_many(x: Tensor, classes: int, fewest: int) -> bool | str:
    many = classes >= _FEWEST_CLASSES and _tokens(x) * classes >= fewest
    return many or "there are too few logits to gain from"


def why_not_on_logits(steps: str, operands: Sequence[Any]) -> str | None:
    if kit.has_positions(steps) or any(len(operand.shape) for operand in operands):
        return "its steps read a position, or an operand that is not one number"
    if kit.rounds(steps):
        return "its steps round the logits"
    return kit.why_unfit(steps, (), operands) or kit.why_no_gradients(steps, operands, False)


def _why_not(x: Tensor, classes: int, target: Tensor, arguments: tuple[Any, ...]) -> str | None:
    settings = Settings.of(arguments)
    if x.dtype not in FLOATS:
        return f"the input is {x.dtype}"
    if not 0 <= settings.label_smoothing <= 1:
        return "`label_smoothing` is not between 0 and 1"
    if reason := why_not_on_logits(settings.steps, settings.operands):
        return reason
    dtype = torch.float32 if settings.upcast else x.dtype
    unlike = why_not_like("class_weight", settings.class_weight, (classes,), dtype)
    return unlike or why_not_like("target", target, x.shape[:-1], torch.int64)
