"""What a name in Inductor's wrapper may stand for, and how that gets a slot."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from mylib.runtime.plan.builder import Builder
from mylib.runtime.plan.instructions import (
    Inexpressible,
    Kind,
    Layout,
    Load,
    Reinterpret,
    Slot,
    Value,
    Word,
)


@dataclass(frozen=True)
class Given:
    """An input. Its first use tells whether it is a number or a tensor."""

    position: int


@dataclass(frozen=True)
class Integer:
    slot: Slot


@dataclass(frozen=True)
class Buffer:
    slot: Slot


@dataclass(eq=False)
class View:
    """A loop needs only its address, so it becomes a tensor when something else asks for one."""

    base: Slot
    layout: Layout
    offset: Slot
    slot: Slot | None = None


class Slots:
    def __init__(self, builder: Builder) -> None:
        self._builder = builder
        self._constants: dict[Tensor, Slot] = {}

    def integer(self, value: Any) -> Slot:
        match value:
            case int():
                return self._builder.constant(int(value))
            case Integer():
                return value.slot
            case Given():
                return self._builder.input(Kind.INTEGER, value.position)
        raise Inexpressible(f"a {type(value).__name__} stands for an integer")

    def tensor(self, value: Any) -> Slot:
        builder = self._builder
        match value:
            case Buffer():
                return value.slot
            case Given():
                return builder.input(Kind.TENSOR, value.position)
            case View():
                if value.slot is None:
                    value.slot = builder.new(Kind.TENSOR)
                    made = Reinterpret(value.slot, value.base, value.layout, value.offset)
                    builder.add(made, [value.base])
                return value.slot
            case Tensor():
                if value not in self._constants:
                    self._constants[value] = builder.new(Kind.TENSOR)
                    builder.add(Load(self._constants[value], value))
                return self._constants[value]
        raise Inexpressible(f"a {type(value).__name__} stands for a tensor")

    def address(self, value: Any) -> Word:
        if isinstance(value, View):
            return Word(value.base, value.offset)
        return Word(self.tensor(value), self.integer(0))

    def layout(self, sizes: Any, strides: Any) -> Layout:
        return Layout([*map(self.integer, sizes)], [*map(self.integer, strides)])

    def output(self, value: Any, is_tensor: bool) -> Value:
        if value is None:
            return Value(Kind.NONE)
        if is_tensor:
            return Value(Kind.TENSOR, self.tensor(value))
        if isinstance(value, bool):
            raise Inexpressible("it returns a boolean")
        return Value(Kind.INTEGER, self.integer(value))
