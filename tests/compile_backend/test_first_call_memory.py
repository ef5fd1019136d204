"""What a compile runs stays within one bound, however large the site."""

import pytest
import torch
import torch.nn.functional as F
from torch import randn
from torch._subclasses.fake_tensor import FakeTensorMode

import mylib
from mylib.compile_backend import memory
from mylib.compile_backend.select import timing

BOUND = 8 << 20
pytestmark = pytest.mark.usefixtures("verdict_folder")


def peak_of(call):
    """Of torch's allocator, which the library calls use too."""
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        result = call()
    events = [e for e in profile.kineto_results.events() if e.name() == "[memory]"]
    changes = [e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())]
    return max(torch.tensor(changes).cumsum(0)), result


def int8_layer(x, w, scale):
    return F.linear(x, w.float() * scale)


def causal(q):
    return F.scaled_dot_product_attention(q, q, q, is_causal=True)


SITES = {
    "attention": lambda: (causal, randn(1, 1, 4096, 16)),
    "conv": lambda: (lambda x, w: F.conv1d(x, w, padding=64), randn(1, 1, 30000), randn(1, 1, 129)),
    "linear": lambda: (F.linear, randn(2, 1024), randn(8192, 1024)),
    "int8_linear": lambda: (
        int8_layer,
        randn(2, 2048),
        torch.ones(4096, 2048, dtype=torch.int8),
        randn(4096, 1),
    ),
}


@pytest.mark.parametrize("select", ["auto", "always"])
@pytest.mark.parametrize("op", SITES)
def test_a_large_site_is_confirmed_compared_and_timed_at_smaller_sizes(op, select, monkeypatch):
    def race(contenders, device):
        for call in contenders:
            call()
        return [1e-3, 2e-3]

    monkeypatch.setattr(memory, "MOST_BYTES", BOUND)
    monkeypatch.setattr(timing, "race", race)
    function, *args = SITES[op]()
    options = {"mylib.select": select, "mylib.strict": True}
    peak, report = peak_of(lambda: mylib.explain(function, tuple(args), options=options))
    assert report.counts() == {f"mylib::{op}": 1}
    assert peak < 1.5 * BOUND


def test_the_estimate_counts_windows_and_frees_what_is_dropped():
    def chain(x):
        for _ in range(9):
            x = x.sin()

    with FakeTensorMode():
        assert memory.peak_bytes(chain, torch.empty(1000)) == 3 * 4000
        assert (
            memory.peak_bytes(F.conv1d, torch.empty(1, 1, 1099), torch.empty(1, 1, 100)) > 400_000
        )
