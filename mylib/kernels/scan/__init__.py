"""Cumulative sums. The discounted one is in discounted.py."""

from __future__ import annotations

from typing import Any

from torch import Tensor, randn

from mylib.kernels.kit.cuda import must_beat_inductor, triton_kernel
from mylib.kernels.kit.rules import FLOATS
from mylib.registry.declare.op import fused_op
from mylib.registry.definition.advice import Measure
from mylib.registry.schema.signature import Axis

# Below this a call costs more than it saves, on Zen 4.
_FEWEST_ELEMENTS = 2048
CUDA_SHAPES = [(1 << 16, 1), (100, 1 << 14), (1 << 12, 64)]


@fused_op("mylib::reverse_cumsum", examples=lambda: [(randn(9, 35), 0), (randn(3, 5, 35), -1)])
def reverse_cumsum(x: Tensor, dim: Axis) -> Tensor:
    """At each place, the sum of that element and all later ones along `dim`."""
    return x.flip(dim).cumsum(dim).flip(dim)


@reverse_cumsum.backward(ignores=("x", 0))
def reverse_cumsum_backward(
    grads: Any, inputs: Any, outputs: Any, saved: Any, needs_grad: Any
) -> Tensor:
    return grads[0].cumsum(inputs.dim)


def _is_large(*arguments: Any) -> bool | str:
    return arguments[0].numel() >= _FEWEST_ELEMENTS or "the input is too small to gain from"


def _may_win_on_cuda(x: Tensor, dim: int) -> bool | str | Measure:
    return must_beat_inductor() if x.numel() >= _FEWEST_ELEMENTS else _is_large(x)


def _cuda_examples() -> list[Any]:
    return [(randn(shape), 0) for shape in CUDA_SHAPES]


reverse_cumsum.cpp_kernel("scan.cpp", dtypes=FLOATS, profitable=_is_large)
reverse_cumsum_backward.cpp_kernel("scan.cpp", dtypes=FLOATS, profitable=lambda *_: True)


triton_kernel(
    reverse_cumsum, "scan.triton_scan", profitable=_may_win_on_cuda, examples=_cuda_examples
)
triton_kernel(reverse_cumsum_backward, "scan.triton_scan", examples=_cuda_examples)
