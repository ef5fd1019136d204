"""What the C++ kernels leave allocated."""

import ctypes
import sys

import pytest
import torch
from torch import randn
from torch._subclasses.fake_tensor import FakeTensorMode

import mylib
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
    usual = torch.get_num_threads()
    torch.set_num_threads(1)  # the profiler sees only this thread's memory
    try:
        with torch.autograd.profiler.profile(profile_memory=True) as profile:
            with_gradients(op, args)
    finally:
        torch.set_num_threads(usual)
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    assert max(event.nbytes() for event in events) > 32 << 20
    assert sum(event.nbytes() for event in events) < 16 << 20
    exact = with_gradients(op.reference, widened(args))
    assert_accurate(with_gradients(op, args), with_gradients(op.reference, args), exact)


@pytest.mark.skipif(sys.platform != "linux", reason="outputs are recycled only there")
def test_kernels_do_not_take_torchs_allocator_for_malloc():
    """On Arm it is mimalloc, whose blocks glibc cannot measure."""
    binary = mylib.ops.linear.kernels[0].body.build().read_bytes()
    assert b"madvise" in binary
    assert b"malloc_usable_size" not in binary


def test_direct_calls_of_new_sizes_add_nothing_to_torchs_cache_of_fakes():
    before = len(FakeTensorMode.cache)
    with kernels_that_run() as ran:
        for rows in range(1001, 1011):
            mylib.ops.linear(randn(rows, 13), randn(3, 13))
    assert "mylib::linear" in ran
    assert len(FakeTensorMode.cache) == before
