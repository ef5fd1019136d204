"""Every weight format through every path of the product, against exact arithmetic."""

import math

import pytest
import torch
from torch import randn

from benchmarks.memory import peak_bytes
from mylib import kit
from mylib.kernels.matmul import formats, steps
from mylib.kernels.matmul.formats import activations
from mylib.kernels.matmul.formats.gguf_blocks import TYPES
from tests.helpers import assert_accurate, kernels_that_run, widened
from tests.kernels.matrix import DTYPES, LAYOUTS


def integers(*shape, low=-128, high=128, dtype=torch.int8):
    return torch.randint(low, high, shape, dtype=dtype)


def scales(*shape, dtype):
    return ((0.5 + torch.rand(shape)) / 512).to(dtype)


def by_row(features, depth, dtype):
    return [integers(features, depth), scales(features, dtype=dtype)]


def by_group(features, depth, dtype):
    groups = features, depth // 16
    return [integers(features, depth), scales(*groups, dtype=dtype), integers(*groups)]


def float8(kind):
    return lambda features, depth, dtype: [
        (40 * randn(features, depth)).to(kind),
        scales(features, dtype=dtype),
    ]


def int4(features, depth, dtype):
    codes = integers(features, depth, low=0, high=16, dtype=torch.int32)
    packed = torch.ops.aten._convert_weight_to_int4pack_for_cpu(codes, 1)
    return [packed, (randn(depth // 32, features, 2) / 40).to(dtype)]


def table4(features, depth, dtype):
    packed = integers(features, depth // 2, low=0, high=256, dtype=torch.uint8)
    return [packed, 64 * scales(features, depth // 32, dtype=dtype), randn(16).to(dtype)]


def bnb(features, depth, dtype):
    return table4(features, depth, torch.float32)[:2]


def nested(features, depth, dtype):
    packed, scale = bnb(features, depth, dtype)
    outer, table = torch.rand(-(-scale.numel() // 256)) / 8, torch.rand(256)
    codes = integers(*scale.shape, low=0, high=256, dtype=torch.uint8)
    return [packed, codes, outer, table, torch.tensor(0.05)]


def nibbles(features, depth, dtype):
    """As torchao stores int4, but for one row."""
    values, scale = (
        integers(features, depth, low=-8, high=8),
        scales(features, depth // 32, dtype=dtype),
    )
    values[3:4, -1] = 8
    return [values, 16 * scale, integers(*scale.shape, low=-2, high=3)]


def blocks(name):
    kind = TYPES[name.removesuffix("_half")]

    def weight(features, depth, dtype):
        return [formats.gguf.random_blocks(kind, (features, depth // kind.size * kind.nbytes))]

    return weight, kind.size


def transposed(weight, unit):
    return lambda features, depth, dtype: weight(depth, -(-features // unit) * unit, dtype)


# name: (format, how to make a weight, what its depth is a multiple of)
WEIGHTS = {
    "e4m3": ("float8", float8(torch.float8_e4m3fn), 1),
    "e5m2": ("float8", float8(torch.float8_e5m2), 1),
    "int4": ("int4", int4, 32),
    "table4": ("table4", table4, 32),
    "nf4": ("nf4", nested, 32),
    "fp4": ("fp4", bnb, 32),
    "int8.T": ("int8.T", transposed(by_group, 16), 1),
    "int8.T by row": ("int8.T", transposed(by_row, 1), 1),
    "float8.T": ("float8.T", transposed(float8(torch.float8_e4m3fn), 1), 1),
    "table4.T": ("table4.T", transposed(table4, 32), 1),
    "nf4.T": ("nf4.T", transposed(bnb, 32), 1),
    "fp4.T": ("fp4.T", transposed(nested, 32), 1),
    "asymmetric nibbles": ("int8/asymmetric", nibbles, 32),
    "groups of nibbles": ("int8/groups", nibbles, 32),
    "given": ("int8/given", by_row, 1),
    "symmetric": ("int8/symmetric", by_row, 1),
    "asymmetric": ("int8/asymmetric", by_group, 16),
    "asymmetric by row": ("int8/asymmetric", by_row, 1),
    "groups by row": ("int8/groups", by_row, 32),
    "groups": ("int8/groups", by_group, 32),
    "groups of int4": ("int4/groups", int4, 32),
    **{name: (name, *blocks(name)) for name in (*TYPES, "q4_k_half")},
    **{f"groups of {name}": (f"{name}/groups", *blocks(name)) for name in TYPES},
    "q4_k.T": ("q4_k.T", transposed(*blocks("q4_k")), 1),
}
QUANTISERS = {
    "given": activations._given,
    "symmetric": activations._symmetric,
    "asymmetric": activations._asymmetric,
    "groups": activations._by_groups,
}
# Each type shares its code for these with Q4_K. test_gguf.py holds all their values.
LIKE_Q4_K = {name + end for name in TYPES for end in ("_half", ".T", "_half.T")}
LIKE_Q4_K -= {"q4_k_half", "q4_k.T"}
# The types share their loops, so one of each kind takes every test before a commit.
SLOW = {prefix + name for name in TYPES for prefix in ("", "groups of ")}
SLOW -= {"q4_0", "q4_k", "groups of q6_k"}
each_weight = pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW)) for name in WEIGHTS]
)


def make(name, rows, features=112, depth=100, dtype=torch.float32):
    format, weight, unit = WEIGHTS[name]
    depth = -(-depth // unit) * unit
    x = (randn(rows, depth) + 0.3) * (30 if name == "given" else 1)
    return x.to(dtype), weight(features, depth, dtype), format


def exactly(x, weight, format):
    """The quantiser runs in the input's own dtype, as in the graph. The rest is float64."""
    base, _, kind = format.partition("/")
    codes, scale = QUANTISERS[kind](x) if kind else (x, 1.0)
    weight = [part.double() if part.dtype in DTYPES else part for part in weight]
    return formats.named(base).multiply(codes.double(), weight) * widened(scale)


def check(x, weight, format):
    with kernels_that_run() as ran:
        got = kit.product(x, weight, format=format)
    assert ran == ["mylib::linear"] or ran == ["mylib::linear"] * 2  # twice while it loads
    eager = kit.product.reference(x, weight, format=format)
    assert_accurate(got, eager, exactly(x, weight, format))
    return got


def test_every_format_is_here():
    tested = {format for format, _, _ in WEIGHTS.values()} | {"float", "int8", "tiled4"}
    assert tested == set(formats.table._table) - LIKE_Q4_K


@each_weight
@pytest.mark.parametrize("dtype", DTYPES)
def test_sizes(name, dtype):
    for features, depth in ((16, 7), (112, 129), (208, 1700)):
        x, weight, format = make(name, 300, features, depth, dtype)
        for rows in (1, 2, 3, 4, 5, 8, 9, 37, 300) if dtype == torch.float32 else (1, 5, 37):
            check(x[:rows], weight, format)


@pytest.mark.parametrize("name", sorted(SLOW))
def test_each_type_of_block_on_each_path(name):
    x, weight, format = make(name, 37, 45, 1100)
    for rows in (1, 2, 4, 8, 37):
        check(x[:rows], weight, format)


@each_weight
def test_long_rows_and_threads(name):
    for rows, threads in ((1, 7), (19, 1), (70, 7)):
        torch.set_num_threads(threads)
        x, weight, format = make(name, rows, 240, 9000)
        assert torch.equal(check(x, weight, format), kit.product(x, weight, format=format))


@each_weight
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(name, layout):
    for rows in (2, 21):
        x, weight, format = make(name, rows)
        check(LAYOUTS[layout](x), weight, format)
        check(x, [LAYOUTS[layout](part) if part.ndim else part for part in weight], format)


@each_weight
def test_gated_and_three_at_once(name):
    for rows in (1, 21):
        x, first, format = make(name, rows)
        second, narrow = make(name, rows)[1], make(name, rows, 48)[1]
        alone = [check(x, weight, format) for weight in (first, second, narrow)]
        with kernels_that_run() as ran:
            gated = steps.gated_linear(x, first, second, "x * y", format=format)
            three = steps.qkv_linear(x, first, second, narrow, format=format)
        assert set(ran) == {"mylib::gated_linear", "mylib::qkv_linear"}
        torch.testing.assert_close([gated, *three], [alone[0] * alone[1], *alone], rtol=0, atol=0)


@each_weight
@pytest.mark.parametrize("value", [0.0, math.nan, math.inf])
def test_a_row_of_zeros_or_with_a_value_that_is_not_finite(name, value):
    for rows in (2, 21):
        x, weight, format = make(name, rows)
        x[1] *= bool(value)
        x[1, 5] = value
        check(x, weight, format)


@pytest.mark.parametrize("rows", [1, 21])
@pytest.mark.parametrize("depth", [64, 1000])
def test_extreme_integers_do_not_saturate(rows, depth):
    extremes = torch.tensor([-128, 127], dtype=torch.int8)
    weight = torch.cat([extremes.expand(depth, 2).T, extremes[torch.randint(2, (30, depth))]])
    for codes in (weight[:rows], weight.flip(0)[:rows]):
        assert torch.equal(
            check(codes.float(), [weight], "int8/given"), codes.float() @ weight.T.float()
        )
    zero_point = ~weight[:, :1].expand(-1, 1).contiguous()  # 255 away from the first value
    x = (weight[:rows, :64] > 0).float()
    check(x, [weight[:, :64], torch.ones(32, 1), zero_point], "int8/asymmetric")


@pytest.mark.parametrize("rows", [1, 21])
@pytest.mark.parametrize("code", [0, 15])
def test_extreme_nibbles_do_not_wrap(rows, code):
    codes = torch.full((80, 64), code, dtype=torch.int32)  # whole blocks, and a part of one
    packed = torch.ops.aten._convert_weight_to_int4pack_for_cpu(codes, 1)
    pairs = torch.tensor([1.0, 0.0]).expand(2, 80, 2)
    for pattern in ([1.0, 1.0], [-1.0, -1.0], [-1.0, 0.0], [1.0, -1.0]):
        x = torch.tensor(pattern).repeat(rows, 32)
        check(x, [packed, pairs], "int4/groups")
        check(128 * x, [(codes - 8).char(), torch.ones(80, 2)], "int8/given")


@pytest.mark.parametrize("kind", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_every_8_bit_float(kind):
    values = torch.arange(256, dtype=torch.uint8).view(kind)[:, None]
    for rows, depth in ((1, 1), (1, 32), (20, 32)):
        weight = torch.zeros(256, depth, dtype=kind)
        weight[:, -1:] = values
        got = check(torch.ones(rows, depth), [weight], "float8")
        torch.testing.assert_close(got[0], values[:, 0].float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("features", [16, 64, 112])
def test_int4_is_what_aten_multiplies(features):
    x, (packed, pairs), format = make("int4", 3, features)
    theirs = torch.ops.aten._weight_int4pack_mm_for_cpu(x, packed, 32, pairs)
    assert_accurate(check(x, [packed, pairs], format), theirs, exactly(x, [packed, pairs], format))


@each_weight
def test_no_float_copy_of_the_weight(name):
    for rows in (1, 40):
        x, weight, format = make(name, rows, 2048, 2048)
        check(x, weight, format)
        assert peak_bytes(lambda: kit.product(x, weight, format=format)) < 2048 * 2048 // 2  # noqa: B023


@each_weight
def test_kernels_check_their_own_arguments(name):
    x, weight, format = make(name, 2)
    kernel = kit.product.kernels[0]
    kernel.prepare()
    cut = [
        [*weight[:i], weight[i][..., :-1], *weight[i + 1 :]]
        for i in range(len(weight))
        if weight[i].ndim
    ]
    cut = cut[format.endswith(".T") :]  # that would only be a narrower output
    for bad in (*cut, [weight[0].float(), *weight[1:]], weight * 4):
        with pytest.raises(RuntimeError):
            kernel.overload(x, bad, "x", [], format)
