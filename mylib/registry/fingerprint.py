"""Digests of code, for cache keys."""

import functools
import hashlib
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from mylib.registry import imports, torch_private

_PLAIN = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device)
_DEEPEST = 12


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:24]


def fingerprint(*values: object) -> str:
    """Changes when a function does, or a helper, constant or module that it names.

    Source files would not do: a notebook's functions have none, and a closure's values are in none.
    """
    return digest(*_facts(values, {}, 0))


@functools.cache
def own_source() -> str:
    """Changes with any of mylib's Python files."""
    package = Path(__file__).parents[1]
    return digest(*(hashlib.sha256(f.read_bytes()).digest() for f in sorted(package.rglob("*.py"))))


def is_own(function: Any) -> bool:
    """Whether `own_source` covers the function."""
    while isinstance(function, functools.partial):
        function = function.func
    # Not `__module__`, which a user's wrapper may have copied.
    return getattr(function, "__globals__", {}).get("__name__", "").partition(".")[0] == "mylib"


def _facts(value: Any, seen: dict[int, Any], depth: int) -> Iterator[str]:
    if isinstance(value, _PLAIN):
        yield repr(value)
    elif id(value) not in seen and depth < _DEEPEST:
        seen[id(value)] = value  # held, so that its id is not used again
        yield type(value).__name__
        for part in _parts(value):
            yield from _facts(part, seen, depth + 1)


def _parts(value: Any) -> list[Any]:
    if isinstance(value, tuple | list):
        return list(value)
    if isinstance(value, set | frozenset):
        return sorted(repr(item) for item in value if isinstance(item, _PLAIN))
    if isinstance(value, dict):
        return [part for item in value.items() for part in item]
    if isinstance(value, types.CodeType):
        return [value.co_code, *value.co_names, *value.co_consts]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, types.FunctionType) and not _in_library(value.__module__):
        return _function_parts(value)
    if isinstance(value, types.SimpleNamespace) or hasattr(type(value), "__dataclass_fields__"):
        return [getattr(value, "__dict__", None)]
    if isinstance(value, type) and issubclass(value, torch.autograd.Function):
        return [value.forward, value.backward]
    if functions := torch_private.functions_of_custom_op(value):
        return functions
    # Decorators keep the function they wrap under one of these names; Triton's uses `fn`.
    held = vars(value) if hasattr(value, "__dict__") else {}
    return [getattr(value, "__name__", None), held.get("__wrapped__"), held.get("fn")]


def _function_parts(function: types.FunctionType) -> list[Any]:
    cells = [cell.cell_contents for cell in function.__closure__ or () if _is_filled(cell)]
    given = [function.__defaults__, function.__kwdefaults__, *cells]
    if is_own(function):  # far cheaper than a walk, and covers modules loaded by computed names
        return [own_source(), *_place(function), *given]
    codes = imports.code_within(function.__code__)
    names = list(dict.fromkeys(name for code in codes for name in code.co_names))
    named = [function.__globals__[name] for name in names if name in function.__globals__]
    members = _members([*named, *cells], names)
    return [function.__code__, *given, *named, *members, *imports.imported_sources(function)]


def _place(function: types.FunctionType) -> list[Any]:
    code = function.__code__  # a line may hold several lambdas
    return [function.__module__, code.co_firstlineno, code.co_code, *code.co_names]


def _members(holders: list[Any], names: list[str]) -> list[Any]:
    """What chains such as `config.model.scale` may reach, also in a branch that no trace takes."""
    reached = {id(holder): holder for holder in holders}
    waiting, members = list(reached.values()), []
    for holder in waiting:
        for space in _namespaces(holder):
            for member in (space[name] for name in names if name in space):
                members.append(member)
                if id(member) not in reached:
                    reached[id(member)] = member
                    waiting.append(member)
    return members


def _namespaces(holder: Any) -> list[Any]:
    if isinstance(holder, types.ModuleType):
        return [] if _in_library(holder.__name__) else [vars(holder)]
    is_class = isinstance(holder, type)
    kinds = (holder if is_class else type(holder)).__mro__
    inherited = [vars(kind) for kind in kinds if not _in_library(kind.__module__)]
    return inherited if is_class else [getattr(holder, "__dict__", {}), *inherited]


def _is_filled(cell: types.CellType) -> bool:
    return cell != types.CellType()


def _in_library(module: str | None) -> bool:
    return (module or "").partition(".")[0] in imports.LIBRARIES
