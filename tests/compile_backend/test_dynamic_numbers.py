"""A size or a float that Inductor leaves dynamic costs no further graph."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, randn
from torch._dynamo.utils import counters

import mylib
from mylib.compile_backend.recorder import Recorder
from tests.helpers import ALWAYS, assert_accurate, kernels_that_run, widened, with_gradients
from tests.kernels.matrix import labels, weight


def loss_inputs():
    return randn(11, 24), weight(301, 24), labels((11,), 301)


def qkv(length=19):
    return [randn(2, 2, length, 16) for _ in range(3)]


# name: (function of its inputs and a number, the inputs, the op that must run)
CASES = {
    "temperature": (
        lambda x, w, y, t: F.cross_entropy(x @ w.T / t, y),
        loss_inputs,
        "linear_cross_entropy",
    ),
    "scale": (lambda q, k, v, t: (q @ k.mT * t / 4).softmax(-1) @ v, qkv, "attention"),
    "soft cap": (lambda q, k, v, t: ((q @ k.mT / t).tanh() * t).softmax(-1) @ v, qkv, "attention"),
    "epilogue": (
        lambda x, w, t: (F.linear(x, w) * t).tanh() + (1 - t),
        lambda: (randn(7, 33), weight(20, 33)),
        "linear",
    ),
    "eps": (
        lambda x, w, t: x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + t) * w,
        lambda: (randn(7, 33), randn(33)),
        "rms_norm",
    ),
}


def require_eagers(compiled, function, args, op, training):
    def call(function, args):
        return with_gradients(function, args) if training else function(*args)

    call(compiled, args)
    with kernels_that_run() as ran:
        got = call(compiled, args)
    assert_accurate(got, call(function, args), call(function, widened(args)))
    assert op in ran


def graphs_for(function, calls, op, training, backend, dynamic=None):
    compiled = torch.compile(function, backend=backend, options=ALWAYS, dynamic=dynamic)
    counters.clear()
    for args in calls:
        require_eagers(compiled, function, args, op, training)
    return counters["stats"]["unique_graphs"]


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("training", [False, True])
def test_a_float_that_starts_at_one(name, training):
    function, inputs, op = CASES[name]
    calls = [(*inputs(), number) for number in (1.0, 0.5, 2.5)]
    assert graphs_for(function, calls, f"mylib::{op}", training, Recorder(), dynamic=True) == 1


@pytest.mark.core
@pytest.mark.parametrize(("name", "training"), [("temperature", True), ("scale", False)])
def test_five_values_make_two_graphs_under_inductor(name, training):
    function, inputs, op = CASES[name]
    calls = [(*inputs(), number) for number in (0.5, 0.7, 1.0, 1.3, 2.0)]
    assert graphs_for(function, calls, f"mylib::{op}", training, "mylib") == 2


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("backend", [Recorder, lambda: "mylib"])
def test_a_scale_from_a_marked_length(backend, training):
    def function(q, k, v):
        return (q @ k.mT / k.shape[-2]).softmax(-1) @ v

    compiled = torch.compile(function, backend=backend(), options=ALWAYS)
    counters.clear()
    for length in (19, 7, 40):
        args = [x.requires_grad_(training) for x in qkv(length)]
        for x in args:
            torch._dynamo.mark_dynamic(x, 2)
        with kernels_that_run() as ran:
            got, expected = compiled(*args), function(*args)
            if training:
                got, expected = ((y, *torch.autograd.grad(y.sum(), args)) for y in (got, expected))
        torch.testing.assert_close(got, expected)
        assert ("mylib::attention_backward" if training else "mylib::attention") in ran
    assert counters["stats"]["unique_graphs"] == 1


def test_a_dynamic_float_under_the_cpp_wrapper():
    function, inputs, op = CASES["scale"]
    options = ALWAYS | {"cpp_wrapper": True}
    compiled = torch.compile(function, backend="mylib", options=options, dynamic=True)
    for number in (0.5, 2.0):
        require_eagers(compiled, function, (*inputs(), number), f"mylib::{op}", False)


def test_a_number_that_only_happens_to_be_the_ops():
    def function(x, w, half):
        return half * (h := x @ w.T) * (1 + torch.erf(h / math.sqrt(2)))

    calls = [(randn(9, 24), weight(16, 24), half) for half in (0.5, 0.25)]
    assert graphs_for(function, calls, "mylib::linear", False, Recorder(), dynamic=True) == 1


def declare(**rules):
    @mylib.fused_op("demo::wave")
    def wave(x: Tensor, gain: float = 1.0) -> Tensor:
        return (x * gain).sin().cos()

    calls = []
    wave.kernel("cpu", **rules)(lambda x, gain: calls.append(len(x)) or wave.reference(x, gain))
    return wave, calls


def test_a_kernels_conditions_are_asked_in_each_call():
    def function(x, gain):
        return (x * gain).sin().cos()

    _, calls = declare(supports=lambda x, gain: x.shape[0] % 4 == 0 and gain > 0)
    compiled = torch.compile(function, backend=Recorder(), options=ALWAYS, dynamic=True)
    counters.clear()
    for rows, gain in [(8, 2.0), (9, 2.0), (12, -1.0), (16, 3.0)]:
        x = randn(rows, 5)
        torch.testing.assert_close(compiled(x, gain), function(x, gain))
    assert (calls, counters["stats"]["unique_graphs"]) == ([8, 16], 1)


def test_a_matcher_that_takes_a_number_as_fixed_is_declined():
    def function(x, gain):
        return (x * gain).sin().cos()

    wave, calls = declare()

    @wave.matcher(anchor="mul")
    def _(term):
        out = term.then(lambda h: h.sin().cos())
        return out and mylib.Found(out, x=term.args[0], gain=float(term.args[1]))

    recorder, x = Recorder(), randn(4, 5)
    compiled = torch.compile(function, backend=recorder, options=ALWAYS, dynamic=True)
    for gain in (2.0, 3.0):
        torch.testing.assert_close(compiled(x, gain), function(x, gain))
    assert "changes from call to call" in str(recorder.report())
    assert not calls


def test_a_reference_that_goes_by_size_does_not_match_a_dynamic_graph():
    @mylib.fused_op("demo::head")
    def head(x: Tensor) -> Tensor:
        return x.sin().cos() if x.shape[0] <= 8 else x.sin()

    head.kernel("cpu")(head.reference)
    compiled = torch.compile(
        lambda x: x.sin().cos(), backend=Recorder(), options=ALWAYS, dynamic=True
    )
    counters.clear()
    for x in (randn(5), randn(20)):
        torch.testing.assert_close(compiled(x), x.sin().cos())
    assert counters["stats"]["unique_graphs"] == 1


@pytest.mark.parametrize("use", [lambda x, f: torch.layer_norm(x, (5,), eps=f), torch.clamp_max])
def test_a_float_that_must_be_a_constant_costs_no_second_trace(use):
    class Counting(Recorder):
        def __call__(self, *args, **kwargs):
            graphs.append(args[0])
            return super().__call__(*args, **kwargs)

    graphs, x = [], randn(4, 5)
    compiled = torch.compile(lambda x, f, g: use(x, f) * g, backend=Counting(), dynamic=True)
    for f, g in ((0.5, 2.5), (0.5, 3.5), (0.25, 3.5)):
        torch.testing.assert_close(compiled(x, f, g), use(x, f) * g)
    assert len(graphs) == 2


def test_the_loss_is_found_where_labels_have_symbols_of_their_own():
    def loss(hidden, weight, labels):
        logits = torch.nn.functional.linear(hidden, weight)
        return torch.nn.functional.cross_entropy(logits.view(-1, 300), labels.view(-1))

    args, recorder = (randn(2, 9, 32), randn(300, 32), torch.randint(300, (2, 9))), Recorder()
    for x in args[::2]:
        torch._dynamo.maybe_mark_dynamic(x, [0, 1])
    compiled = torch.compile(loss, backend=recorder, options=ALWAYS)
    torch.testing.assert_close(compiled(*args), loss(*args))
    assert recorder.report().counts() == {"mylib::linear_cross_entropy": 1}
    other = *args[:2], args[2].view(3, 6)
    torch.testing.assert_close(compiled(*other), loss(*other))
