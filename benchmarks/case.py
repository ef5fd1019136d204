"""What one row of the suite is."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any


def _call_once(function: Callable[..., Any], args: tuple[Any, ...]) -> Callable[[], Any]:
    return lambda: function(*args)


@dataclass(frozen=True)
class Case:
    function: Callable[..., Any]
    args: tuple[Any, ...]
    flops: float = 0
    weight_bytes: float = 0
    driver: Callable[[Callable[..., Any], tuple[Any, ...]], Callable[[], Any]] = _call_once
    """Makes the call that is timed, from one contender's version of `function`."""
    exportable: bool = False
    """Whether ONNX Runtime and OpenVINO can run it."""
    extras: dict[str, Callable[[], Any]] = field(default_factory=dict)
    """Further calls to time in the same rounds."""
    rivals: dict[str, Callable[..., Any]] = field(default_factory=dict)
    """Other libraries' versions of `function`."""
    moved_bytes: float = 0
    """What must be read and written at least. A copy that moves as much is timed too."""
    trains: bool = False
    """Then peak memory is measured too."""
    counts_memory: bool = False
    """Whether it is for inference as well."""
    is_random: bool = False
    """Whether each contender draws its own masks, so that their outputs cannot be compared."""
    replays: bool = False
    """Whether it is compiled with CUDA graphs."""
