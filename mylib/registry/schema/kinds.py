"""The kinds of parameter that an op can take, and all that follows from a parameter's kind."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch

KindName = Literal[
    "tensor",
    "float",
    "int",
    "axis",
    "bool",
    "str",
    "tensor_list",
    "tensor_tuple",
    "int_list",
    "int_tuple",
]
Matching = Literal["operand", "solved", "each axis", "kept"]


@dataclass(frozen=True)
class Kind:
    annotation: str
    schema: str
    cpp: str
    """The type that the dispatcher passes."""
    cpp_words: tuple[str, ...]
    """One of these is in any C++ type that can receive it."""
    matching: Matching
    """How the search by reference finds its value. Choices are tried one by one instead."""
    sample: Callable[[], Any]
    """A value, or a member, for an op that has no examples."""
    neighbours: Callable[[Any, int], list[Any]] = lambda value, rank: []
    """Other values or members for `mylib check`, given one and the rank of the first tensor."""
    container: type | None = None
    cpp_optional: str = "std::optional<{}>"


def _other_floats(value: float | None, rank: int) -> list[float]:
    """One is far from the example's, since a tiny eps changes nothing that can be seen."""
    return [0.3125, 1.75 * value] if value and math.isfinite(value) else [0.3125]


def _other_ints(value: int | None, rank: int) -> list[int]:
    return [(value or 0) + 1, 2 * (value or 1) + 1]


def _axes(value: int | None, rank: int) -> list[int]:
    return [*range(-1, rank)]


def _matrix() -> torch.Tensor:
    return torch.randn(4, 4)


def _tensors(annotation: str, container: type) -> Kind:
    words = "TensorList", "ArrayRef"
    return Kind(
        annotation, "Tensor[]", "at::TensorList", words, "operand", _matrix, container=container
    )


def _ints(annotation: str, container: type) -> Kind:
    cpp = "at::IntArrayRef", ("IntArrayRef", "ArrayRef", "OptionalIntArrayRef")
    optional = "at::OptionalIntArrayRef"
    return Kind(annotation, "int[]", *cpp, "solved", lambda: 1, _other_ints, container, optional)


_INT = "int", "int64_t", ("int64_t", "int", "long")

KINDS: dict[KindName, Kind] = {
    "tensor": Kind(
        "Tensor",
        "Tensor",
        "const at::Tensor&",
        ("Tensor",),
        "operand",
        _matrix,
        cpp_optional="const std::optional<at::Tensor>&",
    ),
    "float": Kind(
        "float", "float", "double", ("double", "float"), "solved", lambda: 1.0, _other_floats
    ),
    "int": Kind("int", *_INT, "solved", lambda: 1, _other_ints),
    "axis": Kind("Axis", *_INT, "each axis", lambda: 1, _axes),
    "bool": Kind("bool", "bool", "bool", ("bool",), "kept", bool),
    "str": Kind("str", "str", "std::string_view", ("string_view",), "kept", str),
    "tensor_list": _tensors("list[Tensor]", list),
    "tensor_tuple": _tensors("tuple[Tensor, ...]", tuple),
    "int_list": _ints("list[int]", list),
    "int_tuple": _ints("tuple[int, ...]", tuple),
}
