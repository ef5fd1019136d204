"""A busy machine or a small first call must not decide for good."""

import contextlib
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import randn
from torch._dynamo.utils import counters

import mylib
from mylib.compile_backend import torch_private
from mylib.compile_backend.recorder import Recorder
from mylib.compile_backend.select import load, stopwatch, verdicts
from mylib.tools.bench.race import race
from tests.helpers import kernels_that_run

pytestmark = pytest.mark.usefixtures("verdict_folder")


@pytest.mark.skipif(not Path("/proc/self/schedstat").exists(), reason="the system does not tell")
def test_busy_loops_on_every_core_are_noticed(monkeypatch):
    monkeypatch.delenv("MYLIB_TRUST_TIMINGS")
    monkeypatch.setattr(load, "_PROBE_SECONDS", 0.3)
    command = [sys.executable, "-c", "print(flush=True)\nwhile True: pass"]
    with contextlib.ExitStack() as stack:
        for _ in range(3 * len(os.sched_getaffinity(0))):
            loop = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
            stack.callback(loop.kill)
            loop.stdout.readline()
        assert load.is_busy()
        monkeypatch.setenv("MYLIB_TRUST_TIMINGS", "1")
        assert not load.is_busy()


@pytest.fixture
def busy(monkeypatch):
    """Each look at the machine takes the next answer. The last one stays. Inductor wins races."""
    answers = [False]
    monkeypatch.setattr(
        load, "watch", lambda: lambda: answers.pop(0) if answers[1:] else answers[0]
    )
    monkeypatch.setattr(load, "_PAUSE_SECONDS", 0)
    monkeypatch.setattr(stopwatch, "_medians", lambda clocks: [2.0, 1.0])
    return answers


def test_a_passing_disturbance_is_waited_out(busy):
    busy[:] = True, True, False
    assert stopwatch.race([int, int], torch.device("cpu")) == [2, 1]
    busy[:] = [True]
    with pytest.raises(load.Disturbed):
        stopwatch.race([int, int], torch.device("cpu"))


@pytest.mark.parametrize("is_busy", [False, True])
def test_a_benchmark_says_if_the_machine_was_busy(busy, is_busy):
    busy[:] = [is_busy]
    assert ("busy" in str(race("nothing", {"inductor": int, "mylib": int}, 0))) == is_busy


@pytest.mark.core
@pytest.mark.parametrize("trains", [False, True])
def test_a_later_quiet_compile_measures(busy, trains):
    x, weight = randn(64, 256), randn(256, 256, requires_grad=trains)

    def compile_when(is_busy):
        """Whether our kernel ran, as its rule says, and whether the graph came from the cache."""
        busy[:] = [is_busy]
        torch.compiler.reset()
        counters.clear()
        compiled = torch.compile(lambda x, w: x @ w.T, backend="mylib")
        for _ in range(2):
            with kernels_that_run() as ran:
                out = compiled(x, weight)
                if trains:
                    out.sum().backward()
        return bool(ran), counters["inductor"]["fxgraph_cache_hit"] == 1 + trains

    assert compile_when(True) == (True, False)
    assert torch.compiler.save_cache_artifacts() is not None
    assert compile_when(True) == (True, True)
    assert not verdicts.stored()
    assert [compile_when(False), compile_when(True)] == [(False, False), (False, True)]


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("obstacle", ["a busy machine", "deterministic mode"])
def test_a_kernel_without_a_rule_or_a_timing_stays_out(busy, obstacle, trains, monkeypatch):
    @mylib.fused_op("demo::wave")
    def wave(x: torch.Tensor) -> torch.Tensor:
        return x.sin().cos()

    wave.kernel("cpu")(wave.reference)
    wave.backward(lambda grads, xs, *_: -grads[0] * xs.x.sin().sin() * xs.x.cos())
    monkeypatch.setattr(torch_private, "compile_with_inductor", lambda function, _: function)
    busy[:] = [obstacle == "a busy machine"]
    options = {"deterministic": obstacle == "deterministic mode"}
    x = randn(9, requires_grad=trains)
    report = mylib.explain(lambda x: x.sin().cos(), x, options=options)
    assert not report.counts()
    assert "it has no rule, and was not timed" in str(report)


@pytest.mark.core
@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize(("longest", "is_fused"), [(4096, True), (9, False)])
def test_a_rule_is_asked_at_the_sizes_that_may_come(trains, longest, is_fused):
    recorder, x = Recorder(), randn(7, 32, requires_grad=trains)
    torch._dynamo.mark_dynamic(x, 0, min=2, max=longest)
    torch.compile(lambda x: x.flip(0).cumsum(0).flip(0), backend=recorder)(x)
    assert ("mylib::reverse_cumsum" in recorder.report().counts()) == is_fused


@pytest.mark.core
@pytest.mark.parametrize(
    ("width", "later", "is_fused", "rows"),
    [
        (256, [5.0, 10.0], True, {37, 481}),
        (256, [9.5, 10.0], False, {37, 481}),
        (32768, [5.0, 10.0], False, {37}),
    ],
)
def test_a_kernel_that_loses_is_timed_at_a_larger_size(monkeypatch, width, later, is_fused, rows):
    seconds = iter([[2.0, 1.0], later])
    monkeypatch.setattr(stopwatch, "_medians", lambda clocks: next(seconds))
    recorder, x, weight = Recorder(), randn(37, width), randn(256, width)
    torch._dynamo.mark_dynamic(x, 0)
    torch.compile(lambda x, w: x @ w.T, backend=recorder)(x, weight)
    assert ("mylib::linear" in recorder.report().counts()) == is_fused
    assert {int(re.findall(r"\[(\d+)", x.site)[0]) for x in verdicts.stored()} == rows
