"""Peak memory, as torch's allocators see it."""

import itertools
from collections.abc import Callable
from typing import Any

import torch


def peak_bytes(call: Callable[[], Any], device: str = "cpu") -> int:
    """The most that `call` holds at one time, beyond what was there before and what it returns."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        kept = call()
        return torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        kept = call()  # noqa: F841
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    held = [0, *itertools.accumulate(event.nbytes() for event in events)]
    return max(held) - held[-1]
