"""One plan that runs the plans of a graph's parts."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from mylib.runtime.plan.builder import Builder
from mylib.runtime.plan.instructions import (
    NO_SLOT,
    CountWrite,
    Inexpressible,
    Invoke,
    Kind,
    Slot,
    Value,
)
from mylib.runtime.plan.native import Plan


class Operand(NamedTuple):
    """Values are numbered: the graph's inputs, and then each part's results."""

    number: int
    attributes: tuple[str, ...]
    """Those that lead from a tensor subclass to a plain tensor."""


class Use(NamedTuple):
    plan: Plan
    operands: Sequence[Operand]
    written: Sequence[int]
    """The values that it writes in place."""


def link(arity: int, uses: Sequence[Use], results: Sequence[int]) -> Plan:
    """Raises `Inexpressible`."""
    builder = Builder()
    computed: list[Value] = []

    def slot_of(kind: Kind, number: int, attributes: tuple[str, ...] = ()) -> Slot:
        if number < arity:
            return builder.input(kind, number, attributes)
        if attributes or computed[number - arity].kind != kind:
            raise Inexpressible("its parts pass each other what is no plain tensor")
        return computed[number - arity].slot

    for plan, operands, written in uses:
        if len(operands) != plan.program.arity:
            raise Inexpressible("AOTAutograd rearranges its inputs")
        for number in written:
            tensor = slot_of(Kind.TENSOR, number)
            builder.add(CountWrite(tensor), [tensor])
        wanted = [(x.value.kind, operands[x.position]) for x in plan.program.inputs]
        inputs = [Value(kind, slot_of(kind, *operand)) for kind, operand in wanted]
        kinds = [x.kind for x in plan.program.outputs]
        outputs = [Value(x, NO_SLOT if x == Kind.NONE else builder.new(x)) for x in kinds]
        invoke = Invoke(plan.native, [x.slot for x in inputs], [x.slot for x in outputs])
        builder.add(invoke, [x.slot for x in inputs if x.kind == Kind.TENSOR])
        computed += outputs
    outputs = [Value(Kind.INPUT, x) if x < arity else computed[x - arity] for x in results]
    return Plan(builder.program(arity, outputs, frees_inputs=False))
