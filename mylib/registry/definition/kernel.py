"""One implementation of an op for one device."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeAlias, TypedDict

import torch

from mylib.registry.cpp.library import CppFunction
from mylib.registry.definition.advice import Advice, Measure, Skip, Take
from mylib.registry.definition.examples import Examples
from mylib.registry.host import machine
from mylib.registry.schema import entries
from mylib.registry.schema.signature import Arguments, invoke, tensors_in
from mylib.registry.schema.specs import KernelSpec, OpSpec

Rule: TypeAlias = Callable[..., bool | str | Measure]


class KernelOptions(TypedDict, total=False):
    name: str
    dtypes: Iterable[torch.dtype]
    supports: Rule
    profitable: Rule
    timed: bool
    cudagraph_safe: bool
    examples: Examples


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


@dataclass(frozen=True)
class Kernel:
    op: OpSpec
    spec: KernelSpec
    body: Callable[..., Any] | CppFunction
    supports: Rule | None
    profitable: Rule | None
    source: str
    """A digest of the body."""
    examples: Examples | None
    """Further arguments of the op, which reach the kernel's other configurations."""
    is_built_in: bool
    """A user may add a kernel to a built-in op, so the op's name does not tell."""
    is_timed: bool = True
    """If not, its rule decides even where there is a library's call to time it against."""

    @functools.cached_property
    def entry(self) -> OpSpec:
        """An op of its own: torch cannot withdraw overloads that share one signature."""
        return self.op.with_suffix(f"__{self.spec.name}")

    @property
    def overload(self) -> Any:
        """The dispatcher's entry for this kernel alone."""
        return entries.overload_of(self.entry)

    def prepare(self) -> None:
        """Builds and loads C++. Raises `BuildError`."""
        if isinstance(self.body, CppFunction):
            self.body.register(self.entry.short_name)

    def serves(self, device: torch.device) -> bool:
        interpreted = device.type == "cpu" and machine.interpreting()
        return self.spec.device == ("cuda" if interpreted else device.type)

    def why_unsupported(self, arguments: Arguments) -> str | None:
        tensors = tensors_in(arguments)
        if any(tensor.device != tensors[0].device for tensor in tensors):
            return "the operands are on different devices"
        dtype = dtype_name(tensors[0].dtype)
        if self.spec.dtypes is not None and dtype not in self.spec.dtypes:
            return f"kernel {self.spec.name} takes {', '.join(self.spec.dtypes)}, not {dtype}"
        answer = self._ask(self.supports, arguments, "does not support these arguments")
        return answer.reason if isinstance(answer, Skip) else None

    def advice(self, arguments: Arguments) -> Advice:
        """From `profitable`."""
        return self._ask(self.profitable, arguments, "is not expected to be faster here")

    def _ask(self, rule: Rule | None, arguments: Arguments, refusal: str) -> Advice:
        answer = True if rule is None else invoke(rule, self.op, arguments)
        if isinstance(answer, Measure):
            return answer
        if isinstance(answer, str):
            return Skip(answer)
        return Take() if answer else Skip(f"kernel {self.spec.name} {refusal}")
