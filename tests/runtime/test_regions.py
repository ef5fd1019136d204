"""Small kernels share one parallel region and one arena."""

import ctypes
import signal
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import randn
from torch.utils._python_dispatch import TorchDispatchMode

from tests.runtime.test_calls import python_op
from tests.runtime.wrappers import planned

pytestmark = pytest.mark.core

LINEAR = "x = torch.ops.mylib.linear__cpp.steps(x, [w], 'x + a0', [b], 'float')\n"
WIDTH = 384


def operands(rows=1, width=WIDTH):
    return randn(rows, width), randn(width, width) / width**0.5, randn(width)


class Places(TorchDispatchMode):
    """For each op, whether OpenMP says that it is within a parallel region."""

    def __init__(self):
        super().__init__()
        self.inside = []
        self._openmp = ctypes.CDLL(torch._C.__file__)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.inside.append(bool(self._openmp.omp_in_parallel()))
        return op(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    ("rows", "width", "expected"),
    [(1, WIDTH, [True, True, False, True]), (100, WIDTH, [False] * 4), (1, 64, [False] * 4)],
    ids=["a token", "a prompt", "too little work"],
)
def test_which_steps_run_in_the_region(rows, width, expected, two_threads):
    plan, _ = planned("x, w, b", 2 * LINEAR + "x = aten.sin.default(x)\n" + LINEAR + "return (x,)")
    inputs = operands(rows, width)
    with Places() as places:
        plan.run(inputs)
    assert places.inside == expected


@pytest.mark.parametrize("count", [1, 2, 7, 33])
def test_any_number_of_threads_gives_pythons_bits(count):
    torch.set_num_threads(count)
    body = (4 * LINEAR + "x = aten.sin.default(x)\n") * 3 + "return (x,)"
    plan, python = planned("x, w, b", body)
    for rows in (1, 3, 20):
        inputs = operands(rows)
        assert torch.equal(plan.run(inputs)[0], python([*inputs])[0])


def test_results_that_are_kept_or_viewed_are_not_reused(two_threads):
    views = "kept = x\n" + LINEAR + "view = reinterpret_tensor(x, (4,), (1,), 8)\n"
    body = LINEAR + views + "viewed = aten.alias.default(view)\n" + 4 * LINEAR
    plan, python = planned("x, w, b", body + "return (kept, viewed, x)", [True] * 3)
    calls = [operands() for _ in range(3)]
    results = [plan.run(inputs) for inputs in calls]
    for inputs, outputs in zip(calls, results, strict=True):
        assert all(map(torch.equal, outputs, python([*inputs])))
    storages = [weakref.ref(y.untyped_storage()) for y in results[-1]]
    del results, outputs
    assert not any(storage() is not None for storage in storages)


@pytest.mark.parametrize("keep", [torch.Tensor.detach, torch.Tensor.numpy, lambda x: x])
def test_what_an_op_keeps_is_not_reused(keep, two_threads):
    kept = []

    def op(x):
        kept.append((keep(x), x.clone()))
        return x + 1

    with python_op(op):
        body = (2 * LINEAR + "x = torch.ops.plans.op.default(x)\n") * 3 + "return (x,)"
        planned("x, w, b", body)[0].run(operands())
    assert len(kept) == 3
    assert all(torch.equal(torch.as_tensor(x), copy) for x, copy in kept)


def test_layers_reuse_their_temporaries(two_threads):
    def allocations(layers):
        plan, _ = planned("x, w, b", layers * LINEAR + "return (x,)")
        inputs = operands()
        plan.run(inputs)
        with torch.profiler.profile(profile_memory=True) as profile:
            plan.run(inputs)
        events = profile.profiler.kineto_results.events()
        return sum(x.name() == "[memory]" and x.nbytes() > 0 for x in events)

    assert 0 < allocations(2) == allocations(20)


def test_an_error_within_the_region(two_threads):
    plan, python = planned("x, w, b, c", LINEAR + LINEAR.replace("[b]", "[c]") + "return (x,)")
    x, w, b = operands()
    with pytest.raises(RuntimeError, match="does not broadcast"):
        plan.run((x, w, b, b[1:]))
    assert torch.equal(plan.run((x, w, b, b))[0], python([x, w, b, b])[0])


def test_ctrl_c_within_the_region(two_threads):
    """The handler runs outside it."""
    plan, _ = planned("x, w, b", 400 * LINEAR + "return (x,)")
    inputs, seen = operands(16, 2048), []

    def handler(*_):
        seen.append(ctypes.CDLL(torch._C.__file__).omp_in_parallel())
        raise KeyboardInterrupt

    def interrupt():
        time.sleep(0.02)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    usual = signal.signal(signal.SIGUSR1, handler)
    try:
        with torch.autograd.profiler.profile() as profile, pytest.raises(KeyboardInterrupt):
            threading.Thread(target=interrupt).start()
            plan.run(inputs)
            time.sleep(60)
    finally:
        signal.signal(signal.SIGUSR1, usual)
    assert seen == [0]
    assert sum("linear" in event.name for event in profile.function_events) < 400


def test_calls_from_several_threads(two_threads):
    plan, python = planned("x, w, b", 6 * LINEAR + "return (x,)")

    def serve(inputs):
        [expected] = python([*inputs])
        return all(torch.equal(plan.run(inputs)[0], expected) for _ in range(50))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(serve, [operands(rows) for rows in range(1, 9)]))
