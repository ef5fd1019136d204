"""Which calls the attention kernels take, and where they are expected to win."""

from collections.abc import Sequence
from typing import Any

import torch

from mylib.kernels.kit import steps as kit
from mylib.kernels.kit.cuda import must_beat_inductor, only_if_timed, why_not_in_triton
from mylib.kernels.kit.rules import FLOATS, broadcasts_to
from mylib.registry.definition.advice import Measure
from mylib.registry.host import machine

_WIDEST_ON_CUDA = 256
_MOST_BESIDE_AMX = 512 * 64  # keys that a query sees, times features. A training step ties there


def supports(*arguments: Any) -> bool | str:
    reason = why_unfit(*arguments)
    if reason is None and _has_steps(arguments):
        reason = kit.why_too_long(arguments[7], _shape_of_scores(arguments))
    return reason or True


def supports_backward(grads: Any, inputs: Any, outputs: Any, saved: Any, needs_grad: Any) -> Any:
    answer = supports(*inputs)
    if answer is True and _has_steps(inputs):
        if needs_grad.seeds:
            return "the seeds need gradients"
        return kit.why_no_gradients(inputs.steps, inputs.operands, needs_grad.operands) or True
    return answer


def builds(*arguments: Any) -> bool | str:
    steps = arguments[7] if _has_steps(arguments) else "x" if arguments[7] is None else kit.SOFT_CAP
    return kit.why_not_built(steps) or True


def _has_steps(arguments: Sequence[Any]) -> bool:
    return isinstance(arguments[7], str)


def _shape_of_scores(arguments: Sequence[Any]) -> tuple[Any, ...]:
    return (*arguments[0].shape[:-1], arguments[1].shape[-2])


def why_unfit(*arguments: Any) -> str | None:
    query, key, value, bias, keep = arguments[:5]
    if not 2 <= query.ndim <= 4 or not 2 <= key.ndim <= query.ndim or key.ndim != value.ndim:
        return "the kernel takes two to four axes"
    if not query.dtype == key.dtype == value.dtype:
        return "query, key and value differ in dtype"
    if key.shape[:-1] != value.shape[:-1] or key.shape[-1] != query.shape[-1]:
        return "the shapes of key and value do not fit each other or the query's"
    if key.numel() == 0 or value.numel() == 0:
        return "there are no keys"
    if key.ndim > 2 and query.shape[-3] % key.shape[-3] != 0:
        return "the keys' heads do not divide the queries'"
    if key.ndim == 4 and key.shape[0] not in (1, query.shape[0]):
        return "the query is broadcast over the batch"
    for mask, dtypes in ((bias, FLOATS), (keep, (torch.bool,))):
        if mask is not None and mask.dtype not in dtypes:
            return f"a mask is {mask.dtype}"
        if mask is not None and not broadcasts_to(mask, _shape_of_scores(arguments)):
            return "a mask is larger than the scores"
    if not _has_steps(arguments):
        return None
    steps, operands, _, seeds, dropout = arguments[7:]
    if seeds is not None and (seeds.dtype not in FLOATS or seeds.shape != (*query.shape[:-1], 2)):
        return "the seeds are not two floats for each query"
    if not 0 <= dropout <= 1:
        return "the rate of dropout is not between 0 and 1"
    return kit.why_unfit(steps, _shape_of_scores(arguments), operands)


def profitable(*arguments: Any) -> bool | str:
    query, key, causal = arguments[0], arguments[1], arguments[5]
    is_sdpa = arguments[7] is None and query.shape[-2] > 8
    is_long = key.shape[-2] * key.shape[-1] > _MOST_BESIDE_AMX * (2 if causal else 1)
    if is_sdpa and is_long and query.dtype == torch.bfloat16 and machine.has_feature("amx_bf16"):
        return "with AMX, PyTorch's kernel is faster on so many keys"
    return machine.is_vectorised() or "the portable kernel is not expected to beat PyTorch's"


def fits_a_tile(*arguments: Any) -> bool | str:
    widest = max(arguments[0].shape[-1], arguments[2].shape[-1])
    return widest <= _WIDEST_ON_CUDA or f"a head has more than {_WIDEST_ON_CUDA} features"


def is_in_triton(*arguments: Any) -> bool | str:
    return (_has_steps(arguments) and why_not_in_triton(arguments[7])) or True


def profitable_on_cuda(*arguments: Any) -> str | Measure:
    """Inductor turns other hand-written attention into SDPA, whose kernels are faster."""
    if _has_steps(arguments):
        return only_if_timed()
    query, softcap = arguments[0], arguments[7]
    if softcap is None:
        return "SDPA can express this"
    return "cuBLAS is faster in float32" if query.dtype == torch.float32 else must_beat_inductor()
