"""Giving out a plan's slots, and freeing each tensor after its last use."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from mylib.runtime.plan.instructions import (
    Compute,
    Inexpressible,
    Input,
    Instruction,
    Kind,
    Operation,
    Program,
    Slot,
    Step,
    Value,
)


class Builder:
    def __init__(self) -> None:
        self._instructions: list[Instruction] = []
        self._integers: list[int] = []
        self._known: dict[int | tuple[Operation, Slot, Slot], Slot] = {}
        self._last_use: list[int] = []
        self._inputs: dict[tuple[int, tuple[str, ...]], Value] = {}

    def add(self, instruction: Instruction, uses: Sequence[Slot] = ()) -> None:
        """`uses` has the tensors that it reads."""
        for tensor in uses:
            self._last_use[tensor] = len(self._instructions)
        self._instructions.append(instruction)

    def new(self, kind: Kind) -> Slot:
        """For a result of the next instruction, or of an earlier one."""
        slots = self._last_use if kind == Kind.TENSOR else self._integers
        slots.append(len(self._instructions))
        return len(slots) - 1

    def constant(self, number: int) -> Slot:
        if abs(number) >= 1 << 63:
            raise Inexpressible(f"{number} needs more than 64 bits")
        if number not in self._known:
            self._known[number] = len(self._integers)
            self._integers.append(number)
        return self._known[number]

    def computed(self, operation: Operation, left: Slot, right: Slot) -> Slot:
        if (key := (operation, left, right)) not in self._known:
            self._known[key] = self.new(Kind.INTEGER)
            self.add(Compute(self._known[key], *key))
        return self._known[key]

    def input(self, kind: Kind, position: int, attributes: tuple[str, ...] = ()) -> Slot:
        if (key := (position, attributes)) not in self._inputs:
            self._inputs[key] = Value(kind, self.new(kind))
        if self._inputs[key].kind != kind:
            raise Inexpressible("an input serves as a number and as a tensor")
        return self._inputs[key].slot

    def program(self, arity: int, outputs: Sequence[Value], frees_inputs: bool) -> Program:
        kept = {*outputs, *(() if frees_inputs else self._inputs.values())}
        freed = defaultdict(list)
        for tensor, last in enumerate(self._last_use):
            if Value(Kind.TENSOR, tensor) not in kept:
                freed[last].append(tensor)
        steps = [Step(x, freed[index]) for index, x in enumerate(self._instructions)]
        inputs = [Input(*key, value) for key, value in self._inputs.items()]
        return Program(arity, inputs, outputs, steps, self._integers, len(self._last_use))
