"""How the Triton kernels are chosen. The clock is replaced, so the interpreter will do."""

import pytest
import torch
import torch.nn.functional as F
from torch import randn

import mylib
from mylib.compile_backend import torch_private
from mylib.compile_backend.select import timing
from mylib.compile_backend.torch_private import compile_with_inductor
from mylib.kernels.loss import rules as loss_rules
from mylib.kernels.ssm import gated_delta_step
from tests.compile_backend.match.test_experts import library, routed
from tests.compile_backend.select.test_selection import AUTO, RULES, clock
from tests.helpers import fused, trained

__all__ = ["clock"]

pytestmark = [pytest.mark.triton, pytest.mark.usefixtures("triton_target", "verdict_folder")]

WINS, LOSES = [1e-3, 2e-3], [2e-3, 1e-3]


def scan(x):
    return x.flip(0).cumsum(0).flip(0)


def capped(q):
    return (5 * torch.tanh(q @ q.mT / 20)).softmax(-1) @ q


def loss(logits, target):
    return F.cross_entropy(logits, target)


SITES = {
    "reverse_cumsum": lambda: (scan, randn(64, 32)),
    "attention": lambda: (capped, randn(1, 2, 20, 16).half()),
    "cross_entropy": lambda: (loss, randn(4, 256), torch.arange(4)),
}


@pytest.fixture(autouse=True)
def small_sites(monkeypatch):
    """Few logits count as many, and the baseline stays eager."""
    monkeypatch.setattr(loss_rules, "_FEWEST_LOGITS_ON_CUDA", 1024)
    monkeypatch.setattr(torch_private, "compile_with_inductor", lambda function, _: function)


@pytest.mark.parametrize("run", [fused, trained])
@pytest.mark.parametrize("seconds", [WINS, LOSES], ids=["wins", "loses"])
@pytest.mark.parametrize("name", SITES)
def test_a_kernel_without_figures_must_win_its_timing(name, seconds, run, clock):
    clock.seconds = seconds
    report = run(*SITES[name](), options=AUTO)
    assert clock.count > 0
    assert (f"mylib::{name}" in report.counts()) == (seconds is WINS)


@pytest.mark.parametrize("run", [fused, trained])
@pytest.mark.parametrize("name", SITES)
def test_and_no_rule_takes_it(name, run, clock):
    report = run(*SITES[name](), options=RULES)
    assert (clock.count, report.counts()) == (0, {})
    assert "only where it was timed faster" in str(report)


def test_the_delta_rules_single_step_is_timed(clock):
    q, k, v = (randn(1, 2, 16) / 4 for _ in range(3))
    args = q, k, v, -torch.rand(1, 2), torch.rand(1, 2), randn(1, 2, 16, 16)
    report = fused(gated_delta_step.reference, *args, options=AUTO)
    assert report.counts() == {"mylib::gated_delta": 1}
    assert "took 1 ms, Inductor 2 ms" in str(report)


def test_bitsandbytes_is_timed(clock):
    bnb = pytest.importorskip("bitsandbytes")
    layer = bnb.nn.Linear4bit(64, 32, compute_dtype=torch.float32, quant_type="nf4")
    layer = layer.to(torch.get_default_device())
    with torch.no_grad():
        report = mylib.explain(layer, randn(3, 64), options=AUTO)
    assert report.counts() == {"mylib::linear": 1}
    assert "took 1 ms, the library calls" in str(report)


def test_a_small_site_is_not_timed(clock):
    assert "too small" in str(fused(scan, randn(8, 8), options=AUTO))
    assert clock.count == 0


def test_a_step_whose_reference_does_not_fit_in_memory_is_fused(monkeypatch):
    def race(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(timing, "race", race)
    assert "mylib::attention" in trained(*SITES["attention"](), options=AUTO).counts()


@pytest.mark.parametrize("run", [fused, trained])
def test_a_gpu_that_lacks_the_shared_memory_declines_the_site(run, monkeypatch):
    from triton.runtime.errors import OutOfResources

    def launch(*_, **__):
        raise OutOfResources(120_000, 101_376, "shared memory")

    last = "triton_forward" if run is fused else "triton_backward"
    monkeypatch.setattr(f"mylib.kernels.attention.{last}.launch", launch)
    with pytest.warns(mylib.FallbackWarning, match="shared memory"):
        report = run(*SITES["attention"](), options={"mylib.select": "always"})
    assert "mylib::attention" not in report.counts()
    assert "out of resource: shared memory" in str(report)


def test_experts_are_timed_against_the_models_own_nodes_through_inductor(monkeypatch):
    raced = []

    def race(contenders, device):
        raced.append([call() for call in contenders])
        return WINS

    monkeypatch.setattr(timing, "race", race)
    monkeypatch.setattr(torch_private, "compile_with_inductor", compile_with_inductor)
    layer, weights = library("grouped_mm")
    report = fused(layer, *routed(9), *weights, options=AUTO | {"mylib.only": ["experts"]})
    assert report.counts() == {"mylib::experts": 1}
    ((ours, theirs),) = raced
    assert theirs[0].shape == ours.shape
