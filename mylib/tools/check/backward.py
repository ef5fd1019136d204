"""An op's own backward against autograd through its reference."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from mylib.numerics.gradients import gradients, upstream_like
from mylib.registry.declare.op import FusedOp
from mylib.registry.definition.kernel import Kernel
from mylib.registry.dispatch.gradients import needs_by_parameter
from mylib.registry.lists import gathered, spread
from mylib.registry.schema.signature import Arguments, as_tuple, invoke
from mylib.tools.check import contract
from mylib.tools.check.inputs import Case
from mylib.tools.check.oracle import Oracle
from mylib.tools.check.results import Declined, Fault

Run = Callable[[FusedOp, Arguments], tuple[Tensor, ...]]


def differentiable(op: FusedOp, case: Case) -> list[str]:
    """The entries for which autograd has a gradient."""
    names = []
    for name, x in spread(case.values).items():
        if isinstance(x, Tensor) and x.is_floating_point():
            with contextlib.suppress(RuntimeError):
                _by_autograd(op, case.arguments(), [name])
                names.append(name)
    return names


def judge_first(
    op: FusedOp, kernel: Kernel | None, case: Case, device: str, candidates: list[list[str]]
) -> None:
    """For the first set of parameters whose gradients the kernel computes."""
    for names in candidates:
        with contextlib.suppress(Declined):
            return _judge(op, kernel, case, device, names)
    raise Declined


def _judge(op: FusedOp, kernel: Kernel | None, case: Case, device: str, names: list[str]) -> None:
    """With `kernel` in one pass and its device's kernels in the other. With None, no kernel."""
    expected = Oracle(lambda arguments: _by_autograd(op, arguments, names), case.arguments())

    def run(member: FusedOp, arguments: Arguments) -> tuple[Tensor, ...]:
        if kernel is not None and kernel in member.kernels:
            return contract.call(member, kernel, arguments)
        with torch.no_grad():
            if kernel is None:
                return as_tuple(invoke(member.reference, member.spec, arguments))
            return as_tuple(member.dispatch(arguments))

    found = _by_declaration(op, case, device, names, run)
    contract.require_types(found, expected.eager, "autograd")
    if (difference := expected.difference(found)) is None:
        return
    if (index := difference.output - op.spec.outputs) < 0:
        raise Fault("wrong value", difference.describe(f"output {difference.output}"))
    advice = {
        "none": "It differs from autograd through the reference",
        "layout": "It is right on contiguous inputs and gradients: follow their strides",
    }.get(case.change, "It is right on the example itself")
    facts = difference.describe(f"the gradient of `{names[index]}`")
    raise Fault("wrong backward", f"{facts}. {advice}")


def _by_declaration(
    op: FusedOp, case: Case, device: str, names: list[str], run: Run
) -> list[Tensor]:
    assert op.gradient is not None
    inputs, count = case.arguments(device), op.spec.outputs
    flags = needs_by_parameter(op, names)
    saved: tuple[Tensor | None, ...] = ()
    if op.saving is None:
        outputs = run(op, inputs)
    else:
        given = op.saving.convention.arguments(inputs, flags)
        results = run(op.saving, given)
        outputs, saved = results[:count], op.saving.convention.restored(results[count:], given)
    grads = [laid if (laid := case.layout(x)).equal(x) else x for x in upstream_like(outputs)]
    arguments = op.gradient.convention.arguments(grads, [*inputs.values()], outputs, saved, flags)
    found = op.gradient.convention.gradients(run(op.gradient, arguments), arguments)
    by_entry, entries = spread(dict(zip(inputs, found, strict=True))), spread(inputs)
    return [*outputs, *(_or_zeros(by_entry.get(name), entries[name]) for name in names)]


def _by_autograd(op: FusedOp, arguments: Arguments, names: Sequence[str]) -> list[Tensor]:
    entries = spread(arguments)
    leaves = {name: entries[name].detach().requires_grad_() for name in names}
    with torch.enable_grad():
        outputs = as_tuple(invoke(op.reference, op.spec, gathered(entries | leaves)))
    return [y.detach() for y in (*outputs, *gradients(outputs, [*leaves.values()]))]


def _or_zeros(gradient: Tensor | None, x: Tensor) -> Tensor:
    return torch.zeros_like(x) if gradient is None else gradient
