"""Attention's backward pass: rows that see no key, and biases that are broadcast."""

import itertools
import math

import pytest
import torch
from torch import randn

import mylib
from benchmarks.memory import peak_bytes
from tests.helpers import assert_accurate, kernels_that_run, widened
from tests.kernels.checks import check_gradients, gradients, load


def operands(batch, heads, queries, keys, key_heads=1, width=16):
    return {
        "query": randn(batch, heads, queries, width),
        "key": randn(batch, key_heads, keys, width),
        "value": randn(batch, key_heads, keys, width),
    }


@pytest.mark.parametrize("bias", [(), (1,), (2,)])
def test_a_causal_row_that_sees_no_key(bias, target):
    """Left padding: `keep` hides the earlier keys, and causality the later ones."""
    length = 37 if target == "interpreter" else 150
    arguments = operands(1, 2, length, length) | {
        "bias": randn(*bias, length, length) if bias else None,
        "keep": torch.arange(length) >= 3,
        "causal": True,
        "fill": -math.inf,
    }
    op, trainable = mylib.ops.attention, ["query", "key", "bias"][: 3 if bias else 2]
    found = gradients(op.reference, arguments, trainable, slice(None), {})[1]
    assert all(x.isfinite().all() for x in found)
    # Eager's gradient for the values is all NaN. Triton's is finite in the tiles that it skips.
    check_gradients("attention", arguments, trainable + ["value"] * (target == "cpp"))


@pytest.mark.parametrize("kept", [*itertools.product((0, 1), repeat=4)], ids=str)
def test_a_broadcast_bias(kept, target):
    full = (2, 2, 35, 37) if target == "interpreter" else (3, 6, 150, 110)
    shape = [size if own else 1 for size, own in zip(full, kept, strict=True)]
    # A bias that is constant along a row has a gradient only beside a fill. Hidden values that
    # stand out, and a loss that feels them in every row, keep its long sum from cancelling.
    keep = torch.arange(full[3]) % 3 != 1
    arguments = operands(*full, key_heads=1 if target == "interpreter" else 2)
    arguments["value"][..., ~keep, :] += 2
    arguments |= {"keep": keep, "fill": 0.5, "causal": sum(kept) % 2 == 1}
    arguments["bias"] = randn(shape[kept.index(1) :] if any(kept) else ())

    def of_loss(function, given):
        def loss(**leaves):
            return function(**leaves).square().sum()

        return gradients(loss, given, ["bias", "key"], slice(None), {})[1]

    op = mylib.ops.attention
    eager, exact = (of_loss(op.reference, given) for given in (arguments, widened(arguments)))
    for count in (1, 2, 7) if target == "cpp" else (torch.get_num_threads(),):
        torch.set_num_threads(count)
        with kernels_that_run() as ran:
            got = of_loss(op, arguments)
        assert "mylib::attention_backward" in ran
        assert_accurate(got, eager, exact)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_bias_broadcast_over_many_items(dtype, target, monkeypatch):
    if target == "interpreter":
        monkeypatch.setattr("mylib.kernels.attention.triton_terms._ENOUGH_PROGRAMS", 4)
    arguments = operands(5 if target == "interpreter" else 2000, 2, 9, 11) | {
        "bias": randn(2, 9, 11)
    }
    check_gradients("attention", {key: x.to(dtype) for key, x in arguments.items()})


@pytest.mark.parametrize("sizes", [(0, 2, 5, 7), (2, 2, 0, 7)])
def test_a_broadcast_bias_with_no_scores(sizes, target):
    for shape in (sizes[2:], sizes[3:], (sizes[0], 1, 1, 7)):
        arguments = operands(1, *sizes[1:]) | {"query": randn(*sizes[:3], 16), "bias": randn(shape)}
        check_gradients("attention", arguments)


@pytest.mark.parametrize("axes", ["k", "q1", "qk", "hqk", "b1qk", "b11k"])
def test_memory_follows_the_size_of_the_bias(axes, target, monkeypatch):
    """Memory beyond that of a pass with the bias frozen is well under the scores' size."""
    length = 32 if target == "interpreter" else 512
    if target != "cpp":
        monkeypatch.setattr("mylib.kernels.attention.triton_terms._ENOUGH_PROGRAMS", 1)
    batch, heads = (2, 8) if "b" in axes else (8, 2)
    sizes = {"b": batch, "h": heads, "q": length, "k": length, "1": 1}
    arguments = operands(batch, heads, length, length) | {"bias": randn([sizes[a] for a in axes])}
    load(mylib.ops.attention)

    def peak(trainable):
        leaves = {key: arguments[key].detach().requires_grad_() for key in trainable}
        out = mylib.ops.attention(**arguments | leaves)

        def backward():
            return torch.autograd.grad(out, [*leaves.values()], out, retain_graph=True)

        with kernels_that_run() as ran:
            backward()
        assert "mylib::attention_backward" in ran
        return peak_bytes(backward, out.device.type)

    torch.set_num_threads(2)
    assert peak(["query", "bias"]) - peak(["query"]) < 4 * batch * heads * length**2 / 2
