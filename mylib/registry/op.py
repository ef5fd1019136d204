"""Declaring an op: `fused_op`, and the decorators of the object that it returns."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from pydantic import ValidationError

from mylib.registry import catalog, examples
from mylib.registry.cpp.library import CppFunction
from mylib.registry.dispatch import Registration, needs_reference
from mylib.registry.errors import DeclarationError
from mylib.registry.examples import Examples
from mylib.registry.fingerprint import fingerprint
from mylib.registry.kernel import Kernel, KernelOptions, dtype_name
from mylib.registry.matcher import Matcher
from mylib.registry.signature import Arguments, bind, invoke, read_signature, require_same_signature
from mylib.registry.specs import KernelSpec

if TYPE_CHECKING:
    from typing_extensions import Unpack

Function = TypeVar("Function", bound=Callable[..., Any])

_NAMING = "A name has letters, digits and single underscores"


def fused_op(
    name: str, *, examples: Examples | None = None, match: bool = True
) -> Callable[[Callable[..., Any]], FusedOp]:
    """Declares the op `name` ("namespace::op") by its reference, a plain PyTorch function.

    `examples` returns a list of argument tuples or dicts; they fix no shape. With `match=False`
    the op is for direct calls only. Declaring a name again replaces the op.
    """
    if not isinstance(name, str):
        raise DeclarationError('fused_op needs a name. Write `@mylib.fused_op("namespace::op")`.')
    return lambda reference: FusedOp(name, reference, examples, match)


class FusedOp:
    """A declared op. Call it like its reference."""

    def __init__(
        self, name: str, reference: Callable[..., Any], make_examples: Examples | None, match: bool
    ) -> None:
        try:
            self.spec = read_signature(name, reference, match)
        except ValidationError as problem:
            raise _invalid(name, problem, f'{_NAMING}, as in "demo::bias_gelu".') from None
        examples.prove(self.spec, reference, make_examples)
        functools.update_wrapper(self, reference, updated=())
        self.name = name
        self.reference = reference
        self.kernels: list[Kernel] = []
        self.spellings: list[Callable[..., Any]] = [reference]
        self.matchers: list[tuple[str, Matcher]] = []
        self.fake_function: Callable[..., Any] | None = None
        self.backward_function: Callable[..., Any] | None = None
        self._make_examples = make_examples
        catalog.remove(name)
        self.registration = Registration(self)
        catalog.add(self)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        arguments = bind(self.spec, args, kwargs)
        overload = self.registration.overload
        if overload is None or needs_reference(arguments):
            return invoke(self.reference, self.spec, arguments)
        result = overload(*arguments.values())
        return (result,) if self.spec.returns_tuple and self.spec.outputs == 1 else result

    def __repr__(self) -> str:
        return f"<fused op {self.name}>"

    def kernel(
        self, device: str, **options: Unpack[KernelOptions]
    ) -> Callable[[Function], Function]:
        """Adds any Python callable as a kernel. A name that is already taken is replaced."""

        def add(function: Function) -> Function:
            require_same_signature(function, self.reference, f"{self.name}: the {device} kernel")
            self._add_kernel(function, fingerprint(function), device, "python", options)
            return function

        return add

    def cpp_kernel(self, path: str | PathLike[str], **options: Unpack[KernelOptions]) -> None:
        """Adds a CPU kernel from a C++ file that defines a function with the op's name.

        A relative path starts at the declaring module. The file is built on first use.
        """
        caller = inspect.stack(0)[1].frame.f_globals.get("__file__")
        function = CppFunction(self.spec, (Path(caller).parent if caller else Path.cwd()) / path)
        self._add_kernel(function, function.source, "cpu", "cpp", options)

    def fake(self, function: Function) -> Function:
        """Says what the outputs' shapes, dtypes and strides are, in place of "contiguous"."""
        require_same_signature(function, self.reference, f"{self.name}: the fake kernel")
        self.fake_function = function
        self._changed()
        return function

    def pattern(self, function: Function) -> Function:
        """Adds another spelling of the reference, for one that the normal form does not reach."""
        require_same_signature(function, self.reference, f"{self.name}: the pattern")
        examples.prove(self.spec, function, self._make_examples)
        self.spellings.append(function)
        self._changed()
        return function

    def matcher(self, *, anchor: str) -> Callable[[Function], Function]:
        """Finds the op by walking from each term whose `op` is `anchor`, not by its reference."""

        def add(function: Function) -> Function:
            self.matchers.append((anchor, function))
            self._changed()
            return function

        return add

    def backward(self, function: Function) -> Function:
        """Gives direct calls a gradient formula, in place of differentiating the reference.

        `function(grads, inputs, outputs, saved, needs_grad)` returns one entry for each input.
        """
        if len(inspect.signature(function).parameters) != 5:
            raise DeclarationError(
                f"{self.name}: the backward has the signature {inspect.signature(function)}. "
                "Give it the parameters (grads, inputs, outputs, saved, needs_grad)."
            )
        self.backward_function = function
        self._changed()
        return function

    def examples(self) -> list[Arguments]:
        return examples.draw(self.spec, self._make_examples)

    def fingerprint(self) -> str:
        """Changes with anything that decides where the op is used and what it compiles to."""
        kernels = [(k.spec.model_dump(), k.source, k.supports, k.profitable) for k in self.kernels]
        return fingerprint(
            self.spec.model_dump_json(),
            *self.spellings,
            *self.matchers,
            *kernels,
            self.fake_function,
            self.backward_function,
            self._make_examples,
        )

    def _add_kernel(
        self, body: Any, source: str, device: Any, language: Any, options: KernelOptions
    ) -> None:
        if self.registration.overload is None:
            raise DeclarationError(f"{self.name} was declared again. Add kernels to the new op.")
        for key in options.keys() - KernelOptions.__annotations__.keys():
            raise DeclarationError(catalog.unknown("keyword", key, KernelOptions.__annotations__))
        supports, profitable = options.get("supports"), options.get("profitable")
        for keyword, rule in (("supports", supports), ("profitable", profitable)):
            if rule is not None:
                require_same_signature(rule, self.reference, f"{self.name}: `{keyword}`")
        dtypes = options.get("dtypes")
        try:
            spec = KernelSpec(
                name=options.get("name") or ("cpp" if language == "cpp" else device),
                device=device,
                language=language,
                dtypes=None if dtypes is None else tuple(map(dtype_name, dtypes)),
                cudagraph_safe=options.get("cudagraph_safe", True),
            )
        except ValidationError as problem:
            raise _invalid(self.name, problem, f"{_NAMING}.") from None
        kernel = Kernel(self.spec, spec, body, supports, profitable, source)
        self.registration.define(kernel)
        self.kernels = [k for k in self.kernels if k.spec.name != spec.name] + [kernel]
        self._changed()

    def _changed(self) -> None:
        self.registration.forget_choices()
        catalog.changed()


def _invalid(op: str, problem: ValidationError, naming: str) -> DeclarationError:
    error = problem.errors()[0]
    field = error["loc"][0]
    remedy = naming if field == "name" else f"{error['msg']}."
    return DeclarationError(f"{op}: {error['input']!r} is not a valid {field}. {remedy}")
