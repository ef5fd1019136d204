"""The weight formats that are declared."""

from __future__ import annotations

import functools
import importlib
from typing import Any, NamedTuple

import torch

from mylib.kernels.matmul.formats.record import Format, Layer
from mylib.registry.cpp.parts import Part
from mylib.registry.definition.matcher import Term
from mylib.registry.errors import BuildError, CompilerKilled, warn_once
from mylib.registry.text import unknown


class Stored(NamedTuple):
    format: str
    parts: list[Term]


_table: dict[str, Format] = {}
_imported = functools.cache(importlib.import_module)  # each launch asks


def declare(*formats: Format) -> None:
    _table.update({format.name: format for format in formats})


def remove(name: str) -> None:
    del _table[name]


def is_declared(name: str) -> bool:
    return name in _table


def named(name: str) -> Format:
    if name not in _table:
        raise ValueError(unknown("weight format", name, _table))
    return _table[name]


def stored(weight: Term) -> Stored:
    """Later formats are asked first: each before its transpose, and floats for what is left."""
    found = ((name, _table[name].find(weight)) for name in reversed(_table))
    return next(Stored(name, parts) for name, parts in found if parts)


def anchors() -> list[str]:
    return list(dict.fromkeys(["matmul", *(op for each in _table.values() for op in each.calls)]))


def layers_at(anchor: Term) -> list[Layer]:
    """Each way to read a product."""
    read = _readings(anchor)
    if anchor.op == "matmul" and len(anchor.args[1].shape) == 2:
        read.append(Layer(anchor, anchor.args[0], *stored(anchor.args[1].mT)))
    return [layer for layer in read if isinstance(layer, Layer)]


def objections_at(anchor: Term) -> list[str]:
    """Why a library's call cannot be read as a product."""
    if anchor.op == "matmul":
        return []
    return [reason for reason in _readings(anchor) if isinstance(reason, str)]


def _readings(anchor: Term) -> list[Layer | str | None]:
    return [each.calls[anchor.op](anchor) for each in _table.values() if anchor.op in each.calls]


def parts() -> list[Part]:
    return list(dict.fromkeys(each.cpp for each in _table.values() if each.cpp is not None))


def in_triton(name: str) -> Any:
    """The module with the format's `describe`, `values` and `scales`."""
    module = named(name).triton
    assert module is not None
    return _imported(module)


def why_not_in_triton(name: str) -> str | None:
    return None if named(name).triton else f"the format {name} has no Triton part"


def why_not_built(name: str) -> str | None:
    """A kernel would find that out too late."""
    if named(name).cpp is None:
        return None if name == "float" else f"the format {name} has no C++ part"
    try:
        _opener(name.partition("/")[0].removesuffix(".T"))
    except CompilerKilled:  # a reason would be remembered
        raise
    except BuildError as problem:
        warn_once(str(problem))
        return str(problem)
    return None


def _opener(name: str) -> int:
    part = named(name).cpp
    assert part is not None
    return part.address(f"mylib_format_{name}")


_library = torch.library.Library("mylib_runtime", "FRAGMENT")
_library.define("format(str name) -> int")
_library.impl("format", _opener, "CompositeExplicitAutograd")
