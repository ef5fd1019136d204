"""The Python objects that a call can reach: finding them, swapping them, and putting them back."""

from __future__ import annotations

import argparse
import collections
import contextlib
import dis
import functools
import sys
import sysconfig
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor

from mylib.registry.declare.op import FusedOp

Items = list[tuple[Any, Any]]
Swap = Callable[[Any], Any]

_LIBRARIES = tuple(sysconfig.get_path(kind) for kind in ("stdlib", "purelib", "platlib"))
_RECORDS = (
    types.SimpleNamespace,
    argparse.Namespace,
    collections.UserDict,
    collections.UserList,
)
_MACHINERY = ("torch._", "torch.fx.graph.", "torch.fx.node.", "torch.distributed.", "numpy.")
_UNSPOKEN = ("_modules", "_parameters", "_buffers", "_orig_mod")
_ATOMS = (type(None), bool, int, float, complex, str, bytes)


class Holder:
    """A place that holds objects under keys. `form` spells the path to one of them."""

    def __init__(
        self, read: Callable[[], Items], write: Callable[[Items], None], form: str
    ) -> None:
        self._read, self._write, self._form = read, write, form
        self.items = read()

    def put(self, items: Items) -> None:
        now = self._read()
        if len(now) != len(items) or not all(map(_identical, now, items)):
            self._write(items)

    def path(self, start: str, position: int) -> str:
        key = self.items[position][0]
        if isinstance(key, str) and key in _UNSPOKEN:
            return start
        return self._form.format(start=start, key=key if isinstance(key, _ATOMS) else position)


class Reach:
    """All that the named roots hold, and all that the user's functions among those name."""

    def __init__(self, roots: Mapping[str, Any], through_code: bool = True) -> None:
        self.leaves: dict[str, Any] = {}
        """Tensors, numbers and whatever else holds nothing, by path."""
        self.objects: dict[int, Any] = {}
        self._holders: list[Holder] = []
        waiting = [(name, value, False) for name, value in reversed(list(roots.items()))]
        while waiting:
            path, value, by_attribute = waiting.pop()
            holders = _holders(value, by_attribute) if id(value) not in self.objects else []
            if through_code and id(value) not in self.objects:
                holders += _holders_in_code(value, any(value is root for root in roots.values()))
            if _is_leaf(value):
                while path in self.leaves:
                    path += "'"
                self.leaves[path] = value
            elif not isinstance(value, tuple):  # equal tuples may or may not be one object
                self.objects[id(value)] = value
            self._holders += holders
            waiting += reversed(
                [
                    (holder.path(path, position), item, isinstance(key, str) and key in _UNSPOKEN)
                    for holder in holders
                    for position, (key, item) in enumerate(holder.items)
                ]
            )

    def tensors(self) -> dict[str, Tensor]:
        return {path: x for path, x in self.leaves.items() if isinstance(x, Tensor)}

    @contextlib.contextmanager
    def swapped(self, swap: Swap) -> Iterator[None]:
        """Each object gives way to `swap(object)`. Afterwards every change is undone."""

        def deep(value: Any) -> Any:
            if isinstance(value, types.MethodType) and swap(value.__self__) is not value.__self__:
                return getattr(swap(value.__self__), value.__name__, value)
            if not isinstance(value, tuple):
                return swap(value)
            parts = list(map(deep, value))
            if all(new is old for new, old in zip(parts, value, strict=True)):
                return value
            return getattr(value, "_make", type(value))(parts)

        try:
            for holder in self._holders:
                holder.put([(deep(key), deep(value)) for key, value in holder.items])
            yield
        finally:
            for holder in self._holders:
                holder.put(holder.items)


def _is_leaf(value: Any) -> bool:
    return isinstance(value, (Tensor, *_ATOMS)) or type(value).__module__ == "numpy"


def _identical(a: tuple[Any, Any], b: tuple[Any, Any]) -> bool:
    return a[1] is b[1] and (a[0] is b[0] or (isinstance(a[0], _ATOMS) and a[0] == b[0]))


def _holders(value: Any, by_attribute: bool) -> list[Holder]:
    if _is_leaf(value) or isinstance(value, FusedOp | type | types.ModuleType):
        return []
    if isinstance(value, dict):
        return [_mapping(value, "{start}.{key}" if by_attribute else "{start}[{key!r}]")]
    if isinstance(value, list | tuple | set | collections.deque):
        return [_sequence(value)]
    kind = type(value)
    is_standard = kind.__module__.partition(".")[0] in sys.stdlib_module_names
    is_machinery = f"{kind.__module__}.".startswith(_MACHINERY) and not hasattr(kind, "forward")
    if (is_standard or is_machinery) and not isinstance(value, _RECORDS):
        return []
    members = (x for base in kind.__mro__ for x in vars(base).values())
    slots = [x.__name__ for x in members if isinstance(x, types.MemberDescriptorType)]
    holders = [_attributes(value, slots)] if hasattr(kind, "__slots__") and slots else []
    return holders + ([_mapping(vars(value), "{start}.{key}")] if kind.__dictoffset__ else [])


