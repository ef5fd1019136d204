"""The calls that Inductor hands to a library, as the families that replace them declare them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from torch import Tensor

from mylib.registry.definition.matcher import Term

Shape: TypeAlias = Sequence[int]
Named: TypeAlias = Mapping[str, Any]
"""A call's arguments, by the names in its schema."""


@dataclass(frozen=True)
class LibraryCall:
    """What the backend must know to time such a call, and to run it on samples on the CPU."""

    name: str
    """As a term's `op`."""
    is_matmul: bool = True
    """Whether it sums products, as a convolution does too. A kernel is timed against those."""
    is_grouped: bool = False
    """Whether its work depends on offsets, which count along its second argument's first axis."""
    channels_last: Sequence[str] = ()
    """The images that Inductor passes with their channels last."""
    stand_in: Callable[..., Any] | None = None
    """The same in plain PyTorch, if the call has no gradient or does not run on the CPU."""
    takes_float64: bool = True
    workspace: Callable[[Sequence[Shape], Shape], int] = lambda operands, result: 0
    """How many elements it or its stand-in may allocate beside the result."""
    resized: Callable[[Named, Callable[[int], int]], Named] = lambda given, resize: {}
    """For a site that is made smaller: the arguments that do not change as its sizes do."""
    sizes_fit: Callable[[Named], bool] = lambda given: True
    """For a library that checks none, and would read past the end of a tensor."""
    tile_axes: Callable[[Tensor], int] = lambda value: 0
    """If a value may be its packed weight, how many last axes form a tile of fixed size."""
    op: str = "mylib::linear"
    """The one under whose name a report lists such a call, if no matcher says anything of it."""
    why_left: Callable[[Term], str] | None = None
    """The reason there. A matmul has a general one, and any other call is listed only with this."""


_declared: dict[str, LibraryCall] = {}


def declare(*calls: LibraryCall) -> None:
    _declared.update({call.name: call for call in calls})


def named(name: str) -> LibraryCall:
    """Any other op needs no special care, and gets the defaults."""
    return _declared.get(name) or LibraryCall(name, is_matmul=False)


def is_matmul(name: str) -> bool:
    return name in _declared and _declared[name].is_matmul


def tile_axes(value: Tensor) -> int:
    return max((call.tile_axes(value) for call in _declared.values()), default=0)
