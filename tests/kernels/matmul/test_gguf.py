"""GGUF's formats beside the `gguf` package's own dequantisation."""

import pytest
import torch

from mylib import kit
from mylib.kernels.matmul import formats
from mylib.kernels.matmul.formats.gguf_blocks import TYPES
from tests.helpers import kernels_that_run

gguf = pytest.importorskip("gguf")

each_type = pytest.mark.parametrize("name", TYPES)
# Zeros, the least and the largest subnormal number, the least normal one, and the largest.
EXTREME_HALVES = torch.tensor([0, 1, 0x3FF, 0x400, 0x7BFF], dtype=torch.int16)


def extreme_blocks(name, rows, depth, finite=True):
    kind = TYPES[name]
    blocks = formats.gguf.random_blocks(kind, (rows * depth // kind.size, kind.nbytes))
    halves = blocks[:, kind.halves].contiguous().view(torch.int16)
    blocks[0], blocks[1] = 0, 255
    halves[::2] = EXTREME_HALVES[torch.randint(5, halves[::2].shape)]
    halves |= torch.randint(2, halves.shape, dtype=torch.int16) << 15
    if not finite:
        halves[-1], halves[-2] = 0x7C00, 0x7E00
    blocks[:, kind.halves] = halves.view(torch.uint8)
    return blocks.view(rows, -1)


def dequantised(name, blocks):
    stored = gguf.GGMLQuantizationType[name.upper()]
    return torch.from_numpy(gguf.dequantize(blocks.cpu().numpy(), stored)).to(blocks.device)


def assert_equal(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)


def product(x, blocks, format):
    with kernels_that_run() as ran:
        result = kit.product(x, [blocks], format=format)
    assert set(ran) == {"mylib::linear"}
    return result


@each_type
@pytest.mark.filterwarnings("ignore:invalid value")
def test_the_reference_at_extreme_scales(name):
    blocks = extreme_blocks(name, 40, 512, finite=False)
    assert_equal(formats.named(name).decode([blocks], torch.float32), dequantised(name, blocks))


@each_type
def test_the_kernels_at_extreme_scales(name, target):
    """A product with rows of the identity gives the weight's own bits."""
    blocks, eye = extreme_blocks(name, 21, 256), torch.eye(256)
    values = dequantised(name, blocks)
    assert_equal(product(eye, blocks, name), values.T)
    assert_equal(product(eye[:21, :21], blocks, f"{name}.T"), values)
    for rows in eye.split(4) if target == "cpp" else [eye[::37]]:
        assert_equal(product(rows, blocks, name), rows @ values.T)


@each_type
def test_huge_inputs_do_not_overflow_before_their_scale(name):
    blocks = formats.gguf.random_blocks(
        TYPES[name], (21, 256 // TYPES[name].size * TYPES[name].nbytes)
    )
    x = torch.eye(256)[::99] * 2.0**110
    assert_equal(product(x, blocks, name), x @ dequantised(name, blocks).T)


@each_type
def test_decoding_in_halves_rounds_as_diffusers_does(name, target):
    utils = pytest.importorskip("diffusers.quantizers.gguf.utils")
    blocks = formats.gguf.random_blocks(
        TYPES[name], (21, 256 // TYPES[name].size * TYPES[name].nbytes)
    )
    stored = utils.GGUFParameter(blocks, quant_type=gguf.GGMLQuantizationType[name.upper()])
    theirs = utils.dequantize_gguf_tensor(stored).float()
    assert not torch.equal(theirs, dequantised(name, blocks))
    assert_equal(formats.named(f"{name}_half").decode([blocks], torch.float32), theirs)
    assert_equal(product(torch.eye(21), blocks, f"{name}_half.T"), theirs)


@each_type
@pytest.mark.parametrize("rows", [1, 3, 21])
@pytest.mark.parametrize("code", [0x00, 0x7F, 0x80, 0x0F, 0xFF])
def test_extreme_codes_do_not_wrap(name, rows, code):
    kind = TYPES[name]
    blocks = torch.full((17 * 256 // kind.size, kind.nbytes), code, dtype=torch.uint8)
    blocks[:, kind.halves].view(torch.float16).fill_(1)
    blocks = blocks.view(17, -1)
    # These keep their values in the quantiser, and floats hold the sum of one group exactly.
    for pair in ([63, 64], [-64, -63], [-127, 0], [0, 127], [127, -127]):
        for group in range(0, 256, 32):
            x = torch.zeros(rows, 256)
            x[:, group : group + 32] = torch.tensor(pair).repeat(16)
            got = kit.product(x, [blocks], format=f"{name}/groups")
            assert_equal(got, (x.double() @ dequantised(name, blocks).double().T).float())
    assert_equal(product(x, blocks, f"{name}/groups"), got)
