"""A short, interleaved race between calls."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

_ROUNDS = 21
_ROUND_SECONDS = 0.001
_CLEAR_RATIO = 1.5
_CLOSE_RATIO = 1.15
_BUDGET_SECONDS = 0.15
_WARM_UP_SECONDS = 0.02

Call = Callable[[], Any]


def race(contenders: list[Call], device: torch.device) -> list[float]:
    """Median seconds per call, and measured for longer where the result is close."""
    if device.type != "cuda":
        return _medians(contenders, _on_host)
    with torch.cuda.device(device):
        return _medians(contenders, _on_device)


def _on_host(call: Call, repeats: int) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    return (time.perf_counter() - start) / repeats


def _on_device(call: Call, repeats: int) -> float:
    """Each call starts on an idle GPU, so its launch counts too: a model may be bound by either."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    milliseconds = 0.0
    for _ in range(repeats):
        start.record()
        call()
        end.record()
        end.synchronize()
        milliseconds += start.elapsed_time(end)
    return milliseconds / 1e3 / repeats


def _medians(contenders: list[Call], clock: Callable[[Call, int], float]) -> list[float]:
    for call in contenders:  # which may compile
        clock(call, 1)
    start = time.perf_counter()
    first = [clock(call, 1) for call in contenders]
    while time.perf_counter() - start < _WARM_UP_SECONDS:  # sleeping threads and cores wake slowly
        first = [clock(call, 1) for call in contenders]
    repeats = max(1, round(_ROUND_SECONDS / max(first)))
    times: list[list[float]] = [[] for _ in contenders]
    for done in range(1, _ROUNDS + 1):
        for call, own in zip(contenders, times, strict=True):
            own.append(clock(call, repeats))
        medians = [statistics.median(own) for own in times]
        spent, ratio = time.perf_counter() - start, max(medians) / min(medians)
        if ratio > _CLEAR_RATIO and spent > _BUDGET_SECONDS:
            break
        if done >= 3 and spent > _BUDGET_SECONDS * (1 if ratio > _CLOSE_RATIO else 5):
            break
    return medians
