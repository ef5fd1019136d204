"""What the C++ kernels leave allocated."""

import ctypes
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import randn
from torch._subclasses.fake_tensor import FakeTensorMode

import mylib
from benchmarks.memory import peak_bytes
from mylib.registry.definition.advice import Take
from mylib.registry.host import machine
from mylib.registry.schema.signature import bind
from tests.helpers import assert_accurate, kernels_that_run, python, widened, with_gradients


@pytest.mark.skipif(not hasattr(ctypes.CDLL(None), "mallinfo2"), reason="it asks glibc")
def test_short_lived_threads_leave_no_scratch_behind():
    code = """
        import ctypes, threading, time, os, torch, mylib

        class Info(ctypes.Structure):
            _fields_ = [(f"field{i}", ctypes.c_size_t) for i in range(10)]

        mallinfo = ctypes.CDLL(None).mallinfo2
        mallinfo.restype = Info
        torch.set_num_threads(2)
        x, w = torch.randn(256, 1024), torch.randn(4096, 1024)

        def in_use_after(calls):
            tasks = len(os.listdir("/proc/self/task"))
            for _ in range(calls):
                thread = threading.Thread(target=mylib.ops.linear, args=(x, w))
                thread.start()
                thread.join()
            for _ in range(1000):  # destructors run after `join` returns
                if len(os.listdir("/proc/self/task")) > tasks:
                    time.sleep(0.01)
            info = mallinfo()
            return info.field4 + info.field7  # mapped blocks, and blocks of the heaps

        with torch.autograd.profiler.profile() as profile:
            mylib.ops.linear(x, w)
        assert any(e.name() == "mylib::linear__cpp" for e in profile.kineto_results.events())
        before = in_use_after(2)
        print(in_use_after(20) - before)
    """
    assert int(python(code).stdout) < 4 << 20


def test_attention_releases_large_scratch():
    args = randn(1, 2, 20, 16), randn(1, 2, 40_000, 16), randn(1, 2, 40_000, 16)
    op = mylib.ops.attention
    with kernels_that_run() as ran:
        with_gradients(op, [x[:, :, :20] for x in args])
    assert "mylib::attention_backward" in ran
    torch.set_num_threads(1)  # the profiler sees only this thread's memory
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        with_gradients(op, args)
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    assert max(event.nbytes() for event in events) > 32 << 20
    assert sum(event.nbytes() for event in events) < 16 << 20
    exact = with_gradients(op.reference, widened(args))
    assert_accurate(with_gradients(op, args), with_gradients(op.reference, args), exact)


@pytest.mark.skipif(sys.platform != "linux", reason="outputs are recycled only there")
def test_kernels_do_not_take_torchs_allocator_for_malloc():
    """On Arm it is mimalloc, whose blocks glibc cannot measure."""
    binary = mylib.ops.linear.implementation.kernels[0].body.build().read_bytes()
    assert b"madvise" in binary
    assert b"malloc_usable_size" not in binary


def test_direct_calls_of_new_sizes_add_nothing_to_torchs_cache_of_fakes():
    before = len(FakeTensorMode.cache)
    with kernels_that_run() as ran:
        for rows in range(1001, 1011):
            mylib.ops.linear(randn(rows, 13), randn(3, 13))
    assert "mylib::linear" in ran
    assert len(FakeTensorMode.cache) == before


def _peak_of_a_step(function, x, weight, target):
    """With the gradients, and the losses' kernels that ran."""

    def step():
        trained = [tensor for tensor in (x, weight) if tensor.requires_grad]
        return torch.autograd.grad(function(x, weight, target), trained)

    with kernels_that_run() as ran:
        gradients = step()
    return peak_bytes(step) + sum(gradient.nbytes for gradient in gradients), ran


@pytest.mark.parametrize(
    ("dtype", "tokens", "trains_head", "kernel"),
    [
        (torch.float16, 64, True, "cross_entropy"),
        (torch.float16, 768, False, "linear_cross_entropy"),
        (torch.float16, 128, False, "cross_entropy"),
        (torch.float32, 256, True, "linear_cross_entropy"),
    ],
)
def test_a_loss_needs_no_more_memory_than_inductor(dtype, tokens, trains_head, kernel):
    """Inductor holds the logits and the gradients, and writes the logits' gradient over them."""

    def loss(x, weight, target):
        return F.cross_entropy(F.linear(x, weight).float(), target)

    if dtype == torch.float32 and not machine.is_vectorised():
        kernel = "cross_entropy"  # the portable head is declined for its speed
    x, weight = randn(tokens, 64).to(dtype), (randn(16384, 64) / 8).to(dtype)
    args = x.requires_grad_(), weight.requires_grad_(trains_head), torch.randint(16384, (tokens,))
    options = {"mylib.select": "rules", "mylib.strict": True}
    compiled = torch.compile(loss, backend="mylib", options=options)
    peak, ran = _peak_of_a_step(compiled, *args)
    assert f"mylib::{kernel}" in ran
    logits = tokens * len(weight) * x.element_size()
    assert peak < logits + x.nbytes + trains_head * weight.nbytes + (1 << 20)
    assert_accurate(compiled(*args), loss(*args), loss(*widened(args)))


@pytest.mark.parametrize(
    ("tokens", "trains_head", "is_taken"),
    [(4096, True, False), (16384, True, True), (4096, False, True)],
)
def test_the_rule_for_cuda_counts_the_float32_gradient(tokens, trains_head, is_taken):
    op = mylib.ops.linear_cross_entropy.implementation
    x, weight = (torch.empty(n, 4096, dtype=torch.bfloat16, device="meta") for n in (tokens, 10**5))
    target = torch.empty(tokens, dtype=torch.int64, device="meta")
    inputs = bind(op.spec, (x, weight, target), {})
    (kernel,) = (kernel for kernel in op.saving.kernels if kernel.spec.device == "cuda")
    advice = kernel.advice(op.saving.convention.arguments(inputs, [True, trains_head]))
    assert advice == Take() if is_taken else "more memory" in advice.reason
