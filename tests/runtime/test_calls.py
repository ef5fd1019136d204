"""What happens around and within one call of a plan."""

import contextlib
import os
import signal
import threading
import time
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import randn
from torch.overrides import BaseTorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

from mylib.runtime.plan.native import Plan
from mylib.runtime.plan.planned import Planned
from mylib.runtime.plan.translation import translate
from tests.helpers import python
from tests.runtime.wrappers import planned, wrapper

pytestmark = pytest.mark.core

PRODUCT = """
    y = empty_strided_cpu((n, 4), (4, 1), torch.float32)
    extern_kernels.mm(x, w, out=y)
    return (y,)
"""


@contextlib.contextmanager
def python_op(function, schema="(Tensor x) -> Tensor"):
    with torch.library._scoped_library("plans", "FRAGMENT") as library:
        library.define(f"op{schema}")
        library.impl("op", function, "CPU")
        yield


def test_each_call_has_outputs_of_its_own_and_holds_nothing():
    plan, _ = planned("x, w, n", PRODUCT)
    w, inputs = torch.nn.Parameter(randn(4, 4)), [randn(rows, 4) for rows in (3, 3, 8, 0)]
    outputs = [plan.run((x, w, len(x)))[0] for x in inputs]
    for x, y in zip(inputs, outputs, strict=True):
        assert not y.requires_grad
        torch.testing.assert_close(y, x @ w)
    storages = [weakref.ref(x.untyped_storage()) for x in (w, *inputs, *outputs)]
    del w, inputs, outputs, x, y
    assert not any(storage() is not None for storage in storages)


class Subclass(torch.Tensor):
    pass


def test_calls_that_need_python():
    plan, _ = planned("x, w, n", PRODUCT)
    x, w = randn(3, 4), randn(4, 4)
    for other in (x.as_subclass(Subclass), x.to("meta"), x.to_sparse(), None, 3):
        assert plan.run((other, w, 3)) is None
    for other in (3.0, True, x, 1 << 70):
        assert plan.run((x, w, other)) is None
    assert plan.run((x, w)) is None
    with BaseTorchFunctionMode():
        assert plan.run((x, w, 3)) is None
    with torch._C.DisableTorchFunctionSubclass():
        assert plan.run((x.as_subclass(Subclass), w, 3)) is not None


def test_profilers_and_dispatch_modes_see_each_op():
    plan, _ = planned("x, w, n", PRODUCT)
    inputs = randn(3, 4), randn(4, 4), 3
    with torch.autograd.profiler.profile() as profile, FlopCounterMode(display=False) as counter:
        assert plan.run(inputs)
    assert "aten::mm" in {event.name for event in profile.function_events}
    assert counter.get_total_flops() == 2 * 3 * 4 * 4


def test_tensors_are_freed_after_their_last_use():
    seen, alive = [], []

    def op(x):
        alive.append([storage() is not None for storage in seen])
        seen.append(weakref.ref(x.untyped_storage()))
        return x + 1

    body = "x = torch.ops.plans.op.default(x)\n" * 3 + "return (x,)"
    with python_op(op):
        plan, _ = planned("x", body)
        assert plan.run([torch.zeros(1)])[0] == 3
    assert alive[-1] == [False, False]


def test_a_weight_that_gets_new_memory_midway():
    w = torch.nn.Parameter(torch.ones(1 << 20))

    def op(x):
        w.data = torch.zeros(1)
        return torch.full((1 << 20,), 7.0)  # it would reuse the freed memory

    body = "y = torch.ops.plans.op.default(x)\nreturn (reinterpret_tensor(w, (4,), (1,), 99),)"
    with python_op(op):
        plan, _ = planned("x, w", body)
        assert plan.run((randn(1), w))[0].tolist() == [1] * 4


def test_errors_and_warnings_reach_python():
    class Own(Exception):
        pass

    def op(x):
        if x.sum() > 0:
            raise Own("from the op")
        return x + 1

    body = "y = torch.ops.plans.op.default(x)\nreturn (aten.index_select.default(y, 0, i),)"
    with python_op(op):
        plan, _ = planned("x, i", body)
        with pytest.raises(Own, match="from the op"):
            plan.run((torch.ones(2), torch.tensor([0])))
        with pytest.raises(IndexError):
            plan.run((torch.zeros(2), torch.tensor([5])))
        assert plan.run((torch.zeros(2), torch.tensor([1])))[0] == 1
    plan, _ = planned("x", "return (aten.var.correction(x),)")
    with pytest.warns(UserWarning, match="degrees of freedom"):
        plan.run((randn(1),))
    with warnings.catch_warnings(), pytest.raises(UserWarning):
        warnings.simplefilter("error")
        plan.run((randn(1),))


def test_ctrl_c_ends_a_call_between_two_kernels():
    step = "aten.add_.Scalar(count, 1); aten.sort.default(x)\n"
    plan, _ = planned("x, count", step * 1000 + "return ()", ())
    count = torch.zeros(())

    def interrupt():
        while count == 0:
            time.sleep(0.001)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    usual = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        threading.Thread(target=interrupt).start()
        with pytest.raises(KeyboardInterrupt):
            plan.run((randn(1 << 18), count))
    finally:
        signal.signal(signal.SIGUSR1, usual)
    assert 0 < count < 1000


def test_calls_from_several_threads():
    plan, _ = planned("x, w, n", PRODUCT)

    def serve(rows):
        x, w = torch.full((rows, 4), float(rows)), torch.eye(4)
        return all(torch.equal(plan.run((x, w, rows))[0], x) for _ in range(300))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(serve, range(1, 9)))


def test_an_op_that_is_declared_again():
    own = wrapper("x", "return (torch.ops.plans.op.default(x, 2),)")
    run = Planned(None, lambda: Plan(translate(own)))
    with python_op(lambda x, n: x + n, "(Tensor x, int n) -> Tensor"):
        assert run([torch.ones(1)])[0] == 3
        old = run.plan()
    assert old.run([torch.ones(1)]) is None
    with python_op(lambda x, a, b=5.0: x * a * b, "(Tensor x, float a, float b=5.0) -> Tensor"):
        assert run([torch.ones(1)])[0] == 10


@pytest.mark.slow
@pytest.mark.skipif(not os.path.exists("/proc/self/statm"), reason="it reads Linux's accounts")
def test_memory_stays_flat_and_a_fork_works():
    code = f"""
        import os, torch
        from tests.runtime.wrappers import planned

        def resident():
            return int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGESIZE")

        def call(rows):
            return plan.run((torch.ones(rows, 4), torch.eye(4), rows))[0].sum() == 4 * rows

        torch.set_num_threads(1)
        plan, _ = planned("x, w, n", {PRODUCT!r})
        assert call(5000)
        before = resident()
        assert all(call(rows) for _ in range(8) for rows in range(5000))
        assert resident() - before < 2 << 20
        if (child := os.fork()) == 0:
            os._exit(0 if call(7) else 1)
        assert os.waitpid(child, 0)[1] == 0
    """
    python(code)
