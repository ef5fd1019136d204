"""Results that are views with gaps in eager, as after a causal convolution's crop."""

import pytest
import torch
import torch.nn.functional as F
from torch import randn

from mylib.compile_backend.recorder import Recorder
from tests.helpers import ALWAYS, assert_accurate, kernels_that_run, widened


def cropped(x, w):
    return F.conv1d(x, w, padding=3)[..., : x.shape[-1]]


def cropped_later(x, w):
    return F.conv1d(x, w, padding=3).relu()[..., : x.shape[-1]].unsqueeze(0)[0]


def frames(y):
    """The last frame of each row reaches into the gap."""
    return y.as_strided((*y.shape[:2], y.shape[2] // 4, 6), (y.stride(0), y.stride(1), 4, 1))


def require_eagers(function, backend, dynamic=False):
    args = randn(2, 32, 64), randn(32, 32, 4)
    compiled = torch.compile(function, backend=backend, options=ALWAYS, dynamic=dynamic)
    with torch.no_grad():
        compiled(*args)
        with kernels_that_run() as ran:
            got = compiled(*args)
    eager = function(*args)
    assert_accurate(got, eager, function(*widened(args)))
    assert [y.stride() for y in got] == [y.stride() for y in eager]
    assert "mylib::conv" in ran


@pytest.mark.parametrize("crop", [cropped, cropped_later])
@pytest.mark.parametrize("reader", [frames, lambda y: y], ids=["as_strided", "the caller"])
def test_gaps_are_kept_where_they_show(crop, reader):
    require_eagers(lambda x, w: [reader(crop(x, w))], Recorder())


@pytest.mark.core
@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_through_inductor(dynamic):
    def function(x, w):
        return frames(cropped(x, w)).sum(-1), frames(cropped_later(x, -w)).sum(-1), cropped(-x, w)

    require_eagers(function, "mylib", dynamic)


def test_a_result_in_eagers_layout_is_saved_and_not_computed_again():
    def block(x, w, shift):
        h = F.conv2d(x, w, padding=1) * w.sum() + shift[1]
        return h * h.sigmoid(), h

    def gradient(function):
        torch.manual_seed(0)
        x, w = randn(3, 4, 9, 10).requires_grad_(), (randn(13, 4, 3, 3) / 8).requires_grad_()
        shift = torch.nn.Parameter(randn(2, 3, 13, 9, 10))
        y, _ = function(x, w, shift)
        shift.data.zero_()  # eager does not save it
        return torch.autograd.grad(y.sum(), x)

    with kernels_that_run() as ran:
        got = gradient(torch.compile(block, backend=Recorder(), options=ALWAYS))
    assert "mylib::conv" in ran
    torch.testing.assert_close(got, gradient(block), rtol=1e-3, atol=1e-3)
