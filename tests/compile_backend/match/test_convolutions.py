"""What a convolution takes with it, and how its layout passes through a graph."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn
from torch._inductor import metrics

import mylib
from mylib.compile_backend.recorder import Recorder
from mylib.compile_backend.rewrite.rewriter import Rewriter
from tests.helpers import (
    ALWAYS,
    assert_accurate,
    fused,
    kernels_that_run,
    trained,
    widened,
    with_gradients,
)


@pytest.fixture
def graphs(monkeypatch):
    """For each graph that was rewritten: its calls of `conv`, and the names of its other ops."""
    seen, close = [], Rewriter.close

    def record(self):
        close(self)
        nodes = [node for node in self.graph.nodes if node.op == "call_function"]
        calls = [node for node in nodes if "mylib.conv" in str(node.target)]
        others = [str(node.target).split(".")[1:2] for node in nodes if node not in calls]
        seen.extend([(calls, [name for part in others for name in part])] if calls else [])

    monkeypatch.setattr(Rewriter, "close", record)
    return seen


def norm(channels, **how):
    layer = nn.BatchNorm2d(channels, **how).eval()
    for values in (layer.running_mean, layer.running_var, *layer.parameters()):
        values.data.uniform_(0.5, 2)
    return layer


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv2d(3, 32, 5, 2, 2), norm(32), nn.ReLU(), nn.MaxPool2d(3, 1, 1)
        )
        self.each = nn.Sequential(nn.Conv2d(32, 32, 3, 1, 1, groups=32), norm(32), nn.Hardswish())
        self.excite = nn.Conv2d(32, 32, 1)
        self.last = nn.Sequential(nn.Conv2d(32, 32, 3, 1, 1, bias=False), norm(32))

    def forward(self, x):
        x = self.stem(x)
        h = self.each(x)
        h = h * self.excite(h.mean((2, 3), keepdim=True)).sigmoid()
        return (self.last(h) + x).relu()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("affine", [True, False])
def test_a_batch_norm_and_an_activation_leave_nothing_behind(dtype, affine, graphs):
    def block(x, w, mean, variance, *others):
        return F.hardswish(F.batch_norm(F.conv2d(x, w), mean, variance, *others))

    x = randn(2, 9, 8, 5).movedim(-1, 1)
    args = [x, randn(7, 5, 3, 3), *torch.rand(2 + 2 * affine, 7) + 0.5]
    fused(block, *(arg.to(dtype, copy=True) for arg in args))
    [([call], others)] = graphs
    assert set(others) <= {"convert_element_type"}  # to their own type
    assert len(call.args[7]) == 2 + 2 * affine and call.args[9] == "hardswish(x)"


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_causal_convolution(dynamic, graphs, target):
    weight = nn.Parameter(randn(6, 1, 4))

    def causal(x):
        y = F.conv1d(x.mT, weight.to(x.dtype), padding=3, groups=6)
        return F.silu(y[..., : x.shape[1]]).mT

    fused(causal, randn(2, 11, 6), dynamic=dynamic)
    [([call], _)] = graphs
    assert call.args[4] == (3, 0) and call.args[9] == "silu(x)"


def as_norm(h, a, b):
    return (h - a[:, None, None]) * (b.abs() + 1e-3).rsqrt()[:, None, None]


LOOKALIKES = {
    "a crop past the padding": lambda h, a, b: h[..., :-2].relu(),
    "a crop at the start": lambda h, a, b: h[..., 1:].relu(),
    "a crop of the rows": lambda h, a, b: h[:, :, :-1].relu(),
    "a stepped crop": lambda h, a, b: h[..., ::2].relu(),
    "a norm along the columns": lambda h, a, b: (h - a) * (b.abs() + 1e-3).rsqrt(),
    "a norm along the rows": lambda h, a, b: (h - a[:, None]) * (b.abs() + 1).rsqrt()[:, None],
    "a norm with a bias alone": lambda h, a, b: as_norm(h, a, b) + a[:, None, None],
    "a norm whose input is used": lambda h, a, b: as_norm(h, a, b) + h,
    "a norm whose input is returned": lambda h, a, b: (as_norm(h, a, b), h),
    "a mean that is added": lambda h, a, b: (h + a[:, None, None]) * b.exp()[:, None, None],
    "a norm in training mode": lambda h, a, b: F.batch_norm(h, None, None, a, b, True),
    "positions": lambda h, a, b: h.tril() + torch.arange(6),
    "a reshape": lambda h, a, b: h.flatten(0, 1).relu() * a[:, None],
    "a view of the strides": lambda h, a, b: h.relu().as_strided((5, 7), (3, 1)),
}


@pytest.mark.parametrize("name", LOOKALIKES)
def test_lookalikes(name):
    def function(x, w, a, b):
        return LOOKALIKES[name](F.conv2d(x, w, padding=1), a, b)

    report = fused(function, randn(2, 6, 6, 6), randn(6, 6, 3, 3), randn(6), randn(6))
    assert report.counts() == {"mylib::conv": 1}


@pytest.mark.parametrize(
    "pad, padding",
    [
        (lambda x: F.pad(x, (1, 2, 0, 3)), [0, 3, 1, 2]),
        (lambda x: F.pad(x, (1, 1)), [0, 1]),
        (lambda x: F.pad(x, (1, 1), value=1.0), [0, 0]),
        (lambda x: F.pad(x, (-1, 2)), [0, 0]),
        (lambda x: F.pad(x[:, 1:], (0, 0, 0, 0, 1, 0)), [0, 0]),
    ],
)
def test_only_zeros_beside_the_image_are_padding(pad, padding, graphs):
    fused(lambda x, w: F.conv2d(pad(x), w), randn(2, 4, 7, 8), randn(5, 4, 3, 3))
    assert list(graphs[0][0][0].args[4]) == padding


def causal(x, w):
    return F.conv1d(x.mT, w, padding=3, groups=len(w))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: F.silu(causal(x, w).mT[:, :11]),
        lambda x, w: causal(x, w).transpose(1, 2)[:, :-3].relu() * x,
    ],
)
def test_a_crop_after_a_transpose(function, graphs):
    assert fused(function, randn(2, 11, 16), randn(16, 1, 4)).counts() == {"mylib::conv": 1}
    [([call], others)] = graphs
    assert list(call.args[4]) == [3, 0] and set(others) <= {"permute", "clone"}


def upsampling(x, w, depthwise, down, up, out):
    h = F.conv_transpose2d(x, w, stride=2, padding=1, output_padding=1).relu()
    h = F.hardswish(F.conv2d(h, depthwise, padding=1, groups=48))
    gate = F.hardsigmoid(F.conv2d(F.conv2d(h.mean((2, 3), keepdim=True), down).relu(), up))
    return F.conv2d(h * gate, out)


def upsampling_args():
    shapes = (8, 48, 3, 3), (48, 1, 3, 3), (12, 48, 1, 1), (48, 12, 1, 1), (24, 48, 1, 1)
    x = randn(2, 8, 5, 7).contiguous(memory_format=torch.channels_last)
    return x, *(randn(shape) / 3 for shape in shapes)


def test_a_transposed_convolution_and_a_squeeze_and_excite_need_no_loop():
    args = upsampling_args()
    compiled = torch.compile(
        upsampling, backend="mylib", options=ALWAYS | {"fx_graph_cache": False}
    )
    metrics.reset()
    with torch.no_grad(), kernels_that_run() as ran:
        got = compiled(*args)
    assert ran.count("mylib::conv") >= 5 and metrics.generated_kernel_count == 0
    assert_accurate(got, upsampling(*args), upsampling(*widened(args)))


@pytest.mark.parametrize(
    ("pool", "is_taken"),
    [
        (nn.MaxPool2d(3, 2, 1), True),
        (nn.AvgPool2d(2), True),
        (nn.MaxPool2d(3, 2, ceil_mode=True), False),
        (nn.MaxPool2d(2, dilation=2), False),
        (nn.AvgPool2d(3, 2, 1, count_include_pad=False), False),
    ],
)
def test_pooling_joins_the_call(pool, is_taken, graphs):
    fused(lambda x, w: pool(F.conv2d(x, w).relu()), randn(2, 3, 12, 14), randn(16, 3, 3, 3))
    assert ["pooled" in str(call.target) for call in graphs[0][0]] == [is_taken]


@torch.no_grad()
def test_under_freezing_a_weight_is_packed_once():
    model, x = Network(), randn(2, 3, 20, 24)
    with torch._inductor.config.patch(freezing=True):
        report = mylib.explain(model, x, options=ALWAYS)
        compiled = torch.compile(model, backend="mylib", options=ALWAYS)
        compiled(x)
        with torch.profiler.profile() as profile:
            got = compiled(x)
    assert sum("packed once" in decision.reason for decision in report.decisions) == 4
    assert not any("frozen_weight" in event.name for event in profile.events())
    assert_accurate(got, model(x), copy.deepcopy(model).double()(x.double()))


def test_a_squeeze_and_excite_in_training():
    assert trained(upsampling, *upsampling_args()).counts()["mylib::conv"] >= 5


@pytest.mark.parametrize(
    "axes, function", [(2, lambda x, w: F.conv_transpose2d(x, w, groups=2)), (3, F.conv3d)]
)
def test_what_is_left_to_inductor(axes, function):
    report = fused(function, randn(2, 4, *[5] * axes), randn(4, 4, *[3] * axes))
    assert not report.counts() and "left to Inductor" in report.decisions[0].reason


def test_the_only_copy_is_of_the_result(graphs):
    with torch.no_grad():
        torch.compile(Network(), backend=Recorder(), options=ALWAYS)(randn(2, 3, 20, 24))
    [(calls, others)] = graphs
    assert len(calls) == 4 and others.count("clone") == 1


def test_results_keep_eagers_strides_and_share_its_memory():
    def function(x, w):
        h = F.conv2d(x, w).relu()
        return h, h[:, 1:3], h.permute(0, 2, 3, 1), F.avg_pool2d(h, 2), torch.cat([h, h], 1)

    args = randn(2, 4, 8, 8), randn(6, 4, 3, 3)
    got = torch.compile(function, backend=Recorder(), options=ALWAYS)(*args)
    assert [y.stride() for y in got] == [y.stride() for y in function(*args)]
    assert len({y.untyped_storage().data_ptr() for y in got[:3]}) == 1


@pytest.mark.core
def test_through_inductor_at_other_sizes_and_with_changed_parameters():
    model = Network()
    compiled = torch.compile(model, backend="mylib", options=ALWAYS, dynamic=True)
    with torch.no_grad():
        compiled(randn(2, 3, 20, 24))
        for values in model.last[0].weight, model.last[1].running_var, model.stem[1].bias:
            values.data.mul_(2)
        x = randn(4, 3, 31, 17)
        with torch.compiler.set_stance("fail_on_recompile"), kernels_that_run() as ran:
            got = compiled(x)
        assert ran == ["mylib::conv"] * 4 and got.is_contiguous()
        assert_accurate(got, model(x), copy.deepcopy(model).double()(x.double()))


def step(x, w, b, v):
    h = F.batch_norm(F.conv2d(x, w, stride=2, padding=1), None, None, training=True).tanh()
    return F.conv2d(h, v, b, padding=1) + h


def step_arguments():
    return randn(3, 5, 13, 11), randn(32, 5, 3, 3) / 6, randn(32), randn(32, 32, 3, 3) / 17


@pytest.mark.parametrize("frozen, gradients", [((), 4), ((0,), 3), ((0, 1, 2), 1)])
def test_training(frozen, gradients):
    report = trained(step, *step_arguments(), frozen=frozen)
    stages = [decision.stage for decision in report.decisions if decision.status == "fused"]
    assert stages == ["forward"] * 2 + ["backward"] * gradients


def test_training_through_inductor():
    compiled, args = torch.compile(step, backend="mylib", options=ALWAYS), step_arguments()
    with_gradients(compiled, args)
    with kernels_that_run() as ran:
        got = with_gradients(compiled, args)
    assert ran == ["mylib::conv"] * 6
    assert_accurate(got, with_gradients(step, args), with_gradients(step, widened(args)))