def _holders_in_code(value: Any, is_root: bool) -> list[Holder]:
    if _is_leaf(value) or isinstance(value, FusedOp):
        return []
    if isinstance(value, types.MethodType):
        return [_fixed(value.__self__, value.__func__)]
    if isinstance(value, staticmethod | classmethod):
        return [_fixed(value.__func__)]
    if isinstance(value, property):
        return [_fixed(value.fget)]
    if isinstance(value, functools.partial):
        return [_partial(value)]
    if isinstance(value, types.FunctionType):
        return _holders_in_function(value, is_root)
    if not isinstance(value, type):
        return [_fixed(type(value))] if _is_users_class(type(value)) else []
    if not _is_users_class(value):
        return []
    names = [name for name in vars(value) if not name.startswith("__") or name == "__call__"]
    put = functools.partial(setattr, value)
    return [_some(vars(value), names, "{start}.{key}", put), _fixed(*value.__bases__)]


def _holders_in_function(function: types.FunctionType, is_root: bool) -> list[Holder]:
    code = function.__code__
    holders = list(map(_cell, code.co_freevars, function.__closure__ or ()))
    holders.append(_attributes(function, ["__defaults__", "__kwdefaults__"]))
    if is_root or not code.co_filename.startswith(_LIBRARIES):
        steps, scope = list(_instructions(code)), function.__globals__
        names = [step.argval for step in steps if step.opname.endswith("_GLOBAL")]
        holders.append(_some(scope, names, "{key}", scope.__setitem__))
        attributes = [step.argval for step in steps if step.opname.endswith(("_ATTR", "_METHOD"))]
        for name, module in holders[-1].items:
            if isinstance(module, types.ModuleType) and _is_users(module):
                put = functools.partial(setattr, module)
                holders.append(_some(vars(module), attributes, name + ".{key}", put))
    return holders


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _instructions(constant)


def _is_users_class(kind: type) -> bool:
    return kind.__module__ == "__main__" or _is_users(sys.modules.get(kind.__module__))


def _is_users(module: types.ModuleType | None) -> bool:
    file = vars(module).get("__file__") if module else None
    is_ours = module is not None and module.__name__.partition(".")[0] in ("mylib", "torch")
    return isinstance(file, str) and not file.startswith(_LIBRARIES) and not is_ours


def _mapping(value: dict[Any, Any], form: str) -> Holder:
    # A subclass may refuse writes, as transformers' outputs do.
    base: Any = collections.OrderedDict if isinstance(value, collections.OrderedDict) else dict

    def write(items: Items) -> None:
        base.clear(value)
        for key, item in items:
            base.__setitem__(value, key, item)

    return Holder(lambda: list(base.items(value)), write, form)


def _sequence(value: Any) -> Holder:
    def write(items: Items) -> None:
        if not isinstance(value, tuple):  # whose own holder gets a new one
            value.clear()
            (value.update if isinstance(value, set) else value.extend)(item for _, item in items)

    return Holder(lambda: list(enumerate(value)), write, "{start}[{key}]")


def _some(
    scope: Mapping[str, Any], names: list[str], form: str, put: Callable[[str, Any], None]
) -> Holder:
    def write(items: Items) -> None:
        for name, item in items:
            if name not in scope or scope[name] is not item:
                put(name, item)

    known = [name for name in dict.fromkeys(names) if name in scope]
    return Holder(lambda: [(name, scope[name]) for name in known if name in scope], write, form)


def _attributes(value: Any, names: list[str]) -> Holder:
    def read() -> Items:
        return [(name, getattr(value, name)) for name in names if hasattr(value, name)]

    def write(items: Items) -> None:
        for name, item in items:
            if getattr(value, name, None) is not item:
                object.__setattr__(value, name, item)  # also of a frozen dataclass

    return Holder(read, write, "{start}.{key}")


def _cell(name: str, cell: types.CellType) -> Holder:
    def read() -> Items:
        try:
            return [(name, cell.cell_contents)]
        except ValueError:  # not assigned yet
            return []

    def write(items: Items) -> None:
        if items:
            cell.cell_contents = items[0][1]
        else:
            del cell.cell_contents

    return Holder(read, write, "{key}")


def _partial(value: Any) -> Holder:
    def write(items: Items) -> None:
        value.__setstate__((*(item for _, item in items), vars(value)))

    return Holder(
        lambda: list(enumerate([value.func, value.args, value.keywords])), write, "{start}"
    )


def _fixed(*values: Any) -> Holder:
    return Holder(lambda: list(enumerate(values)), lambda items: None, "{start}")
