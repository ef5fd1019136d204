"""Declaring an op: `fused_op`, and the decorators of the object that it returns."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from pydantic import ValidationError

from mylib.registry.cpp.library import CppFunction
from mylib.registry.cpp.source import beside_caller
from mylib.registry.declare import by_name, traces
from mylib.registry.declare.decorators import needs_arguments, takes_no_arguments
from mylib.registry.definition import conventions, examples, live
from mylib.registry.definition.conventions import GROUPS, Backward, Saving
from mylib.registry.definition.examples import Examples
from mylib.registry.definition.kernel import Kernel, KernelOptions, Rule, dtype_name
from mylib.registry.definition.matcher import Walk
from mylib.registry.definition.op import Convention, Definition, Derived, FullForm
from mylib.registry.dispatch import arrays
from mylib.registry.dispatch.registration import Registration, needs_reference
from mylib.registry.errors import DeclarationError
from mylib.registry.fingerprint import fingerprint, is_own
from mylib.registry.schema import entries
from mylib.registry.schema.signature import (
    Arguments,
    as_tuple,
    bind,
    invoke,
    read_signature,
    require_same_signature,
)
from mylib.registry.schema.specs import KernelSpec, OpSpec
from mylib.registry.text import unknown

if TYPE_CHECKING:
    from typing_extensions import Unpack

Function = TypeVar("Function", bound=Callable[..., Any])

_NAMING = "A name has letters, digits and single underscores"


def fused_op(
    name: str, *, examples: Examples | None = None, match: bool = True
) -> Callable[[Callable[..., Any]], FusedOp]:
    """Declares the op `name` ("namespace::op") by its reference, a plain PyTorch function.

    `examples` returns a list of argument tuples or dicts; they fix no shape. With `match=False`
    the op is for direct calls only. Declaring a name again replaces the op. "namespace::op.name"
    declares an overload, which reports and options count as the op itself.
    """
    if not isinstance(name, str):
        raise DeclarationError('fused_op needs a name. Write `@mylib.fused_op("namespace::op")`.')
    return lambda reference: _declare(name, reference, examples, match)


def _declare(
    name: str, reference: Callable[..., Any], make_examples: Examples | None, match: bool
) -> FusedOp:
    try:
        spec = read_signature(name, reference, match)
    except ValidationError as problem:
        raise _invalid(name, problem, f'{_NAMING}, as in "demo::bias_gelu".') from None
    if not is_own(reference):  # a test proves ours, so that importing runs no reference
        examples.prove(spec, reference, make_examples)
    if spec.overload == "default":
        raise DeclarationError(f"{name}: `default` is the op without an overload. Leave it out.")
    entries.require_free(spec)
    if isinstance(old := live.ops.get(name), FusedOp) and not isinstance(old, Companion):
        old.withdraw()
    op = FusedOp(spec, reference, make_examples)
    live.changed()
    return op


class FusedOp(Definition):
    """A declared op. Call it like its reference."""

    registration: Registration
    saving: Companion[Saving] | None
    gradient: Companion[Backward] | None

    def __init__(
        self, spec: OpSpec, reference: Callable[..., Any], make_examples: Examples | None
    ) -> None:
        functools.update_wrapper(self, reference, updated=())
        super().__init__(spec, reference, make_examples)
        self.registration = Registration(self)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.dispatch(bind(self.spec, args, kwargs))

    def __repr__(self) -> str:
        return f"<fused op {self.name}>"

    def dispatch(self, arguments: Arguments) -> Any:
        overload = self.registration.overload
        if overload is None or needs_reference(self.name, arguments):
            return self.registration.call_reference(arguments)
        result = overload(*arguments.values())
        return (result,) if self.spec.returns_tuple and self.spec.outputs == 1 else result

    @needs_arguments('@op.kernel("cpu")')
    def kernel(
        self, device: str, *, numpy: bool = False, **options: Unpack[KernelOptions]
    ) -> Callable[[Function], Function]:
        """Adds any Python callable as a kernel. A name that is already taken is replaced.

        With `numpy` it takes and returns arrays, as NumPy's own functions do without.
        """

        def add(function: Function) -> Function:
            body = self._accept(function, f"the {device} kernel")
            if numpy or arrays.is_numpys_own(function):
                if device != "cpu":
                    raise DeclarationError(f'{self.name}: NumPy needs the device "cpu".')
                body = self._accept(arrays.on_arrays(function), "the NumPy kernel")
                options.setdefault("dtypes", arrays.DTYPES)
            is_built_in = type(function).__module__.startswith("mylib.kernels.")
            self._add_kernel(body, fingerprint(function), device, is_built_in, options)
            return function

        return add

    @needs_arguments('op.cpp_kernel("file.cpp")')
    def cpp_kernel(self, path: str | PathLike[str], **options: Unpack[KernelOptions]) -> None:
        """Adds a CPU kernel from a C++ file that defines a function with the op's name.

        A relative path starts at the declaring module. The file is built on first use.
        """
        function = CppFunction(self.spec, beside_caller(path, frames=2))  # one is the decorator's
        is_built_in = function.path.is_relative_to(Path(__file__).resolve().parents[2] / "kernels")
        self._add_kernel(function, function.source, "cpu", is_built_in, options)

    @takes_no_arguments
    def fake(self, function: Function) -> Function:
        """Says what the outputs' shapes, dtypes and strides are, in place of "contiguous"."""
        self.fake_function = self._accept(function, "the fake kernel")
        self._changed()
        return function

    @takes_no_arguments
    def autocast(self, function: Function) -> Function:
        """Says how autocast converts the arguments. Without this, such calls get the reference.

        `function` returns a dict of the arguments that it changes.
        """
        self.autocast_function = self._accept(function, "`autocast`", gives_outputs=False)
        self._changed()
        return function

    @takes_no_arguments
    def samples(self, function: Function) -> Function:
        """Supplies values where random ones will not do, for a site's timing and for checks.

        `function` names the arguments that it wants, and gets made-up ones of the right shapes.
        It returns a dict of the tensors that it replaces.
        """
        supply = self._accept(self.in_full(function, "`samples`"), "`samples`", gives_outputs=False)
        if not is_own(function):
            with examples.on_one_thread():
                for example in self.examples():
                    examples.with_own_samples(self.spec, supply, example)
        self.sample_function = supply
        self._changed()
        return function

    @takes_no_arguments
    def pattern(self, function: Function) -> Function:
        """Adds another spelling of the reference, for one that the normal form does not reach."""
        spelling = self._accept(function, "the pattern")
        if not is_own(function):
            examples.prove(self.spec, spelling, self._make_examples)
        self.spellings.append(function)
        self._changed()
        return function

    @needs_arguments('@op.matcher(anchor="relu")')
    def matcher(
        self, *, anchor: str, if_returned: str = "", yields: bool = False, traced: bool = False
    ) -> Callable[[Function], Function]:
        """Finds the op by walking from each term whose `op` is `anchor`, not by its reference.

        `if_returned` is the report's advice where the compiled function returns an inner value.
        With `yields`, a site ranks with the largest that it holds, and leaves users' ops alone.
        With `traced`, the matcher only guesses: a site stands if the reference traces to its graph.
        """

        def add(function: Function) -> Function:
            self.matchers.append(Walk(anchor, function, if_returned, yields, traced))
            self._changed()
            return function

        return add

    @takes_no_arguments
    def saves(self, function: Callable[..., Any]) -> Companion[Saving]:
        """Gives the op hidden outputs for its backward, as `function(*arguments)` computes them.

        A kernel of the op that this returns gives the op's outputs and then the hidden ones.
        """
        if self.gradient is not None:
            raise DeclarationError(f"{self.name}: declare `saves` before `backward`.")
        convention = Saving(self.spec, function, self.examples)

        def reference(*args: Any, **kwargs: Any) -> Any:
            arguments = bind(convention.spec, args, kwargs)
            outputs = as_tuple(invoke(self.reference, self.spec, arguments))
            return convention.outputs([*outputs, *convention.saved(arguments)], arguments)

        def fake(*args: Any, **kwargs: Any) -> Any:
            arguments = bind(convention.spec, args, kwargs)
            own = {p.name: arguments[p.name] for p in self.spec.parameters}
            saved = [x if x is None else x.new_empty(x.shape) for x in convention.saved(arguments)]
            return convention.outputs([*as_tuple(self.registration.fake(own)), *saved], arguments)

        self._withdraw(self.saving)
        self.saving = Companion(self, convention, reference, function)
        self.saving.fake_function = fake
        self._changed()
        return self.saving

    def backward(
        self,
        function: Callable[..., Any] | None = None,
        *,
        ignores: Collection[str | int] = (),
        inline: Callable[[Any], bool] | None = None,
    ) -> Any:
        """Declares the op `<name>_backward` by its reference, and returns it.

        `function(grads, inputs, outputs, saved, needs_grad)` gives one entry for each input. The
        parameters and output positions in `ignores` are not kept for it, and arrive as None.
        Where `inline(inputs)` holds, a compiled backward pass has the function's own steps in place
        of the op, so that Inductor can fuse them and reuse the memory of saved tensors.
        """
        if function is None:
            return functools.partial(self.backward, ignores=ignores, inline=inline)
        convention = Backward(
            self.spec, self.saving.convention.count if self.saving else 0, ignores, inline
        )
        convention.require_fit(function, f"{self.name}: the backward")
        self._withdraw(self.gradient)
        reference = conventions.flattened(convention, function, True)
        self.gradient = Companion(self, convention, reference, function)
        self._changed()
        return self.gradient

    def short_for(self, full: FusedOp) -> Callable[[Function], Function]:
        """Makes the op call `full`, with the arguments that `function` makes of its own."""

        def add(function: Function) -> Function:
            self.full_form = FullForm(full, function)
            return function

        return add

    def family(self) -> list[FusedOp]:
        """This op and those that `saves` and `backward` made."""
        return [op for op in (self, self.saving, self.gradient) if op is not None]

    def withdraw(self) -> None:
        """Takes the op out of the catalog and the dispatcher. Calls then get its reference."""
        live.changed()
        for member in self.family():
            member.registration.withdraw()

    def in_full(self, function: Any, what: str = "the rule") -> Callable[..., Any]:
        """A function that names only some of the arguments, with the signature of a kernel."""
        names = [p.name for p in self.spec.parameters]
        spec, what = self.spec, f"{self.name}: {what}"
        return by_name.in_full(function, len(names), names, lambda *a, **k: bind(spec, a, k), what)

    def fingerprint(self) -> str:
        """Changes with anything that decides where the op is used and what it compiles to."""
        kernels = [
            (k.spec.model_dump(), k.source, k.supports, k.profitable, k.is_timed)
            for k in self.kernels
        ]
        return fingerprint(
            self.spec.model_dump_json(),
            # A companion has no examples of its own, and is traced with its op.
            None if isinstance(self, Companion) else traces.digest_of(self),
            *self.spellings,
            *self.matchers,
            *kernels,
            self.fake_function,
            self.autocast_function,
            self.sample_function,
            self.extensions(),
            self._make_examples,
            self.saving and self.saving.convention.function,
            self.gradient and self.gradient.convention.inline,
            *(op.fingerprint() for op in self.family()[1:]),
        )

    def is_inlined(self, arguments: Arguments) -> bool:
        """Whether a compiled graph should hold the reference's steps in place of this call."""
        return False

    def _accept(self, function: Any, what: str, gives_outputs: bool = True) -> Callable[..., Any]:
        """Checks a function's signature, and gives it the one of the schema."""
        require_same_signature(function, self.reference, f"{self.name}: {what}")
        return function

    def _add_kernel(
        self, body: Any, source: str, device: Any, is_built_in: bool, options: KernelOptions
    ) -> None:
        if self.registration.overload is None:
            raise DeclarationError(f"{self.name} was declared again. Add kernels to the new op.")
        for key in options.keys() - KernelOptions.__annotations__.keys():
            raise DeclarationError(unknown("keyword", key, KernelOptions.__annotations__))
        supports, profitable = (self._rule(options, name) for name in ("supports", "profitable"))
        dtypes = options.get("dtypes")
        language: Any = "cpp" if isinstance(body, CppFunction) else "python"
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
        if not (is_timed := options.get("timed", True)) and profitable is None:
            raise DeclarationError(f"{self.name}: a kernel that is not timed needs `profitable`.")
        rest = source, options.get("examples"), is_built_in, is_timed
        kernel = Kernel(self.spec, spec, body, supports, profitable, *rest)
        self.registration.define(kernel)
        self.kernels = [k for k in self.kernels if k.spec.name != spec.name] + [kernel]
        self._changed()

    def _rule(self, options: Mapping[str, Any], keyword: str) -> Rule | None:
        if (rule := options.get(keyword)) is None:
            return None
        what = f"`{keyword}`"
        return self._accept(self.in_full(rule, what), what, gives_outputs=False)

    def _changed(self) -> None:
        self.registration.forget_choices()
        live.changed()

    @staticmethod
    def _withdraw(companion: FusedOp | None) -> None:
        if companion is not None:
            companion.registration.withdraw()


