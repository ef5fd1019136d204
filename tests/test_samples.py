"""The judge of `python -m benchmarks.samples` sees each kind of failure."""

import dataclasses
import warnings

import pytest
import torch
import torch.nn.functional as F

import mylib
from mylib.compile_backend.recorder import Recorder
from mylib.tools.check.oracle import Oracle
from tests.helpers import kernels_that_run, widened, with_gradients

pytest.importorskip("expecttest")

from benchmarks.samples.entries import ENTRIES
from benchmarks.samples.judge import NEIGHBOURS, Outcome, judge


@pytest.fixture
def sample():
    return next(ENTRIES["mm"](torch.float32))


def distort(monkeypatch, change):
    compile_graph = Recorder.compile

    def distorted(*args):
        run = compile_graph(*args)
        return lambda *inputs: [change(y) for y in run(*inputs)]

    monkeypatch.setattr(Recorder, "compile", distorted)


def test_a_right_result_passes(sample):
    assert judge(sample, trains=True, inductor=False) == Outcome(fused=True, fault=None)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda y: y * 1.001, "inaccurate: result 0"),
        (lambda y: y + (y - y.detach()) / 1000, "inaccurate: result 1"),
        (lambda y: y.double(), "other shapes or dtypes"),
        (lambda y: warnings.warn("no", mylib.FallbackWarning, stacklevel=1) or y, "falls back"),
    ],
)
def test_a_wrong_result_fails(sample, monkeypatch, change, words):
    distort(monkeypatch, change)
    outcome = judge(sample, trains=True, inductor=False)
    assert outcome.fault.startswith(words)
    assert not outcome.inherited


def test_tiny_attention_is_within_the_bound_and_as_accurate_as_eager_on_average():
    """Single errors are chance at this size. Their mean shows a fault that the bound allows."""

    def through(function):
        def results(given):
            outputs, gradients = with_gradients(function, [*given.values()])
            return [y.detach() for y in (*outputs, *gradients)]

        return results

    eager, errors = through(F.scaled_dot_product_attention), []
    lengths = {"query": 3, "key": 6, "value": 6}
    draws = [{k: 18 * torch.rand(4, 4, n, 8) - 9 for k, n in lengths.items()} for _ in range(100)]
    with kernels_that_run() as ran:
        found = list(map(through(mylib.ops.attention), draws))
    assert set(ran) == {"mylib::attention", "mylib::attention_backward"}
    for given, got in zip(draws, found, strict=True):
        oracle, exact = Oracle(eager, given, NEIGHBOURS), eager(widened(given))
        assert oracle.difference(got) is None
        for results in (got, oracle.eager):
            errors += [(a - b).abs().max() for a, b in zip(results, exact, strict=True)]
    ours, eagers = torch.stack(errors).view(len(draws), 2, -1).mean(0)
    assert (ours < 1.5 * eagers).all()


def test_an_error_must_be_eagers(sample):
    def refuses(tensors):
        if not torch.compiler.is_compiling():
            raise ValueError("refused")
        return sample.function(tensors)

    lenient = dataclasses.replace(sample, function=refuses)
    assert "where eager raises ValueError" in judge(lenient, trains=False, inductor=False).fault
    misfit = dataclasses.replace(sample, tensors={name: torch.ones(2, 3) for name in "01"})
    assert judge(misfit, trains=False, inductor=False).fault is None
