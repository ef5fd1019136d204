"""The loss fused with its head."""

import pytest
import torch
import torch.nn.functional as F
from torch import randn

import mylib
from mylib.compile_backend.recorder import Recorder
from tests.compile_backend.training.reports import both, reasons
from tests.helpers import ALWAYS, assert_accurate, fused, kernels_that_run, trained, with_gradients
from tests.kernels.matrix import labels, weight


def widened(logits):
    return logits.float() if logits.itemsize < 4 else logits


def flat(logits, y, **keywords):
    return F.cross_entropy(widened(logits).reshape(-1, 301), y.reshape(-1), **keywords)


def weights_like(h):
    return torch.linspace(0.5, 2, 301, dtype=h.dtype, device=h.device)


LOSSES = {
    "plain": lambda h, w, b, y: flat(F.linear(h, w), y),
    "bias, per token": lambda h, w, b, y: flat(F.linear(h, w, b), y, reduction="none"),
    "by token count": lambda h, w, b, y: flat(h @ w.T, y, reduction="sum") / (y >= 0).sum(),
    "soft cap": lambda h, w, b, y: flat(torch.tanh(F.linear(h, w) / 3.0) * 3.0, y),
    "shifted": lambda h, w, b, y: flat(F.linear(h, w, b)[:, :-1].contiguous(), y[:, 1:]),
    "scaled logits": lambda h, w, b, y: flat(F.linear(h, w) * 0.3, y),
    "other steps": lambda h, w, b, y: flat(30 * torch.sigmoid(F.linear(h, w, b) / 7.5), y),
    "steps, then shifted": lambda h, w, b, y: flat(
        (F.linear(h, w, b) / 3).tanh()[:, :-1], y[:, 1:]
    ),
    "bias as a row": lambda h, w, b, y: flat(F.linear(h, w) + b[None].sin(), y),
    "smoothed": lambda h, w, b, y: flat(F.linear(h, w), y, label_smoothing=0.1),
    "class weights": lambda h, w, b, y: flat(
        F.linear(h, w), y.abs(), weight=weights_like(b), label_smoothing=0.25, ignore_index=100
    ),
    "classes second": lambda h, w, b, y: F.cross_entropy(F.linear(h, w).transpose(1, 2), y),
    "tied": lambda h, w, b, y: flat(F.linear(h + F.embedding(y.abs(), w), w), y),
    "log_softmax": lambda h, w, b, y: F.nll_loss(F.linear(h[0], w).log_softmax(-1), y[0]),
}
if hasattr(F, "linear_cross_entropy"):
    LOSSES["torch's own"] = lambda h, w, b, y: F.linear_cross_entropy(h[0], w, y[0], linear_bias=b)


def head():
    return randn(2, 9, 24), weight(301, 24), randn(301), labels((2, 9), 301)


@pytest.mark.parametrize("name", LOSSES)
def test_loss(name, target):
    assert trained(LOSSES[name], *head()).counts().keys() == both("linear_cross_entropy")


@pytest.mark.parametrize("name", LOSSES)
def test_loss_without_gradients_and_with_dynamic_shapes(name):
    assert fused(LOSSES[name], *head()).counts() == {"mylib::linear_cross_entropy": 1}
    report = trained(LOSSES[name], *head(), dynamic=True)
    assert report.counts().keys() == both("linear_cross_entropy")


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_only_a_scalar_loss_has_its_backward_inlined(reduction, dynamic):
    def function(h, w, b, y):
        return mylib.ops.linear_cross_entropy(h, w, y, b, reduction=reduction)

    options = {"mylib.select": "rules", "mylib.strict": True}
    report = trained(function, *head(), options=options, dynamic=dynamic)
    assert ("mylib::linear_cross_entropy_backward" in report.counts()) == (reduction == "none")
    assert ("inlined" in str(report)) == (reduction == "mean")


def test_loss_under_autocast(target):
    def function(h, w, b, y):
        with torch.autocast(h.device.type, torch.bfloat16, enabled=h.dtype != torch.float64):
            return F.cross_entropy(F.linear(h, w, b).flatten(0, 1), y.flatten())

    def direct(h, w, b, y):
        with torch.autocast(h.device.type, torch.bfloat16):
            return mylib.ops.linear_cross_entropy(h, w, y, b)

    args = head()
    recorder = Recorder()
    exact = with_gradients(function, [x.double() if x.is_floating_point() else x for x in args])
    for ours in (torch.compile(function, backend=recorder, options=ALWAYS), direct):
        with kernels_that_run() as ran:
            outputs, gradients = with_gradients(ours, args)
        assert set(ran) == both("linear_cross_entropy")
        assert outputs[0].dtype == torch.float32
        # The operands were rounded to bfloat16, so that is the precision to judge by.
        rounded = [[y.bfloat16() for y in ys] for ys in (outputs, gradients)]
        eager = [[y.bfloat16() for y in ys] for ys in with_gradients(function, args)]
        assert_accurate(rounded, eager, exact)


def test_returned_logits_are_kept_and_the_report_says_what_to_do():
    def function(h, w, b, y):
        logits = F.linear(h, w)
        return flat(logits, y), logits

    report = trained(function, *head())
    assert both("cross_entropy") <= report.counts().keys()
    assert "returns the loss alone" in reasons(report, "linear_cross_entropy")
    assert {"forward", "backward"} <= {d.stage for d in report.decisions if d.status == "fused"}


@pytest.mark.parametrize(
    "function",
    [
        lambda h, w, b, y: F.cross_entropy(F.linear(h[0], w), F.linear(h[1], w).softmax(-1)),
        lambda h, w, b, y: F.nll_loss(F.linear(h[0], w).log_softmax(0), y[0]),
        lambda h, w, b, y: F.nll_loss(F.linear(h[0], w).log_softmax(-1) * 2, y[0]),
        lambda h, w, b, y: flat(F.linear(h, w) * b, y),
        lambda h, w, b, y: flat(F.linear(h, w) * b[0], y),
        lambda h, w, b, y: flat(F.linear(h, w).flip(1), y),
    ],
)
def test_lookalikes_of_the_loss(function):
    assert "mylib::linear_cross_entropy" not in trained(function, *head()).counts()
