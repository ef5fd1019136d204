"""References with ints, lists, strings and calls of other ops, found in plain models."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, randn

import mylib
from tests.helpers import ALWAYS, fused, kernels_that_run

ONLY = ALWAYS | {"mylib.only": ["demo::op"]}


def declare(reference, *examples):
    """Gives the op, and a list of the arguments other than single tensors of each kernel call."""
    op, calls = mylib.fused_op("demo::op", examples=lambda: examples)(reference), []

    def kernel(*args):
        calls.append(tuple(x for x in args if not torch.is_tensor(x)))
        return reference(*args)

    op.kernel("cpu")(kernel)
    return op, calls


def conv_of_ints(x: Tensor, w: Tensor, stride: int, padding: int) -> Tensor:
    return F.conv2d(x, w, None, stride, padding).relu()


def conv_of_pairs(
    x: Tensor, w: Tensor, stride: tuple[int, int] = (1, 1), padding: tuple[int, int] = (0, 0)
) -> Tensor:
    return F.conv2d(x, w, None, stride, padding).relu()


def convolutions(settings):
    return lambda x, w: [F.conv2d(x, w, None, *setting).relu() for setting in settings]


@pytest.mark.parametrize("example", [(1, 1), (1, 0), (2, 2)])
def test_a_grid_of_strides_and_paddings(example):
    _, calls = declare(conv_of_ints, (randn(1, 3, 8, 8), randn(4, 3, 3, 3), *example))
    grid = list(itertools.product((1, 2, 3), (0, 1, 2)))
    model = convolutions([*grid, ((1, 2), 1)])
    report = fused(model, randn(2, 5, 9, 7), randn(6, 5, 3, 3), options=ONLY)
    assert report.counts() == {"demo::op": len(grid)}
    assert calls[-len(grid) :] == grid
    assert "stride" in report.near_misses()[0].reason


@pytest.mark.core
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_grid_of_pairs(dynamic):
    _, calls = declare(conv_of_pairs, (randn(1, 3, 8, 8), randn(4, 3, 3, 3), (1, 1), (1, 1)))
    grid = list(itertools.product([(1, 1), (1, 2), (3, 2)], [(0, 0), (2, 1)]))

    def model(x, w):
        return [
            F.conv2d(x, w, None, stride, padding).relu()
            for stride in [(1, 1), (1, 2), (3, 2)]
            for padding in [(0, 0), (2, 1)]
        ]

    report = fused(model, randn(2, 5, 9, 7), randn(6, 5, 3, 3), options=ONLY, dynamic=dynamic)
    assert report.counts() == {"demo::op": len(grid)}
    assert calls[-len(grid) :] == grid


def test_ints_whose_example_values_do_not_fit_the_site():
    def reference(
        x: Tensor, w: Tensor, size: int, dilation: int, groups: int, gain: float
    ) -> Tensor:
        return F.conv2d(x, w, None, 1, size // 2, dilation, groups).relu() * gain

    _, calls = declare(reference, (randn(1, 3, 8, 8), randn(4, 3, 3, 3), 3, 1, 1, 1.0))

    def model(x, w):
        return F.conv2d(x, w, None, 1, 1, 2, 4).relu() * 3

    assert fused(model, randn(2, 8, 9, 7), randn(4, 2, 3, 3), options=ONLY).counts()
    assert calls[-1] == (3, 2, 4, 3.0)


@pytest.mark.parametrize("example", [[-1], [0, 1]])
@pytest.mark.parametrize("dims", [[1], [0, 2], [0, 1, 3]])
def test_a_list_of_axes_has_any_length(example, dims):
    def reference(x: Tensor, dims: list[int]) -> Tensor:
        return x.exp().sum(dims)

    _, calls = declare(reference, (randn(3, 4, 5), example))
    assert fused(lambda x: x.exp().sum(dims), randn(2, 3, 4, 5), options=ONLY).counts()
    assert calls[-1] == (dims,)


@pytest.mark.parametrize("relu", [torch.relu, F.relu])  # Inductor moves the first into the `cat`
@pytest.mark.parametrize("count", [2, 3, 7])
def test_a_list_of_tensors_has_any_length(count, relu):
    def reference(xs: list[Tensor], dim: mylib.Axis) -> Tensor:
        return torch.cat(xs, dim).relu()

    _, calls = declare(reference, ([randn(2, 3), randn(4, 3)], 0))
    xs = [randn(3, 2 + index) for index in range(count)]
    report = fused(lambda *xs: relu(torch.cat(xs, 1)), *xs, options=ONLY)
    assert report.counts() == {"demo::op": 1}
    assert [x.shape for x in calls[-1][0]] == [x.shape for x in xs]


def test_lists_that_go_together_and_a_string():
    def reference(xs: list[Tensor], ws: list[Tensor], function: str) -> Tensor:
        return getattr(torch, function)(sum(x @ w for x, w in zip(xs, ws, strict=True)))

    op, calls = declare(reference, ([randn(2, 3)] * 2, [randn(3, 4)] * 2, "tanh"))

    def model(a, b, c, u, v, w):
        return (a @ u + b @ v + c @ w).tanh(), (b @ w + a @ v).sin()

    args = *(randn(5, 6) for _ in range(3)), *(randn(6, 7) for _ in range(3))
    assert fused(model, *args, options=ONLY).counts() == {"demo::op": 1}
    assert (len(calls[-1][0]), calls[-1][2]) == (3, "tanh")
    assert (result := mylib.check(op)).ok, result


def norm_and_product(x: Tensor, gain: Tensor, weight: Tensor, eps: float) -> Tensor:
    return mylib.ops.linear(mylib.ops.rms_norm(x, gain, eps), weight, None, "relu")


@pytest.mark.parametrize(
    "model",
    [
        lambda x, g, w: F.linear(F.rms_norm(x, [6], g, 1e-3), w).relu(),
        lambda x, g, w: (g * (x * (x.pow(2).mean(-1, True) + 1e-3).rsqrt()) @ w.T).relu(),
        lambda x, g, w: norm_and_product(x, g, w, 1e-3),
    ],
)
def test_a_reference_that_calls_built_in_ops(model):
    op, calls = declare(norm_and_product, (randn(3, 4), randn(4), randn(5, 4), 0.1))
    op.kernel("cpu")(lambda x, gain, weight, eps: calls.append(eps) or model_of(x, gain, weight))

    def model_of(x, gain, weight):
        return F.linear(F.rms_norm(x, [6], gain, 1e-3), weight).relu()

    args = randn(2, 3, 6), randn(6), randn(7, 6)
    assert fused(model, *args).counts() == {"demo::op": 1}
    assert calls[-1] == pytest.approx(1e-3)


def test_a_reference_that_calls_a_users_op_has_that_ops_patterns():
    @mylib.fused_op("demo::inner")
    def inner(x: Tensor) -> Tensor:
        return x.sin() * x.cos()

    def reference(x: Tensor) -> Tensor:
        return torch.ops.demo.inner(x).exp()

    def double_angle(x):
        return (2 * x).sin() / 2

    declare(reference, (randn(4, 4),))
    x = randn(3, 5)
    assert fused(lambda x: double_angle(x).exp(), x).counts() == {}
    inner.pattern(double_angle)
    assert fused(lambda x: double_angle(x).exp(), x).counts() == {"demo::op": 1}
    compiled = torch.compile(lambda x: (x.cos() * x.sin()).exp(), backend="mylib", options=ALWAYS)
    with kernels_that_run() as ran:
        torch.testing.assert_close(compiled(x), reference(x))
    assert "demo::op" in ran
