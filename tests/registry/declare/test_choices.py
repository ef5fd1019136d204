"""A bad choice for a `Literal` parameter raises, however the op is called."""

from typing import Literal

import pytest
import torch
from torch import Tensor, randn

import mylib
from mylib.compile_backend.recorder import Recorder
from mylib.registry.declare import catalog
from mylib.registry.lists import gathered
from tests.helpers import ALWAYS
from tests.kernels.matrix import MAKERS, Spread, make

LITERALS = [
    (name, p.name)
    for name in MAKERS
    for p in Spread(name).spec.parameters
    if p.kind == "str" and p.choices
]


class Call(torch.nn.Module):
    def __init__(self, op, constants):
        super().__init__()
        self.op, self.constants = op, constants

    def forward(self, tensors):
        return self.op(**tensors, **self.constants)


def assert_always_raises(op, arguments, parameter):
    tensors = {key: x for key, x in arguments.items() if torch.is_tensor(x)}
    call = Call(op, {key: x for key, x in arguments.items() if key not in tensors})
    for run in (
        call,
        torch.autocast("cpu")(call),
        lambda tensors: torch.vmap(call)({key: x[None] for key, x in tensors.items()}),
        torch.compile(call, backend=Recorder(), options=ALWAYS),
        lambda tensors: torch.export.export(call, (tensors,)),
    ):
        with pytest.raises((ValueError, RuntimeError), match=f"`{parameter}` must be one of"):
            run(tensors)


@pytest.mark.parametrize(("name", "parameter"), LITERALS)
def test_built_in_ops(name, parameter):
    op = catalog.find(name)
    choices = next(p.choices for p in op.spec.parameters if p.name == parameter)
    bad = "avg" if "none" in choices else "none"  # which the gates' references would compute
    assert_always_raises(op, gathered(make(name)) | {parameter: bad}, parameter)


@pytest.mark.parametrize("has_fake", [False, True])
def test_a_users_op_whose_reference_takes_anything(has_fake):
    @mylib.fused_op("demo::power", match=False)
    def power(x: Tensor, exponent: Literal[2, 3] = 2) -> Tensor:
        return x**exponent

    power.kernel("cpu")(lambda x, exponent: x * x if exponent == 2 else x * x * x)
    if has_fake:
        power.fake(lambda x, exponent: torch.empty_like(x))
    assert_always_raises(power, {"x": randn(3), "exponent": 4}, "exponent")
