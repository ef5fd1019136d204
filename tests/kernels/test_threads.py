"""More threads cut a call into other blocks. That changes no bit of these results."""

import random

import pytest
import torch
from torch import randn

from mylib import kit
from mylib.registry.schema.signature import map_tensors
from tests.helpers import kernels_that_run
from tests.kernels.checks import check
from tests.kernels.matmul import test_formats
from tests.kernels.matrix import LAYOUTS, Spread

THREADS = 2, 7, 33, 64


def assert_same_bits(checked, call):
    """`checked` holds one thread's result against float64."""
    torch.set_num_threads(1)
    expected = checked()
    for threads in THREADS:
        torch.set_num_threads(threads)
        with kernels_that_run() as ran:
            got = call()
        assert ran
        torch.testing.assert_close(got, expected, rtol=0, atol=0, msg=f"{threads} threads differ")


def assert_op_has_same_bits(name, **arguments):
    assert_same_bits(lambda: check(name, arguments), lambda: Spread(name)(**arguments))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("rows", [1, 5, 16, 130])
def test_linear_layers_that_share_an_input(rows, dtype):
    pick = random.Random(rows)
    for by_input in (False, False, True):
        depth, widths = pick.randrange(100, 700), [pick.randrange(1, n) for n in (600, 200, 50)]
        weights = [(randn(depth, n).T if by_input else randn(n, depth)) / 20 for n in widths]
        given = dict(
            zip(("q_weight", "k_weight", "v_weight"), weights, strict=True), x=randn(rows, depth)
        )
        assert_op_has_same_bits("qkv_linear", **map_tensors(lambda x: x.to(dtype), given))


@pytest.mark.parametrize("name", ["int4", "nf4", "symmetric", "groups", "q4_0", "groups of q4_0"])
def test_linear_layers_in_formats(name):
    for rows in (1, 3, 50):
        x, weight, format = test_formats.make(name, rows, 592, 320)
        assert_same_bits(
            lambda given=(x, weight, format): test_formats.check(*given),
            lambda x=x, weight=weight, format=format: kit.product(x, weight, format=format),
        )


@pytest.mark.parametrize("mask", ["none", "causal", "window", "left padding"])
def test_attention_with_few_heads(mask):
    query, key, value = randn(3, 1, 2, 150, 32)
    places = torch.arange(150)
    keep = {"window": (places[:, None] - places).abs() < 23, "left padding": places > 21}.get(mask)
    arguments = {"query": query, "key": key, "value": value, "keep": keep}
    assert_op_has_same_bits("attention", **arguments, causal=mask == "causal")


@pytest.mark.parametrize("taps", [1, 3, 5])
@pytest.mark.parametrize("is_depthwise", [False, True])
def test_conv_on_small_images(taps, is_depthwise):
    pick = random.Random(taps)
    for side in (1, 7, 15):
        channels, filters = pick.randrange(32, 150), pick.randrange(32, 300)
        x = LAYOUTS["channels last"](randn(1, channels, side, side))
        weight = randn(*((channels, 1) if is_depthwise else (filters, channels)), taps, taps) / 20
        how = {"padding": [taps // 2], "groups": channels if is_depthwise else 1}
        assert_op_has_same_bits("conv", x=x, weight=weight, bias=randn(len(weight)), **how)
