"""The order of turns and the rules for stopping, on a clock that only the calls advance."""

import itertools
from types import SimpleNamespace

import pytest
import torch

from mylib.compile_backend.select import stopwatch


@pytest.fixture
def lasting(monkeypatch):
    clock = SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)
    monkeypatch.setattr(stopwatch, "time", clock)
    return lambda seconds: lambda: setattr(clock, "now", clock.now + seconds)


@pytest.mark.parametrize(
    ("rotate", "turns"),
    [(False, [[0, 3, 6], [1, 4, 7], [2, 5, 8]]), (True, [[0, 5, 7], [1, 3, 8], [2, 4, 6]])],
)
def test_samplers_take_turns(rotate, turns):
    rounds = stopwatch.rounds([itertools.count().__next__] * 3, rotate)
    assert next(itertools.islice(rounds, 2, None)) == turns


def test_a_close_race_lasts_longer(lasting):
    spent = []
    for seconds in ([0.01, 0.02], [0.0195, 0.02]):
        start = stopwatch.time.now
        medians = stopwatch.race([*map(lasting, seconds)], torch.device("cpu"))
        assert medians == pytest.approx(seconds)
        spent.append(stopwatch.time.now - start)
    assert spent[1] > 3 * spent[0]
