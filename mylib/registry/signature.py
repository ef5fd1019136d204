"""From a reference's annotations to parameters and a schema, and calls by those parameters."""

import inspect
import math
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, Literal, TypeAlias

from torch import Tensor

from mylib.registry import torch_private
from mylib.registry.errors import DeclarationError
from mylib.registry.specs import Kind, OpSpec, ParameterSpec

Axis: TypeAlias = Annotated[int, "axis"]
"""An `int` that the matcher tries for each axis of the op's first tensor."""

Arguments: TypeAlias = dict[str, Any]

_KINDS: dict[Any, Kind] = {Tensor: "tensor", float: "float", int: "int", Axis: "axis", bool: "bool"}
_SCHEMA_TYPES = {"tensor": "Tensor", "axis": "int"}
_ALLOWED = "Tensor, float, int, mylib.Axis, bool, a Literal of strings or ints, or `X | None`"


def read_signature(name: str, reference: Callable[..., Any], match: bool) -> OpSpec:
    try:
        hints = typing.get_type_hints(reference, include_extras=True)
    except NameError as problem:
        raise DeclarationError(
            f"{name}: cannot resolve the reference's annotations ({problem}). "
            "Import their names at the top of the module."
        ) from None
    parameters = tuple(
        _read_parameter(name, parameter, hints)
        for parameter in inspect.signature(reference).parameters.values()
    )
    if not any(p.kind == "tensor" and not p.optional for p in parameters):
        raise DeclarationError(
            f"{name}: the reference takes no tensor. Give it a Tensor parameter."
        )
    result = hints.get("return")
    returns_tuple = typing.get_origin(result) is tuple
    outputs = typing.get_args(result) if returns_tuple else (result,)
    if not outputs or any(output is not Tensor for output in outputs):
        raise DeclarationError(
            f"{name}: the reference's return annotation is {result or 'missing'}. "
            "Annotate it as `-> Tensor`, or as `-> tuple[Tensor, Tensor]` for several outputs."
        )
    return OpSpec(
        name=name,
        doc=inspect.getdoc(reference) or "",
        parameters=parameters,
        outputs=len(outputs),
        returns_tuple=returns_tuple,
        match=match,
    )


def _read_parameter(op: str, parameter: inspect.Parameter, hints: dict[str, Any]) -> ParameterSpec:
    name = parameter.name
    if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
        raise DeclarationError(f"{op}: the reference takes `{parameter}`. Name every parameter.")
    if name not in hints:
        raise DeclarationError(
            f"{op}: the reference's parameter `{name}` is not annotated. Annotate it as {_ALLOWED}."
        )
    hint = hints[name]
    union = typing.get_origin(hint) in (typing.Union, types.UnionType)
    members = list(typing.get_args(hint)) if union else [hint]
    present = [member for member in members if member is not type(None)]
    kind, choices = _read_type(present[0]) if len(present) == 1 else (None, ())
    if kind is None:
        raise DeclarationError(
            f"{op}: `{name}` is annotated as {hint}, which an op cannot take. Use {_ALLOWED}."
        )
    required = parameter.default is parameter.empty
    optional = len(present) < len(members)
    default = None if required else parameter.default
    if not required and not optional and default is None:
        raise DeclarationError(f"{op}: `{name}` defaults to None. Add `| None` to its annotation.")
    return ParameterSpec(
        name=name,
        kind=kind,
        optional=optional,
        choices=choices,
        keyword_only=parameter.kind is parameter.KEYWORD_ONLY,
        required=required,
        default=float(default) if kind == "float" and default is not None else default,
    )


def _read_type(hint: Any) -> tuple[Kind | None, tuple[Any, ...]]:
    if typing.get_origin(hint) is not Literal:
        return _KINDS.get(hint), (False, True) if hint is bool else ()
    choices = typing.get_args(hint)
    if all(type(choice) is str for choice in choices):
        return "str", choices
    return "int" if all(type(choice) is int for choice in choices) else None, choices


def schema(spec: OpSpec) -> str:
    """The schema without its name.

    Nothing in it is keyword-only or has a default before a required parameter, because autograd
    cannot see keyword-only tensors.
    """
    last_required = max(i for i, p in enumerate(spec.parameters) if _lacks_default(p) or i == 0)
    declared = []
    for index, p in enumerate(spec.parameters):
        text = f"{_SCHEMA_TYPES.get(p.kind, p.kind)}{'?' * p.optional} {p.name}"
        declared.append(f"{text}={p.default!r}" if index > last_required else text)
    outputs = ", ".join(["Tensor"] * spec.outputs)
    return f"({', '.join(declared)}) -> {f'({outputs})' if spec.outputs > 1 else outputs}"


def _lacks_default(p: ParameterSpec) -> bool:
    """A schema cannot spell an infinite default."""
    return p.required or (isinstance(p.default, float) and not math.isfinite(p.default))


def bind(spec: OpSpec, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Arguments:
    """Every argument by name, in the schema's order, with defaults filled in."""
    names = [p.name for p in spec.parameters]
    if len(args) == len(names) and not kwargs:
        return dict(zip(names, args, strict=True))
    if len(args) > len(names):
        raise TypeError(f"{spec.name} takes at most {len(names)} arguments, not {len(args)}")
    for name in kwargs:
        if name not in names[len(args) :]:
            raise TypeError(f"{spec.name} got an unexpected or repeated argument `{name}`")
    given = {**dict(zip(names, args, strict=False)), **kwargs}
    for p in spec.parameters:
        if p.required and p.name not in given:
            raise TypeError(f"{spec.name} is missing its argument `{p.name}`")
    return {p.name: given.get(p.name, p.default) for p in spec.parameters}


def invoke(function: Callable[..., Any], spec: OpSpec, arguments: Arguments) -> Any:
    """Calls a function that has the reference's signature."""
    positional = [arguments[p.name] for p in spec.parameters if not p.keyword_only]
    keywords = {p.name: arguments[p.name] for p in spec.parameters if p.keyword_only}
    return function(*positional, **keywords)


def tensors_in(arguments: Arguments) -> list[Tensor]:
    return [value for value in arguments.values() if isinstance(value, Tensor)]


def map_tensors(function: Callable[[Tensor], Any], arguments: Arguments) -> Arguments:
    return {k: function(v) if isinstance(v, Tensor) else v for k, v in arguments.items()}


def as_tuple(result: Any) -> tuple[Any, ...]:
    return tuple(result) if isinstance(result, tuple | list) else (result,)


def require_same_signature(function: Any, reference: Callable[..., Any], what: str) -> None:
    """A callable that does not name all its parameters, such as a ufunc, is taken on trust."""
    if not callable(function):
        raise DeclarationError(f"{what} is {function!r}. Pass a callable.")
    function = next(iter(torch_private.functions_of_custom_op(function)), function)
    if not inspect.isfunction(function):
        return
    got, want = (list(inspect.signature(f).parameters.values()) for f in (function, reference))
    if any(p.kind is p.VAR_POSITIONAL for p in got + want):
        return
    if len(got) != len(want) or not all(map(_agrees, got, want)):
        raise DeclarationError(
            f"{what} has the signature {_describe(got)}, but the reference has {_describe(want)}. "
            "Give it the same parameters, in the same order, with the same defaults or none."
        )


def _agrees(got: inspect.Parameter, want: inspect.Parameter) -> bool:
    return (
        got.name == want.name
        and got.kind in (want.kind, got.POSITIONAL_OR_KEYWORD)
        and got.default in (got.empty, want.default)
    )


def _describe(parameters: list[inspect.Parameter]) -> str:
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))
