"""Inputs that the graph overwrites, and that Inductor would save in place of a sum with them."""

import pytest
import torch
from torch import randn
from torch.utils.checkpoint import checkpoint

import mylib
from mylib.compile_backend import compilation, torch_private
from mylib.compile_backend.recorder import Recorder
from tests.compile_backend.test_second_attempts import bump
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


def beside_a_random_draw(x, r):
    """To save the generator's state, the partitioner makes a new output node."""
    return whole(x, r) + checkpoint(lambda x: x * (torch.rand(8) < 2), x, use_reentrant=False)


def after_a_custom_op(x, r):
    bump(r)
    y = x * (r / 3)
    r[..., 0] = 0.5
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


@pytest.mark.parametrize(
    "function", [whole, through_a_view, with_a_gradient, beside_a_random_draw, in_both_passes]
)
def test_the_backward_pass_reads_the_old_values(function):
    require_eagers(function, Recorder())


@pytest.mark.parametrize(
    ("function", "dynamic"),
    [
        (through_a_view, True),
        (after_a_custom_op, False),
        pytest.param(whole, False, marks=pytest.mark.slow),
    ],
)
def test_through_inductor(function, dynamic):
    require_eagers(function, "mylib", dynamic)


def test_a_cached_graph_that_only_returns_the_sum_is_not_taken():
    def returned(x, r):
        y = (x @ x + r).sin() * (x @ x)
        return r + x, y

    compiled = torch.compile(returned, backend="mylib", options=ALWAYS)
    sum(compiled(randn(8, 8, requires_grad=True), randn(8, 8))).sum().backward()
    require_eagers(with_a_gradient, "mylib")


@pytest.mark.parametrize("nodes", ["placeholder", "output"])
def test_a_renamed_field_ends_in_plain_inductor(monkeypatch, nodes):
    joint = compilation.Compilation._joint

    def renamed(self, graph):
        metas = [node.meta for node in graph.find_nodes(op=nodes)]
        hidden = [meta.pop("desc") for meta in metas]
        joint(self, graph)
        for meta, value in zip(metas, hidden, strict=True):
            meta["desc"] = value

    monkeypatch.setattr(compilation.Compilation, "_joint", renamed)
    compiled = torch.compile(torch.mm, backend="mylib", options={"mylib.select": "always"})
    with torch_private.uncached(), pytest.warns(mylib.FallbackWarning, match="plain Inductor"):
        compiled(randn(8, 8, requires_grad=True), randn(8, 8))
