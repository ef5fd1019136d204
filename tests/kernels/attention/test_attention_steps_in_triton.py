"""The Triton kernels of attention with steps, at the smallest lengths that skip a tile."""

import math

import pytest
import torch
from torch import randn

from mylib.kernels.attention import with_steps
from tests.helpers import with_gradients
from tests.kernels.attention.test_attention_steps import LOWEST, check

pytestmark = [pytest.mark.triton, pytest.mark.usefixtures("triton_target")]

WINDOW = "d = col - row; where((d > 3) | (d < -20), {fill}, x + a0 * d)"


def operands(queries=90, keys=90, dtype=torch.float32):
    shapes = (2, queries, 16), (1, keys, 16), (1, keys, 16)
    slopes = torch.tensor([0.2, -0.02]).view(2, 1, 1) * (0.5 + torch.rand(queries, 1))
    return [x.to(dtype) for x in (*map(randn, shapes), slopes)]


@pytest.mark.parametrize(
    ("fill", "causal", "dtype"),
    [("-inf", False, torch.float32), ("-1e4", True, torch.float32), ("-inf", False, torch.float16)],
)
def test_a_window_with_learned_slopes(fill, causal, dtype):
    check(WINDOW.format(fill=fill), operands(dtype=dtype), causal=causal, fill=-math.inf)


@pytest.mark.parametrize(("fill", "rule"), [("-inf", None), (repr(LOWEST), -math.inf)])
def test_rows_that_see_no_key(fill, rule):
    """Late queries have passed the last key. With a finite fill they weigh all keys alike."""
    check(WINDOW.format(fill=fill), operands(100, 70), fill=rule, frozen=[3])
    check(f"where(col - row < 400, {fill}, x)", operands(2, 70)[:3], fill=rule, trains=False)


def test_masks_after_the_steps_can_outweigh_them():
    args, steps = operands(20, 100)[:3], "where(abs(col - row) > 9, -1000.0, x)"
    keep = torch.arange(100) != 90
    check(steps, args, bias=1000.0 * ~keep, trains=False)
    check(steps, args, keep=keep, fill=1.0)


@pytest.mark.parametrize("fill", ["-inf", repr(LOWEST)])
def test_tiles_outside_the_band_are_not_read(fill):
    args, steps = operands(5, 300)[:3], f"where(abs(col - row - 150) > 10, {fill}, x)"

    def run():
        return with_gradients(lambda *args: with_steps(*args, steps=steps), args)

    check(steps, args)
    expected = run()
    for x in args[1:]:
        x[:, :128], x[:, 192:] = math.nan, math.nan
    torch.testing.assert_close(run(), expected, rtol=0, atol=0)


def test_operands_of_any_shape_and_dtype():
    query, key, value = (randn(2, 2, 20, 16) for _ in range(3))
    others = 1 + randn(2, 1, 20, 20) / 8, randn(20) > -1, randn(2, 1, 20).half(), randn(20, 1)
    check("where(a1, x * a0, tanh(x + a2)) / (1 + a3 * a3)", [query, key, value, *others])


def test_a_slope_that_is_not_finite_past_the_last_key_stays_out():
    check("x / a0", [*operands(9, 9)[:3], 1 + torch.rand(9, 9)])
