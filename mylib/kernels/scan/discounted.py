"""Discounted cumulative sums, for returns and advantages."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, randn

from mylib.kernels.kit.cuda import triton_kernel
from mylib.kernels.kit.formulas import like, wide
from mylib.kernels.kit.rules import FLOATS, broadcasts_to
from mylib.kernels.scan import CUDA_SHAPES
from mylib.registry.declare.op import fused_op
from mylib.registry.dispatch.gradients import differentiable_call
from mylib.registry.schema.signature import Arguments


def _step_shape(x: Tensor, dim: int) -> tuple[int, ...]:
    return tuple(size for axis, size in enumerate(x.shape) if axis != dim % x.ndim)


def _output(
    x: Tensor, discount: Tensor, dim: int, initial: Tensor | None = None, reverse: bool = True
) -> Tensor:
    x.size(dim)  # raises for a bad axis
    step = _step_shape(x, dim)
    if not x.is_floating_point():
        raise TypeError(f"discounted_cumsum takes a float tensor, not {x.dtype}")
    for name, tensor, shape in (("discount", discount, x.shape), ("initial", initial, step)):
        if tensor is not None and not broadcasts_to(tensor, shape):
            raise RuntimeError(
                f"`{name}` has the shape {list(tensor.shape)}, which does not broadcast to "
                f"{list(shape)}"
            )
    return x.new_empty(x.shape)


@fused_op(
    "mylib::discounted_cumsum",
    examples=lambda: [(randn(9, 35), torch.rand(9, 1), 0, randn(35))],
    match=False,
)
def discounted_scan(
    x: Tensor, discount: Tensor, dim: int, initial: Tensor | None = None, reverse: bool = True
) -> Tensor:
    """`y[t] = x[t] + discount[t] * y[t + 1]` along `dim`, or with `y[t - 1]` if not `reverse`."""
    _output(x, discount, dim, initial, reverse)
    values = wide(x).unbind(dim)
    if not values:
        return x.clone()
    factors = discount.expand(x.shape).unbind(dim)
    carry = torch.zeros_like(values[0]) if initial is None else initial.expand(values[0].shape)
    sums = []
    for step in reversed(range(len(values))) if reverse else range(len(values)):
        factor = factors[step].to(values[step].dtype)
        carry = values[step] + factor * torch.where((factor == 0) & ~carry.isfinite(), 0, carry)
        sums.append(carry)
    return torch.stack(sums[::-1] if reverse else sums, dim).to(x.dtype)


@discounted_scan.backward(ignores=("x",))
def _(grads: Any, inputs: Any, outputs: Any, saved: Any, needs_grad: Any) -> Any:
    """The same scan in the other direction, with each discount moved on by one step."""
    _, discount, dim, initial, reverse = inputs
    out, length = outputs[0], outputs[0].shape[dim]
    dim, shift = dim % out.ndim - out.ndim, 1 if reverse else -1
    varies = discount.ndim >= -dim and discount.shape[dim] != 1
    moved = discount.roll(shift, dim) if varies else discount
    grad = discounted_scan(wide(grads[0]), moved, dim, None, not reverse)
    last = torch.arange(length, device=out.device) == (length - 1 if reverse else 0)
    last = last.view(-1, *[1] * (-dim - 1))
    grad_discount = grad_initial = None
    if needs_grad.discount:
        start = 0 if initial is None else initial.expand(_step_shape(out, dim)).unsqueeze(dim)
        grad_discount = like(grad * torch.where(last, start, out.roll(-shift, dim)), discount)
    if needs_grad.initial:
        edge = (length - 1 if reverse else 0, 1) if length else (0, 0)
        through = grad.narrow(dim, *edge) * discount.expand(out.shape).narrow(dim, *edge)
        grad_initial = like(through.sum(dim), initial)
    return grad.to(out.dtype), grad_discount, None, grad_initial


def discounted_cumsum(
    x: Tensor,
    discount: float | Tensor,
    dim: int,
    *,
    initial: float | Tensor | None = None,
    reverse: bool = True,
) -> Tensor:
    """`y[t] = x[t] + discount[t] * y[t + 1]` along `dim`, or with `y[t - 1]` if not `reverse`.

    `discount` broadcasts to `x`, and an exact zero in it ends an episode. `initial` is the value
    beyond the last step, and broadcasts to `x` without `dim`.
    """

    def as_floats(value: float | Tensor) -> Tensor:
        if not isinstance(value, Tensor):  # a long horizon would magnify float32's rounding
            return x.new_ones((), dtype=torch.float64) * value
        return value if value.is_floating_point() else value.to(x.dtype)

    start = None if initial is None else as_floats(initial)
    if start is not None and start.ndim == x.ndim:
        start = start.squeeze(dim)
    return discounted_scan(x, as_floats(discount), dim, start, reverse)


def _takes_floats(*arguments: Any) -> bool | str:
    tensors = [x for x in arguments if isinstance(x, Tensor)]
    return all(x.dtype in (*FLOATS, torch.float64) for x in tensors) or "an operand is not a float"


def _for_autograd(arguments: Arguments) -> tuple[Tensor, ...]:
    """The discount's gradient is made of the output, so autograd must keep that unrounded."""
    x = arguments["x"]
    if x.dtype in FLOATS[1:] and arguments["discount"].requires_grad and torch.is_grad_enabled():
        return (differentiable_call(discounted_scan, arguments | {"x": wide(x)})[0].to(x.dtype),)
    return differentiable_call(discounted_scan, arguments)


discounted_scan.registration.differentiable_call = _for_autograd
discounted_scan.autocast(lambda *_: {})  # the reference would be a Python loop
discounted_scan.fake(_output)
discounted_scan.cpp_kernel("discounted.cpp", dtypes=FLOATS, supports=_takes_floats)
triton_kernel(
    discounted_scan,
    "scan.triton_scan",
    supports=_takes_floats,
    examples=lambda: [(randn(shape), randn(shape), 0) for shape in CUDA_SHAPES],
)
