"""What a plan is made of. instructions.h has the same records, with their fields in this order.

A plan keeps its integers and its tensors in numbered slots, each of which is written once.
"""

from __future__ import annotations

import enum
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from torch import Tensor

Slot: TypeAlias = int
NO_SLOT = -1


class Inexpressible(Exception):
    """The message completes "The graph runs in Python, since ..."."""


class Kind(enum.IntEnum):
    NONE = 0
    INTEGER = enum.auto()
    TENSOR = enum.auto()
    INPUT = enum.auto()
    """An output that is the caller's own object. Its slot is its position."""


class Value(NamedTuple):
    kind: Kind
    slot: Slot = NO_SLOT


class Operation(enum.IntEnum):
    """With Python's meaning."""

    ADD = 0
    SUBTRACT = enum.auto()
    MULTIPLY = enum.auto()
    FLOOR_DIVIDE = enum.auto()
    REMAINDER = enum.auto()
    MINIMUM = enum.auto()
    MAXIMUM = enum.auto()
    LESS = enum.auto()
    LESS_OR_EQUAL = enum.auto()


class Compute(NamedTuple):
    result: Slot
    operation: Operation
    left: Slot
    right: Slot


class Measure(NamedTuple):
    result: Slot
    tensor: Slot
    axis: int
    is_stride: bool


class Layout(NamedTuple):
    sizes: Sequence[Slot]
    strides: Sequence[Slot]


class Allocate(NamedTuple):
    result: Slot
    layout: Layout
    dtype: Tensor
    """A dtype crosses to C++ as a tensor that has it."""


class Reinterpret(NamedTuple):
    result: Slot
    base: Slot
    layout: Layout
    offset: Slot


class Load(NamedTuple):
    result: Slot
    constant: Tensor


class Check(NamedTuple):
    tensor: Slot
    layout: Layout
    dtype: Tensor | None
    origin: str


class CheckAlignment(NamedTuple):
    tensor: Slot
    alignment: int
    origin: str


class Word(NamedTuple):
    """The address of an element, or with no tensor the integer itself."""

    tensor: Slot
    integer: Slot


class Loop(NamedTuple):
    """One of Inductor's C++ kernels."""

    function: int
    arguments: Sequence[Word]
    is_parallel: bool
    """Whether it starts threads, which it cannot within the plan's parallel region."""


class Passing(enum.IntEnum):
    DEFAULT = 0
    CONSTANT = enum.auto()
    DTYPE = enum.auto()
    CPU = enum.auto()
    INTEGER = enum.auto()
    INTEGERS = enum.auto()
    TENSOR = enum.auto()
    TENSORS = enum.auto()
    OPTIONAL_TENSORS = enum.auto()


class Argument(NamedTuple):
    passing: Passing
    slots: Sequence[Slot] = ()
    constant: Any = None


class Result(NamedTuple):
    tensor: Slot
    position: int
    """Among the op's results."""
    member: int
    """Of a list of tensors, or -1."""


class Call(NamedTuple):
    """An op, through the dispatcher."""

    name: str
    overload: str
    arguments: Sequence[Argument]
    results: list[Result]
    resources: int
    """The address of its kernel's `mylib_resources`, or 0. See resources.h."""


class Mark(NamedTuple):
    """Begins a range in the profiler, or with no name ends it."""

    name: str


class CountWrite(NamedTuple):
    """Raises a tensor's version, by which autograd knows that it was written."""

    tensor: Slot


class Invoke(NamedTuple):
    """Another plan, with a slot for each of its inputs and outputs."""

    plan: Any
    inputs: Sequence[Slot]
    outputs: Sequence[Slot]


Instruction: TypeAlias = (
    Compute
    | Measure
    | Allocate
    | Reinterpret
    | Load
    | Check
    | CheckAlignment
    | Loop
    | Call
    | Mark
    | CountWrite
    | Invoke
)


class Step(NamedTuple):
    instruction: Instruction
    freed: Sequence[Slot]
    """The tensors that nothing reads afterwards."""


class Input(NamedTuple):
    position: int
    attributes: Sequence[str]
    """Those that lead from a tensor subclass to a plain tensor."""
    value: Value


class Program(NamedTuple):
    arity: int
    inputs: Sequence[Input]
    outputs: Sequence[Value]
    steps: Sequence[Step]
    integers: Sequence[int]
    """What their slots hold at the start."""
    tensors: int
