"""What an eager run needs in order to be the standard for a compiled one."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from mylib.numerics.float64 import NARROW
from mylib.registry.declare import catalog
from mylib.registry.declare.op import FusedOp
from mylib.registry.schema.signature import as_tuple, bind, invoke
from mylib.registry.torch_private import overload_for
from mylib.tools import torch_private


class References(TorchFunctionMode):
    """A direct call takes the op's reference, or a wrong kernel would set the standard.

    It keeps its kernel where `keeps_kernel(op)` holds.
    """

    def __init__(self, keeps_kernel: Callable[[FusedOp], bool] = lambda op: False) -> None:
        super().__init__()
        self._keeps_kernel = keeps_kernel
        members = (member for declared in catalog.ops() for member in declared.family())
        self._ops = {op.registration.overload: op for op in members}
        self._packets = {overload.overloadpacket for overload in self._ops}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        op = self._ops.get(
            overload_for(func, args, kwargs or {}) if func in self._packets else func
        )
        if op is None or self._keeps_kernel(op):
            return func(*args, **(kwargs or {}))
        with self:  # for the ops that the reference calls
            outputs = as_tuple(invoke(op.reference, op.spec, bind(op.spec, args, kwargs or {})))
        if op.fake_function is None:  # the model may count on the layout that the op promises
            outputs = tuple(y.contiguous() for y in outputs)
        return outputs if op.spec.outputs > 1 else outputs[0]


class _WidenedOnDemand(TorchFunctionMode):
    """For a narrow tensor that arrives from elsewhere, such as from NumPy or a library's cache."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def widen(x: Any) -> Any:
            return x.double() if isinstance(x, Tensor) and x.dtype in NARROW else x

        try:
            return func(*args, **(kwargs or {}))
        except RuntimeError:
            if getattr(func, "__name__", "").endswith("_"):  # a copy would get the write
                raise
        return func(*map(widen, args), **{name: widen(x) for name, x in (kwargs or {}).items()})


@contextlib.contextmanager
def new_tensors_in_float64() -> Iterator[None]:
    default = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        with _WidenedOnDemand(), torch_private.without_autocast():
            yield
    finally:
        torch.set_default_dtype(default)


@contextlib.contextmanager
def eagerly(model: Callable[..., Any], *modes: Any) -> Iterator[Callable[..., Any]]:
    with contextlib.ExitStack() as stack:
        for mode in modes:
            stack.enter_context(mode)
        yield model
