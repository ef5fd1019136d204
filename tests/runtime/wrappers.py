"""Wrappers in Inductor's style, written out, so that most tests of a plan need no compile."""

import contextlib
import textwrap

from mylib.runtime.plan.native import Plan
from mylib.runtime.plan.planned import Planned
from mylib.runtime.plan.translation import translate
from mylib.runtime.torch_private import Wrapper

HEADER = """
import torch
from math import inf
from torch import device
from torch._inductor.select_algorithm import extern_kernels
import torch._inductor.kernel.mm, torch._inductor.kernel.conv

aten = torch.ops.aten
assert_size_stride = torch._C._dynamo.guards.assert_size_stride
assert_alignment = torch._C._dynamo.guards.assert_alignment
empty_strided_cpu = torch._C._dynamo.guards._empty_strided_cpu
reinterpret_tensor = torch._C._dynamo.guards._reinterpret_tensor
"""


def wrapper(names, body, are_tensors=(True,), **scope):
    lines = f"{names}, = args\nargs.clear()\n{textwrap.dedent(body).strip()}"
    source = f"{HEADER}\ndef call(args):\n{textwrap.indent(lines, '    ')}\n"
    exec(source, scope)
    return Wrapper(source, scope, are_tensors)


def planned(*args, **kwargs):
    """The plan, and the Python that it was read from."""
    own = wrapper(*args, **kwargs)
    return Plan(translate(own)), own.scope["call"]


@contextlib.contextmanager
def only_plans(monkeypatch):
    """Yields the plans that Python calls. None of them may hand its call back to Python."""
    ran = []

    def call(self, inputs):
        ran.append(self.plan())
        outputs = ran[-1].run(inputs)
        assert outputs is not None
        return outputs

    with monkeypatch.context() as patch:
        patch.setattr(Planned, "__call__", call)
        yield ran
    assert ran
