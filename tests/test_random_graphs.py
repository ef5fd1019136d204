"""A short run of the random programs, and proof that their judge sees faults."""

import os
import random
import warnings
from dataclasses import replace
from itertools import islice
from pathlib import Path

import pytest
import torch

import mylib
from mylib.compile_backend.recorder import Recorder
from mylib.compile_backend.select import timing
from mylib.registry import catalog
from tests.helpers import python
from tests.random_graphs import judging
from tests.random_graphs.building import plain, seeds_of, source_of
from tests.random_graphs.judging import Verdict, judge
from tests.random_graphs.running import verdict_of, verdicts
from tests.random_graphs.spellings import OPS


def test_every_matched_op_has_several_spellings():
    matched = {name for name in mylib.ops.__all__ if catalog.find(name).spec.match}
    assert {name for name, op in OPS.items() if len(op.spellings) > 1} == matched


@pytest.mark.parametrize("op", OPS)
def test_each_spelling_fuses_until_it_is_mutated(op):
    for spelling in OPS[op].spellings:
        source = replace(plain(random.Random(0), op, spelling), dtype="float32").source()
        verdict = judge(source)
        assert f"mylib::{op}" in verdict.fused and not verdict.findings, source


@pytest.mark.parametrize("op", OPS)
def test_random_programs_agree_with_eager(op):
    found = {seed: verdict_of(seed) for seed in islice(seeds_of(op), 6 + OPS[op].weight)}
    failures = [f"# {x.findings}\n{source_of(seed)}" for seed, x in found.items() if x.findings]
    assert not failures, "\n".join(failures)
    assert any(f"mylib::{op}" in verdict.fused for verdict in found.values())


@pytest.mark.slow
def test_random_programs_can_be_timed(monkeypatch, verdict_folder):
    """Elsewhere they run with every kernel forced. Here ours wins each race."""
    races = []

    def race(contenders, device):
        races.append([type(call()) for call in contenders])
        return [1e-3, 2e-3]

    monkeypatch.setattr(timing, "race", race)
    found = {seed: judge(source_of(seed), options={"mylib.strict": True}) for seed in range(100)}
    assert not {seed: x.findings for seed, x in found.items() if x.findings}
    assert len(races) > 20


def test_a_seed_alone_makes_the_program():
    sources = [source_of(seed) for seed in range(10)]
    torch.manual_seed(1)
    assert [source_of(seed) for seed in reversed(range(10))] == sources[::-1]
    assert len(set(sources)) == 10


PROGRAM = """
import torch
DTYPE = torch.float32
DYNAMIC = True
CALLS = [dict(T=5), dict(T=7)]

def forward(x):
    return [x.sin().to(torch.float16).to(x.dtype)]

def call(forward, T):
    x = torch.randn(T, 8).to(DTYPE).requires_grad_()
    return dict(x=x), forward(x)
"""


def fall_back(x, y):
    warnings.warn("left to Inductor", mylib.FallbackWarning, stacklevel=1)
    return y


# name: (what a faulty backend returns, given the input and the right output; the findings)
FAULTS = {
    "none": (lambda x, y: y, set()),
    "a rounding dropped": (lambda x, y: y + (x.sin() - y).detach(), {"value"}),
    "an input written": (lambda x, y: y + 0 * x.data.add_(torch.pi * 2), {"value"}),
    "a gradient leaked": (lambda x, y: y + (x - x.detach()), {"gradient"}),
    "another dtype": (lambda x, y: y.double(), {"dtype"}),
    "an error": (lambda x, y: y.view(11), {"error"}),
    "a warning": (fall_back, {"warning"}),
}


@pytest.mark.parametrize("in_baseline_too", [False, True])
@pytest.mark.parametrize("name", FAULTS)
def test_the_judge_sees_a_planted_fault(name, in_baseline_too, monkeypatch):
    fault, kinds = FAULTS[name]

    class Faulty(Recorder):
        def __call__(self, module, inputs, options):
            if "mylib.only" in options and not in_baseline_too:
                return module
            return lambda *args: [fault(args[-1], *module(*args))]

    monkeypatch.setattr(judging, "Recorder", Faulty)
    verdict = judge(PROGRAM)
    assert verdict.findings.keys() == (set() if in_baseline_too else kinds)
    assert verdict.inductors_own.keys() == (kinds if in_baseline_too else set())


def test_the_judge_counts_graphs(monkeypatch):
    class Specializing(Recorder):
        def __call__(self, module, inputs, options):
            if "mylib.only" not in options:
                int(inputs[0])  # guards on the length
            return super().__call__(module, inputs, options=options)

    monkeypatch.setattr(judging, "Recorder", Specializing)
    assert judge(PROGRAM).findings == {"graphs": "2 graphs, where 1 would do"}


def test_the_command_sums_up_a_run():
    result = python(
        """
        import runpy, sys
        sys.argv[1:] = ["--programs", "1", "--minutes", "5"]
        runpy.run_module("tests.random_graphs", run_name="__main__")
        """,
        cwd=Path(__file__).parents[1],
    )
    assert source_of(0) in result.stdout
    assert "1 programs: 0 skipped" in result.stdout


def test_a_run_outlives_a_worker():
    def work(seed):
        return os._exit(3) if seed == 2 else Verdict()

    found = {seed: verdict.findings for seed, verdict in verdicts(range(6), work, jobs=2)}
    assert found.pop(2) == {"crash": "the worker ended with status 3"}
    assert found == {seed: {} for seed in (0, 1, 3, 4, 5)}


# As text, since a seed gives another program whenever the generator gains a choice.
KEPT = sorted((Path(__file__).parent / "random_graphs" / "kept").glob("*.txt"))


@pytest.mark.parametrize("path", KEPT, ids=lambda path: path.stem)
def test_programs_that_once_found_a_fault(path):
    verdict = judge(path.read_text())
    assert not verdict.skipped and not verdict.findings