class Companion(FusedOp, Derived[Convention]):
    """An op that `saves` or `backward` made. Its kernels have that function's signature."""

    def __init__(
        self,
        owner: FusedOp,
        convention: Convention,
        reference: Callable[..., Any],
        declared: Callable[..., Any],
    ) -> None:
        self.owner, self.declared = owner, declared
        self.convention: Convention = convention
        super().__init__(convention.spec, reference, None)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(self.convention, Backward):
            return super().__call__(*args, **kwargs)
        arguments = self.convention.arguments(*args, **kwargs)
        return self.convention.gradients(self.dispatch(arguments), arguments)

    def is_inlined(self, arguments: Arguments) -> bool:
        return isinstance(self.convention, Backward) and self.convention.is_inlined(arguments)

    def in_full(self, function: Any, what: str = "the rule") -> Callable[..., Any]:
        if not isinstance(self.convention, Backward):
            return super().in_full(function, what)
        names = list(dict.fromkeys([*GROUPS, *(p.name for p in self.owner.spec.parameters)]))
        what = f"{self.name}: {what}"
        return by_name.in_full(function, len(GROUPS), names, self.convention.by_name, what)

    def _accept(self, function: Any, what: str, gives_outputs: bool = True) -> Callable[..., Any]:
        self.convention.require_fit(function, f"{self.name}: {what}")
        return conventions.flattened(self.convention, function, gives_outputs)


def _invalid(op: str, problem: ValidationError, naming: str) -> DeclarationError:
    error = problem.errors()[0]
    field = error["loc"][0]
    remedy = naming if field == "name" else f"{error['msg']}."
    return DeclarationError(f"{op}: {error['input']!r} is not a valid {field}. {remedy}")
