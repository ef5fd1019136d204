"""Each path of the convolution and of its gradients, over windows and layouts drawn at random."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from torch import randn

import mylib
from tests.helpers import kernels_that_run
from tests.kernels.checks import check
from tests.kernels.matrix import DTYPES, Spread

# For each path: the groups, each one's input and output channels, and the taps along an axis.
PATHS = {
    "direct": ([1, 1, 3], [1, 3, 19, 70], [1, 7, 40, 130], [1, 2, 3, 5]),
    "long window": ([1, 2], [1, 20], [17], [19]),
    "pointwise": ([1, 2], [16, 40, 300], [24, 70, 300], [1]),
    "depthwise": ([1, 5, 16, 72, 130], [1], [1], [1, 3, 4, 7]),
    "winograd": ([1, 1, 2], [32, 40, 130], [33, 64, 70], [3]),
}


def drawn(rng, path, grouped=True):
    groups, inputs, outputs = map(rng.choice, PATHS[path][:3])
    groups, axes = groups if grouped else 1, 2 if path == "winograd" else rng.choice([1, 2, 2])
    is_plain = path in ("pointwise", "winograd")

    def each(*values):
        return [rng.choice(values) for _ in range(axes)]

    def in_either_layout(x):
        return (x.movedim(1, -1).contiguous().movedim(-1, 1) if rng.random() < 0.5 else x).to(dtype)

    taps, dtype = each(*PATHS[path][3]), rng.choice([torch.float32, *DTYPES])
    stride, dilation = (each(1), each(1)) if is_plain else (each(1, 1, 2, 3), each(1, 1, 2))
    extra = each(9, 14, 21) if path == "winograd" else each(0, 1, 6, 13, 13 if axes == 2 else 300)
    sizes = [(k - 1) * d + 1 + more for k, d, more in zip(taps, dilation, extra, strict=True)]
    weight = randn(groups * outputs, inputs, *taps) / math.sqrt(inputs * math.prod(taps))
    return {
        "x": in_either_layout(randn(rng.choice([1, 2]), groups * inputs, *sizes)),
        "weight": in_either_layout(weight),
        "stride": stride,
        "padding": each(0) if path == "pointwise" else each(0, 1, 1, 4),
        "dilation": dilation,
    } | ({"groups": groups} if grouped else {})


@pytest.mark.parametrize("path", PATHS)
def test_sizes_of_windows(path, seven_threads):
    rng = random.Random(0)
    for _ in range(12):
        arguments = drawn(rng, path)
        arguments["padding"] *= rng.choice([1, 2])
        plain = check("conv", arguments)
        norm = {f"norm[{i}]": torch.rand(plain.shape[1]) + 0.5 for i in range(rng.randint(2, 4))}
        steps = {"steps": "hardswish(x + a0)", "operands[0]": randn(plain.shape)}
        check("conv", arguments | norm | steps)
        # A tile applies these by itself, if the residual has its channels last.
        residual = randn(plain.movedim(1, -1).shape).movedim(-1, 1)
        check("conv", arguments | norm | {"steps": "relu(x + a0)", "operands[0]": residual})


@pytest.mark.parametrize("path", ["direct", "pointwise", "winograd"])
def test_sizes_of_transposed_windows(path, seven_threads):
    rng = random.Random(2)
    for _ in range(10):
        given = drawn(rng, path, grouped=False)
        given["x"] = torch.randn_like(mylib.ops.conv.reference(**given))
        given["output_padding"] = [rng.randrange(step) for step in given["stride"]]
        plain = check("conv.transposed", given)
        steps = {"steps": "relu(x + a0)", "operands[0]": randn(plain.shape[rng.choice([0, 2]) :])}
        check("conv.transposed", given | steps | {"bias": randn(plain.shape[1]).to(plain.dtype)})


@pytest.mark.parametrize("path", ["direct", "depthwise", "winograd"])
def test_pooling_in_bands_and_after_a_whole_image(path, seven_threads):
    rng = random.Random(3)
    for _ in range(8):
        given = drawn(rng, path)
        if given["x"].ndim == 4:
            given["x"] = given["x"].repeat(
                1, 1, rng.choice([2, 2 if path == "winograd" else 30]), 3
            )
            given |= {"pool": rng.choice(["max", "average"]), "pool_window": [3, 2]}
            given |= {"pool_stride": [rng.randint(1, 4)], "pool_padding": [1, rng.randint(0, 1)]}
            torch.set_num_threads(1)
            alone = check("conv.pooled", given | {"steps": "hardswish(x)"})
            torch.set_num_threads(7)
            assert torch.equal(Spread("conv.pooled")(**given, steps="hardswish(x)"), alone)


@pytest.mark.parametrize("path", ["direct", "pointwise", "winograd"])
def test_a_frozen_weight_gives_the_same_bits(path):
    rng = random.Random(4)
    for _ in range(4):
        given = drawn(rng, path)
        given["weight"][3:5, 0, ..., 0] = 0  # taps that Winograd multiplies directly
        frozen = Spread("conv.frozen_weight")(weight=given["weight"])
        for threads in (1, 2, 7, 7, 5, 3, 1):
            torch.set_num_threads(threads)
            assert torch.equal(
                mylib.ops.conv(**given | {"weight": frozen}), mylib.ops.conv(**given)
            )


def test_a_transposed_weight_that_is_not_finite():
    given = {"x": randn(2, 8, 5, 6), "weight": randn(8, 19, 3, 3), "bias": randn(19), "stride": [2]}
    given["weight"][1, 2, 0, 0] = math.inf
    op = Spread("conv.transposed")
    got = op(**given, steps="x * 2")
    torch.testing.assert_close(got, op.reference(**given, steps="x * 2"), equal_nan=True)
    assert got[:, 3:].isfinite().all() and not got.isfinite().all()


@pytest.mark.parametrize("path", [path for path in PATHS if path != "depthwise"])
def test_sizes_of_gradients(path, seven_threads):
    rng = random.Random(1)
    for _ in range(10):
        given = drawn(rng, path, grouped=False)
        given["grad"] = torch.randn_like(mylib.ops.conv.reference(**given))
        check("conv.input_gradient", given)
        taps = given.pop("weight").shape[2:]
        check("conv.weight_gradient", given | {"taps": list(taps)})


@pytest.mark.parametrize("path", PATHS)
def test_the_threads_do_not_change_the_bits(path, seven_threads):
    arguments = drawn(random.Random(2), path)
    arguments["x"] = arguments["x"].repeat_interleave(3, 0)
    shared = mylib.ops.conv(**arguments)
    torch.set_num_threads(1)
    assert torch.equal(check("conv", arguments), shared)


@pytest.mark.parametrize("value", [math.inf, math.nan, 3e38])
def test_winograd_and_a_value_that_is_barely_or_not_finite(value):
    """Its transforms would subtract an infinity from itself, or overflow."""
    x = randn(1, 32, 12, 12)
    x[0, 3, 5, 5:7] = value
    check("conv", {"x": x, "weight": torch.rand(32, 32, 3, 3) / 4, "padding": [1]})


def _mask_of(kind, channels):
    """Which taps stay."""
    mask, index = torch.ones(channels, channels, 3, 3), torch.arange(channels)
    if kind == "causal":
        mask[..., 2, :] = mask[..., 1, 2] = 0
    elif kind == "centre by colour":  # as in PixelCNN
        mask[..., 1, 1] = index[:, None] % 3 >= index % 3
    elif kind == "pruned":
        mask = (torch.rand(mask.shape) > 0.002).float()
    elif kind == "dead channels":
        mask[5], mask[:, 7], mask[5, 3, 1] = 0, 0, 1
    mask[-1, -1, 0, 2] = 0
    return mask


def _convolved(x, weight, of_input):
    """The convolution, or the input's gradient that is the same sum."""
    if not of_input:
        return check("conv", {"x": x, "weight": weight, "padding": [1]})
    given = {"grad": x, "x": x, "weight": weight.transpose(0, 1).flip(2, 3)}
    return check("conv.input_gradient", given | {"stride": [1], "padding": [1], "dilation": [1]})


