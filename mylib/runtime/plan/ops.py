"""A Python call of an op as a call through the dispatcher."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from mylib.registry.cpp.library import CppFunction
from mylib.registry.definition import live
from mylib.registry.errors import BuildError
from mylib.runtime import torch_private
from mylib.runtime.plan.builder import Builder
from mylib.runtime.plan.instructions import (
    NO_SLOT,
    Argument,
    Call,
    Inexpressible,
    Kind,
    Passing,
    Result,
)
from mylib.runtime.plan.values import Buffer, Given, Integer, Slots, View

_ENUMS = {
    torch.strided: 0,
    torch.contiguous_format: 0,
    torch.preserve_format: 1,
    torch.channels_last: 2,
    torch.channels_last_3d: 3,
}
_TENSORS = (Buffer, View, Given, Tensor)
_INTEGERS = (int, Integer, Given)
_NUMBERS = {"int": (int,), "float": (int, float), "bool": (bool,), "str": (str,)}
_CONVERTERS = {"int": int, "float": float, "bool": bool, "str": str}
_ABSENT = object()


@dataclass(frozen=True)
class Results:
    """A tuple or a list that an op returned. A tensor in it gets a slot when it is picked."""

    builder: Builder
    call: Call
    types: Sequence[str]
    position: int | None = None
    """Set for a list."""

    def __getitem__(self, index: int) -> Any:
        if self.position is not None:
            return self._picked(self.position, index)
        if self.types[index] == "List[Tensor]":
            return Results(self.builder, self.call, self.types, index)
        if self.types[index] != "Tensor":
            raise Inexpressible(f"{self.call.name} returns a {self.types[index]}")
        return self._picked(index, -1)

    def _picked(self, position: int, member: int) -> Buffer:
        self.call.results.append(Result(self.builder.new(Kind.TENSOR), position, member))
        return Buffer(self.call.results[-1].tensor)


def call(
    builder: Builder, slots: Slots, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    """`function` is an op, with or without its overload."""
    overloads = torch_private.overloads(function)
    fitting = [(op, values) for op in overloads if (values := _bound(op, args, kwargs)) is not None]
    if len(fitting) != 1:
        raise Inexpressible(f"the arguments of {function} fit {len(fitting)} of its overloads")
    [(op, values)] = fitting
    if op.is_beyond_tensors:
        raise Inexpressible(f"{op.name} does more than read and write tensors")
    pairs = zip(op.parameters, values, strict=True)
    arguments = [_argument(slots, parameter, value) for parameter, value in pairs]
    tensors = (x.slots for x in arguments if x.passing >= Passing.TENSOR)
    instruction = Call(op.name, op.overload, arguments, [], _resources_of(op))
    builder.add(instruction, [slot for own in tensors for slot in own if slot != NO_SLOT])
    results = Results(builder, instruction, op.results)
    return results[0] if len(op.results) == 1 else results


def _resources_of(op: torch_private.Schema) -> int:
    name = f"{op.name}.{op.overload}".removesuffix(".")
    for kernel in (kernel for declared in live.ops.values() for kernel in declared.kernels):
        if kernel.entry.name == name and isinstance(kernel.body, CppFunction):
            with contextlib.suppress(BuildError):  # the call warns, and runs the reference
                kernel.prepare()
            return kernel.body.address("mylib_resources")
    return 0


def _bound(
    op: torch_private.Schema, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> list[Any] | None:
    """A value for each parameter, if the call fits."""
    positional = [x.name for x in op.parameters if not x.is_keyword_only]
    given = dict(zip(positional, args, strict=False)) | dict(kwargs)
    if len(given) != len(args) + len(kwargs) or given.keys() - {x.name for x in op.parameters}:
        return None
    values = [given.get(x.name, _ABSENT) for x in op.parameters]
    return values if all(map(_fits, op.parameters, values)) else None


def _fits(parameter: torch_private.Parameter, value: Any) -> bool:
    if value is _ABSENT:
        return parameter.has_default
    if value is None:
        return parameter.is_optional
    if parameter.is_list and isinstance(value, list | tuple):
        return all(_is_a(parameter.type, member) for member in value)
    return (not parameter.is_list or bool(parameter.length)) and _is_a(parameter.type, value)


def _is_a(name: str, value: Any) -> bool:
    match name:
        case "Tensor":
            return isinstance(value, _TENSORS)
        case "Optional[Tensor]":
            return value is None or isinstance(value, _TENSORS)
        case "int":
            return isinstance(value, (*_INTEGERS, torch.dtype, torch.layout, torch.memory_format))
        case "number":
            return isinstance(value, (*_INTEGERS, float))
        case "Device":
            return isinstance(value, str | torch.device) and torch.device(value).type == "cpu"
    return isinstance(value, _NUMBERS.get(name, ()))


def _argument(slots: Slots, parameter: torch_private.Parameter, value: Any) -> Argument:
    if value is _ABSENT:
        return Argument(Passing.DEFAULT)
    if value is None:
        return Argument(Passing.CONSTANT)
    if not parameter.is_list:
        return _single(slots, parameter.type, value)
    members = value if isinstance(value, list | tuple) else [value] * parameter.length
    match parameter.type:
        case "Tensor":
            return Argument(Passing.TENSORS, [*map(slots.tensor, members)])
        case "Optional[Tensor]":
            optional = [NO_SLOT if x is None else slots.tensor(x) for x in members]
            return Argument(Passing.OPTIONAL_TENSORS, optional)
        case "int":
            return Argument(Passing.INTEGERS, [*map(slots.integer, members)])
        case "float" | "bool" if members:
            return Argument(Passing.CONSTANT, (), [*map(_CONVERTERS[parameter.type], members)])
    raise Inexpressible(f"an op takes a list of {parameter.type}")


def _single(slots: Slots, name: str, value: Any) -> Argument:
    if name == "Tensor":
        return Argument(Passing.TENSOR, [slots.tensor(value)])
    if name == "Device":
        return Argument(Passing.CPU)
    match value:
        case Integer() | Given():
            return Argument(Passing.INTEGER, [slots.integer(value)])
        case torch.dtype():
            return Argument(Passing.DTYPE, (), with_dtype(value))
        case torch.layout() | torch.memory_format():
            if value not in _ENUMS:
                raise Inexpressible(f"an op makes a tensor in {value}")
            return Argument(Passing.CONSTANT, (), _ENUMS[value])
        case int() if abs(value) >= 1 << 63:
            raise Inexpressible(f"{value} needs more than 64 bits")
    return Argument(Passing.CONSTANT, (), _CONVERTERS.get(name, type(value))(value))


def with_dtype(dtype: torch.dtype) -> Tensor:
    return torch_private.empty_on_cpu((0,), (1,), dtype)
