"""Calling one kernel, and holding it to what every kernel promises besides its values."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mylib.registry import torch_private
from mylib.registry.declare.op import FusedOp
from mylib.registry.definition.kernel import Kernel, dtype_name
from mylib.registry.lists import spread
from mylib.registry.schema.signature import Arguments, as_tuple, invoke, map_tensors, tensors_in
from mylib.tools.check.results import Declined, Fault, summary


def call(op: FusedOp, kernel: Kernel, arguments: Arguments) -> tuple[Tensor, ...]:
    """Raises `Fault` or `Declined`."""
    with torch_private.faked(arguments) as fakes:
        if kernel.why_unsupported(fakes) is not None:
            raise Declined
        promised = as_tuple(op.registration.fake(fakes))
    before = spread(map_tensors(torch.clone, arguments))
    kernel.prepare()
    try:
        with torch.no_grad():
            outputs = as_tuple(kernel.overload(*arguments.values()))
    except Exception as problem:
        advice = "If it cannot take this input, say so with `supports` or `dtypes`"
        raise Fault("raises", f"{summary(problem)}. {advice}") from problem
    for name, x in spread(arguments).items():
        if isinstance(x, Tensor) and not torch.allclose(x, before[name], 0, 0, equal_nan=True):
            raise Fault("mutated input", f"it wrote to `{name}`. Write to a new tensor")
    _require_own_memory(outputs, arguments)
    require_types(outputs, promised, "the fake kernel")
    _require_layouts(outputs, promised, "Correct the kernel, or describe its output with @op.fake")
    if op.fake_function is None and callable(kernel.body):
        _require_no_needless_copy(op, kernel.body, arguments, promised)
    return outputs


def require_types(outputs: Sequence[Tensor], expected: Sequence[Tensor], source: str) -> None:
    for index, (got, want) in enumerate(zip(outputs, expected, strict=True)):
        if got.shape != want.shape:
            shapes = f"{list(got.shape)}, and {source} gives {list(want.shape)}"
            raise Fault("wrong shape", f"output {index} has the shape {shapes}")
        if got.dtype != want.dtype:
            dtypes = f"{dtype_name(got.dtype)}, and {source} gives {dtype_name(want.dtype)}"
            raise Fault("wrong dtype", f"output {index} is {dtypes}")


def _require_own_memory(outputs: Sequence[Tensor], arguments: Arguments) -> None:
    inputs = {f"`{name}`": x for name, x in spread(arguments).items() if isinstance(x, Tensor)}
    own = {f"output {index}": y for index, y in enumerate(outputs)}
    for (first, x), (second, y) in itertools.combinations((inputs | own).items(), 2):
        if second in own and _overlap(x, y):
            raise Fault("aliased output", f"{second} shares memory with {first}. Return a copy")


def _overlap(x: Tensor, y: Tensor) -> bool:
    """By address, since a tensor made from an array has a storage of its own."""
    first, second = sorted((x.untyped_storage(), y.untyped_storage()), key=lambda s: s.data_ptr())
    return x.numel() * y.numel() > 0 and second.data_ptr() < first.data_ptr() + first.nbytes()


def _require_layouts(outputs: Sequence[Tensor], promised: Sequence[Tensor], advice: str) -> None:
    for index, (got, want) in enumerate(zip(outputs, promised, strict=True)):
        if _layout(got) != _layout(want):
            both = [f"{y.stride()} at offset {y.storage_offset()}" for y in (got, want)]
            text = f"output {index} has the strides {both[0]}, and the fake kernel's are {both[1]}"
            raise Fault("wrong strides", f"{text}. {advice}")


def _require_no_needless_copy(
    op: FusedOp, body: Any, arguments: Arguments, promised: Sequence[Tensor]
) -> None:
    """mylib makes a Python kernel's outputs contiguous. Plain inputs should not need that."""
    if all(x.is_contiguous() for x in tensors_in(arguments)):
        with torch.no_grad():
            raw, eager = (as_tuple(invoke(f, op.spec, arguments)) for f in (body, op.reference))
        if all(isinstance(y, Tensor) for y in raw) and all(y.is_contiguous() for y in eager):
            advice = "So every call pays for a copy. Return it contiguous, or declare @op.fake"
            _require_layouts(raw[: len(promised)], promised, advice)


def _layout(x: Tensor) -> tuple[int, ...]:
    """Only what decides where an element lies."""
    strides = (stride for size, stride in zip(x.shape, x.stride(), strict=True) if size > 1)
    return (int(x.storage_offset()), *strides) if x.numel() else ()
