"""Adding a user's weight format, and what its example proves at declaration."""

from __future__ import annotations

import re
from typing import Any

import torch

from mylib.kernels.matmul.formats import table
from mylib.kernels.matmul.formats.record import Format
from mylib.registry import imports
from mylib.registry.cpp.source import source_digest
from mylib.registry.definition import live
from mylib.registry.errors import DeclarationError

_added: dict[str, Format] = {}
_loaded: dict[str, str] = {}
"""For each name, a digest of the C++ that kernels have opened. They keep its address."""


def add_format(format: Format) -> None:
    """Every matmul now takes such weights, in both passes. A name of your own is replaced."""
    _prove(format)
    if (earlier := _added.get(format.name)) and earlier.cpp and earlier.cpp.loaded_source:
        _loaded.setdefault(format.name, earlier.cpp.loaded_source)
    source = format.cpp and source_digest(format.cpp.path)
    if source and _loaded.get(format.name, source) != source:
        raise DeclarationError(
            f"{format.name}: kernels have loaded its earlier C++. Restart, or choose another name."
        )
    _added[format.name] = format
    table.declare(format.transposed(), format)
    live.changed()


def remove_added() -> None:
    for name in _added:
        table.remove(name)
        table.remove(f"{name}.T")
    _added.clear()


def added() -> list[Any]:
    """All that users' formats consist of, for cache keys."""
    return [
        (
            *(format.name, format.decode, format.example, format.rule),
            format.cpp and source_digest(format.cpp.path),
            format.triton and imports.sources([format.triton], format.triton),
        )
        for format in _added.values()
    ]


def _prove(format: Format) -> None:
    name = format.name
    if not re.fullmatch(r"[a-z][a-z0-9_]*", name):
        raise DeclarationError(f"{name!r} is not a name of small letters, digits and underscores.")
    if table.is_declared(name) and name not in _added:
        raise DeclarationError(f"The format `{name}` is built in. Choose another name.")
    if format.cpp and not format.cpp.path.is_file():
        raise DeclarationError(f"{name}: there is no file {format.cpp.path}.")
    if format.example is None:
        raise DeclarationError(f"{name}: a format needs an `example`.")
    weight = format.example()
    try:
        matrix = format.decode(weight, torch.float64)
        format.shape(weight)
    except Exception as problem:
        raise DeclarationError(f"{name}: `decode` fails on the example ({problem}).") from problem
    if matrix.ndim != 2 or matrix.dtype != torch.float64:
        raise DeclarationError(f"{name}: `decode` must give a matrix of the dtype that it gets.")
    if weight[0].ndim != 2 or len(weight[0]) != len(matrix):
        raise DeclarationError(f"{name}: the first tensor must have the matrix's rows.")
