"""Cross entropy, alone and with the product that gives its logits."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor, randint, randn

from mylib.kernels.kit import steps as kit
from mylib.kernels.kit.autocast import lowered
from mylib.kernels.kit.cuda import triton_kernel
from mylib.kernels.kit.formulas import like, wide
from mylib.kernels.kit.rules import FLOATS, both
from mylib.kernels.loss import formulas, matchers, rules
from mylib.kernels.loss.formulas import Settings
from mylib.registry.declare.op import FusedOp, fused_op
from mylib.registry.definition.kernel import Rule

Reduction: TypeAlias = Literal["mean", "sum", "none"]


def _examples(*inputs: Tensor, steps: bool = False) -> list[Any]:
    target = randint(50, (19,))
    settings: dict[str, Any] = {"class_weight": torch.rand(50), "label_smoothing": 0.1}
    settings |= (
        {"steps": "5 * tanh(x * a0)", "operands": [torch.tensor(0.2)]}
        if steps
        else {"softcap": 5.0}
    )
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
    how = class_weight, ignore_index, reduction, label_smoothing, softcap, upcast
    return with_steps.reference(*_in_full(logits, target, *how))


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
    how = class_weight, ignore_index, reduction, label_smoothing, softcap, upcast
    return linear_with_steps.reference(*_in_full(x, weight, target, bias, *how))


@fused_op("mylib::cross_entropy.steps", examples=lambda: _examples(randn(19, 50), steps=True))
def with_steps(
    logits: Tensor,
    target: Tensor,
    class_weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    label_smoothing: float = 0.0,
    steps: str = "x",
    operands: Sequence[Tensor] = (),
    upcast: bool = False,
) -> Tensor:
    """As `cross_entropy`, with any `steps` of a logit `x` in the soft cap's place.

    The kernels take operands that have no axes and need no gradient.
    """
    how = class_weight, ignore_index, reduction, label_smoothing, steps, operands, upcast
    return formulas.loss(logits, target, Settings(*how))


@fused_op(
    "mylib::linear_cross_entropy.steps",
    examples=lambda: _examples(randn(19, 40), randn(50, 40), steps=True),
)
def linear_with_steps(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    class_weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    label_smoothing: float = 0.0,
    steps: str = "x",
    operands: Sequence[Tensor] = (),
    upcast: bool = False,
) -> Tensor:
    """`cross_entropy.steps` of `x @ weight.T + bias`."""
    how = class_weight, ignore_index, reduction, label_smoothing, steps, operands, upcast
    return formulas.loss(F.linear(x, weight, bias), target, Settings(*how))


@cross_entropy.short_for(with_steps)
@linear_cross_entropy.short_for(linear_with_steps)
def _in_full(*arguments: Any) -> tuple[Any, ...]:
    *others, softcap, upcast = arguments
    return *others, *kit.soft_cap(softcap, arguments[0]), upcast


@linear_with_steps.autocast
@linear_cross_entropy.autocast
def _(x: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None, *rest: Any) -> dict[str, Any]:
    cast = lowered(x=x, weight=weight, bias=bias)
    return cast | {"class_weight": None if rest[0] is None else wide(rest[0]), "upcast": True}


def _require_fixed_class_weights(needs_grad: Any) -> None:
    if needs_grad.class_weight:
        raise RuntimeError("cross entropy is not differentiable with respect to `class_weight`")


@with_steps.saves
def cross_entropy_saving(*arguments: Any, needs_grad: Any) -> tuple[Tensor, Tensor]:
    _require_fixed_class_weights(needs_grad)
    return formulas.statistics(arguments[0], arguments[1], Settings.of(arguments))


# Inductor writes the gradient over the logits, where a kernel would hold both.
@with_steps.backward(ignores=(0,), inline=lambda inputs: True)
def cross_entropy_backward(
    grads: Any, inputs: Any, outputs: Any, saved: Any, needs_grad: Any
) -> Any:
    upstream, settings = formulas.per_token(grads[0], saved[1]), Settings.of(inputs)
    gradient, of_operands = formulas.of_logits(
        inputs.logits, inputs.target, saved[0], upstream, settings, needs_grad.operands
    )
    return _by_parameter(inputs, logits=like(gradient, inputs.logits), operands=of_operands)


@linear_with_steps.saves
def linear_cross_entropy_saving(*arguments: Any, needs_grad: Any) -> tuple[Tensor, Any, Any, Any]:
    """A scalar loss also saves the gradients of the losses' sum, which spares a fourth product."""
    _require_fixed_class_weights(needs_grad)
    (x, weight, target, bias), settings = arguments[:4], Settings.of(arguments)
    logits = F.linear(x, weight, bias)
    of_rows, divisor = formulas.statistics(logits, target, settings)
    if settings.reduction == "none":
        return divisor, None, None, None
    gradient, _ = formulas.of_logits(logits, target, of_rows, torch.ones_like(divisor), settings)
    return divisor, *formulas.of_product(gradient, x, weight, needs_grad)