@pytest.mark.parametrize("of_input", [False, True])
@pytest.mark.parametrize("kind", ["causal", "centre by colour", "pruned", "dead channels", "one"])
def test_no_pixel_passes_a_zero_tap(kind, of_input):
    for channels in (32, 83):
        weight = randn(channels, channels, 3, 3) / 16 * _mask_of(kind, channels)
        x, change = randn(1, channels, 11, 12), torch.zeros(1, channels, 11, 12)
        change[0, -1, 1::3, 1::3] = 1e9  # at each place of a patch
        hidden = F.conv2d(change.double(), weight.double().abs(), padding=1) == 0
        before, after = (_convolved(y, weight, of_input) for y in (x, x + change))
        assert torch.equal(before[hidden], after[hidden])


@pytest.mark.parametrize("of_input", [False, True])
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("kind", ["all", "one output", "one input", "a sign for each input"])
def test_terms_of_one_sign_keep_it(kind, sign, of_input):
    """Small taps and huge pixels side by side, so that an error of the pixels' size would show."""
    channels, every = 83, slice(None)
    outputs = slice(70, 71) if kind == "one output" else every
    inputs = slice(70, 71) if kind == "one input" else every
    weight, x = randn(channels, channels, 3, 3), torch.zeros(1, channels, 11, 12)
    weight[outputs, inputs] = sign * 1e-12 ** torch.rand(3, 3)
    weight[outputs, inputs, 0, 0], weight[outputs, inputs, 1, 1] = sign * 1e-12, sign
    x[:, inputs, 1:9:3, 1::3] = 1e6 * torch.rand(3, 4)
    if kind == "a sign for each input":
        weight[:, ::2] *= -1
        x[:, ::2] *= -1
    exact = F.conv2d(x.double(), weight.double(), padding=1)[:, outputs]
    got = _convolved(x, weight, of_input)[:, outputs]
    torch.testing.assert_close(got.double(), exact, rtol=1e-4, atol=0)


