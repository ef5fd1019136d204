"""`namespace::op.name`: an op of its own that reports and options count as `namespace::op`."""

import gc
import json

import pytest
import torch
from torch import Tensor

import mylib
from mylib.registry.declare import catalog
from tests.helpers import ALWAYS, fused, kernels_that_run, trained


def declare_plain():
    @mylib.fused_op("demo::wave")
    def wave(x: Tensor) -> Tensor:
        return x.sin().exp()

    wave.kernel("cpu")(wave.reference)
    return wave


def declare_shifted(error=0.0):
    @mylib.fused_op("demo::wave.shifted")
    def shifted(x: Tensor, shift: Tensor) -> Tensor:
        return (x.sin().exp() + shift).cos()

    shifted.kernel("cpu")(lambda x, shift: shifted.reference(x, shift) + error)
    return shifted


def model(x, shift):
    return (x.sin().exp() + shift).cos()


def test_an_overload_and_its_companions_show_under_the_ops_names():
    declare_plain()
    op = declare_shifted()

    @op.saves
    def saving(x, shift):
        return x.sin().exp() + shift

    @op.backward
    def backward(grads, inputs, outputs, saved, needs_grad):
        grad = -grads[0] * saved[0].sin()
        return grad * inputs.x.sin().exp() * inputs.x.cos(), grad

    saving.kernel("cpu")(lambda x, shift: (model(x, shift), saving.declared(x, shift)))
    backward.kernel("cpu")(backward.declared)
    assert [(m.name, m.spec.function_name, m.kernels[0].entry.name) for m in op.family()] == [
        ("demo::wave.shifted", "wave_shifted", "demo::wave__cpu.shifted"),
        ("demo::wave__saving.shifted", "wave_saving_shifted", "demo::wave__saving__cpu.shifted"),
        (
            "demo::wave_backward.shifted",
            "wave_backward_shifted",
            "demo::wave_backward__cpu.shifted",
        ),
    ]
    report = trained(model, torch.randn(4, 5), torch.randn(4, 5))
    assert report.counts() == {"demo::wave": 1, "demo::wave_backward": 1}
    report.require({"demo::wave": 1, "demo::wave_backward": 1})


@pytest.mark.parametrize(
    ("options", "nodes"),
    [
        ({}, [4]),
        ({"mylib.only": ["demo::wave"]}, [4]),
        ({"mylib.only": ["demo::wave.shifted"]}, [4]),
        ({"mylib.disable": ["demo::wave.shifted"]}, [2]),
        ({"mylib.disable": ["demo::wave"]}, []),
        ({"mylib.disable": [f"demo::wave@{__file__}:{model.__code__.co_firstlineno + 1}"]}, []),
    ],
)
def test_an_option_that_names_an_op_covers_its_overloads(options, nodes):
    declare_plain(), declare_shifted()
    report = fused(model, torch.randn(4, 5), torch.randn(4, 5), options=ALWAYS | options)
    assert [len(d.nodes) for d in report.decisions if d.status == "fused"] == nodes


@pytest.mark.core
def test_replacing_or_removing_one_leaves_the_other():
    x = torch.randn(4, 5)

    def works(op, *args):
        gc.collect()  # of the withdrawn libraries
        with kernels_that_run() as ran:
            assert torch.equal(op(*args), op.reference(*args))
            assert torch.equal(torch.ops.demo.wave(*args), op.reference(*args))
        assert ran == ["demo::wave"] * 2
        assert fused(lambda *args: op(*args), *args).counts() == {"demo::wave": 1}

    plain, shifted = declare_plain(), declare_shifted()
    works(plain, x), works(shifted, x, x)
    shifted = declare_shifted()
    works(plain, x), works(shifted, x, x)
    plain = declare_plain()
    works(plain, x), works(shifted, x, x)
    catalog.remove("demo::wave")
    works(shifted, x, x)
    assert torch.ops.demo.wave.overloads() == ["shifted"]
    catalog.remove("demo::wave.shifted")
    assert not hasattr(torch.ops.demo, "wave")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("demo::wave.again", "has the parameters of demo::wave"),
        ("demo::wave.default", "Leave it out"),
        ("demo::wave.a.b", "not a valid name"),
        ("aten::sin.mine", "exists outside mylib"),
    ],
)
def test_overloads_that_cannot_work_are_refused(name, message):
    with pytest.raises(mylib.DeclarationError, match=message):
        mylib.fused_op(name)(declare_plain().reference)


def test_check_covers_the_overloads(command):
    declare_plain(), declare_shifted(error=0.5)
    status, output = command("check", "demo::wave", "--json")
    verdicts = {op["op"]: op["ok"] for op in json.loads(output)["ops"]}
    assert (status, verdicts) == (1, {"demo::wave": True, "demo::wave.shifted": False})


def test_verify_finds_a_wrong_overload_and_its_remedy_works():
    declare_plain(), declare_shifted(error=0.5)
    args = torch.randn(4, 5), torch.randn(4, 5)
    result = mylib.verify(model, args, options=ALWAYS)
    assert [fault.op for fault in result.faults] == ["demo::wave"]
    assert fused(model, *args, options=ALWAYS | result.remedy).counts() == {"demo::wave": 1}
