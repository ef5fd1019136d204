"""A short run of the random programs, and proof that their judge sees faults."""

import os
import random
import re
import warnings
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import mylib
from mylib.compile_backend.recorder import Recorder
from mylib.registry.declare import catalog
from tests.helpers import python
from tests.random_graphs import judging
from tests.random_graphs.building import plain, seeds_of, source_of
from tests.random_graphs.judging import Verdict, judge
from tests.random_graphs.oracle import DRAWS
from tests.random_graphs.rounding import RandomRounding
from tests.random_graphs.running import verdict_of, verdicts
from tests.random_graphs.situations import FORCED, MISHAPS
from tests.random_graphs.spellings import OPS
from tests.random_graphs.summary import Summary


def test_every_matched_op_has_several_spellings():
    matched = {name for name in mylib.ops.__all__ if catalog.find(name).spec.match}
    assert {name for name, op in OPS.items() if len(op.spellings) > 1} == matched


QUICK = "linear", "conv"  # they have the ties, the zero taps and the crops


@pytest.mark.parametrize(
    "op", [pytest.param(op, marks=() if op in QUICK else pytest.mark.slow) for op in OPS]
)
def test_each_spelling_fuses_until_it_is_mutated(op):
    for spelling in OPS[op].spellings:
        source = replace(plain(random.Random(0), op, spelling), dtype="float32").source()
        verdict = judge(source)
        assert f"mylib::{op}" in verdict.fused and not verdict.findings, source


def require_no_findings(seeds):
    found = [verdict_of(seed) for seed in seeds]
    failures = [f"# {x.findings}\n{x.source}" for x in found if x.findings]
    assert not failures, "\n".join(failures)
    return found


def test_random_programs_agree_with_eager():
    found = require_no_findings(next(seeds_of(op, FORCED)) for op in OPS if OPS[op].weight > 1)
    assert any(x.fused for x in found)


def test_random_programs_agree_under_default_options():
    found = require_no_findings(next(seeds_of(op, "timings won")) for op in QUICK)
    assert any(x.fused for x in found)


@pytest.mark.slow
def test_many_random_programs_agree_with_eager():
    found = require_no_findings(range(300))
    assert sum(x.met_its_mishap for x in found) > 3


WITH_A_SUBGRAPH = """
import torch
DTYPE = torch.float32
DYNAMIC = False
CALLS = [{}]

def branch(x):
    y = x.clone()
    torch.ops.random_graphs.bump(y)
    return y * x

def forward(x, w):
    return [torch.cond(w[0, 0] < 9, branch, torch.neg, (x,)) @ w.T]

def call(forward):
    x, w = torch.randn(24, 64), torch.randn(64, 64) / 8
    return dict(x=x, w=w), forward(x, w)
"""


@pytest.mark.parametrize("situation", MISHAPS)
def test_each_mishap_happens_and_is_survived(situation):
    verdict = judge(f"{WITH_A_SUBGRAPH}SITUATION = {situation!r}")
    assert verdict.met_its_mishap and not verdict.findings and not verdict.inductors_own


def test_a_seed_alone_makes_the_program():
    sources = [source_of(seed) for seed in range(6)]
    torch.manual_seed(1)
    assert [source_of(seed) for seed in reversed(range(6))] == sources[::-1]
    assert len(set(sources)) == 6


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
    "an input written": (lambda x, y: y + 0 * x.data.mul_(1 + 1e-7), {"input"}),
    "other strides": (lambda x, y: y.T.contiguous().T, {"strides"}),
    "a gradient leaked": (lambda x, y: y + (x - x.detach()), {"gradient"}),
    "another dtype": (lambda x, y: y.double(), {"dtype"}),
    "an error": (lambda x, y: y.view(11), {"error"}),
    "a warning": (fall_back, {"warning"}),
}


@pytest.mark.parametrize("in_baseline_too", [False, True])
@pytest.mark.parametrize("name", FAULTS)
def test_the_judge_sees_a_planted_fault(name, in_baseline_too, monkeypatch):
    fault, kinds = FAULTS[name]

    def faulty(module, inputs, options=None):
        return lambda *args: [fault(args[-1], *module(*args))]

    monkeypatch.setattr(judging, "Recorder", lambda: faulty)
    if in_baseline_too:
        monkeypatch.setattr(judging, "inductor_without_code", faulty)
    verdict = judge(PROGRAM)
    assert verdict.findings.keys() == (set() if in_baseline_too else kinds)
    assert verdict.inductors_own.keys() == (kinds if in_baseline_too else set())


