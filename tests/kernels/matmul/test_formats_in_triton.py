"""Each weight format in Triton, through the tiles for few rows and for many."""

import math

import pytest
import torch
from torch import randn

from mylib import kit
from mylib.kernels.matmul import formats, steps
from tests.helpers import assert_accurate, kernels_that_run
from tests.kernels.matmul import test_formats as cpu
from tests.kernels.matrix import DTYPES, LAYOUTS
from tests.kernels.test_cuda import on_gpu

pytestmark = [pytest.mark.triton, pytest.mark.usefixtures("triton_target")]


def tiled4(run, group):
    def weight(features, depth, dtype):
        shape = features // 8, depth // (32 * run), 32, run
        words = cpu.integers(*shape, low=-(2**31), high=2**31, dtype=torch.int32)
        return [words, (randn(depth // group, features, 2) / 40).to(dtype)]

    return "tiled4", weight, math.lcm(32 * run, group)


WEIGHTS = cpu.WEIGHTS | {
    "int8": ("int8", cpu.by_row, 1),
    "int8 by group": ("int8", cpu.by_group, 16),
    "tiled4": tiled4(4, 128),
    "tiled4, small groups": tiled4(4, 32),
    "tiled4, short tiles": tiled4(1, 96),
}
each_weight = pytest.mark.parametrize("name", WEIGHTS)


def make(name, rows, features=40, depth=100, dtype=torch.bfloat16):
    format, weight, unit = WEIGHTS[name]
    depth, x_scale = -(-depth // unit) * unit, 30 if name == "given" else 1
    x = (x_scale * (randn(rows, depth) + 0.3)).to(dtype)
    if not format.startswith("int4"):
        return x, weight(features, depth, dtype), format
    with torch.device("cpu"):  # where it is packed
        parts = weight(-(-features // 16) * 16, depth, dtype)
    return x, [part.to(x.device) for part in parts], format


def check(x, weight, format):
    """Eager is the model that decodes its weight to the input's dtype, as the libraries do."""
    with kernels_that_run() as ran:
        got = kit.product(x, weight, format=format)
    assert ran == ["mylib::linear"]
    if "/" in format:
        eager = kit.product.reference(x, weight, format=format)
    else:
        eager = x @ cpu.exactly(torch.eye(x.shape[-1]), weight, format).to(x.dtype)
    assert_accurate(got, eager, cpu.exactly(x, weight, format))
    return got


def test_every_format_is_here():
    tested = {format for format, _, _ in WEIGHTS.values()} | {"float"}
    assert tested == set(formats.table._table) - cpu.LIKE_Q4_K


def test_every_format_is_compiled_for_gpus():
    (kernel,) = (kernel for kernel in steps.linear.kernels if kernel.spec.name == "triton")
    taken = [x for x in kernel.examples() if steps.supports(*x) is True]
    alike = cpu.LIKE_Q4_K | {f"{name}/groups" for name in cpu.TYPES if name != "q4_k"}
    assert {x[-1] for x in taken} | {"float"} == set(formats.table._table) - alike


@each_weight
def test_few_rows_and_many(name):
    check(*make(name, 3, depth=600))
    check(*make(name, 19, dtype=torch.float32))


@on_gpu
@each_weight
@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_sizes(name, dtype):
    for rows, features, depth in (
        (1, 200, 2048),
        (11, 4104, 700),
        (70, 200, 700),
        (2100, 1032, 256),
    ):
        x, weight, format = make(name, rows, features, depth, dtype)
        assert torch.equal(check(x, weight, format), kit.product(x, weight, format=format))


@on_gpu
@each_weight
def test_layouts_and_values_that_are_not_finite(name):
    x, weight, format = make(name, 3)
    for layout in LAYOUTS.values():
        check(layout(x), [layout(part) if part.ndim else part for part in weight], format)
    x[1, 5], x[2, 7] = math.nan, math.inf
    check(x, weight, format)


@pytest.mark.parametrize("name", ["int8", "nf4", "tiled4", "symmetric", "asymmetric"])
def test_gated_and_three_at_once(name):
    x, first, format = make(name, 2, dtype=torch.float16)
    second, narrow = (make(name, 2, features, dtype=x.dtype)[1] for features in (40, 8))
    alone = [check(x, weight, format) for weight in (first, second, narrow)]
    with kernels_that_run() as ran:
        gated = steps.gated_linear(x, first, second, "where(col < 9, x, y)", format=format)
        three = steps.qkv_linear(x, first, second, narrow, format=format)
    assert set(ran) == {"mylib::gated_linear", "mylib::qkv_linear"}
    expected = [torch.cat([alone[0][:, :9], alone[1][:, 9:]], 1), *alone]
    torch.testing.assert_close([gated, *three], expected)


@pytest.mark.parametrize("kind", cpu.QUANTISERS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_the_quantiser_gives_eagers_integers(kind, dtype):
    from mylib.kernels.matmul.formats.triton_quantiser import quantised

    x = randn(8, 1120) * torch.logspace(-6, 3, 8)[:, None]
    x[0], x[1], x[2] = 0, x[1].abs(), torch.arange(1120) % 256 - 127.5  # each lies between codes
    x[3, 1100], x[4, 7] = math.nan, math.inf
    x = x.to(dtype)
    codes, scales = quantised(x, kind, is_grouped=False)
    expected, scale = cpu.QUANTISERS[kind](x)
    got = codes.double() if scales is None else codes.double() * scales[:, None]
    torch.testing.assert_close(got, expected.double() * scale, rtol=0, atol=0, equal_nan=True)


def test_extreme_integers_are_summed_exactly():
    weight = torch.tensor([-128, 127], dtype=torch.int8).expand(1100, 2).T.repeat(10, 1)
    for rows in (2, 20):
        got = check(weight[:rows].float(), [weight], "int8/given")
        assert torch.equal(got, (weight[:rows].double() @ weight.T.double()).float())


def test_int4_with_whole_blocks_and_a_part_of_one():
    check(*make("int4", 3, features=80))


@pytest.mark.parametrize("kind", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_every_8_bit_float(kind):
    values = torch.arange(256, dtype=torch.uint8).view(kind)[:, None]
    for dtype in DTYPES:
        got = check(torch.ones(1, 1, dtype=dtype), [values], "float8")
        torch.testing.assert_close(got[0], values[:, 0].to(dtype), rtol=0, atol=0, equal_nan=True)


@on_gpu
@pytest.mark.parametrize("inner_tiles", [2, 4, 8])
def test_tiled4_is_what_aten_multiplies(inner_tiles):
    codes = cpu.integers(64, 256, low=0, high=16, dtype=torch.uint8)
    words = torch._convert_weight_to_int4pack(codes[:, ::2] << 4 | codes[:, 1::2], inner_tiles)
    assert torch.equal(formats.tiled4.codes_of(words), codes.int())
    x, pairs = randn(3, 256).bfloat16(), randn(4, 64, 2).bfloat16()
    theirs = torch._weight_int4pack_mm(x, words, 64, pairs)
    got = check(x, [words, pairs], "tiled4")
    assert_accurate(got, theirs, cpu.exactly(x, [words, pairs], "tiled4"))
