"""Timing calls in interleaved rounds, for selection and for the benchmarks."""

import functools
import itertools
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

_ROUNDS = 21
_ROUND_SECONDS = 0.001
_CLEAR_RATIO = 1.5
_CLOSE_RATIO = 1.15
_BUDGET_SECONDS = 0.15
_WARM_UP_SECONDS = 0.02

Call = Callable[[], Any]


def timed(call: Call, repeats: int = 1, wait_for_gpu: bool = False) -> tuple[float, Any]:
    """Seconds per call on the host's clock, and the last result."""
    start = time.perf_counter()
    for _ in range(repeats - 1):
        call()
    result = call()
    if wait_for_gpu and torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return (time.perf_counter() - start) / repeats, result


def rounds(
    samplers: Sequence[Callable[[], float]], rotate: bool = False
) -> Iterator[list[list[float]]]:
    """Each one's samples so far, after each round. Taking turns spreads any drift evenly.

    With `rotate`, each round starts with the next sampler.
    """
    samples: list[list[float]] = [[] for _ in samplers]
    for first in itertools.count(step=int(rotate)):
        for turn in range(len(samplers)):
            index = (first + turn) % len(samplers)
            samples[index].append(samplers[index]())
        yield samples


def race(contenders: list[Call], device: torch.device) -> list[float]:
    """Median seconds per call, and measured for longer where the result is close."""
    if device.type != "cuda":
        return _medians(contenders, _on_host)
    with torch.cuda.device(device):
        return _medians(contenders, _on_device)


def _on_host(call: Call, repeats: int) -> float:
    def with_freeing() -> None:  # a model pays for that too
        call()

    return timed(with_freeing, repeats)[0]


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
    samplers = [functools.partial(clock, call, repeats) for call in contenders]
    for done, times in enumerate(itertools.islice(rounds(samplers), _ROUNDS), 1):
        medians = [statistics.median(own) for own in times]
        spent, ratio = time.perf_counter() - start, max(medians) / min(medians)
        if ratio > _CLEAR_RATIO and spent > _BUDGET_SECONDS:
            break
        if done >= 3 and spent > _BUDGET_SECONDS * (1 if ratio > _CLOSE_RATIO else 5):
            break
    return medians
