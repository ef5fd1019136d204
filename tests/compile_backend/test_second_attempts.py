"""After a failure of ours, Inductor gets the graph as it was, subgraphs included."""

import pytest
import torch
import torch.nn.functional as F
from torch import randn

import mylib
from mylib.compile_backend import compilation, torch_private
from mylib_entry.backend import backend
from tests.helpers import assert_accurate, kernels_that_run, widened

LENIENT = {"mylib.select": "always"}


@torch.library.custom_op("demo_attempts::bump", mutates_args=("x",))
def bump(x: torch.Tensor) -> None:
    x.add_(1)


def bumped(x):
    copy = x.clone()
    bump(copy)
    return copy * x


region = torch.compiler.nested_compile_region(bumped)


def under_cond(x, w):
    with torch.no_grad():
        h = torch.cond(w[0, 0] < 9, bumped, lambda x: x * 2, (x,))
    return F.linear(h, w)


def in_a_region(x, w):
    return F.linear(region(x) + region(-x), w)  # a region that is used once is inlined


def step(function, x, w):
    x = x.clone()
    y = function(x, w)
    return y, x, *(torch.autograd.grad(y.sum(), w) if w.requires_grad else ())


def require_eagers(function, trains):
    args = randn(24, 16), (randn(16, 16) / 4).requires_grad_(trains)
    compiled = torch.compile(function, backend="mylib", options=LENIENT)
    with torch_private.uncached(), pytest.warns(mylib.FallbackWarning, match="planted"):
        got = step(compiled, *args)
    assert_accurate(got, step(function, *args), step(function, *widened(args)))


def broken(*_):
    raise KeyError("planted")


@pytest.mark.core
@pytest.mark.parametrize(
    ("function", "trains"),
    [
        (under_cond, True),
        pytest.param(under_cond, False, marks=pytest.mark.slow),
        (in_a_region, False),
    ],
)
def test_after_a_failure_in_our_pass(monkeypatch, function, trains):
    monkeypatch.setattr(compilation, "fuse", broken)
    require_eagers(function, trains)


@pytest.fixture
def fails_at_the_end(monkeypatch):
    monkeypatch.setattr(backend, "_warned", set())
    compile_graph = torch_private.compile_graph
    monkeypatch.setattr(torch_private, "compile_graph", lambda *args: broken(compile_graph(*args)))


@pytest.mark.core
@pytest.mark.usefixtures("fails_at_the_end")
def test_plain_inductor_gets_untouched_regions():
    require_eagers(in_a_region, False)


@pytest.mark.usefixtures("fails_at_the_end")
def test_plain_inductor_gets_none_of_our_ops():
    x = randn(8, 8, requires_grad=True)
    compiled = torch.compile(
        lambda x: x.flip(0).cumsum(0).flip(0), backend="mylib", options=LENIENT
    )
    with torch_private.uncached(), pytest.warns(mylib.FallbackWarning, match="plain Inductor"):
        compiled(x)
    with kernels_that_run() as ran:
        torch.testing.assert_close(compiled(x), x.flip(0).cumsum(0).flip(0))
    assert not ran