def test_a_stray_zero_leaves_the_other_channels_to_winograd():
    """Trained filters have a few in half precision. The direct path would round otherwise."""
    x, weight = randn(1, 64, 12, 12), randn(64, 64, 3, 3)
    with kernels_that_run() as ran:
        dense = mylib.ops.conv(x, weight)
        weight[3, 4, 0, 0] = weight[40:44] = 0
        weight[40, 0], weight[40, 1, 0, 0], weight[40, 1, 0, 1] = 1e-7, 1e-7, -1e-7  # nearly dead
        sparse = mylib.ops.conv(x, weight)
    assert "mylib::conv" in ran
    assert torch.equal(dense[:, 16:32], sparse[:, 16:32])


def test_an_image_with_gaps_between_its_rows_and_members():
    x = randn(3, 9, 11, 40).movedim(-1, 1)
    for view in (x[::2], x[:, 8:32], x[:, :, 1:], x[..., 2:], x[:, :, :1, :1], x[..., 3:4]):
        check("conv", {"x": view, "weight": randn(20, view.shape[1], 1, 1)})


@pytest.mark.parametrize(
    "x, weight, how",
    [
        ((1, 4, 2, 2), (4, 4, 3, 3), {}),
        ((1, 4, 5, 5), (4, 3, 3, 3), {}),
        ((1, 4, 5, 5), (3, 2, 3, 3), {"groups": 2}),
        ((1, 4, 5, 5), (4, 4, 3, 3), {"stride": [0]}),
        ((1, 4, 5, 5), (4, 4, 3, 3), {"padding": [-1]}),
        ((1, 4, 5, 5), (4, 4, 3, 3), {"dilation": [1, 1, 1]}),
        ((1, 4, 0, 5), (4, 4, 1, 1), {}),
        ((1, 4, 5, 5, 5), (4, 4, 3, 3), {}),
    ],
)
def test_wrong_shapes_raise_as_in_eager(x, weight, how):
    with pytest.raises(RuntimeError) as eagers:
        F.conv2d(randn(x), randn(weight), **how)
    with pytest.raises(RuntimeError) as ours:
        mylib.ops.conv(randn(x), randn(weight), **how)
    assert str(ours.value) == str(eagers.value)


def test_no_buffer_holds_all_windows():
    x, weight = randn(1, 64, 64, 24).movedim(-1, 1), randn(24, 24, 5, 5)
    mylib.ops.conv(x, weight)
    with torch.profiler.profile(profile_memory=True) as profile:
        y = mylib.ops.conv(x, weight)
    # A thread may take its scratch space only now, if the others did its share the first time.
    beyond = max(event.cpu_memory_usage for event in profile.events()) - y.nbytes
    assert 0 <= beyond < x.nbytes / 2
