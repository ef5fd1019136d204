"""A recorded call gives what a new call would, whatever was written to its inputs since."""

import weakref

import pytest
import torch
from torch import randn

from tests.runtime.test_calls import python_op
from tests.runtime.test_regions import LINEAR, WIDTH, operands
from tests.runtime.wrappers import planned

pytestmark = pytest.mark.core

ATTENTION = "x = torch.ops.mylib.attention__cpp.{}\nreturn (x,)"
PRODUCT = "return (torch.ops.mylib.linear__cpp.steps(x, [w, s], 'x', [], '{}'),)"


def signed(*shape):
    return torch.randint(-128, 128, shape, dtype=torch.int8)


def heads(length):
    return randn(1, 2, length, 16)


CASES = {
    "products": ("x, w, b", 3 * LINEAR + "return (x,)", operands),
    "ATen between products": (
        "x, w, b",
        LINEAR + "x = aten.sin.default(x)\ny = aten.t.default(w)\n"
        "x = aten.mm.default(x, y)\n" + LINEAR + "return (x,)",
        operands,
    ),
    "a kernel that is called whole": (
        "x, w, b",
        LINEAR + "x = torch.ops.mylib.rms_norm__cpp.default(x, b, 1e-5)\n" + LINEAR + "return (x,)",
        operands,
    ),
    "an input that is copied": (
        "x, w, b",
        LINEAR + "return (x,)",
        lambda: (randn(2, 3, WIDTH).transpose(0, 1), *operands()[1:]),
    ),
    "scales in place": (
        "x, w, s",
        PRODUCT.format("int8"),
        lambda: (randn(1, 64), signed(32, 64), randn(32)),
    ),
    "scales that ATen converts": (
        "x, w, s",
        PRODUCT.format("int8"),
        lambda: (randn(1, 64).bfloat16(), signed(32, 64), randn(32).bfloat16()),
    ),
    "scales that the format converts": (
        "x, w, s",
        PRODUCT.format("float8"),
        lambda: (randn(1, 64), randn(32, 64).to(torch.float8_e4m3fn), randn(32)),
    ),
    "attention": (
        "q, k, v, m",
        ATTENTION.format("default(q, k, v, None, m, False, None, None, None)"),
        lambda: (heads(1), heads(200), heads(200), torch.arange(200) < torch.randint(1, 200, ())),
    ),
    "keys that are copied": (
        "q, k, v",
        ATTENTION.format("default(q, k, v, None, None, False, None, None, None)"),
        lambda: (heads(1), heads(16).mT, heads(16)),
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_a_replay_sees_what_was_written(case, two_threads):
    names, body, make = CASES[case]
    (plan, python), inputs = planned(names, body), make()
    plan.run(inputs)
    [result], repeat = plan.record(inputs)
    for _ in range(3):
        assert torch.equal(result, python([*inputs])[0])
        for tensor, new in zip(inputs, make(), strict=True):
            tensor.copy_(new)
        assert repeat()


def test_a_replay_allocates_nothing_and_shows_its_kernels():
    (plan, _), inputs = planned("x, w, b", 3 * LINEAR + "return (x,)"), operands()
    plan.run(inputs)
    _, repeat = plan.record(inputs)
    with torch.profiler.profile(profile_memory=True, record_shapes=True) as profile:
        repeat()
    events = profile.profiler.kineto_results.events()
    assert [x.shapes()[0] for x in events if "linear" in x.name()] == 3 * [[1, WIDTH]]
    assert not any(x.name() == "[memory]" for x in events)


@pytest.mark.parametrize(
    "move",
    [
        lambda w: setattr(w, "data", w.clone()),
        lambda w: w.untyped_storage().resize_(0),
        lambda w: w.set_(w.untyped_storage(), 1, (WIDTH - 1, WIDTH)),
    ],
)
def test_it_ends_when_an_input_moves(move):
    inputs = operands()
    [result], repeat = planned("x, w, b", LINEAR + "return (x,)")[0].record(inputs)
    before = result.clone()
    move(inputs[1])
    inputs[0].zero_()
    assert not repeat() and torch.equal(result, before)


def test_a_tensor_that_an_op_keeps_is_not_overwritten():
    tables = [torch.zeros(3), torch.ones(3)]
    with python_op(lambda x: tables[int(x[0])]):
        plan, _ = planned("x", "return (torch.ops.plans.op.default(x),)")
        [result], repeat = plan.record((torch.zeros(3),))
    assert repeat is None and result.tolist() == [0] * 3


def test_an_error_in_a_replay():
    index = torch.tensor([1])
    plan, _ = planned("x, i", "return (aten.index_select.default(x, 0, i),)")
    [result], repeat = plan.record((torch.arange(3.0), index))
    index.fill_(7)
    with pytest.raises((IndexError, RuntimeError), match="out of"):
        repeat()
    index.fill_(2)
    assert repeat() and result.item() == 2


def test_its_tensors_are_freed_with_it():
    inputs = operands()
    outputs, repeat = planned("x, w, b", 2 * LINEAR + "return (x,)")[0].record(inputs)
    storages = [weakref.ref(x.untyped_storage()) for x in (*inputs, *outputs)]
    del inputs, outputs
    assert all(storage() is not None for storage in storages)
    del repeat
    assert all(storage() is None for storage in storages)
