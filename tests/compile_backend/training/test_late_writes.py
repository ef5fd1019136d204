"""Tensors that change between an op and its backward pass, where eager does not mind."""

import pytest
import torch
import torch.nn.functional as F
from torch import randn
from torch._dynamo.utils import counters
from torch.utils._pytree import tree_map_only

import mylib
from mylib.compile_backend.recorder import Recorder
from mylib.compile_backend.training import joint_pass
from tests.helpers import ALWAYS, assert_accurate, kernels_that_run, noise_like, widened
from tests.kernels.matrix import labels, weight


def grouped(q, keys, values):
    wide = (x[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2) for x in (keys, values))
    return F.scaled_dot_product_attention(q, *wide).sin()


def by_hand(q, k, bias, keep):
    return (q @ k.mT / 4 + bias).masked_fill(~keep, -1e4).softmax(-1) @ k


def int8_layer(x, w, scale):
    return F.linear(x, w.to(x.dtype) * scale)


def head(h, w, b, y):
    return F.cross_entropy(F.linear(h, w, b)[:, :-1].flatten(0, 1), y[:, 1:].flatten())


def cloned_first(q, cache):
    return F.scaled_dot_product_attention(q, cache.clone(), cache * 1).sin()


def int8(*shape):
    return torch.randint(-99, 99, shape, dtype=torch.int8)


def masked_inputs():
    return randn(2, 9, 16), randn(2, 9, 16), randn(9, 9), randn(9, 9) > -1


def head_inputs():
    return randn(2, 9, 24), weight(301, 24), randn(301), labels((2, 9), 301)


# name: (function, inputs of which the first trains, the one that is overwritten, an op that runs)
CASES = {
    "cache": (grouped, lambda: (randn(1, 4, 8, 16), *randn(2, 1, 2, 8, 16)), 1, "attention"),
    "cloned cache": (cloned_first, lambda: tuple(randn(2, 1, 2, 8, 16)), 1, "attention"),
    "bias": (by_hand, masked_inputs, 2, "attention"),
    "mask": (by_hand, masked_inputs, 3, "attention"),
    "int8": (int8_layer, lambda: (randn(8, 64), int8(32, 64), randn(32, 1)), 1, "int8_linear"),
    "scale": (int8_layer, lambda: (randn(8, 64), int8(32, 64), randn(32, 1)), 2, "int8_linear"),
    "head's bias": (head, head_inputs, 2, "linear_cross_entropy"),
    "labels": (head, head_inputs, 3, "linear_cross_entropy"),
}


def overwrite(x):
    x.copy_(x.flip(-1))


def step(function, inputs, afterwards):
    first, *rest = tree_map_only(torch.Tensor, torch.clone, inputs)
    out = function(first.requires_grad_(), *rest)
    afterwards(out, first, *rest)
    return out, *torch.autograd.grad(out, first, noise_like([out])), *rest


def require_eagers(function, inputs, op, backend, afterwards=lambda *_: None):
    compiled = torch.compile(function, backend=backend, options=ALWAYS)
    step(compiled, inputs, afterwards)
    with kernels_that_run() as ran:
        got = step(compiled, inputs, afterwards)
    exact = step(function, widened(inputs), afterwards)
    assert_accurate(got, step(function, inputs, afterwards), exact)
    assert f"mylib::{op}" in ran


def with_write(function, index, breaks=False):
    def writing(*args):
        out = function(*args)
        if breaks:
            torch._dynamo.graph_break()
        overwrite(args[index])
        return out

    return writing


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("writer", ["the graph", "the next graph", "the caller"])
def test_an_input_is_overwritten(name, writer):
    function, inputs, index, op = CASES[name]
    if writer == "the caller":
        require_eagers(function, inputs(), op, Recorder(), lambda _, *xs: overwrite(xs[index]))
    else:
        require_eagers(with_write(function, index, writer != "the graph"), inputs(), op, Recorder())


@pytest.mark.core
@pytest.mark.parametrize("name", ["cache", "scale"])
def test_through_inductor(name):
    function, inputs, index, op = CASES[name]
    require_eagers(with_write(function, index), inputs(), op, "mylib")
    require_eagers(function, inputs(), op, "mylib", lambda _, *xs: overwrite(xs[index]))


@pytest.mark.parametrize("returned", [lambda y: y, torch.clone, lambda y: y * 1])
def test_the_caller_changes_the_result(returned):
    def function(*args):
        return returned(by_hand(*args))

    require_eagers(function, masked_inputs(), "attention", Recorder(), lambda y, *_: y.mul_(2))


def test_what_eager_saves_for_a_dead_end_is_not_safe():
    def function(v, k):
        with torch.no_grad():
            q = v.view_as(v)
        return (q @ k.mT).softmax(-1) @ v

    inputs = tuple(randn(2, 2, 9, 16))
    require_eagers(function, inputs, "attention", Recorder(), lambda y, v, k: overwrite(k))


UNCOUNTED = {
    "data": lambda k: k.data,
    "unsafe view": lambda k: torch.ops.aten._unsafe_view(k, k.shape),
    "unsafe chunk": lambda k: k.unsafe_chunk(1)[0],
    "unsafe split": lambda k: torch.unsafe_split(k, 2)[0],
    "unsafe sizes": lambda k: k.unsafe_split_with_sizes([2])[0],
}


@pytest.mark.parametrize("alias", UNCOUNTED)
def test_a_site_is_declined_if_eager_would_not_notice_a_write(alias):
    def function(q, k):
        return (q @ UNCOUNTED[alias](k).mT).softmax(-1) @ q

    args = randn(2, 9, 16, requires_grad=True), randn(2, 9, 16)
    report = mylib.explain(function, args, options=ALWAYS)
    assert "hides from autograd" in str(report)
    assert "mylib::attention" not in report.counts()