OF_TWO_MATRICES = """
import torch
DTYPE = torch.float32
DYNAMIC = False
CALLS = [{{}}]

def forward(x, w):
    return [{}]

def call(forward):
    x, w = {}
    return dict(x=x, w=w), forward(x, w)
"""
NORMAL = "torch.randn(2, 64, 64)"
WHOLE = "torch.randint(-4, 5, [2, 64, 64]).float()"
HUGE = "torch.randn(64, 64).index_fill(1, torch.tensor(63), 1e9), torch.randn(64, 64).triu()"
SPARSE = "torch.rand(2, 64, 64) * (torch.rand(2, 64, 64) < 0.1)"
INFINITE = "torch.rand(64, 64).put(torch.tensor(0), torch.tensor(torch.inf)), torch.eye(64)"

# name: (the program, its inputs, what a faulty backend computes)
RARE_FAULTS = {
    "a flipped tie": ("(x @ w / 41).floor()", WHOLE, "(x @ w * (1 / 41)).floor()"),
    "a tie in float64": (
        "(x / 10 * 7 > w * 0.7) * w",
        WHOLE,
        "(x.double() / 10 * 7 > w * 0.7) * w",
    ),
    "a leak through a zero": ("x @ w", HUGE, "x @ (w + 1e-9)"),
    "a lost zero": ("x @ w", SPARSE, "x @ w + 1e-9"),
    "a lost sign": ("x @ w + 1e-9", SPARSE, "x @ w - 1e-9"),
    "an infinity for a NaN": ("x @ w", INFINITE, "(x @ w).nan_to_num(torch.inf, torch.inf)"),
    "a rounding between sums": ("(x @ w).half().float() @ w", NORMAL, "x @ w @ w"),
}


def judge_with(monkeypatch, program, inputs, computed, draws=range(DRAWS)):
    """With a backend that computes something else on these draws."""

    def faulty(module, _, options):
        def run(x, w):
            if torch.initial_seed() not in draws:
                return module(x, w)
            return [eval(computed, {"torch": torch, "x": x, "w": w})]

        return run

    monkeypatch.setattr(judging, "Recorder", lambda: faulty)
    return judge(OF_TWO_MATRICES.format(program, inputs))


@pytest.mark.parametrize("name", RARE_FAULTS)
def test_the_judge_sees_a_fault_that_one_draw_shows(name, monkeypatch):
    verdict = judge_with(monkeypatch, *RARE_FAULTS[name], draws=[5])
    assert verdict.findings.keys() == {"value"} and "draw 5" in verdict.findings["value"]


def test_a_refused_draw_is_no_evidence(monkeypatch):
    inputs = NORMAL + " if torch.initial_seed() == {} else None"
    assert judge_with(monkeypatch, "x @ w", inputs.format(5), "x @ w + 1").findings
    assert judge_with(monkeypatch, "x @ w", inputs.format(DRAWS), "x @ w + 1").skipped


@pytest.mark.parametrize(
    "jump", ["({}).half().float()", "({} * 1000).floor()", "((h := {}) * 0.1 * 10 != h).float()"]
)
def test_a_jump_that_another_order_of_summing_tips_is_no_finding(jump, monkeypatch):
    programs = jump.format("x @ w"), jump.format("(x.double() @ w.double()).float()")
    x, w = eval(NORMAL)
    one, other = (eval(program, {"x": x, "w": w}) for program in programs)
    assert ((one - other).abs() > 1e-4 * one.abs().clamp(min=1)).any()
    verdict = judge_with(monkeypatch, programs[0], NORMAL, programs[1])
    assert not verdict.findings and not verdict.skipped


def test_rounding_moves_the_gradient_of_a_certain_label():
    def gradient():
        logits = torch.tensor([[30.0, 0.0]], requires_grad=True)
        loss = torch.nn.functional.cross_entropy(logits, torch.tensor([0]))
        return torch.autograd.grad(loss, logits)[0][0, 0].item()

    assert gradient() == 0
    with RandomRounding(0) as mode:
        assert 0 < abs(mode.from_the_call_of(gradient)()) < 1e-6


def test_the_judge_counts_graphs(monkeypatch):
    class Specializing(Recorder):
        def __call__(self, module, inputs, options):
            int(inputs[0])  # guards on the length
            return super().__call__(module, inputs, options=options)

    monkeypatch.setattr(judging, "Recorder", Specializing)
    assert judge(PROGRAM).findings == {"graphs": "2 graphs, where 1 would do"}


def test_the_summary_counts_the_situations():
    summary = Summary()
    summary.add(0, Verdict())
    summary.add(1, Verdict({"value": ""}, situation="a failed build", met_its_mishap=True))
    assert re.search(r"a failed build +1 +0 +1\n", str(summary))
    assert "1 under default options with Inductor, 1 with a finding" in str(summary)


@pytest.mark.slow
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
