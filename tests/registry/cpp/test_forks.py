"""A child that is forked after OpenMP has started threads hangs, so declaring starts none."""

import sys

import pytest

from mylib.registry.declare import catalog
from mylib.registry.definition import examples
from tests.helpers import python


@pytest.mark.skipif(sys.platform != "linux", reason="it counts threads in /proc")
def test_importing_and_declaring_leave_a_forked_child_working():
    python("""
        import os, signal, torch
        torch.set_num_threads(2)
        threads = len(os.listdir("/proc/self/task"))
        import mylib, mylib_entry.backend
        assert len(os.listdir("/proc/self/task")) == threads

        @mylib.fused_op("demo::square", examples=lambda: [(torch.randn(400, 400) / 20,)])
        def square(x: torch.Tensor) -> torch.Tensor:
            return x @ x

        square.pattern(lambda x: x.mm(x))
        square.samples(lambda x: {"x": x + 1})
        square.saves(lambda x: x + 1)
        assert torch.get_num_threads() == 2
        if (child := os.fork()) == 0:
            signal.alarm(20)
            torch.ones(1 << 20).add_(1)
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
    """)


@pytest.mark.parametrize("op", catalog.ops(), ids=lambda op: op.name)
def test_a_built_in_op_passes_what_declaring_proves_of_a_users(op):
    for spelling in op.spellings:
        examples.prove(op.spec, spelling, op.examples)
    for example in op.examples():
        op.with_own_samples(example)
        if op.saving is not None:
            saving = op.saving.convention
            assert len(saving.saved(saving.arguments(example, []))) == saving.count
