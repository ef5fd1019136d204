"""Cumulative sums."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mylib.kernels.common.rules import FLOATS, needs_triton
from mylib.registry.op import fused_op
from mylib.registry.signature import Axis

# Below this a call costs more than it saves, on Zen 4.
_FEWEST_ELEMENTS = 2048


def _examples() -> list[Any]:
    return [(torch.randn(9, 35), 0), (torch.randn(3, 5, 35), -1)]


@fused_op("mylib::reverse_cumsum", examples=_examples)
def reverse_cumsum(x: Tensor, dim: Axis) -> Tensor:
    """At each place, the sum of that element and all later ones along `dim`."""
    return x.flip(dim).cumsum(dim).flip(dim)


@fused_op("mylib::reverse_cumsum_backward", examples=_examples)
def reverse_cumsum_backward(grad: Tensor, dim: Axis) -> Tensor:
    """A plain cumulative sum, spelled as autograd derives it, so that backward graphs match."""
    return reverse_cumsum.reference(grad.flip(dim), dim).flip(dim)


@reverse_cumsum.backward
def _(
    grads: Sequence[Tensor], inputs: Sequence[Any], outputs: Any, saved: Any, needs_grad: Any
) -> Any:
    return reverse_cumsum_backward(grads[0], inputs[1]), None


def _is_large(*arguments: Any) -> bool | str:
    return arguments[0].numel() >= _FEWEST_ELEMENTS or "the input is too small to gain from"


reverse_cumsum.cpp_kernel("scan.cpp", dtypes=FLOATS, profitable=_is_large)
reverse_cumsum_backward.cpp_kernel("scan.cpp", dtypes=FLOATS, profitable=_is_large)


@reverse_cumsum.kernel("cuda", name="triton", dtypes=FLOATS, supports=needs_triton)
def _(x: Tensor, dim: int) -> Tensor:
    from mylib.kernels.scan.triton_scan import scan

    return scan(x, dim, reverse=True)


@reverse_cumsum_backward.kernel("cuda", name="triton", dtypes=FLOATS, supports=needs_triton)
def _(grad: Tensor, dim: int) -> Tensor:
    from mylib.kernels.scan.triton_scan import scan

    return scan(grad, dim, reverse=False)
