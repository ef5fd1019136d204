"""The norms' gradients. A row's statistics are computed again, since the row is read anyway."""

from typing import Any

from torch import Tensor

from mylib.kernels.kit.formulas import like, wide


def gradients(grads: Any, inputs: Any, outputs: Any, saved: Any, needs_grad: Any) -> Any:
    """For all four ops. After a residual add, the sum stands in for both of its terms."""
    adds, centres = len(grads) == 2, "bias" in inputs._fields
    x = outputs[1] if adds else inputs.x
    values, upstream = wide(x), wide(grads[0])
    if centres:
        values = values - _mean(values)
    inverse = (_mean(values * values) + inputs.eps).rsqrt()
    unit = values * inverse
    scaled = upstream if inputs.weight is None else upstream * inputs.weight
    result = scaled - unit * _mean(scaled * unit)
    result = (result - _mean(scaled) if centres else result) * inverse
    grad_x = like(result + grads[1] if adds else result, x)
    grad_weight = like(upstream * unit, inputs.weight) if needs_grad.weight else None
    grad_bias = like(upstream, inputs.bias) if centres and needs_grad.bias else None
    return *[grad_x] * len(grads), grad_weight, grad_bias


def _mean(x: Tensor) -> Tensor:
    return x.mean(-1, keepdim=True)
