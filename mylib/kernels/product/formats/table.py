"""What a weight format consists of, and the formats that are declared."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from mylib.registry.cpp.parts import Part
from mylib.registry.matcher import Term
from mylib.registry.text import unknown


@dataclass(frozen=True)
class Format:
    """A weight is a list of tensors, each with one row for each output feature."""

    name: str
    multiply: Callable[[Tensor, Sequence[Tensor]], Tensor]
    """`x @ weight.T`, in plain PyTorch."""
    find: Callable[[Term], list[Term] | None]
    """The tensors that the graph decodes this [features, depth] matrix from."""
    why_not: Callable[[Tensor, Sequence[Tensor]], str | None]
    """Why the kernels do not take this input and weight."""
    cpp: Part | None
    """A `Weight` of <mylib/weight.h>. The product has floats built in."""
    triton: str | None = None
    """The name of a module with the three functions that triton_floats.py has."""


class Stored(NamedTuple):
    format: str
    parts: list[Term]


_table: dict[str, Format] = {}


def declare(format: Format) -> None:
    _table[format.name] = format


def named(name: str) -> Format:
    if name not in _table:
        raise ValueError(unknown("weight format", name, _table))
    return _table[name]


def stored(weight: Term) -> Stored:
    """Later formats are asked first, so floats take what is left."""
    found = ((name, _table[name].find(weight)) for name in reversed(_table))
    return next(Stored(name, parts) for name, parts in found if parts)


def parts() -> list[Part]:
    return [format.cpp for format in _table.values() if format.cpp is not None]


def _opener(name: str) -> int:
    part = named(name).cpp
    assert part is not None
    return part.address(f"mylib_format_{name}")


_library = torch.library.Library("mylib_runtime", "FRAGMENT")
_library.define("format(str name) -> int")
_library.impl("format", _opener, "CompositeExplicitAutograd")
