"""Routings, arrangements and formats of `experts` that the matrix does not reach."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import randn

import mylib
from mylib.kernels.matmul.formats import gguf
from mylib.registry.lists import gathered
from tests.helpers import kernels_that_run
from tests.kernels import matrix
from tests.kernels.checks import check, check_gradients
from tests.kernels.matrix import weight

ROUTINGS = {
    "all on one": lambda shape: torch.full(shape, 3),
    "one has most": lambda shape: torch.randint(5, shape) * (torch.rand(shape) < 0.3),
    "from the back": lambda shape: torch.randint(-5, 5, shape),
    "int32": lambda shape: torch.randint(5, shape, dtype=torch.int32),
}


def test_the_reference_is_a_loop_over_slots():
    given = gathered(matrix.experts((7,), 12))
    x, chosen, shares, (up,), (down,), _, up_bias, down_bias = given.values()
    expected = torch.zeros_like(x)
    for token, slot in torch.ones_like(chosen).nonzero().tolist():
        e = chosen[token, slot]
        gate, value = F.linear(x[token], up[e], up_bias[e]).chunk(2)
        own = F.linear(F.silu(gate) * value, down[e], down_bias[e])
        expected[token] += shares[token, slot] * own
    torch.testing.assert_close(mylib.ops.experts.reference(**given), expected)


@pytest.mark.parametrize("routing", ROUTINGS)
def test_routings(routing, target):
    arguments = matrix.experts((300 if target == "cpp" else 40,), 48, inner=40)
    arguments["chosen"] = ROUTINGS[routing](arguments["chosen"].shape)
    check("experts", arguments)
    check_gradients("experts", arguments)


def test_a_rounding_in_the_steps_meets_the_gradient_after_the_share():
    given = gathered(matrix.experts((3,), 12)) | {"steps": "bfloat16(silu(x) * y)"}
    x, upstream = given["x"].requires_grad_(), randn(3, 12)
    ours, theirs = (
        torch.autograd.grad(op(**given), x, upstream)[0]
        for op in (mylib.ops.experts, mylib.ops.experts.reference)
    )
    torch.testing.assert_close(ours, theirs)


def test_threads_change_no_bit():
    arguments = gathered(matrix.experts((200,), 160, inner=96, count=12, per_token=3))
    arguments["chosen"][:, 0] = 0
    results = []
    for threads in (1, 2, 7):
        torch.set_num_threads(threads)
        results.append(mylib.ops.experts(**arguments))
    assert all(torch.equal(results[0], other) for other in results)


@pytest.mark.parametrize("index", [5, -6, 1 << 40])
def test_an_index_out_of_range_raises(index, target):
    if target == "gpu":
        pytest.skip("as in eager, an assertion on the device would end the process")
    arguments = gathered(matrix.experts((4,), 16))
    arguments["chosen"][2, 1] = index
    with pytest.raises(IndexError, match=f"index {index} is out of bounds"):
        mylib.ops.experts(**arguments)


def test_dropped_slots_add_nothing(target):
    arguments = matrix.experts((9,), 16) | {"drops": True}
    kept = arguments | {"shares": arguments["shares"] * torch.tensor([1, 0])}
    arguments["chosen"] = arguments["chosen"] + torch.tensor([0, 5])
    torch.testing.assert_close(check("experts", arguments), check("experts", kept))
    check_gradients("experts", arguments)
    check_gradients("experts", arguments | {"chosen": arguments["chosen"] + 5})


def test_an_idle_expert_is_not_read(target):
    arguments = matrix.experts((30,), 16)
    for key in ("up[0]", "down[0]", "up_bias", "down_bias"):
        arguments[key][-1] = math.nan
    assert check("experts", arguments).isfinite().all()


@pytest.mark.parametrize("steps", ["gelu(x) * (y + 1)", "t = relu(x); t * t", "x", "y"])
@pytest.mark.parametrize("apart", [False, True])
def test_steps_and_a_gate_apart(steps, apart, target):
    arguments = matrix.experts((23,), 40, inner=18) | {"steps": steps}
    if "y" not in steps:
        arguments["down[0]"] = weight(5 * 40, 36).view(5, 40, 36)
    if apart:
        del arguments["gate"]
        arguments["gate[0]"], arguments["up[0]"] = arguments["up[0]"].chunk(2, 1)
    check("experts", arguments)
    check_gradients("experts", arguments)


def quantised(name, rows, width, groups):
    values = torch.randint(-128, 128, (5, rows, width), dtype=torch.int8)
    return {f"{name}[0]": values, f"{name}[1]": randn(5, rows, groups) / 64 / math.sqrt(width)}


@pytest.mark.parametrize("tokens", [1, 50])
@pytest.mark.parametrize("groups", [1, 2])
def test_int8_weights(tokens, groups, target):
    arguments = matrix.experts((tokens,), 64, inner=32) | {"format": "int8"}
    arguments |= quantised("up", 64, 64, groups) | quantised("down", 64, 32, groups)
    check("experts", arguments)


def in_blocks(tokens):
    """Of two types, as in a Q4_K_M file."""
    up = gguf.random_blocks(gguf.TYPES["q4_k"], (5, 64, 144))
    down = gguf.random_blocks(gguf.TYPES["q5_0"], (5, 256, 22))
    arguments = matrix.experts((tokens,), 256, inner=32)
    return arguments | {"up[0]": up, "down[0]": down, "format": "q4_k,q5_0"}


@pytest.mark.parametrize("tokens", [1, 50])
def test_gguf_weights(tokens, target):
    check("experts", in_blocks(tokens))


@pytest.mark.parametrize("tokens", [5, 50])
def test_gguf_weights_with_int8_activations(tokens):
    exact = gathered(in_blocks(tokens))
    rounded = exact | {"format": "q4_k/groups,q5_0/groups"}
    with kernels_that_run() as ran:
        got = mylib.ops.experts(**rounded)
    assert ran == ["mylib::experts"]

    def errors(arguments):
        return (got - mylib.ops.experts.reference(**arguments)).norm(dim=1) / got.norm(dim=1)

    # Between the products, a last bit may tip a rounding.
    assert errors(rounded).median() < 1e-5 and 1e-3 < errors(exact).median() < 0.1


def test_frozen_int8_weights_pass_a_gradient_on():
    given = matrix.experts((9,), 64, inner=32) | {"format": "int8"}
    given = gathered(given | quantised("up", 64, 64, 1) | quantised("down", 64, 32, 1))
    x = given["x"].requires_grad_()
    with kernels_that_run() as ran:
        got = torch.autograd.grad(mylib.ops.experts(**given).square().sum(), x)
    assert ran == ["mylib::experts"]
    expected = torch.autograd.grad(mylib.ops.experts.reference(**given).square().sum(), x)
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4)
    given["up"][1].requires_grad_()
    with pytest.raises(ValueError, match="int8 cannot be trained"):
        mylib.ops.experts(**given).sum().backward()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"chosen": torch.zeros(4, 2)}, "int32 or int64"),
        ({"chosen": torch.zeros(1, 2, dtype=torch.long)}, "a row for each token"),
        ({"shares": torch.ones(4, 1)}, "`shares` has the shape"),
        ({"down": [torch.ones(4, 16, 21)]}, "the same axis of experts"),
        ({"up": []}, "the same axis of experts"),
        ({"format": "int8/rows"}, "do not quantise"),
    ],
)
def test_mistakes_are_named(change, words):
    with pytest.raises((TypeError, ValueError), match=words):
        mylib.ops.experts(**gathered(matrix.experts((4,), 16)) | change)
