"""The tiles that small inputs do not reach. The interpreter runs those of either kind of GPU."""

import pytest
import torch
from torch import randn

import mylib
from tests.kernels.checks import check, check_gradients
from tests.kernels.matrix import make

pytestmark = [pytest.mark.triton, pytest.mark.usefixtures("triton_target")]


@pytest.fixture(params=[False, True], ids=["ampere", "hopper"])
def either_gpu(request, triton_target, monkeypatch):
    if triton_target == "interpreter":
        name = "mylib.kernels.attention.triton_tiles.has_large_shared_memory"
        monkeypatch.setattr(name, lambda _: request.param)
    elif request.param:
        pytest.skip("the device chooses")


@pytest.mark.usefixtures("either_gpu")
@pytest.mark.parametrize("width", [64, 128, 256])
@pytest.mark.parametrize("kind", ["plain", "capped", "masked"])
def test_attention(kind, width):
    shapes = {"query": (1, 2, 37), "key": (1, 1, 70), "value": (1, 1, 70)}
    arguments = {name: randn(*shape, width).half() for name, shape in shapes.items()}
    arguments |= {
        "plain": {"causal": True},
        "capped": {"causal": True, "softcap": 3.0},
        "masked": {"bias": randn(37, 70).half(), "keep": torch.rand(37, 70) > 0.3},
    }[kind]
    check("attention", arguments)
    check_gradients("attention", arguments)


@pytest.mark.parametrize("name", ["rms_norm", "add_rms_norm", "layer_norm", "add_layer_norm"])
@pytest.mark.parametrize(("width", "dtype"), [(4099, torch.float32), (8208, torch.float16)])
def test_gradients_of_norms_that_are_too_wide_for_registers(name, width, dtype, monkeypatch):
    monkeypatch.setattr("mylib.kernels.norm.triton_norm._BACKWARD_PROGRAMS", 2)
    check_gradients(name, make(name, (3,), width, dtype))


def test_gradients_of_wide_rows_that_are_flat_or_far_from_zero():
    x = torch.stack([torch.full((4099,), 1234.567), randn(4099) + 1e3, torch.zeros(4099)])
    check_gradients("layer_norm", {"x": x, "weight": randn(4099), "bias": randn(4099)})
    check_gradients("layer_norm", {"x": x[1:]})


def test_tf32_operands_are_rounded_to_nearest(monkeypatch):
    monkeypatch.setattr("mylib.registry.host.machine.uses_tf32", lambda: True)
    ulp = 2.0**-10
    x = torch.tensor([1 + 0.75 * ulp, -1 - 0.75 * ulp, 1 + 0.25 * ulp, torch.inf, torch.nan])
    x[-1:].view(torch.int32).fill_(0x7FFFFFFF)  # CUDA's NaN, which a carry would turn into zero
    expected = torch.tensor([1 + ulp, -1 - ulp, 1, torch.inf, torch.nan])
    one = torch.ones(1, 1)
    for got in (mylib.ops.linear(x[:, None], one), mylib.ops.linear(one, x[:, None])):
        torch.testing.assert_close(got.flatten(), expected, rtol=0, atol=0, equal_nan=True)
