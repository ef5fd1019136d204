"""Graphs that real Inductor compiled run as plans."""

import copy
import logging
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn, randn
from torch._dynamo.utils import counters

import mylib
from mylib.numerics.float64 import widened
from mylib.runtime.plan.instructions import Call, Invoke, Loop
from tests.helpers import ALWAYS, assert_accurate, kernels_that_run, python, with_gradients
from tests.runtime.wrappers import only_plans


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(32, 64), nn.Linear(64, 32)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        h = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-5)
        for _ in range(3):
            h = h * 0.5 + h.tanh()
        return x + self.down(self.up(h).relu())


def stack():
    return nn.Sequential(*(Layer() for _ in range(10))).eval()


def compiled(model, **kwargs):
    return torch.compile(model, backend="mylib", options=ALWAYS, **kwargs)


def instructions(plan, kind):
    return [step.instruction for step in plan.program.steps if type(step.instruction) is kind]


def assert_right(run, model, x):
    eager, exact = copy.deepcopy(model), copy.deepcopy(model).double()
    assert_accurate(run(x), eager(x), exact(x.double()))


@pytest.mark.core
@torch.no_grad()
def test_all_layers_run_as_one_plan_at_any_size_and_after_a_cache_hit(monkeypatch):
    for is_cached in (False, True):
        torch.compiler.reset()
        counters.clear()
        model = stack()
        run = compiled(model, dynamic=True)
        run(randn(5, 32))
        assert not is_cached or counters["aot_autograd"]["autograd_cache_hit"]
        version = model[3].calls._version
        with only_plans(monkeypatch) as plans, kernels_that_run() as ran:
            for rows in (5, 2, 77):
                assert_right(run, model, randn(rows, 32))
        assert len(plans) == 3 and len(instructions(plans[0], Invoke)) >= 9
        assert ran.count("mylib::linear") == 3 * 20
        assert model[3].calls == 4 and model[3].calls._version > version

    x = randn(4, 32)
    kept = run(x)
    before = kept.clone()
    model[2].up.weight.mul_(2)
    model[4].up.weight = nn.Parameter(randn(64, 32) / 8)
    model[6].down.weight.data = randn(32, 64) / 8
    with only_plans(monkeypatch):
        assert_right(run, model, x)
    assert torch.equal(kept, before)

    def serve(x):
        with torch.no_grad():
            return run(x)

    inputs = [randn(rows, 32) for rows in range(2, 30)]
    # On torch 2.11, concurrent calls under `dynamic=True` leave this setting changed.
    restored = torch._dynamo.config.patch(assume_static_by_default=True)
    with restored, ThreadPoolExecutor(4) as pool, only_plans(monkeypatch):
        assert all(map(torch.equal, pool.map(serve, inputs), map(run, inputs)))


@torch.no_grad()
def test_the_plan_reads_the_tensors_within_a_quantised_weight(monkeypatch):
    quantization = pytest.importorskip("torchao.quantization")
    model, x = stack(), randn(3, 32)
    quantization.quantize_(model, quantization.Int8WeightOnlyConfig())
    run = compiled(model)
    for _ in range(5):
        run(x)
    model[1].up.weight.scale = model[1].up.weight.scale * 3
    with only_plans(monkeypatch) as plans:
        torch.testing.assert_close(run(x), model(x))
    [plan] = plans
    assert {x.attributes for x in plan.program.inputs} >= {("qdata",), ("scale",)}


@pytest.mark.core
def test_both_passes_of_a_training_step(monkeypatch):
    def step(x, w):
        return (x @ w).softmax(-1).cumsum(0) * x.shape[0]

    args, run = (randn(6, 16), randn(16, 8)), compiled(step, dynamic=True)
    with only_plans(monkeypatch) as plans:
        got = with_gradients(run, args)
    assert_accurate(got, with_gradients(step, args), with_gradients(step, widened(args)))
    assert len(plans) == 2
    assert all(instructions(plan, Loop) and instructions(plan, Call) for plan in plans)


@pytest.mark.core
def test_aliases_errors_and_sizes_for_later_graphs(monkeypatch):
    def pick(x, index, divisor):
        return x[index // divisor] + 1

    def aliasing(x, index, divisor):
        return pick(x, index, divisor), x[1:]

    x, index, one = randn(5), torch.tensor([4, 0, 2]), torch.tensor(1)
    for function in (pick, aliasing):
        run = compiled(function, dynamic=True)
        first = run(x, index, one)
        with only_plans(monkeypatch):
            with pytest.raises(RuntimeError, match="index out of bounds"):
                run(x, index + 1, one)
            second = run(x, index, one)
        torch.testing.assert_close(second, function(x, index, one))
        if function is pick:
            assert vars(second) == vars(first) != {}
    assert second[1]._base is x


def branching(x):
    return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))


def reading(x):
    return x.nonzero()


@pytest.mark.parametrize(("function", "words"), [(branching, "branches"), (reading, "nonzero")])
@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True)
def test_reports_say_why_a_graph_runs_in_python(function, words, caplog):
    class Model(nn.Module):
        forward = staticmethod(function)

    line, model, x = "runs in Python between its kernels, since", Model(), randn(4)
    assert line in str(mylib.explain(function, x)) and words in str(mylib.explain(function, x))
    assert line not in str(mylib.explain(lambda x: x.sin(), x))
    mylib.compile(model, options=ALWAYS)
    with caplog.at_level(logging.INFO, "mylib"):
        for _ in range(3):
            torch.testing.assert_close(model(x), function(x))
    assert caplog.text.count(line) == 1 and line in str(mylib.status(model))
    assert function is reading or words in caplog.text


@pytest.mark.slow
def test_a_division_by_zero_beside_other_threads_loops():
    """In a process of its own, since from then on all loops run one at a time."""
    code = """
        import threading, torch

        def compiled(function):
            return torch.compile(function, backend="mylib", options={"mylib.strict": True})

        def other():
            while not done:
                add(ones)

        add, divide = compiled(lambda x: x + 1), compiled(lambda x, y: x // y)
        ones, done = torch.ones(1 << 16, dtype=torch.long), False
        divisors = ones.clone()
        add(ones), divide(ones, divisors)
        divisors[-1] = 0
        (thread := threading.Thread(target=other)).start()
        for _ in range(200):
            try:
                divide(ones, divisors)
            except RuntimeError as problem:
                print("ZeroDivisionError" in str(problem))
        done = True
    """
    assert python(code).stdout.split() == ["True"] * 200


@pytest.mark.core
@torch.no_grad()
def test_only_a_long_loop_ends_the_region(monkeypatch, two_threads):
    def model(x, w, image):
        y = (x @ w.T).flip(-1) @ w
        return y, (image * y).sin()

    args = randn(16, 384), randn(384, 384) / 20, randn(64, 1, 384)
    run = torch.compile(model, backend="mylib", options=ALWAYS | {"cpp.threads": 2})
    with only_plans(monkeypatch) as plans:
        assert_accurate(run(*args), model(*args), model(*widened(args)))
    [part] = plans
    assert [loop.is_parallel for loop in instructions(part, Loop)] == [False, True]
    assert [bool(call.resources) for call in instructions(part, Call)] == [True, True]
