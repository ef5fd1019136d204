"""How the functions of `@op.saves` and `@op.backward` fit the flat schemas of the dispatcher.

A schema has no tuples and no missing outputs. So groups are spread out, `needs_grad` travels as
the bits of an integer, and a tensor that is None travels as an empty placeholder. The gradients of
a list travel as one vector: those of its float members, end to end, in their common dtype.
"""

from __future__ import annotations

import collections
import functools
import inspect
import typing
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from mylib.registry import torch_private
from mylib.registry.definition.examples import on_one_thread
from mylib.registry.errors import DeclarationError
from mylib.registry.fingerprint import is_own
from mylib.registry.schema.signature import (
    Arguments,
    as_declared,
    as_tuple,
    bind,
    invoke,
    map_tensors,
    require_same_signature,
    tensors_in,
)
from mylib.registry.schema.specs import OpSpec, ParameterSpec

NEEDS_GRAD = "needs_grad"
GROUPS: tuple[str, ...] = ("grads", "inputs", "outputs", "saved", NEEDS_GRAD)
REMEMBERED_CALLS = 1024


class Saving:
    """The op's own parameters, perhaps `needs_grad`, and its outputs followed by the saved ones."""

    def __init__(
        self, op: OpSpec, function: Callable[..., Any], examples: Callable[[], list[Arguments]]
    ) -> None:
        self._op = op
        self.function = function
        self._answers: dict[Hashable, list[bool]] = {}
        flags = inspect.signature(function).parameters.get(NEEDS_GRAD)
        keyword_only = flags is not None and flags.kind is flags.KEYWORD_ONLY
        extra = [ParameterSpec(name=NEEDS_GRAD, kind="int", keyword_only=keyword_only)]
        parameters = (*op.parameters, *(extra if flags else ()))
        self.spec = _derived(op, "__saving", parameters, op.outputs)
        own = inspect.signature(function).parameters.values()
        takes_any = any(p.kind is p.VAR_POSITIONAL for p in own)
        if not takes_any and [p.name for p in own] != [p.name for p in parameters]:
            raise DeclarationError(
                f"{op.name}: `saves` has the signature {inspect.signature(function)}. "
                f"Give it the reference's parameters, and `{NEEDS_GRAD}` last if it wants that."
            )
        if is_own(function):  # its annotation tells, so that importing does not run it
            result = typing.get_type_hints(function)["return"]
            self.count = len(typing.get_args(result)) if typing.get_origin(result) is tuple else 1
        else:
            with on_one_thread():
                self.count = len(self.saved(self.arguments(examples()[0], [])))
        self.spec = _derived(op, "__saving", parameters, op.outputs + self.count)

    def arguments(self, inputs: Arguments, needs_grad: Sequence[bool]) -> Arguments:
        takes_flags = len(self.spec.parameters) > len(inputs)
        return inputs | {NEEDS_GRAD: _bits(needs_grad)} if takes_flags else inputs

    def saved(self, arguments: Arguments) -> tuple[Tensor | None, ...]:
        return as_tuple(self.call(self.function, arguments))

    def restored(self, saved: Sequence[Tensor], arguments: Arguments) -> tuple[Tensor | None, ...]:
        """A kernel's saved tensors, with None for each placeholder."""
        if not any(map(_is_placeholder, saved)):
            return tuple(saved)
        pairs = zip(saved, self._lookalikes(arguments), strict=True)
        return tuple(x if is_real else unless_absent(x) for x, is_real in pairs)

    def _lookalikes(self, arguments: Arguments) -> list[bool]:
        """Where the function itself gives a tensor that looks like a placeholder."""

        def ask(given: Arguments) -> list[bool]:
            return [x is not None and _is_placeholder(x) for x in self.saved(given)]

        if any(type(x) not in (Tensor, torch.nn.Parameter) for x in tensors_in(arguments)):
            return ask(arguments)  # a tracer's stand-ins, whose sizes may be symbols
        key = tuple(map_tensors(lambda x: (x.shape, x.dtype, x.device), arguments).values())
        if (answer := self._answers.get(key)) is None:
            try:
                with torch_private.faked(arguments) as fakes:
                    answer = ask(fakes)
            except Exception:
                return ask(arguments)  # it reads values
            if len(self._answers) >= REMEMBERED_CALLS:
                self._answers.clear()
            self._answers[key] = answer
        return answer

    def call(self, function: Callable[..., Any], arguments: Arguments) -> Any:
        if NEEDS_GRAD in arguments:
            flags = _flags(self._op, arguments[NEEDS_GRAD])
            arguments = arguments | {NEEDS_GRAD: flags}
        return invoke(function, self.spec, arguments)

    def outputs(self, result: Any, arguments: Arguments) -> tuple[Tensor, ...]:
        return _present(as_tuple(result), arguments)

    def require_fit(self, function: Any, what: str) -> None:
        require_same_signature(function, self.function, what)


