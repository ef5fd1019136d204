"""One bound on the memory of whatever a compile runs: confirming, comparing and timing."""

from __future__ import annotations

import ctypes
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch

from mylib.compile_backend import torch_private
from mylib.registry.definition import library_calls

MOST_BYTES = 192 << 20
_SHARE_OF_A_GPU = 8


def most_bytes(device: torch.device) -> int:
    if device.type == "cuda" and torch.cuda.is_available():
        return torch.cuda.get_device_properties(device).total_memory // _SHARE_OF_A_GPU
    return MOST_BYTES


def release_freed() -> None:
    """glibc would keep a compile's samples resident, which can be a tenth of a small model."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def peak_bytes(function: Callable[..., Any], *fakes: Any) -> int:
    """What a call holds at most, with its arguments. It runs on fake tensors."""
    held = {id(x.untyped_storage()): x for x in torch_private.tensors_within(fakes)}
    sizes = {key: x.untyped_storage().nbytes() for key, x in held.items()}
    peak = sum(sizes.values())

    def observe(op: Any, args: Any, kwargs: Any) -> Any:
        nonlocal peak
        result = op(*args, **kwargs)
        made, workspace = torch_private.tensors_within(result), 0
        for storage in (y.untyped_storage() for y in made):
            if id(storage) not in sizes:
                sizes[id(storage)] = int(storage.nbytes())
                weakref.finalize(storage, sizes.pop, id(storage))
        name = (torch_private.qualified_name(op) or "").removeprefix("aten::")
        if made and library_calls.is_matmul(name):
            shapes = [x.shape for x in torch_private.tensors_within(args)]
            elements = library_calls.named(name).workspace(shapes, made[0].shape)
            workspace = elements * made[0].element_size()
        peak = max(peak, sum(sizes.values()) + workspace)
        return result

    with torch_private.unobserved_autograd(), torch_private.observing_ops(observe):
        function(*fakes)
    return peak
