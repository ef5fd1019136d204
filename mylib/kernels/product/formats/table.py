"""What a weight format consists of, and the formats that are declared."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from mylib.kernels.kit.formulas import wide
from mylib.registry.cpp.parts import Part
from mylib.registry.errors import BuildError, CompilerKilled, warn_once
from mylib.registry.matcher import Term
from mylib.registry.text import unknown


class Layer(NamedTuple):
    """A product in a graph: `out` is what the format's `multiply` gives for `x` and the weight."""

    out: Term
    x: Term
    format: str
    parts: list[Term]
    bias: Term | None = None
    """A row that a library's call has added to that."""


@dataclass(frozen=True)
class Format:
    """A weight is a list of tensors. As a rule, the first has one row for each output feature."""

    name: str
    multiply: Callable[[Tensor, Sequence[Tensor]], Tensor]
    """`x @ weight.T`, in plain PyTorch."""
    find: Callable[[Term], list[Term] | None]
    """The tensors that the graph decodes this [features, depth] matrix from."""
    why_not: Callable[[Tensor, Sequence[Tensor]], str | None]
    """Why the kernels do not take this input and weight."""
    cpp: Part | None
    """A `Weight` of <mylib/weight.h>. The product has floats built in."""
    triton: str
    """The name of a module with the three functions that triton_floats.py has."""
    calls: Mapping[str, Callable[[Term], Layer | str | None]] = field(default_factory=dict)
    """By its name, how to read each library call that multiplies by such a weight, or why not."""
    is_by_row: bool = False
    """Whether any run of rows of each tensor is a weight too."""
    features: Callable[[Sequence[Tensor]], int] = lambda weight: weight[0].shape[0]


class Stored(NamedTuple):
    format: str
    parts: list[Term]


_table: dict[str, Format] = {}


def declare(format: Format) -> None:
    _table[format.name] = format


def declare_transposed(
    base: Format, decode: Callable[[Sequence[Tensor], torch.dtype], Tensor], per_byte: int = 1
) -> None:
    """The format "name.T" gives `x @ weight`, as a frozen layer's backward pass needs."""

    def features(weight: Sequence[Tensor]) -> int:
        return weight[0].shape[-1] * per_byte

    def multiply(x: Tensor, weight: Sequence[Tensor]) -> Tensor:
        return (wide(x) @ decode(weight, wide(x).dtype)).to(x.dtype)

    def why_not(x: Tensor, weight: Sequence[Tensor]) -> str | None:
        if not weight or weight[0].ndim != 2 or weight[0].shape[0] != x.shape[-1]:
            return "the weight is not a matrix with one row for each feature of the input"
        return base.why_not(x.new_empty((0, features(weight))), weight)

    def find(weight: Term) -> list[Term] | None:
        return base.find(weight.mT)

    name = f"{base.name}.T"
    declare(Format(name, multiply, find, why_not, base.cpp, base.triton, features=features))


def named(name: str) -> Format:
    if name not in _table:
        raise ValueError(unknown("weight format", name, _table))
    return _table[name]


def stored(weight: Term) -> Stored:
    """Later formats are asked first, so floats take what is left."""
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
