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
from mylib.registry.lists import map_tensors as map_tensors
from mylib.registry.lists import tensors_in as tensors_in
from mylib.registry.schema.kinds import KINDS, KindName
from mylib.registry.schema.specs import OpSpec, ParameterSpec

Axis: TypeAlias = Annotated[int, "axis"]
"""An `int` that the matcher tries for each axis of the op's first tensor."""

Arguments: TypeAlias = dict[str, Any]

_KINDS: dict[Any, KindName] = {
    Tensor: "tensor",
    float: "float",
    int: "int",
    Axis: "axis",
    bool: "bool",
    str: "str",
    (list, Tensor): "tensor_list",
    (tuple, Tensor): "tensor_tuple",
    (Sequence, Tensor): "tensor_tuple",
    (list, int): "int_list",
    (tuple, int): "int_tuple",
    (Sequence, int): "int_tuple",
}
_ALLOWED = (
    "Tensor, float, int, mylib.Axis, bool, str, a Literal of strings or ints, "
    "a list or tuple of tensors or of ints, or `X | None`"
)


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
    if not any(p.holds_tensors and not p.optional for p in parameters):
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
    found = _read_type(present[0]) if len(present) == 1 else {}
    if (kind := found.get("kind")) is None:
        raise DeclarationError(
            f"{op}: `{name}` is annotated as {hint}, which an op cannot take. Use {_ALLOWED}."
        )
    required = parameter.default is parameter.empty
    optional = len(present) < len(members)
    default = None if required else parameter.default
    if not required and not optional and default is None:
        raise DeclarationError(f"{op}: `{name}` defaults to None. Add `| None` to its annotation.")
    spec = ParameterSpec(
        name=name,
        optional=optional,
        keyword_only=parameter.kind is parameter.KEYWORD_ONLY,
        required=required,
        **found,
    )
    if spec.is_tensor_list and optional:
        raise DeclarationError(f"{op}: the list `{name}` cannot be None. Let it default to `()`.")
    if default is not None and spec.traits.container:
        if not isinstance(default, list | tuple) or spec.length not in (None, len(default)):
            raise DeclarationError(f"{op}: `{name}` defaults to {default!r}, which is no {hint}.")
        default = tuple(default)
    default = float(default) if kind == "float" and default is not None else default
    return ParameterSpec.model_validate(dict(spec, default=default))


def _read_type(hint: Any) -> dict[str, Any]:
    """The fields of a parameter that follow from its annotation."""
    origin, members = typing.get_origin(hint), typing.get_args(hint)
    if origin is Literal:
        kinds = {type(choice) for choice in members}
        return {"kind": _KINDS[kinds.pop()], "choices": members} if kinds in ({str}, {int}) else {}
    if origin in (list, tuple, Sequence) and len(set(members) - {...}) == 1:
        length = len(members) if origin is tuple and ... not in members else None
        return {"kind": _KINDS.get((origin, members[0])), "length": length}
    return {"kind": _KINDS.get(hint), "choices": (False, True) if hint is bool else ()}


def schema(spec: OpSpec) -> str:
    """The schema without its name.

    Nothing in it is keyword-only or has a default before a required parameter, because autograd
    cannot see keyword-only tensors.
    """
    last_required = max(i for i, p in enumerate(spec.parameters) if _lacks_default(p) or i == 0)
    declared = []
    for index, p in enumerate(spec.parameters):
        text = f"{p.traits.schema}{'?' * p.optional} {p.name}"
        default = list(p.default) if isinstance(p.default, tuple) else p.default
        declared.append(f"{text}={default!r}" if index > last_required else text)
    outputs = ", ".join(["Tensor"] * spec.outputs)
    return f"({', '.join(declared)}) -> {f'({outputs})' if spec.outputs > 1 else outputs}"


def _lacks_default(p: ParameterSpec) -> bool:
    """A schema cannot spell an infinite default, a list of tensors, or every string."""
    if isinstance(p.default, str) and not (p.default.isascii() and p.default.isprintable()):
        return True
    is_infinite = isinstance(p.default, float) and not math.isfinite(p.default)
    return p.required or p.is_tensor_list or is_infinite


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
    positional = [as_declared(p, arguments[p.name]) for p in spec.parameters if not p.keyword_only]
    keywords = {
        p.name: as_declared(p, arguments[p.name]) for p in spec.parameters if p.keyword_only
    }
    return function(*positional, **keywords)


def as_declared(parameter: ParameterSpec, value: Any) -> Any:
    """A list or a tuple, as the annotation says, whatever the caller or the dispatcher gave."""
    container = KINDS[parameter.kind].container
    return value if container is None or value is None else container(value)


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