class Backward:
    """Gradients, inputs, outputs, saved tensors and `needs_grad`, less what the backward ignores.

    It has one output for each parameter of the op that is a tensor or a list of them.
    """

    def __init__(
        self,
        op: OpSpec,
        saved: int,
        ignores: Collection[str | int],
        inline: Callable[[Any], bool] | None,
    ) -> None:
        if inline is not None and not callable(inline):
            raise DeclarationError(f"{op.name}: `inline` must be a function of the inputs.")
        self.inline = inline
        self._op = op
        self._tensors = [i for i, p in enumerate(op.parameters) if p.holds_tensors]
        valid = [*(p.name for p in op.parameters if p.kind == "tensor"), *range(op.outputs)]
        for item in set(ignores).difference(valid):
            raise DeclarationError(
                f"{op.name}: the backward ignores {item!r}. "
                f"Name single tensors, or outputs by their position: {valid}."
            )
        lists = [p.name for p in op.parameters if p.is_tensor_list]
        self.keeps = frozenset([*valid, *lists]).difference(ignores)
        """The tensor parameters and the output positions that are kept for the backward."""
        self._grads = [f"grad_of_output_{index}" for index in range(op.outputs)]
        self._outputs = [f"output_{index}" for index in range(op.outputs)]
        self._saved = [f"saved_{index}" for index in range(saved)]
        plain = {"keyword_only": False, "required": True, "default": None}
        parameters = [
            *(ParameterSpec(name=name, kind="tensor") for name in self._grads),
            *(p.model_copy(update=plain) for p in op.parameters),
            *(ParameterSpec(name=name, kind="tensor") for name in self._outputs),
            *(ParameterSpec(name=name, kind="tensor", optional=True) for name in self._saved),
            ParameterSpec(name=NEEDS_GRAD, kind="int"),
        ]
        ignored = {self._outputs[item] if isinstance(item, int) else item for item in ignores}
        kept = [p for p in parameters if p.name not in ignored]
        self.spec = _derived(op, "_backward", kept, len(self._tensors))

    def arguments(
        self,
        grads: Sequence[Any],
        inputs: Sequence[Any],
        outputs: Sequence[Any],
        saved: Sequence[Any],
        needs_grad: Sequence[bool],
    ) -> Arguments:
        names = [*self._grads, *(p.name for p in self._op.parameters), *self._outputs, *self._saved]
        given = dict(zip(names, [*grads, *inputs, *outputs, *saved], strict=True))
        given[NEEDS_GRAD] = _bits(needs_grad)
        return {p.name: given[p.name] for p in self.spec.parameters}

    def call(self, function: Callable[..., Any], arguments: Arguments) -> Any:
        def group(names: list[str]) -> tuple[Any, ...]:
            return tuple(map(arguments.get, names))

        inputs, flags = self._inputs(arguments), _flags(self._op, arguments[NEEDS_GRAD])
        return function(group(self._grads), inputs, group(self._outputs), group(self._saved), flags)

    def by_name(self, *groups: Any) -> Arguments:
        """What a rule may name: the op's own parameters, and the five groups."""
        names = (p.name for p in self._op.parameters)
        return dict(zip(names, groups[1], strict=True)) | dict(zip(GROUPS, groups, strict=True))

    def is_inlined(self, arguments: Arguments) -> bool:
        return self.inline is not None and self.inline(self._inputs(arguments))

    def _inputs(self, arguments: Arguments) -> Any:
        return _named(
            self._op, (as_declared(p, arguments.get(p.name)) for p in self._op.parameters)
        )

    def outputs(self, result: Any, arguments: Arguments) -> tuple[Tensor, ...]:
        """`result` has an entry for each parameter. Those of trailing numbers may be left out."""
        found = as_tuple(result)
        needed = _flags(self._op, arguments[NEEDS_GRAD])
        if len(found) > len(needed) or any(needed[len(found) :]):
            raise RuntimeError(
                f"{self.spec.name} gave {len(found)} gradient(s) for {len(needed)} parameters. "
                "Return one entry for each parameter, with None where there is no gradient."
            )
        inputs = self._inputs(arguments)
        fitted = [
            self._packed(i, found[i], inputs[i]) if needed[i] else None for i in self._tensors
        ]
        return _present(fitted, arguments)

    def _packed(self, index: int, gradient: Any, x: Any) -> Tensor | None:
        parameter = self._op.parameters[index]
        if not parameter.is_tensor_list:
            return _fitted(gradient, x)
        gradients = [None] * len(x) if gradient is None else gradient
        if isinstance(gradients, Tensor) or len(gradients) != len(x):
            raise RuntimeError(
                f"{self.spec.name} must give `{parameter.name}` a list of {len(x)} gradient(s)."
            )
        parts: Any = [
            _fitted(*pair) for pair in zip(gradients, x, strict=True) if _has_gradient(pair[1])
        ]
        return torch.cat([part.reshape(-1) for part in parts]) if parts else None

    def gradients(self, outputs: Sequence[Tensor], arguments: Arguments) -> tuple[Any, ...]:
        """For each parameter a tensor, a list or None, from the outputs of a call."""
        found: dict[int, Any] = dict(zip(self._tensors, map(unless_absent, outputs), strict=True))
        for index, p in enumerate(self._op.parameters):
            if p.is_tensor_list and found[index] is not None:
                found[index] = _unpacked(found[index], arguments[p.name])
        return tuple(map(found.get, range(len(self._op.parameters))))

    def require_fit(self, function: Any, what: str) -> None:
        try:
            inspect.signature(function).bind(*[None] * 5)
        except TypeError:
            raise DeclarationError(
                f"{what} must be a function of (grads, inputs, outputs, saved, needs_grad)."
            ) from None