# A scalar loss only scales what it saved. Inductor does that in place, where a kernel must copy.
@linear_with_steps.backward(ignores=(0,), inline=lambda inputs: inputs.reduction != "none")
def linear_cross_entropy_backward(
    grads: Any, inputs: Any, outputs: Any, saved: Any, needs_grad: Any
) -> Any:
    upstream = formulas.per_token(grads[0], saved[0])
    if inputs.reduction != "none" and not needs_grad.operands:
        return formulas.scaled(saved[1:], upstream, inputs)
    logits, settings = F.linear(inputs.x, inputs.weight, inputs.bias), Settings.of(inputs)
    of_rows = formulas.statistics(logits, inputs.target, settings)[0]
    gradient, of_operands = formulas.of_logits(
        logits, inputs.target, of_rows, upstream, settings, needs_grad.operands
    )
    sums = formulas.of_product(gradient, inputs.x, inputs.weight, needs_grad)
    x, weight, _, bias = formulas.scaled(sums, 1.0, inputs)
    return _by_parameter(inputs, x=x, weight=weight, bias=bias, operands=of_operands)


def _by_parameter(inputs: Any, **gradients: Any) -> tuple[Any, ...]:
    return tuple(map(gradients.get, inputs._fields))


def _fake_loss(op: FusedOp, supports: Rule, *arguments: Any) -> Tensor:
    """On symbolic sizes, PyTorch's own fake gives a scalar for a loss per token."""
    x, settings = arguments[0], Settings.of(arguments)
    if supports(*arguments) is not True:
        op.reference(*arguments)  # which raises if the arguments are wrong
    dtype = wide(x).dtype if settings.upcast else x.dtype
    return x.new_empty(x.shape[:-1] if settings.reduction == "none" else (), dtype=dtype)


with_steps.fake(functools.partial(_fake_loss, with_steps, rules.supports))
linear_with_steps.fake(functools.partial(_fake_loss, linear_with_steps, rules.supports_linear))

with_steps.matcher(anchor="gather")(matchers.cross_entropy)
linear_with_steps.matcher(
    anchor="gather",
    if_returned="To get the logits' memory back, compile a function that returns the loss alone",
)(matchers.linear_cross_entropy)

for _op, _supports, _on_cpu, _on_cuda in (
    (
        with_steps,
        rules.supports,
        rules.for_each_pass(rules.many_logits),
        rules.for_each_pass(rules.many_logits_on_cuda),
    ),
    (
        linear_with_steps,
        rules.supports_linear,
        rules.for_each_pass(rules.large_head, rules.workspace),
        rules.for_each_pass(rules.large_head_on_cuda, rules.workspace_on_cuda),
    ),
):
    _in_cpp = rules.for_each_pass(both(_supports, rules.builds))
    _in_triton = rules.for_each_pass(both(_supports, rules.is_in_triton))
    for _index, _member in enumerate(_op.family()):
        _member.cpp_kernel(
            "loss.cpp", dtypes=FLOATS, supports=_in_cpp[_index], profitable=_on_cpu[_index]
        )
        triton_kernel(
            _member, "loss.triton_loss", supports=_in_triton[_index], profitable=_on_cuda[_index]
        )
