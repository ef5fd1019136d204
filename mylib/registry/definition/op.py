"""What has been declared of an op, for the modules that run it. `op.py` has the decorators."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, Protocol, TypeAlias, TypeVar

import torch

from mylib.registry.definition import examples
from mylib.registry.definition.conventions import Backward, Saving
from mylib.registry.definition.examples import Examples
from mylib.registry.definition.kernel import Kernel
from mylib.registry.definition.matcher import Walk
from mylib.registry.schema.signature import Arguments, bind
from mylib.registry.schema.specs import OpSpec

Convention = TypeVar("Convention", Saving, Backward)
Call: TypeAlias = tuple[Any, Arguments]
"""An op and its arguments."""


class FullForm(NamedTuple):
    """For a short signature: the op whose kernels serve it, and how its arguments become those."""

    op: Definition
    arguments: Callable[..., Sequence[Any] | None]
    """It gives None for a call that only the reference can serve."""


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
        self.approximations: dict[str, Callable[[Arguments, Arguments, bool], Call | None]] = {}
        """By what the user must allow: a faster call, from a site's arguments, their fakes, and
        whether it is a direct call."""
        self.has_basic_steps: Callable[[Arguments], bool] = lambda arguments: False
        """For a site whose matcher yields: whether it is so short that it need not give way."""
        self.extensions: Callable[[], Any] = tuple
        """What users have added that the op reads, such as weight formats, for cache keys."""
        self.when_frozen: dict[str, Definition] = {}
        """For a parameter, the op through which a weight passes that freezing makes a constant."""
        self.sets_layout = False
        """Whether its kernels take any strides, are fastest with channels last, and give those."""
        self.full_form: FullForm | None = None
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

    @property
    def implementation(self) -> Definition:
        """The op whose kernels run. A user may give a short signature kernels of its own."""
        return self.full_form.op if self.full_form and not self.kernels else self

    def in_full_form(self, arguments: Arguments) -> Call | None:
        if self.full_form is None:
            return None
        op, values = self.full_form.op, self.full_form.arguments(*arguments.values())
        return None if values is None else (op, bind(op.spec, values, {}))

    def has_kernel(self, device: torch.device) -> bool:
        return any(kernel.serves(device) for kernel in self.kernels)


class Derived(Definition, Generic[Convention]):
    """An op that `saves` or `backward` made."""

    owner: Definition
    convention: Convention
    declared: Callable[..., Any]
    """The function that was decorated."""