def flattened(
    convention: Saving | Backward, function: Callable[..., Any], gives_outputs: bool
) -> Callable[..., Any]:
    """`function`, with the signature of the schema."""

    def flat(*args: Any, **kwargs: Any) -> Any:
        arguments = bind(convention.spec, args, kwargs)
        result = convention.call(function, arguments)
        return convention.outputs(result, arguments) if gives_outputs else result

    return flat


def unless_absent(tensor: Tensor) -> Tensor | None:
    return None if _is_placeholder(tensor) else tensor


def _is_placeholder(tensor: Tensor) -> bool:
    return tensor.dtype == torch.int8 and tensor.shape == (0,)


def _fitted(gradient: Tensor | None, x: Tensor | None) -> Tensor | None:
    """As autograd would make it, so that a reference and its kernels agree in shape and dtype."""
    if x is None:
        return gradient
    if gradient is None:
        return x.new_zeros(x.shape)
    gradient = gradient if gradient.shape == x.shape else gradient.sum_to_size(x.shape)
    return gradient if gradient.dtype == x.dtype else gradient.to(x.dtype)


def _has_gradient(x: Tensor) -> bool:
    return x.is_floating_point() or x.is_complex()


def _unpacked(vector: Tensor, members: Sequence[Tensor]) -> list[Tensor | None]:
    parts = iter(vector.split_with_sizes([x.numel() for x in members if _has_gradient(x)]))
    return [next(parts).view(x.shape).to(x.dtype) if _has_gradient(x) else None for x in members]


def _present(results: Sequence[Tensor | None], arguments: Arguments) -> tuple[Tensor, ...]:
    """With placeholders for None, and copies of what would be an alias."""
    seen = tensors_in(arguments)
    for result in results:
        if result is None:
            result = seen[0].new_empty(0, dtype=torch.int8)
        seen.append(result.clone() if any(result is other for other in seen) else result)
    return tuple(seen[-len(results) :])


def _derived(op: OpSpec, suffix: str, parameters: Sequence[ParameterSpec], outputs: int) -> OpSpec:
    changes = {"parameters": tuple(parameters), "outputs": outputs, "returns_tuple": True}
    return op.with_suffix(suffix).model_copy(update=changes | {"match": False, "doc": ""})


def _bits(flags: Sequence[bool]) -> int:
    return sum(flag << index for index, flag in enumerate(flags))


def _flags(op: OpSpec, bits: int) -> Any:
    return _named(op, (bool(bits >> index & 1) for index in range(len(op.parameters))))


def _named(op: OpSpec, values: Iterable[Any]) -> Any:
    return _tuple_type(tuple(p.name for p in op.parameters))._make(values)


@functools.cache
def _tuple_type(names: tuple[str, ...]) -> Any:
    return collections.namedtuple("ByParameter", names, rename=True)
