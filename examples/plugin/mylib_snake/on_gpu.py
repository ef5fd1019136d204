"""Snake and its gradient in Triton."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 1024


@triton.jit
def _snake(
    x: tl.tensor,
    grad: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    frequency: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(x + at, at < count)
    if grad is None:
        sine = tl.sin(frequency * value)
        result = value + sine * sine / frequency
    else:
        result = tl.load(grad + at, at < count) * (1 + tl.sin(2 * frequency * value))
    tl.store(out + at, result, at < count)


def run(x: Tensor, grad: Tensor | None, frequency: float) -> Tensor:
    out = x.new_empty(x.shape)
    with torch.cuda.device(x.device if x.is_cuda else -1):
        grid = (triton.cdiv(x.numel(), _BLOCK),)
        _snake[grid](x.contiguous(), grad, out, x.numel(), frequency, _BLOCK)
    return out
