"""A kernel's values on one input, and the likely cause if they are wrong."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from torch import Tensor

from mylib.numerics.accuracy import Difference
from mylib.registry.declare.op import FusedOp
from mylib.registry.definition.kernel import Kernel
from mylib.registry.schema.signature import Arguments, as_tuple, invoke
from mylib.tools.check import contract
from mylib.tools.check.inputs import Case
from mylib.tools.check.oracle import Oracle
from mylib.tools.check.results import Fault

_ROUNDING = 2**-6  # of the largest value: a few ulp of bfloat16


def oracle(op: FusedOp, case: Case) -> Oracle:
    def reference(arguments: Arguments) -> Sequence[Tensor]:
        return as_tuple(invoke(op.reference, op.spec, arguments))

    return Oracle(reference, case.arguments())


def judge(op: FusedOp, kernel: Kernel, case: Case, device: str) -> None:
    expected = oracle(op, case)

    def run(case: Case) -> Sequence[Tensor]:
        return contract.call(op, kernel, case.arguments(device))

    try:
        outputs = run(case)
    except Fault as fault:
        if fault.kind == "raises" and case.change == "layout":
            raise Fault("assumed contiguity", fault.cause) from fault
        raise
    contract.require_types(outputs, expected.eager, "the reference")
    if difference := expected.difference(outputs):
        raise _diagnosis(case, difference, lambda other: _equal(outputs, run(other)))


def require_equal(outputs: Sequence[Tensor], expected: Oracle) -> None:
    contract.require_types(outputs, expected.eager, "the reference")
    if difference := expected.difference(outputs):
        raise Fault("wrong value", difference.describe(f"output {difference.output}"))


def _diagnosis(case: Case, found: Difference, gives_the_same: Callable[[Case], bool]) -> Fault:
    """The example itself has passed if this is a derived case, so the change is to blame."""
    facts = found.describe(f"output {found.output}")
    if case.change == "layout":
        advice = "It is right on contiguous inputs: follow the strides, or call `.contiguous()`"
        return Fault("assumed contiguity", f"{facts}. {advice}")
    if case.change == "scalar" and case.original and gives_the_same(case.original):
        name = case.label.removeprefix("with ").partition("=")[0]
        return Fault("ignored scalar", f"its result does not depend on `{name}`: {facts}")
    if math.isnan(abs(found.expected)):
        advice = "A comparison, a maximum, skipping what is masked or a fast-math flag may drop NaN"
        return Fault("lost NaN", f"{facts}. {advice}")
    if found.allowed and abs(found.got - found.expected) < _ROUNDING * found.scale:
        advice = "Look for a narrow intermediate dtype, an approximation or a short constant"
        return Fault("lost precision", f"{facts}. {advice}")
    advice = {
        "none": "It does not compute the reference's formula",
        "size": "It is right on the example: look at tails, and at sizes that it assumes",
        "dtype": "It is right in the example's dtype: convert the data, or declare `dtypes`",
        "not finite": "It is right on finite values",
        "mask": "It is right with the example's mask: look at rows that are hidden whole",
        "scalar": "It is right with the example's value of this parameter",
    }[case.change]
    return Fault("wrong value", f"{facts}. {advice}")


def _equal(first: Sequence[Tensor], second: Sequence[Tensor]) -> bool:
    return all(x.equal(y) for x, y in zip(first, second, strict=True))
