"""One bound on the memory of whatever a compile runs: confirming, comparing and timing."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from mylib.compile_backend import torch_private

MOST_BYTES = 192 << 20
_SHARE_OF_A_GPU = 8
_ATTENTION_COPIES = 8  # about how many tensors of the scores' size plain attention makes
_DECODED_COPIES = 8  # two codes in each byte, and about four tensors of those on the way


def most_bytes(device: torch.device) -> int:
    if device.type == "cuda" and torch.cuda.is_available():
        return torch.cuda.get_device_properties(device).total_memory // _SHARE_OF_A_GPU
    return MOST_BYTES


def hidden_elements(name: str, shapes: Sequence[Sequence[int]], result: Sequence[int]) -> int:
    """What a library call, or its stand-in in float64, may allocate beside its result.

    `shapes` are those of its tensors.
    """
    if name == "convolution":  # a copy of each window
        return math.prod(result) // max(result[1], 1) * shapes[0][1] * math.prod(shapes[1][2:])
    if name == "convolution_backward":
        grad, image, weight = shapes[:3]
        return hidden_elements("convolution", [image, weight], grad)
    if name == "sdpa":
        return _ATTENTION_COPIES * math.prod(shapes[0][:-1]) * shapes[1][-2]
    if name.startswith(("_weight_int4pack_mm", "bitsandbytes::gemm_4bit")):
        return _DECODED_COPIES * math.prod(shapes[1])
    return 0


def peak_bytes(function: Callable[..., Any], *fakes: Any) -> int:
    """What a call holds at most, with its arguments. It runs on fake tensors."""
    held = {id(x.untyped_storage()): x for x in torch_private.tensors_within(fakes)}
    sizes = {key: x.untyped_storage().nbytes() for key, x in held.items()}
    peak = sum(sizes.values())

    def observe(op: Any, args: Any, kwargs: Any) -> Any:
        nonlocal peak
        result = op(*args, **kwargs)
        made, hidden = torch_private.tensors_within(result), 0
        for storage in (y.untyped_storage() for y in made):
            if id(storage) not in sizes:
                sizes[id(storage)] = int(storage.nbytes())
                weakref.finalize(storage, sizes.pop, id(storage))
        name = (torch_private.qualified_name(op) or "").removeprefix("aten::")
        if made and name.startswith("convolution"):
            shapes = [x.shape for x in torch_private.tensors_within(args)]
            hidden = hidden_elements(name, shapes, made[0].shape) * made[0].element_size()
        peak = max(peak, sum(sizes.values()) + hidden)
        return result

    with torch_private.unobserved_autograd(), torch_private.observing_ops(observe):
        function(*fakes)
    return peak
