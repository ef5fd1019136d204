"""An op's entries in PyTorch's dispatcher.

`ns::op` is the op that users call: it has autograd, vmap and autocast rules, and picks a
kernel in Python. `ns::op__<kernel>` is one kernel with nothing in front of it, for compiled graphs.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from mylib.registry import torch_private
from mylib.registry.cpp.library import CppFunction
from mylib.registry.definition import live, nested
from mylib.registry.definition.conventions import REMEMBERED_CALLS
from mylib.registry.definition.kernel import Kernel
from mylib.registry.definition.op import Call, Definition
from mylib.registry.dispatch import arrays, gradients
from mylib.registry.errors import BuildError, CompilerKilled, warn_once
from mylib.registry.host import machine
from mylib.registry.schema.entries import Entry
from mylib.registry.schema.signature import (
    Arguments,
    as_tuple,
    bind,
    invoke,
    map_tensors,
    tensors_in,
)

_ANY_DEVICE = "CompositeExplicitAutograd"


def needs_reference(op: str, arguments: Arguments) -> bool:
    """Subclasses, `torch.func` and the FLOP counter know the ops in the reference, but not ours."""
    if torch_private.inside_transform() or torch_private.counts_flops():
        return True
    tensors = tensors_in(arguments)
    for tensor in tensors:
        if not torch_private.is_plain(tensor) and not torch_private.has_own_version(
            type(tensor), op
        ):
            return True
    return not tensors  # an empty list names no device


class Registration:
    def __init__(self, op: Definition) -> None:
        self._op = op
        self._kernels: dict[str, tuple[Entry, Kernel]] = {}
        self._choices: dict[Hashable, Kernel | None] = {}
        # An op may wrap this, to convert its arguments where a gradient is needed.
        self.differentiable_call: Callable[[Arguments], tuple[Tensor, ...]] = functools.partial(
            gradients.differentiable_call, op
        )
        self._entry = entry = Entry(op.spec, self._by_name(self.fake))
        self.overload: Any = entry.overload
        entry.implement(_ANY_DEVICE, self._by_name(self._run))
        # Only the reference knows which axes mean what.
        entry.implement("FuncTorchBatched", self._by_name(self._decompose))
        for key in ("AutocastCPU", "AutocastCUDA"):
            entry.implement(key, self._by_name(self._autocast))
        entry.implement("Autograd", self._by_name(self._autograd))
        live.ops[op.name] = op

    def define(self, kernel: Kernel) -> None:
        """Defines a kernel's overload now: a cached graph calls it with no pass having run."""
        self._withdraw_kernel(kernel.spec.name)
        entry = Entry(kernel.entry, self._by_name(self.fake), kernel.spec.cudagraph_safe)
        run = self._load_and_run if isinstance(kernel.body, CppFunction) else self._run_python
        entry.implement(_ANY_DEVICE, self._by_name(functools.partial(run, kernel)))
        entry.implement("Autograd", torch.library.fallthrough_kernel)
        self._kernels[kernel.spec.name] = entry, kernel

    def withdraw(self) -> None:
        for name in list(self._kernels):
            self._withdraw_kernel(name)
        if self.overload is not None:
            self._entry.withdraw()
            del live.ops[self._op.name]
        self.overload = None

    def forget_choices(self) -> None:
        self._choices.clear()

    def fake(self, arguments: Arguments) -> Any:
        op = self._op
        if call := self._in_full_form(arguments):
            return call[0].registration.fake(call[1])
        if op.fake_function is not None:
            self._require_choices(arguments)  # a compiled graph calls the kernel with no check
            return self._packed(as_tuple(invoke(op.fake_function, op.spec, arguments)))
        return self._packed([y.new_empty(y.shape) for y in as_tuple(self._decompose(arguments))])

    def call_reference(self, arguments: Arguments) -> Any:
        """With the checks and the autocast rule that a kernel would have in front of it."""
        self._require_choices(arguments)
        converted = self._converted(arguments)
        if converted is None:
            return invoke(self._op.reference, self._op.spec, arguments)
        with torch.autocast(tensors_in(converted)[0].device.type, enabled=False):
            return invoke(self._op.reference, self._op.spec, converted)

    def _withdraw_kernel(self, name: str) -> None:
        if name in self._kernels:
            entry, kernel = self._kernels.pop(name)
            if isinstance(kernel.body, CppFunction):
                kernel.body.withdraw()
            entry.withdraw()

    def _by_name(self, function: Callable[[Arguments], Any]) -> Callable[..., Any]:
        return lambda *args, **kwargs: function(bind(self._op.spec, args, kwargs))

    def _packed(self, outputs: Any) -> Any:
        return tuple(outputs) if self._op.spec.outputs > 1 else outputs[0]

    def _require_choices(self, arguments: Arguments) -> None:
        for p in self._op.spec.parameters:
            if p.choices and arguments[p.name] not in (*p.choices, None):
                raise ValueError(
                    f"{self._op.name}: `{p.name}` must be one of {p.choices}, "
                    f"not {arguments[p.name]!r}"
                )
            if p.length and arguments[p.name] is not None and len(arguments[p.name]) != p.length:
                raise ValueError(
                    f"{self._op.name}: `{p.name}` must have {p.length} members, "
                    f"not {len(arguments[p.name])}"
                )

    def _decompose(self, arguments: Arguments) -> Any:
        return self._packed(as_tuple(self.call_reference(arguments)))

    def _converted(self, arguments: Arguments) -> Arguments | None:
        """By the op's autocast rule, if it has one and autocast is on for its device."""
        op, tensors = self._op, tensors_in(arguments)
        if op.autocast_function is None or not tensors:
            return None
        device = tensors[0].device.type
        if device not in ("cpu", "cuda") or not torch.is_autocast_enabled(device):
            return None
        return {**arguments, **invoke(op.autocast_function, op.spec, arguments)}

    def _autocast(self, arguments: Arguments) -> Any:
        converted = self._converted(arguments)
        if converted is None:
            return self._decompose(arguments)
        with torch.autocast(tensors_in(converted)[0].device.type, enabled=False):
            return self.overload(*converted.values())

    def _autograd(self, arguments: Arguments) -> Any:
        if spelling := nested.spelling_of(self._op):
            outputs = as_tuple(invoke(spelling, self._op.spec, arguments))
            # The caller may count on the layout that the op promises.
            return self._packed([y if self._op.fake_function else y.contiguous() for y in outputs])
        if needs_reference(self._op.name, arguments):
            return self._decompose(arguments)
        if self._needs_full_form(arguments) and (call := self._in_full_form(arguments)):
            return _called(call)
        return self._packed(self.differentiable_call(arguments))

    def _needs_full_form(self, arguments: Arguments) -> bool:
        """Whether autograd or a tracer must see the op that a short signature calls."""
        op, tensors = self._op, tensors_in(arguments)
        if op.implementation is op or not all(map(torch_private.is_plain, tensors)):
            return False
        if gradients.are_needed(arguments):
            return op.gradient is None
        return any(type(x) not in (Tensor, torch.nn.Parameter) for x in tensors)

    def _in_full_form(self, arguments: Arguments) -> Call | None:
        if self._op.full_form is not None:
            self._require_choices(arguments)
        return self._op.in_full_form(arguments)

    def _run(self, arguments: Arguments) -> Any:
        if self._op.kernels and (kernel := self._chosen(arguments)):
            return kernel.overload(*arguments.values())
        call = self._in_full_form(arguments)
        return _called(call) if call else self.run_reference(arguments)

    def _chosen(self, arguments: Arguments) -> Kernel | None:
        layouts = map_tensors(lambda t: (t.shape, t.stride(), t.dtype, t.device), arguments)
        key = (*layouts.values(), machine.interpreting())
        if key not in self._choices:
            if len(self._choices) >= REMEMBERED_CALLS:
                self._choices.clear()
            try:
                self._choices[key] = self._choose(arguments)
            except CompilerKilled as problem:  # the next call chooses again
                warn_once(str(problem))
        return self._choices.get(key)

    def _choose(self, arguments: Arguments) -> Kernel | None:
        self._require_choices(arguments)
        device = tensors_in(arguments)[0].device
        kernels = [kernel for kernel in self._op.kernels if kernel.serves(device)]
        if not kernels:
            return None
        with torch_private.faked(arguments) as fakes:
            try:
                self.fake(fakes)
            except Exception:
                return None  # the reference will raise what eager raises
            return next((k for k in kernels if k.why_unsupported(fakes) is None), None)

    def run_reference(self, arguments: Arguments) -> Any:
        """The reference's values, in the layout that the fake kernel promised."""
        outputs = as_tuple(self._decompose(arguments))
        if self._op.fake_function is None:
            return self._packed([y.clone(memory_format=torch.contiguous_format) for y in outputs])
        promised = as_tuple(self.fake(map_tensors(_meta_like, arguments)))
        return self._packed(
            [
                y.new_empty_strided(like.shape, like.stride()).copy_(y)
                for y, like in zip(outputs, promised, strict=True)
            ]
        )

    def _run_python(self, kernel: Kernel, arguments: Arguments) -> Any:
        assert callable(kernel.body)
        outputs = as_tuple(invoke(kernel.body, self._op.spec, arguments))
        outputs = tuple(y if type(y) is Tensor else arrays.as_tensor(y) for y in outputs)
        if self._op.saving is not None:  # one function may serve both ops
            outputs = outputs[: self._op.spec.outputs]
        if self._op.fake_function is None:
            outputs = tuple(output.contiguous() for output in outputs)
        return self._packed(outputs)

    def _load_and_run(self, kernel: Kernel, arguments: Arguments) -> Any:
        """Stands in for a C++ kernel until its first call. After that the CPU key goes first."""
        if any(tensor.device.type != "cpu" for tensor in tensors_in(arguments)):
            return self.run_reference(arguments)
        try:
            kernel.prepare()
        except BuildError as problem:
            warn_once(str(problem))
            return self.run_reference(arguments)
        with torch_private.no_python_dispatcher():  # whose cache would lead back here
            return kernel.overload(*arguments.values())


def _called(call: Call) -> Any:
    op, arguments = call
    return op.registration.overload(*arguments.values())


def _meta_like(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
