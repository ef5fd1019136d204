"""Autograd for calls of an op: through its own backward if it has one, else its reference."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from mylib.registry import torch_private
from mylib.registry.definition.op import Definition
from mylib.registry.dispatch import deferred
from mylib.registry.lists import gathered, parameter_of, spread
from mylib.registry.schema.signature import Arguments, as_tuple, bind, invoke, tensors_in


def are_needed(arguments: Arguments) -> bool:
    return torch.is_grad_enabled() and any(x.requires_grad for x in tensors_in(arguments))


def differentiable_call(op: Definition, arguments: Arguments) -> tuple[Tensor, ...]:
    if are_needed(arguments):
        entries = spread(arguments)  # autograd does not look into lists
        return FusedOpFunction.apply(op, tuple(entries), *entries.values())
    with torch_private.below_autograd():
        return _call(op, arguments)


def _deferred_call(tensors: Sequence[Tensor], plan: str) -> list[Tensor]:
    if torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
        return list(differentiable_call(*deferred.unpack(tensors, plan)))
    with torch_private.below_autograd():
        return deferred.overload(tensors, plan)


deferred.library.impl("deferred", _deferred_call, "Autograd")


def forward(
    op: Definition, inputs: Arguments, needs_grad: Sequence[bool]
) -> tuple[tuple[Tensor, ...], tuple[Tensor | None, ...]]:
    """The outputs, and what `@op.saves` adds to them."""
    if op.saving is None or op.gradient is None:
        return _call(op, inputs), ()
    arguments = op.saving.convention.arguments(inputs, needs_grad)
    sketch = deferred.with_any_floats(op.saving, arguments)
    if sketch is arguments and not op.saving.has_kernel(tensors_in(inputs)[0].device):
        return _call(op, inputs), op.saving.convention.saved(arguments)
    results, count = _call(op.saving, arguments), op.spec.outputs
    return results[:count], op.saving.convention.restored(results[count:], sketch)


def calls(
    op: Definition, inputs: Arguments, needs_grad: Sequence[bool]
) -> list[tuple[Definition, Arguments]]:
    """The forward and the backward op that a training step runs, each with its arguments.

    The forward pass is run to find those, so the tensors are usually fake.
    """
    assert op.gradient is not None
    outputs, saved = forward(op, inputs, needs_grad)
    grads = [torch.zeros_like(output) for output in outputs]
    later = op.gradient.convention.arguments(grads, [*inputs.values()], outputs, saved, needs_grad)
    if op.saving is not None and op.saving.has_kernel(tensors_in(inputs)[0].device):
        return [
            (op.saving, op.saving.convention.arguments(inputs, needs_grad)),
            (op.gradient, later),
        ]
    return [(op, inputs), (op.gradient, later)]


def needs_by_parameter(op: Definition, keys: Collection[str]) -> list[bool]:
    """From the entries that need a gradient. A list needs one if any member does."""
    names = set(map(parameter_of, keys))
    return [p.name in names for p in op.spec.parameters]


class FusedOpFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, op: Definition, keys: tuple[str, ...], *values: Any
    ) -> tuple[Tensor, ...]:
        ctx.keys, ctx.needed = keys, list(itertools.compress(keys, ctx.needs_input_grad[2:]))
        kept = gathered(dict(zip(keys, values, strict=True)))
        needs_grad = needs_by_parameter(op, ctx.needed)
        with torch_private.below_autograd():
            outputs, saved = forward(op, kept, needs_grad)
        if op.gradient is not None:
            later, inputs = [None] * len(outputs), [*kept.values()]
            kept = op.gradient.convention.arguments(later, inputs, outputs, saved, needs_grad)
        ctx.op, ctx.gradient, kept = op, op.gradient, spread(kept)
        ctx.constants = {key: None if isinstance(x, Tensor) else x for key, x in kept.items()}
        ctx.save_for_backward(*(x if isinstance(x, Tensor) else None for x in kept.values()))
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        pairs = zip(ctx.constants.items(), ctx.saved_tensors, strict=True)
        kept = {key: constant if x is None else x for (key, constant), x in pairs}
        with torch.autocast(grads[0].device.type, enabled=False):
            found = _gradients(ctx, grads, kept)
        return None, None, *(found.get(key) if key in ctx.needed else None for key in ctx.keys)


def _gradients(ctx: Any, grads: Sequence[Tensor], kept: Arguments) -> Arguments:
    """By entry, as `kept` is."""
    op, gradient = ctx.op, ctx.gradient
    # Grad mode is on here only for a double backward, to which saved values would be constants.
    if gradient is None or (torch.is_grad_enabled() and kept.keys() >= set(ctx.keys)):
        return _differentiate_reference(op, grads, {key: kept[key] for key in ctx.keys}, ctx.needed)
    arguments = gathered(kept | dict(zip(kept, grads, strict=False)))
    if torch.is_grad_enabled():
        outputs = invoke(gradient.reference, gradient.spec, arguments)
    elif deferred.floats_in(gradient, arguments):
        outputs = _call(gradient, arguments)
    else:
        outputs = as_tuple(gradient.dispatch(arguments))
    return spread(bind(op.spec, gradient.convention.gradients(outputs, arguments), {}))


def _call(op: Definition, arguments: Arguments) -> tuple[Tensor, ...]:
    if deferred.floats_in(op, arguments):
        return tuple(deferred.overload(*deferred.pack(op, None, arguments)))
    return as_tuple(op.registration.overload(*arguments.values()))


def _differentiate_reference(
    op: Definition, grads: Sequence[Tensor], inputs: Arguments, needed: Sequence[str]
) -> Arguments:
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # A view of its own keeps apart the gradients of one tensor that is passed twice.
        leaves = {
            key: x.view_as(x) if create_graph else x.detach().requires_grad_()
            for key, x in inputs.items()
            if key in needed
        }
        outputs = as_tuple(invoke(op.reference, op.spec, gathered(inputs | leaves)))
    live = [index for index, output in enumerate(outputs) if output.requires_grad]
    if not live:
        return {}
    found = torch.autograd.grad(
        [outputs[index] for index in live],
        list(leaves.values()),
        [grads[index] for index in live],
        create_graph=create_graph,
        allow_unused=True,
    )
    return dict(zip(leaves, found, strict=True))
