"""Every use of torch's private interfaces in this package, but for Dynamo's tree of guards."""

from __future__ import annotations

import ctypes
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload, OpOverloadPacket

ProfilerRange = torch._C._profiler._RecordFunctionFast
empty_on_cpu = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]

_DIVISION = re.compile(r"\b(floor_divide_integral|remainder_integral|mod)\(")
_THREADS = re.compile(r"omp parallel|parallel_for|cpublas")
_COMMUNICATION = ("c10d", "_c10d_functional", "symm_mem", "fsdp")


@dataclass(frozen=True)
class Wrapper:
    """The Python module that Inductor generates for a graph."""

    source: str
    scope: dict[str, Any]
    are_tensors: Sequence[bool]
    """For each result."""

    def can_divide_by_zero(self) -> bool:
        return "integer_div_error_flag" in self.source and bool(_DIVISION.search(self.source))


@dataclass(frozen=True)
class Parameter:
    name: str
    type: str
    """Of a list's members, or of the value where it is optional."""
    is_list: bool
    length: int
    """Of a list for which one value may stand, or 0."""
    is_optional: bool
    is_keyword_only: bool
    has_default: bool


@dataclass(frozen=True)
class Schema:
    name: str
    overload: str
    parameters: Sequence[Parameter]
    results: Sequence[str]
    is_beyond_tensors: bool


def op_behind(function: Any) -> Any:
    """Inductor calls matmuls and convolutions as `torch.mm` and the like."""
    if isinstance(function, OpOverload | OpOverloadPacket):
        return function
    name = getattr(function, "__name__", "")
    if name and getattr(torch._C._VariableFunctions, name, None) is function:
        return getattr(torch.ops.aten, name, None)
    return None


def overloads(op: Any) -> list[Schema]:
    """Those that the dispatcher knows."""
    listed = [op] if isinstance(op, OpOverload) else [getattr(op, x) for x in op.overloads()]
    return [_schema(x) for x in listed if torch._C._dispatch_has_kernel(x.name())]


def _schema(op: Any) -> Schema:
    schema = op._schema
    parameters, results = map(_parameter, schema.arguments), [str(x.type) for x in schema.returns]
    return Schema(schema.name, schema.overload_name, [*parameters], results, is_beyond_tensors(op))


def is_beyond_tensors(op: Any) -> bool:
    """Whether it is an op that communicates, or changes which memory a tensor has."""
    if not isinstance(op, OpOverload):
        return False
    moves_memory = torch.Tag.inplace_view in op.tags or "resize_" in op.name()
    return moves_memory or op.namespace in _COMMUNICATION


def _parameter(argument: Any) -> Parameter:
    is_optional = isinstance(argument.type, torch.OptionalType)
    kind = argument.type.getElementType() if is_optional else argument.type
    is_list = isinstance(kind, torch.ListType)
    return Parameter(
        name=argument.name,
        type=str(kind.getElementType() if is_list else kind),
        is_list=is_list,
        length=argument.N or 0,
        is_optional=is_optional,
        is_keyword_only=argument.kwarg_only,
        has_default=argument.has_default_value(),
    )


def starts_threads(code: str) -> bool:
    """Inductor's templates for matmuls and attention do so through ATen or a library."""
    return bool(_THREADS.search(code))


def address_of_loop(binding: Any) -> int | None:
    """Each loop is a Python module, which also exports the plain function."""
    file = getattr(getattr(binding, "__self__", None), "__file__", None)
    function = file and getattr(ctypes.CDLL(file), "kernel", None)
    return ctypes.cast(function, ctypes.c_void_p).value if function else None


def finds_impl(address_of_impl: Callable[[Tensor], int]) -> bool:
    sample = empty_on_cpu((0,), (1,), torch.float32)
    return bool(address_of_impl(sample) == sample._cdata)
