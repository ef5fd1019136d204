"""An op under the rest of PyTorch: opcheck, dynamic shapes, export, vmap, and the matcher."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from mylib.compile_backend import torch_private
from mylib.compile_backend.recorder import Recorder
from mylib.compile_backend.report.decisions import Report
from mylib.registry.declare import catalog
from mylib.registry.declare.op import FusedOp
from mylib.registry.definition import examples
from mylib.registry.lists import gathered, spread
from mylib.registry.schema.signature import Arguments, as_tuple, invoke, tensors_in
from mylib.tools.check import backward, values
from mylib.tools.check.inputs import Case, resampled
from mylib.tools.check.results import Declined, Fault


class _Call(torch.nn.Module):
    """A function with the op's signature, as a model that takes the case's tensors."""

    def __init__(self, op: FusedOp, function: Callable[..., Any], arguments: Arguments) -> None:
        super().__init__()
        self._spec, self._function = op.spec, function
        entries = spread(arguments)
        self._names = [name for name, x in entries.items() if isinstance(x, Tensor)]
        self._constants = {name: x for name, x in entries.items() if name not in self._names}

    def forward(self, *tensors: Tensor) -> Sequence[Tensor]:
        given = {name: tensors[index] for index, name in enumerate(self._names)}
        return as_tuple(invoke(self._function, self._spec, gathered({**self._constants, **given})))


def opcheck(op: FusedOp, case: Case, device: str) -> None:
    arguments = case.arguments(device)
    for name in backward.differentiable(op, case):
        spread(arguments)[name].requires_grad_()
    torch.library.opcheck(op.registration.overload, tuple(arguments.values()))


def dynamic_shapes(op: FusedOp, case: Case, device: str) -> None:
    """Compiles once, and then grows each axis in turn."""
    cases = [case]
    for size in examples.sizes_in(case.values):
        grown = resampled(op, replace(case, values=examples.resized(case.values, {size: 2 * size})))
        with contextlib.suppress(Declined):
            values.oracle(op, grown)
            cases += [grown] if size > 1 else []
    _compiled(op, op, cases, device, dynamic=True)


def export(op: FusedOp, case: Case, device: str) -> None:
    tensors = tuple(tensors_in(case.arguments(device)))
    shapes = tuple(
        {i: torch.export.Dim.AUTO for i, n in enumerate(x.shape) if n > 1} for x in tensors
    )
    program = torch.export.export(_Call(op, op, case.values), tensors, dynamic_shapes=(shapes,))
    values.require_equal(program.module()(*tensors), values.oracle(op, case))


def vmap(op: FusedOp, case: Case, device: str) -> None:
    first, *others = tensors_in(case.arguments(device))
    call = _Call(op, op, case.values)
    outputs = torch.vmap(lambda x: call(x, *others))(torch.stack([first, first]))
    values.require_equal([y[1] for y in outputs], values.oracle(op, case))


def pattern(op: FusedOp, spelling: Callable[..., Any], cases: list[Case], device: str) -> None:
    """A matcher need not know every variant of the reference, but must be right where it does."""
    for case in cases:
        outputs = as_tuple(invoke(spelling, op.spec, case.arguments()))
        values.require_equal(outputs, values.oracle(op, case))
    reports = [_compiled(op, spelling, [case], device, dynamic=False) for case in cases]
    found = [any(d.status != "nearly matched" for d in report.decisions) for report in reports]
    if not (any(found) if op.matchers else all(found)):
        misses = reports[found.index(False)].near_misses()
        advice = "An op must use all its tensors and compute something. Else pass match=False"
        raise Fault(
            "not found", f"a model that is this function {misses[0].reason}" if misses else advice
        )


def _compiled(
    op: FusedOp, function: Callable[..., Any], cases: list[Case], device: str, dynamic: bool
) -> Report:
    recorder = Recorder()
    options = {"mylib.select": "always", "mylib.only": [op.name], "mylib.strict": True}
    overloads = catalog.with_overloads(op.name)  # they would take its sites
    options["mylib.disable"] = [x.name for x in overloads if x not in (op, op.implementation)]
    model = _Call(op, function, cases[0].values)
    compiled = torch.compile(model, backend=recorder, options=options, dynamic=dynamic)  # type: ignore[arg-type]
    try:
        with torch.no_grad(), torch_private.unlimited_recompiles():
            for case in cases:
                outputs = compiled(*tensors_in(case.arguments(device)))
                values.require_equal(outputs, values.oracle(op, case))
    finally:
        recorder.forget()
    return recorder.report()
