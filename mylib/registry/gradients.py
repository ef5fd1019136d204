"""Autograd for direct calls of an op."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from mylib.registry.signature import as_tuple, bind, invoke

if TYPE_CHECKING:
    from mylib.registry.op import FusedOp


def save(op: FusedOp, ctx: Any, inputs: Sequence[Any], output: Any) -> None:
    tensors = [x if isinstance(x, Tensor) else None for x in inputs]
    ctx.constants = [None if isinstance(x, Tensor) else x for x in inputs]
    ctx.save_for_backward(*tensors, *(as_tuple(output) if op.backward_function else ()))


def backward(op: FusedOp, ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
    stored = ctx.saved_tensors
    inputs = tuple(c if t is None else t for c, t in zip(ctx.constants, stored, strict=False))
    outputs = stored[len(inputs) :]
    # The dispatcher leaves out trailing arguments that have their default values.
    given = len(ctx.needs_input_grad)
    needs_grad = (*ctx.needs_input_grad, *[False] * (len(inputs) - given))
    # Grad mode is on here only for a double backward, which a formula need not support.
    if op.backward_function and outputs and not torch.is_grad_enabled():
        return as_tuple(op.backward_function(grads, inputs, outputs, (), needs_grad))[:given]
    return _differentiate_reference(op, grads, inputs, needs_grad)[:given]


def _differentiate_reference(
    op: FusedOp, grads: Sequence[Tensor], inputs: Sequence[Any], needs_grad: Sequence[bool]
) -> tuple[Tensor | None, ...]:
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad(), torch.autocast(grads[0].device.type, enabled=False):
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
