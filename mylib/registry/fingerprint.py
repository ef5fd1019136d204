"""Digests of code, for cache keys."""

import functools
import hashlib
import sys
import types
from collections.abc import Iterator
from typing import Any

import torch

from mylib.registry import torch_private

_PLAIN = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device)
_LIBRARIES = {"torch", "numpy", "triton", *sys.stdlib_module_names}
_DEEPEST = 12


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:24]


def fingerprint(*values: object) -> str:
    """Changes when a function does, or a helper or constant that it names.

    Source files would not do: a notebook's functions have none, and a closure's values are in none.
    """
    return digest(*_facts(values, {}, 0))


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
    if functions := torch_private.functions_of_custom_op(value):
        return functions
    # Decorators keep the function they wrap under one of these names; Triton's uses `fn`.
    held = vars(value) if hasattr(value, "__dict__") else {}
    return [getattr(value, "__name__", None), held.get("__wrapped__"), held.get("fn")]


def _function_parts(function: types.FunctionType) -> list[Any]:
    names = list(dict.fromkeys(_names(function.__code__)))
    named = [function.__globals__[name] for name in names if name in function.__globals__]
    named += [cell.cell_contents for cell in function.__closure__ or () if _is_filled(cell)]
    modules = [m for m in named if isinstance(m, types.ModuleType) and not _in_library(m.__name__)]
    members = [vars(module)[name] for module in modules for name in names if name in vars(module)]
    return [function.__code__, function.__defaults__, function.__kwdefaults__, *named, *members]


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)


def _is_filled(cell: types.CellType) -> bool:
    return cell != types.CellType()


def _in_library(module: str | None) -> bool:
    return (module or "").partition(".")[0] in _LIBRARIES
