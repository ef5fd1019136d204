"""What has been declared of an op, for the modules that run it. `op.py` has the decorators."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Generic, Protocol, TypeAlias, TypeVar

import torch

from mylib.registry.definition import examples
from mylib.registry.definition.conventions import Backward, Saving
from mylib.registry.definition.examples import Examples
from mylib.registry.definition.kernel import Kernel
from mylib.registry.definition.matcher import Walk
from mylib.registry.schema.signature import Arguments
from mylib.registry.schema.specs import OpSpec

Convention = TypeVar("Convention", Saving, Backward)
Call: TypeAlias = tuple[Any, Arguments]
"""An op and its arguments."""


class Registered(Protocol):
    """An op's side in the dispatcher."""

    overload: Any
    """None once the op is withdrawn."""

    def fake(self, arguments: Arguments) -> Any: ...

    def run_reference(self, arguments: Arguments) -> Any: ...


class Definition(ABC):
    registration: Registered

    def __init__(
        self, spec: OpSpec, reference: Callable[..., Any], make_examples: Examples | None
    ) -> None:
        self.spec = spec
        self.name = spec.name
        self.reference = reference
        self.kernels: list[Kernel] = []
        self.spellings: list[Callable[..., Any]] = [reference]
        self.matchers: list[Walk] = []
        self.fake_function: Callable[..., Any] | None = None
        self.autocast_function: Callable[..., Any] | None = None
        self.sample_function: Callable[..., Any] | None = None
        self.approximations: dict[str, Callable[[Arguments, Arguments], Call | None]] = {}
        """By what the user must allow: a faster call, from a site's arguments and their fakes."""
        self.extensions: Callable[[], Any] = tuple
        """What users have added that the op reads, such as weight formats, for cache keys."""
        self.sets_layout = False
        """Whether its kernels take any strides, are fastest with channels last, and give those."""
        self.saving: Derived[Saving] | None = None
        self.gradient: Derived[Backward] | None = None
        self._make_examples = make_examples

    @abstractmethod
    def dispatch(self, arguments: Arguments) -> Any:
        """A direct call."""

    def examples(self) -> list[Arguments]:
        return examples.draw(self.spec, self._make_examples)

    def with_own_samples(self, arguments: Arguments) -> Arguments:
        """Made-up arguments, with the tensors that `@op.samples` puts in the place of some."""
        return examples.with_own_samples(self.spec, self.sample_function, arguments)

    def has_kernel(self, device: torch.device) -> bool:
        return any(kernel.serves(device) for kernel in self.kernels)


class Derived(Definition, Generic[Convention]):
    """An op that `saves` or `backward` made."""

    owner: Definition
    convention: Convention
    declared: Callable[..., Any]
    """The function that was decorated."""
