"""Autograd for calls of an op: through its own backward if it has one, else its reference."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from mylib.registry import deferred, torch_private
from mylib.registry.signature import Arguments, as_tuple, bind, invoke, tensors_in

if TYPE_CHECKING:
    from mylib.registry.op import FusedOp


def differentiable_call(op: FusedOp, arguments: Arguments) -> tuple[Tensor, ...]:
    if torch.is_grad_enabled() and any(x.requires_grad for x in tensors_in(arguments)):
        return FusedOpFunction.apply(op, *arguments.values())
    with torch_private.below_autograd():
        return _call(op, arguments)


def _deferred_call(tensors: Sequence[Tensor], plan: str) -> list[Tensor]:
    if torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
        return list(differentiable_call(*deferred.unpack(tensors, plan)))
    with torch_private.below_autograd():
        return deferred.overload(tensors, plan)


deferred.library.impl("deferred", _deferred_call, "Autograd")


def forward(
    op: FusedOp, inputs: Arguments, needs_grad: Sequence[bool]
) -> tuple[tuple[Tensor, ...], tuple[Tensor | None, ...]]:
    """The outputs, and what `@op.saves` adds to them."""
    if op.saving is None or op.gradient is None:
        return _call(op, inputs), ()
    arguments = op.saving.convention.arguments(inputs, needs_grad)
    sketch = deferred.with_any_floats(op.saving, arguments)
    if sketch is arguments and not _has_kernel(op.saving, inputs):
        return _call(op, inputs), op.saving.convention.saved(arguments)
    results, count = _call(op.saving, arguments), op.spec.outputs
    return results[:count], op.saving.convention.restored(results[count:], sketch)


def calls(
    op: FusedOp, inputs: Arguments, needs_grad: Sequence[bool]
) -> list[tuple[FusedOp, Arguments]]:
    """The forward and the backward op that a training step runs, each with its arguments.

    The forward pass is run to find those, so the tensors are usually fake.
    """
    assert op.gradient is not None
    outputs, saved = forward(op, inputs, needs_grad)
    grads = [torch.zeros_like(output) for output in outputs]
    later = op.gradient.convention.arguments(grads, [*inputs.values()], outputs, saved, needs_grad)
    if op.saving is not None and _has_kernel(op.saving, inputs):
        return [
            (op.saving, op.saving.convention.arguments(inputs, needs_grad)),
            (op.gradient, later),
        ]
    return [(op, inputs), (op.gradient, later)]


def _has_kernel(op: FusedOp, inputs: Arguments) -> bool:
    return any(kernel.serves(tensors_in(inputs)[0].device) for kernel in op.kernels)


class FusedOpFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, op: FusedOp, *inputs: Any) -> tuple[Tensor, ...]:
        kept, needs_grad = bind(op.spec, inputs, {}), ctx.needs_input_grad[1:]
        with torch_private.below_autograd():
            outputs, saved = forward(op, kept, needs_grad)
        if op.gradient is not None:
            later = [None] * len(outputs)
            kept = op.gradient.convention.arguments(later, inputs, outputs, saved, needs_grad)
        ctx.op, ctx.gradient = op, op.gradient
        ctx.constants = {name: None if isinstance(x, Tensor) else x for name, x in kept.items()}
        ctx.save_for_backward(*(x if isinstance(x, Tensor) else None for x in kept.values()))
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        pairs = zip(ctx.constants.items(), ctx.saved_tensors, strict=True)
        kept = {name: constant if x is None else x for (name, constant), x in pairs}
        with torch.autocast(grads[0].device.type, enabled=False):
            return None, *_gradients(ctx, grads, kept)


def _gradients(ctx: Any, grads: Sequence[Tensor], kept: Arguments) -> tuple[Tensor | None, ...]:
    op, gradient, needs_grad = ctx.op, ctx.gradient, ctx.needs_input_grad[1:]
    names = [p.name for p in op.spec.parameters]
    # Grad mode is on here only for a double backward, to which saved values would be constants.
    if gradient is None or (torch.is_grad_enabled() and kept.keys() >= set(names)):
        return _differentiate_reference(op, grads, [kept[name] for name in names], needs_grad)
    arguments = kept | dict(zip(kept, grads, strict=False))
    if torch.is_grad_enabled():
        return gradient.convention.gradients(invoke(gradient.reference, gradient.spec, arguments))
    if deferred.floats_in(gradient, arguments):
        return gradient.convention.gradients(_call(gradient, arguments))
    return gradient.convention.gradients(as_tuple(gradient.dispatch(arguments)))


def _call(op: FusedOp, arguments: Arguments) -> tuple[Tensor, ...]:
    if deferred.floats_in(op, arguments):
        return tuple(deferred.overload(*deferred.pack(op, None, arguments)))
    return as_tuple(op.registration.overload(*arguments.values()))


def _differentiate_reference(
    op: FusedOp, grads: Sequence[Tensor], inputs: Sequence[Any], needs_grad: Sequence[bool]
) -> tuple[Tensor | None, ...]:
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # A view of its own keeps apart the gradients of one tensor that is passed twice.
        leaves = {
            index: x.view_as(x) if create_graph else x.detach().requires_grad_()
            for index, x in enumerate(inputs)
            if needs_grad[index]
        }
        arguments = bind(op.spec, [leaves.get(i, x) for i, x in enumerate(inputs)], {})
        outputs = as_tuple(invoke(op.reference, op.spec, arguments))
    live = [index for index, output in enumerate(outputs) if output.requires_grad]
    if not live:
        return (None,) * len(inputs)
    found = torch.autograd.grad(
        [outputs[index] for index in live],
        list(leaves.values()),
        [grads[index] for index in live],
        create_graph=create_graph,
        allow_unused=True,
    )
    by_index = dict(zip(leaves, found, strict=True))
    return tuple(by_index.get(index) for index in range(len(inputs)))
