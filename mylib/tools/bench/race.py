"""The method of every benchmark: compare outputs, warm up, then time in interleaved rounds."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Callable, Mapping

import torch
from rich.console import Console
from rich.progress import Progress

from mylib.compile_backend import torch_private
from mylib.compile_backend.select import load
from mylib.compile_backend.select.stopwatch import Call, rounds, timed
from mylib.numerics.measures import largest, same_where_not_finite
from mylib.tools.bench.results import Benchmark, Timing
from mylib.tools.errors import Mismatch

_MOST_ROUNDS = 400
_SHORTEST_SAMPLE = 0.005


def race(
    name: str,
    calls: Mapping[str, Call],
    seconds: float,
    pause: float = 0.0,
    fewest_rounds: int = 7,
    least_scale: float = 0.0,
) -> Benchmark:
    """The first call is the one whose outputs the others must give.

    `pause` seconds pass before each sample, so that one runtime's spinning threads fall asleep
    before the next is timed. An output's error is judged at no less than `least_scale` of the
    largest output.
    """
    console = Console(stderr=True)
    # Drawing from a second thread would take time from the contenders.
    progress = Progress(
        console=console, transient=True, auto_refresh=False, disable=not console.is_terminal
    )
    with progress, torch_private.unlimited_recompiles():  # past the limit we would be timing eager
        task = progress.add_task("", total=len(calls) + seconds)
        first_call: dict[str, float] = {}
        errors: dict[str, float] = {}
        expected = None
        for who, call in calls.items():
            progress.update(task, description=f"first call: {who}", refresh=True)
            torch.manual_seed(0)
            first_call[who], result = timed(call, wait_for_gpu=True)
            outputs = [y.detach().clone() for y in torch_private.tensors_within(result)]
            expected = outputs if expected is None else expected
            errors[who] = _error(outputs, expected, least_scale)
            progress.advance(task)
        _require_agreement(errors, expected or [])

        samplers = [_sampler(call, pause) for call in calls.values()]
        start, is_disturbed = time.perf_counter(), load.watch()
        progress.update(task, description="timing", refresh=True)
        for done, samples in enumerate(rounds(samplers, rotate=True), 1):
            spent = time.perf_counter() - start
            if done >= _MOST_ROUNDS or (done >= fewest_rounds and spent > seconds):
                timings = {
                    who: _summary(own, first_call[who], errors[who])
                    for who, own in zip(calls, samples, strict=True)
                }
                break
            progress.update(task, completed=len(calls) + spent, refresh=True)
    return Benchmark(name=name, rounds=done, timings=timings, was_busy=is_disturbed())


def _sampler(call: Call, pause: float) -> Callable[[], float]:
    repeats = math.ceil(_SHORTEST_SAMPLE / timed(call, 2, wait_for_gpu=True)[0])

    def sample() -> float:
        time.sleep(pause)
        return timed(call, repeats, wait_for_gpu=True)[0]

    return sample


def _summary(samples: list[float], first_call: float, error: float) -> Timing:
    low, median, high = (1e3 * x for x in statistics.quantiles(samples, n=4))
    return Timing(median_ms=median, low_ms=low, high_ms=high, first_call_s=first_call, error=error)


def _error(outputs: list[torch.Tensor], expected: list[torch.Tensor], least_scale: float) -> float:
    """The largest difference in any output, as a share of that output's largest value."""
    if [y.shape for y in outputs] != [y.shape for y in expected]:
        return math.inf
    pairs = [(a.float(), b.float()) for a, b in zip(outputs, expected, strict=True)]
    if not all(same_where_not_finite(got, want) for got, want in pairs):
        return math.inf
    least = least_scale * max(map(largest, expected), default=0)
    errors = (largest(got - want) / (max(largest(want), least) or 1) for got, want in pairs)
    return max(errors, default=0.0)


def _require_agreement(errors: dict[str, float], expected: list[torch.Tensor]) -> None:
    """Deep models amplify rounding, so Inductor's own distance from eager widens the bound."""
    precision = max(
        (torch.finfo(y.dtype).eps for y in expected if y.is_floating_point()), default=0
    )
    allowed = max(math.sqrt(precision), 4 * errors.get("inductor", 0.0))
    if errors.get("mylib", 0.0) > allowed:
        raise Mismatch(
            f"mylib's outputs differ from eager's by {errors['mylib']:.2g} of their largest value "
            f"({allowed:.2g} is allowed), so nothing was timed. "
            "The option mylib.disable can find the op."
        )
