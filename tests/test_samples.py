"""The judge of `python -m benchmarks.samples` sees each kind of failure."""

import dataclasses
import warnings

import pytest
import torch

import mylib
from mylib.compile_backend.recorder import Recorder

pytest.importorskip("expecttest")

from benchmarks.samples.entries import ENTRIES
from benchmarks.samples.judge import Outcome, judge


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


def test_an_error_must_be_eagers(sample):
    def refuses(tensors):
        if not torch.compiler.is_compiling():
            raise ValueError("refused")
        return sample.function(tensors)

    lenient = dataclasses.replace(sample, function=refuses)
    assert "where eager raises ValueError" in judge(lenient, trains=False, inductor=False).fault
    misfit = dataclasses.replace(sample, tensors={name: torch.ones(2, 3) for name in "01"})
    assert judge(misfit, trains=False, inductor=False).fault is None
