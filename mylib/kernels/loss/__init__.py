"""Cross entropy, alone and with the product that gives its logits."""

from __future__ import annotations

import functools
from typing import Any, Literal, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor, randint, randn

from mylib.kernels.kit.autocast import lowered
from mylib.kernels.kit.cuda import triton_kernel
from mylib.kernels.kit.formulas import like, wide
from mylib.kernels.kit.rules import FLOATS, both
from mylib.kernels.loss import formulas, matchers, rules
from mylib.kernels.loss.formulas import Settings
from mylib.registry.declare.op import FusedOp, fused_op
from mylib.registry.definition.kernel import Rule

Reduction: TypeAlias = Literal["mean", "sum", "none"]


def _examples(*inputs: Tensor) -> list[Any]:
    target = randint(50, (19,))
    settings = {"class_weight": torch.rand(50), "label_smoothing": 0.1, "softcap": 5.0}
    given = dict(zip(("x", "weight") if len(inputs) > 1 else ("logits",), inputs, strict=True))
    return [(*inputs, target), given | settings | {"target": target, "reduction": "none"}]


@fused_op("mylib::cross_entropy", examples=lambda: _examples(randn(19, 50)))
def cross_entropy(
    logits: Tensor,
    target: Tensor,
    class_weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    upcast: bool = False,
) -> Tensor:
    """`F.cross_entropy` with the classes along the last axis, and class indices as the target.

    With `softcap` the logits become `softcap * tanh(logits / softcap)`. With `upcast` the loss is
    that of `logits.float()`.
    """
    settings = Settings(class_weight, ignore_index, reduction, label_smoothing, softcap, upcast)
    return formulas.loss(logits, target, settings)


@fused_op("mylib::linear_cross_entropy", examples=lambda: _examples(randn(19, 40), randn(50, 40)))
def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    class_weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    upcast: bool = False,
) -> Tensor:
    """`cross_entropy` of `x @ weight.T + bias`, which the kernels hold a few rows at a time."""
    settings = Settings(class_weight, ignore_index, reduction, label_smoothing, softcap, upcast)
    return formulas.loss(F.linear(x, weight, bias), target, settings)


@linear_cross_entropy.autocast
def _(x: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None, *rest: Any) -> dict[str, Any]:
    cast = lowered(x=x, weight=weight, bias=bias)
    return cast | {"class_weight": None if rest[0] is None else wide(rest[0]), "upcast": True}


def _require_fixed_class_weights(needs_grad: Any) -> None:
    if needs_grad.class_weight:
        raise RuntimeError("cross entropy is not differentiable with respect to `class_weight`")


@cross_entropy.saves
def cross_entropy_saving(*arguments: Any, needs_grad: Any) -> tuple[Tensor, Tensor]:
    _require_fixed_class_weights(needs_grad)
    return formulas.statistics(arguments[0], arguments[1], Settings.of(arguments))


# Inductor writes the gradient over the logits, where a kernel would hold both.
@cross_entropy.backward(ignores=(0,), inline=lambda inputs: True)
def cross_entropy_backward(
    grads: Any, inputs: Any, outputs: Any, saved: Any, needs_grad: Any
) -> Tensor:
    upstream = formulas.per_token(grads[0], saved[1])
    gradient = formulas.of_logits(
        inputs.logits, inputs.target, saved[0], upstream, Settings.of(inputs)
    )
    return like(gradient, inputs.logits)


@linear_cross_entropy.saves
def linear_cross_entropy_saving(*arguments: Any, needs_grad: Any) -> tuple[Tensor, Any, Any, Any]:
    """A scalar loss also saves the gradients of the losses' sum, which spares a fourth product."""
    _require_fixed_class_weights(needs_grad)
    (x, weight, target, bias), settings = arguments[:4], Settings.of(arguments)
    logits = F.linear(x, weight, bias)
    of_rows, divisor = formulas.statistics(logits, target, settings)
    if settings.reduction == "none":
        return divisor, None, None, None
    gradient = formulas.of_logits(logits, target, of_rows, torch.ones_like(divisor), settings)
    return divisor, *formulas.of_product(gradient, x, weight, needs_grad)


# A scalar loss only scales what it saved. Inductor does that in place, where a kernel must copy.
@linear_cross_entropy.backward(ignores=(0,), inline=lambda inputs: inputs.reduction != "none")
def linear_cross_entropy_backward(
    grads: Any, inputs: Any, outputs: Any, saved: Any, needs_grad: Any
) -> Any:
    upstream = formulas.per_token(grads[0], saved[0])
    if inputs.reduction != "none":
        return formulas.scaled(saved[1:], upstream, inputs)
    logits, settings = F.linear(inputs.x, inputs.weight, inputs.bias), Settings.of(inputs)
    of_rows = formulas.statistics(logits, inputs.target, settings)[0]
    gradient = formulas.of_logits(logits, inputs.target, of_rows, upstream, settings)
    sums = formulas.of_product(gradient, inputs.x, inputs.weight, needs_grad)
    return formulas.scaled(sums, 1.0, inputs)


def _fake_loss(op: FusedOp, supports: Rule, *arguments: Any) -> Tensor:
    """On symbolic sizes, PyTorch's own fake gives a scalar for a loss per token."""
    x, settings = arguments[0], Settings.of(arguments)
    if supports(*arguments) is not True:
        op.reference(*arguments)  # which raises if the arguments are wrong
    dtype = wide(x).dtype if settings.upcast else x.dtype
    return x.new_empty(x.shape[:-1] if settings.reduction == "none" else (), dtype=dtype)


cross_entropy.fake(functools.partial(_fake_loss, cross_entropy, rules.supports))
linear_cross_entropy.fake(
    functools.partial(_fake_loss, linear_cross_entropy, rules.supports_linear)
)

cross_entropy.matcher(anchor="gather")(matchers.cross_entropy)
linear_cross_entropy.matcher(
    anchor="gather",
    if_returned="To get the logits' memory back, compile a function that returns the loss alone",
)(matchers.linear_cross_entropy)

for _op, _supports, _on_cpu, _on_cuda in (
    (
        cross_entropy,
        rules.supports,
        rules.for_each_pass(rules.many_logits),
        rules.for_each_pass(rules.many_logits_on_cuda),
    ),
    (
        linear_cross_entropy,
        rules.supports_linear,
        rules.for_each_pass(rules.large_head, rules.workspace),
        rules.for_each_pass(rules.large_head_on_cuda, rules.workspace_on_cuda),
    ),
):
    _in_cpp = rules.for_each_pass(both(_supports, rules.builds))
    _in_triton = rules.for_each_pass(_supports)
    for _index, _member in enumerate(_op.family()):
        _member.cpp_kernel(
            "loss.cpp", dtypes=FLOATS, supports=_in_cpp[_index], profitable=_on_cpu[_index]
        )
        triton_kernel(
            _member, "loss.triton_loss", supports=_in_triton[_index], profitable=_on_cuda[_index]
        )
