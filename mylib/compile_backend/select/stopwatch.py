"""Timing calls in interleaved rounds, for selection and for the benchmarks."""

import functools
import itertools
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from mylib.compile_backend import torch_private
from mylib.compile_backend.select import load

_ATTEMPTS = 3
_ROUNDS = 21
_ROUND_SECONDS = 0.001
_CLEAR_RATIO = 1.5
_CLEAR_ROUNDS = 5
_CLOSE_RATIO = 1.15
_BUDGET_SECONDS = 0.15
_WARM_UP_SECONDS = 0.02
_MOST_QUEUED = 16
_CYCLES_A_SECOND = 3e9  # more than any GPU has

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
    """Median seconds per call, and measured for longer where the result is close. Ours is first.

    On a GPU it is the device's time. Without CUDA graphs a model may be bound by the host, where
    Inductor's launches cost a fraction of ours, so ours is charged its time there if that is more.
    On the CPU it may raise `load.Disturbed`.
    """
    for call in contenders:  # which may compile
        call()
    if device.type != "cuda":
        return _undisturbed([functools.partial(_on_host, call) for call in contenders])
    charged = [] if torch_private.uses_cuda_graphs() else contenders[:1]
    with torch.cuda.device(device):
        return _medians([functools.partial(_on_device, x, x in charged) for x in contenders])


def _undisturbed(clocks: list[Callable[[int], float]]) -> list[float]:
    for turn in range(_ATTEMPTS):
        if turn > 0 and not load.calms_down():
            break
        is_disturbed = load.watch()
        medians = _medians(clocks)
        if not is_disturbed():
            return medians
    raise load.Disturbed


def _on_host(call: Call, repeats: int) -> float:
    def with_freeing() -> None:  # a model pays for that too
        call()

    return timed(with_freeing, repeats)[0]


def _on_device(call: Call, with_host: bool, repeats: int) -> float:
    """The calls queue up while the GPU is kept busy, so that it never waits for a launch."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    repeats = min(repeats, _MOST_QUEUED)
    launching = _on_host(call, repeats)
    torch_private.keep_gpu_busy(int(min(launching, _ROUND_SECONDS) * repeats * _CYCLES_A_SECOND))
    start.record()
    _on_host(call, repeats)
    end.record()
    end.synchronize()
    return max(start.elapsed_time(end) / 1e3 / repeats, launching * with_host)


def _medians(clocks: list[Callable[[int], float]]) -> list[float]:
    """Each clock gives the seconds per call, for a number of calls."""
    start = time.perf_counter()
    first = [clock(1) for clock in clocks]
    while time.perf_counter() - start < _WARM_UP_SECONDS:  # sleeping threads and cores wake slowly
        first = [clock(1) for clock in clocks]
    repeats = max(1, round(_ROUND_SECONDS / max(first)))
    samplers = [functools.partial(clock, repeats) for clock in clocks]
    for done, times in enumerate(itertools.islice(rounds(samplers), _ROUNDS), 1):
        medians = [statistics.median(own) for own in times]
        spent, ratio = time.perf_counter() - start, max(medians) / min(medians)
        if ratio > _CLEAR_RATIO and (done >= _CLEAR_ROUNDS or spent > _BUDGET_SECONDS):
            break
        if done >= 3 and spent > _BUDGET_SECONDS * (1 if ratio > _CLOSE_RATIO else 5):
            break
    return medians
