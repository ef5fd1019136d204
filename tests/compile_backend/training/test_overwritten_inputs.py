"""Inputs that the graph overwrites, and that Inductor would save in place of a sum with them."""

import pytest
import torch
from torch import randn

from mylib.compile_backend.recorder import Recorder
from tests.helpers import ALWAYS, assert_accurate, widened


def whole(x, r):
    y = (x @ x + r).sin() * (x @ x)
    r.add_(1)
    return y


def through_a_view(x, r):
    """Inductor removes the copy."""
    y = (x @ (r[1::2].T * 1)).sin()
    r.mul_(2).add_(1)
    return y


def with_a_gradient(x, r):
    """AOTAutograd leaves this write to its wrapper."""
    y = (x @ x + r).sin() * (x @ x)
    r.add_(x)
    return y


class Counts(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, count):
        ctx.save_for_backward(count.add_(1))
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        ctx.saved_tensors[0].add_(10)
        return grad * 2, None


def in_both_passes(x, r):
    return Counts.apply(x, r)


def step(function, inputs):
    x, r = (tensor.clone() for tensor in inputs)
    y = function(x.requires_grad_(), r)
    return y, *torch.autograd.grad(y.sum(), x), r


def require_eagers(function, backend, dynamic=False):
    inputs = randn(8, 8) / 2, randn(8, 8)
    compiled = torch.compile(function, backend=backend, options=ALWAYS, dynamic=dynamic)
    assert_accurate(step(compiled, inputs), step(function, inputs), step(function, widened(inputs)))


@pytest.mark.parametrize("function", [whole, through_a_view, with_a_gradient, in_both_passes])
def test_the_backward_pass_reads_the_old_values(function):
    require_eagers(function, Recorder())


@pytest.mark.parametrize(
    ("function", "dynamic"),
    [(through_a_view, True), pytest.param(whole, False, marks=pytest.mark.slow)],
)
def test_through_inductor(function, dynamic):
    require_eagers(function, "mylib", dynamic)