@pytest.mark.core
def test_a_write_behind_data_gives_eagers_gradient():
    def function(q, k):
        return (q @ k.data.mT / 4).softmax(-1) @ q

    inputs = tuple(randn(2, 2, 2, 9, 16))
    compiled = torch.compile(function, backend="mylib", options=ALWAYS)
    runs = (compiled, inputs), (function, inputs), (function, widened(inputs))
    assert_accurate(*(step(*run, lambda y, q, k: overwrite(k)) for run in runs))


@pytest.mark.parametrize("name", ["cache", "int8", "scale"])
def test_data_that_eager_does_not_save_is_copied(name):
    function, inputs, index, op = CASES[name]

    def on_data(first, *rest):
        return function(first, *(x.data for x in rest))

    require_eagers(on_data, inputs(), op, Recorder(), lambda _, *xs: overwrite(xs[index]))


@pytest.mark.filterwarnings("ignore:Error detected in")
def test_a_write_that_eager_refuses_is_refused():
    def function(q, k):
        return F.scaled_dot_product_attention(q, k, k)

    inputs = tuple(randn(2, 1, 2, 8, 16))
    compiled = torch.compile(with_write(function, 1), backend=Recorder(), options=ALWAYS)
    for run in (with_write(function, 1), compiled):
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            step(run, inputs, lambda *_: None)


LARGE = {
    "attention": lambda: (by_hand, *randn(2, 8, 192, 16), randn(8, 192, 192), randn(192) > -1),
    "int8_linear": lambda: (int8_layer, randn(4, 1024), int8(2048, 1024), randn(2048, 1) / 99),
}


@pytest.mark.parametrize("op", LARGE)
def test_a_large_parameter_is_overwritten(op):
    plain, *inputs = LARGE[op]()
    index = 2 if op == "attention" else 1

    def run(function, inputs):
        args = [x.clone() for x in inputs]
        args[index] = torch.nn.Parameter(args[index], requires_grad=False)
        out = function(args[0].requires_grad_(), *args[1:])
        overwrite(args[index].data)
        return torch.autograd.grad(out, args[0], noise_like([out]))

    with kernels_that_run() as ran:
        got = run(torch.compile(plain, backend=Recorder(), options=ALWAYS), inputs)
    assert_accurate(got, run(plain, inputs), run(plain, widened(inputs)))
    assert f"mylib::{op}" in ran


@pytest.mark.parametrize("rows", [torch.tensor([5, 900, 7]), slice(40, 48)], ids=["index", "slice"])
def test_of_a_byte_table_only_the_rows_that_are_read_are_copied(rows):
    def function(w, data):
        return F.linear(data[rows].to(w.dtype) / 255, w).square()

    inputs = randn(10, 64), torch.randint(256, (1000, 64), dtype=torch.uint8)
    with torch.autograd.profiler.profile(record_shapes=True) as profile:
        compiled = torch.compile(function, backend=Recorder(), options=ALWAYS)
        got = step(compiled, inputs, lambda y, w, data: overwrite(data))
    runs = (function, inputs), (function, widened(inputs))
    assert_accurate(got, *(step(*run, lambda y, w, data: overwrite(data)) for run in runs))
    copies = [e for e in profile.kineto_results.events() if e.name() == "mylib_runtime::snapshot"]
    assert 0 < max(e.shapes()[0][0] for e in copies) <= 8


def snapshots_in(function, *args):
    compiled = torch.compile(function, backend=Recorder(), options=ALWAYS)
    compiled(*args)
    with torch.autograd.profiler.profile() as profile:
        compiled(*args)
    return sum(e.name() == "mylib_runtime::snapshot" for e in profile.kineto_results.events())


def test_only_what_eager_does_not_save_is_copied():
    q, k, bias, _ = masked_inputs()
    q, k = q.requires_grad_(), k.requires_grad_()
    assert snapshots_in(lambda q: F.scaled_dot_product_attention(*[q[None]] * 3), q) == 0
    assert snapshots_in(lambda *xs: by_hand(*xs, bias > 0).sin(), q, k, bias) == 1
    assert snapshots_in(lambda q, k, b: by_hand(q, k, b.sin(), b > 0).sin(), q, k, bias) == 0


def test_a_large_copy_is_declined(monkeypatch):
    monkeypatch.setattr(joint_pass, "_LARGEST_COPY", 1 << 20)
    args = randn(512, 1024, requires_grad=True), labels((512,), 1024)
    report = mylib.explain(lambda *xs: F.cross_entropy(*xs), args, options={"mylib.strict": True})
    assert "would need a copy of 2 MB" in str(report)
    assert not report.counts()


@pytest.mark.core
def test_a_fused_training_graph_is_cached(monkeypatch):
    def function(q):
        return F.scaled_dot_product_attention(q, q, q).transpose(1, 2).sin()

    counters.clear()
    for _ in range(2):
        torch.compiler.reset()
        compiled = torch.compile(function, backend="mylib", options=ALWAYS)
        with kernels_that_run() as ran:  # the second time, no pass runs
            compiled(randn(2, 2, 9, 16, requires_grad=True)).sum().backward()
        monkeypatch.setattr(joint_pass, "JointGraph", None)
    assert "mylib::attention_backward" in ran
    assert counters["aot_autograd"]["autograd_cache_bypass"] == 0
    assert counters["aot_autograd"]["autograd_cache_hit"] >= 1
