"""`gated_linear` in training. Its backward needs both products, and an activation that it knows."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from mylib.kernels.kit.activations import Gating, activations_of, gate_gradients
from mylib.kernels.kit.cuda import only_if_timed, triton_kernel
from mylib.kernels.kit.formulas import like, rows, wide
from mylib.kernels.kit.rules import FLOATS, of_inputs
from mylib.kernels.matmul import formats, layers, rules, steps
from mylib.kernels.matmul.formats import examples
from mylib.registry.definition.matcher import Found, Term


@layers.gated_linear.saves
def saving(
    x: Tensor,
    gate_weight: Tensor,
    up_weight: Tensor,
    gate_bias: Tensor | None = None,
    up_bias: Tensor | None = None,
    activation: Gating = "silu",
) -> tuple[Tensor, Tensor]:
    return F.linear(x, gate_weight, gate_bias), F.linear(x, up_weight, up_bias)


@layers.gated_linear.backward(ignores=(0,))
def backward(grads: Any, inputs: Any, outputs: Any, saved: Any, needs_grad: Any) -> Any:
    x, gate_weight, up_weight, gate_bias, up_bias, activation = inputs
    gate, up = map(like, gate_gradients(wide(grads[0]), saved[0], saved[1], activation), saved)
    return (
        gate @ gate_weight + up @ up_weight if needs_grad.x else None,
        rows(gate).T @ rows(x) if needs_grad.gate_weight else None,
        rows(up).T @ rows(x) if needs_grad.up_weight else None,
        like(gate, gate_bias) if needs_grad.gate_bias else None,
        like(up, up_bias) if needs_grad.up_bias else None,
    )


@layers.gated_linear.matcher(anchor="matmul")
def _(product: Term) -> Iterator[Found]:
    x, weight = product.args
    for gate, gate_bias in _with_and_without_bias(product):
        for activation, gated in activations_of(gate):
            for out in (user for user in gated.users if user.op == "mul"):
                up, up_bias = _before_bias(out.other(gated))
                if up is not None and up.args[0] is x and up.args[1].shape == weight.shape:
                    weights = {"gate_weight": weight.mT, "up_weight": up.args[1].mT}
                    others = {"gate_bias": gate_bias, "up_bias": up_bias, "activation": activation}
                    if all(map(_is_float_matrix, weights.values())):
                        yield Found(out, x=x, **weights, **others)


def _is_float_matrix(weight: Term) -> bool:
    """The op would need a float copy of any other weight."""
    return len(weight.shape) == 2 and formats.stored(weight).format == "float"


def _with_and_without_bias(product: Term) -> Iterator[tuple[Term, Term | None]]:
    yield product, None
    for user in product.users:
        if user.op == "add" and _is_bias(bias := user.other(product), product):
            yield user, bias


def _before_bias(term: Any) -> tuple[Term | None, Term | None]:
    if not isinstance(term, Term):
        return None, None
    for product in term.args if term.op == "add" else ():
        if getattr(product, "op", "") == "matmul" and _is_bias(term.other(product), product):
            return product, term.other(product)
    return (term if term.op == "matmul" else None), None


def _is_bias(value: Any, product: Term) -> bool:
    return isinstance(value, Term) and value.shape == product.shape[-1:]


def _supports(*arguments: Any) -> bool | str:
    if (full := layers.gated_with_steps(*arguments)) is None:
        return "the weights or the biases do not fit each other"
    return steps.supports(*full)


def _examples() -> list[Any]:
    return [call[:-1] for call in examples.calls(lambda weight: 2 * weight, "float")]


saving.cpp_kernel("linear.cpp", dtypes=FLOATS, supports=_supports, profitable=rules.profitable)
triton_kernel(
    saving, "matmul.triton_linear", supports=_supports, profitable=only_if_timed, examples=_examples
)
_backward_rules: Any = {"supports": of_inputs(_supports), "profitable": rules.products_are_enough}
backward.cpp_kernel("linear.cpp", dtypes=FLOATS, **_backward_rules)
triton_kernel(backward, "matmul.triton_linear", **_backward_rules)
