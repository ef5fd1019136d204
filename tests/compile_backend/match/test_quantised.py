"""torchao's quantised layers: found, run with no library call, and as eager computes them."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn

import mylib
from benchmarks.memory import peak_bytes
from mylib.compile_backend import memory
from mylib.compile_backend.recorder import Recorder
from tests.helpers import ALWAYS, kernels_that_run

ao = pytest.importorskip("torchao.quantization")


class NF4Linear(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.weight = ao.to_nf4(layer.weight.detach(), 64, 16)

    def forward(self, x):
        from torchao.quantization.quantize_.workflows.nf4.nf4_tensor import linear_nf4

        return linear_nf4(x, self.weight)


def packed_int4():
    from torchao.prototype.quantization.int4 import PrototypeInt4WeightOnlyConfig

    return PrototypeInt4WeightOnlyConfig(group_size=32)


CONFIGS = {
    "int8/symmetric": ao.Int8DynamicActivationInt8WeightConfig,
    "int8/given": lambda: ao.Int8DynamicActivationInt8WeightConfig(
        act_mapping_type=ao.MappingType.ASYMMETRIC
    ),
    "int8/asymmetric": lambda: ao.Int8DynamicActivationIntxWeightConfig(
        torch.int4, ao.PerGroup(32)
    ),
    "int8": lambda: ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32)),
    "int4": packed_int4,
    "float8": ao.Float8WeightOnlyConfig,
    "table4": None,
}
each_format = pytest.mark.parametrize("format", CONFIGS)


class Layers(nn.Module):
    """Each reads an input of the graph, so that no rounding before it can tip a quantiser."""

    def __init__(self, width=128):
        super().__init__()
        self.all = nn.ModuleList(nn.Linear(width, n) for n in (width, 64, 64, 192, 192, width))

    def forward(self, x, y, z):
        q, k, v, gate, up, out = self.all
        return q(x), k(x), v(x), F.silu(gate(y)) * up(y), F.gelu(out(z)) + x


def quantised(format, dtype=torch.float32, width=128):
    model = Layers(width).to(dtype).eval()
    if format == "table4":
        model.all = nn.ModuleList(map(NF4Linear, model.all))
    else:
        ao.quantize_(model, CONFIGS[format]())
    return model


@torch.no_grad()
def run(model, args, options=ALWAYS, backend=None, dynamic=False):
    """The error of each output as a share of its size, and the products that ran."""
    compiled = torch.compile(model, backend=backend or Recorder(), options=options, dynamic=dynamic)
    compiled(*args)
    with torch.profiler.profile() as profile:
        got = compiled(*args)
    names = [event.name for event in profile.events()]
    assert not [name for name in names if name.startswith("aten::") and name.endswith("mm")]
    errors = [(a - b).abs().max() / b.abs().max() for a, b in zip(got, model(*args), strict=True)]
    return max(errors), sorted(name[7:].partition("__")[0] for name in names if "__cpp" in name)


def expected_ops(format):
    single = "int8_linear" if format.startswith("int8") else "linear"
    # Each layer has a quantiser of its own, which only a known one lets them share.
    return (
        [single] * 6 if format == "int8/given" else sorted(["qkv_linear", "gated_linear", single])
    )


@each_format
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_block(format, dtype):
    for shape in ((1, 1, 128), (2, 19, 128)):
        error, ops = run(quantised(format, dtype), list(randn(3, *shape).to(dtype)))
        assert ops == expected_ops(format)
        assert error < (2e-6 if dtype == torch.float32 else 3e-2)
        torch.compiler.reset()


@pytest.mark.parametrize("format", ["int8/symmetric", "int8/given", "int8/asymmetric"])
@torch.no_grad()
def test_a_row_that_is_not_finite_gives_eagers_nan(format, target):
    layer = quantised(format).all[1]
    compiled = torch.compile(layer, backend=Recorder(), options=ALWAYS, dynamic=False)
    for rows in (4, 24) if target == "cpp" else (24,):
        x = randn(rows, 128)
        x[0, 5], x[1, 6], x[2, 7] = torch.inf, -torch.inf, torch.nan
        compiled(x)
        with kernels_that_run() as ran:
            got = compiled(x)
        assert ran == ["mylib::int8_linear"]
        assert not got[:3].isfinite().any()
        torch.testing.assert_close(got, layer(x), rtol=1e-4, atol=1e-4, equal_nan=True)


@pytest.mark.triton
@pytest.mark.parametrize("format", ["int8/symmetric", "int8/given", "int8/asymmetric"])
@torch.no_grad()
def test_a_block_with_int8_activations_in_triton(format, triton_target):
    model, args = quantised(format), randn(3, 24, 128).unbind()  # `_int_mm` on CUDA needs 17 rows
    with kernels_that_run() as ran:
        got = torch.compile(model, backend=Recorder(), options=ALWAYS)(*args)
    assert {name.removeprefix("mylib::") for name in ran} == set(expected_ops(format))
    for ours, theirs in zip(got, model(*args), strict=True):
        assert (ours - theirs).abs().max() < 2e-6 * theirs.abs().max()


def test_one_token_and_one_key_head():
    layers = quantised("float8").all[:3]

    def heads(x):
        return [layer(x).view(2, 1, -1, 64) for layer in layers]

    error, ops = run(heads, [randn(2, 1, 128)])
    assert ops == ["qkv_linear"]
    assert error < 2e-6


@each_format
def test_through_inductor_with_dynamic_lengths(format):
    model, args = quantised(format), [randn(2, 19, 128) for _ in range(3)]
    for x in args:
        torch._dynamo.mark_dynamic(x, 1)
    error, ops = run(model, args, backend="mylib")
    assert ops == expected_ops(format)
    # Inductor's own quantiser may round a tie the other way.
    assert error < (1e-2 if format == "int8/given" else 2e-6)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert run(model, list(randn(3, 2, 3, 128)), backend="mylib")[1] == ops


@each_format
def test_square_layers_that_are_too_large_to_confirm_as_they_are(format, monkeypatch):
    monkeypatch.setattr(memory, "MOST_BYTES", 48 << 19)
    layer, x = quantised(format, width=2048).all[0], randn(3, 2048)
    with torch.no_grad():
        report = mylib.explain(layer, (x,), options=ALWAYS)
    assert "confirmed at smaller sizes" in str(report)
    assert not [d for d in report.decisions if d.status == "declined"]


def test_the_product_that_torchao_shifts_for_vnni(monkeypatch):
    from torchao.kernel import intmm

    if not torch.torch_version.TorchVersion(torch.__version__) >= "2.12":
        pytest.skip("`_int_mm` takes no uint8")
    monkeypatch.setattr(intmm, "_cpu_is_vnni_supported", lambda: True)
    monkeypatch.setattr(intmm, "_cpu_is_amx_tile_supported", lambda: False)
    error, ops = run(quantised("int8/symmetric"), list(randn(3, 9, 128)))
    assert (ops, error < 2e-6) == (expected_ops("int8/symmetric"), True)


@pytest.mark.parametrize(("largest", "fused"), [(127.5, "amin"), (127.0, "_int_mm")])
def test_another_quantiser_is_left_to_inductor(largest, fused):
    def layer(x, weight):
        low, high = x.amin(-1, True), x.amax(-1, True)
        peak = (-low.minimum(torch.zeros_like(low))).maximum(high.maximum(torch.zeros_like(high)))
        scale = (peak / largest).clamp(min=2**-23)
        codes = (x * (1 / scale)).round() + torch.zeros_like(scale).to(torch.int8)
        return torch._int_mm(codes.clamp(-128, 127).to(torch.int8), weight.T) * scale

    args = randn(20, 64), torch.randint(-128, 128, (32, 64), dtype=torch.int8)
    (site,) = mylib.explain(layer, args, options=ALWAYS).decisions
    assert (site.status, site.nodes[0]) == ("fused", fused)
    assert run(lambda *args: [layer(*args)], args)[0] < 1e-6


@pytest.mark.parametrize("format", ["int8", "int4"])
def test_int8_activations_need_the_option(format):
    model, args = quantised(format), list(randn(3, 2, 19, 128))
    allowing = ALWAYS | {"mylib.activations": "int8"}
    error, ops = run(model, args, allowing)
    assert ops == expected_ops(format)
    assert 1e-4 < error < 3e-2
    with torch.no_grad():
        reasons = [d.reason for d in mylib.explain(model, args, options=allowing).decisions]
    assert reasons == ["with int8 activations, kernel cpp"] * 3
    assert run(model, args)[0] < 2e-6
    # One row of int8 would gain nothing.
    assert (run(model, [x[:1, :1] for x in args], allowing)[0] < 2e-6) == (format == "int8")


@each_format
def test_a_changed_weight_is_seen(format):
    model, args = quantised(format), list(randn(3, 2, 128))
    compiled = torch.compile(model, backend=Recorder(), options=ALWAYS)
    with torch.no_grad():
        before = compiled(*args)[0]
        weight = model.all[0].weight
        values = getattr(weight, weight.__tensor_flatten__()[0][0])
        values.view(torch.uint8).copy_(values.view(torch.uint8).flip(0))
        with kernels_that_run() as ran:
            after = compiled(*args)[0]
        assert ran
        assert not torch.allclose(before, after)
        torch.testing.assert_close(after, model(*args)[0])


def test_no_operand_is_taken_from_within_an_earlier_site():
    """The gate's site ends in a cast, which the other's steps could look through."""

    def function(x, gate, up, bias):
        first = (F.linear(x, gate).float().sigmoid() * 3).bfloat16()
        return (F.linear(x * 2, up) + bias) * first

    args = [x.bfloat16() for x in (randn(9, 64), *randn(2, 32, 64) / 8, randn(32))]
    assert run(lambda *args: [function(*args)], args)[1] == ["linear"] * 2


def bnb_layer(layer, kind="nf4", nested=True, **others):
    bnb = pytest.importorskip("bitsandbytes")
    sizes, dtype = (layer.in_features, layer.out_features), layer.weight.dtype
    new = bnb.nn.Linear4bit(*sizes, layer.bias is not None, dtype, nested, kind, **others).to(dtype)
    new.load_state_dict(layer.state_dict())
    # In eval mode, on a processor with AVX-512's bfloat16, it would repack for a kernel of its own.
    return new.to("cpu").train().requires_grad_(False)


@pytest.mark.parametrize(("kind", "nested"), [("nf4", True), ("nf4", False), ("fp4", True)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_bitsandbytes(kind, nested, dtype):
    model = Layers().to(dtype)
    model.all = nn.ModuleList(bnb_layer(layer, kind, nested) for layer in model.all)
    for shape in ((1, 1, 128), (2, 19, 128)):
        error, ops = run(model, list(randn(3, *shape).to(dtype)))
        assert ops == expected_ops(kind)
        assert error < (2e-6 if dtype == torch.float32 else 3e-2)


def test_what_bitsandbytes_packs_otherwise_is_declined():
    for layer, reason in (
        (bnb_layer(nn.Linear(96, 32)), "blocks of 64 do not divide a row of 96"),
        (bnb_layer(nn.Linear(64, 32), quant_storage=torch.bfloat16), "quant_storage"),
    ):
        with torch.no_grad():
            report = mylib.explain(layer, (randn(2, layer.in_features),), options=ALWAYS)
        assert not report.counts()
        assert reason in " ".join(d.reason for d in report.decisions)


def frozen(format, layer):
    if format in ("nf4", "table4"):
        return (bnb_layer if format == "nf4" else NF4Linear)(layer)
    ao.quantize_(model := nn.Sequential(layer.requires_grad_(False)), CONFIGS[format]())
    return model


@pytest.mark.parametrize("format", ["nf4", "table4"])
@pytest.mark.parametrize("sizes", [(1024, 1024), (576, 1536), (1024, 256)])
def test_nf4_that_is_too_large_to_confirm_as_it_is(format, sizes, monkeypatch):
    monkeypatch.setattr(memory, "MOST_BYTES", 48 << 17)
    layer, x = frozen(format, nn.Linear(*sizes)), randn(3, sizes[0], requires_grad=True)
    report = mylib.explain(layer, (x,), options=ALWAYS)
    assert report.counts() == {"mylib::linear": 2}
    assert "confirmed at smaller sizes" in str(report)


@pytest.mark.parametrize(
    ("format", "backend"),
    [
        ("int8", Recorder),
        ("float8", Recorder),
        ("table4", lambda: "mylib"),
        ("nf4", lambda: "mylib"),
    ],
)
def test_lora_trains_with_no_float_copy(format, backend):
    depth, features = 1024, 1536
    layer, x = frozen(format, nn.Linear(depth, features)), randn(2, 5, depth, requires_grad=True)
    down, up = randn(4, depth, requires_grad=True), randn(features, 4, requires_grad=True)

    def lora(x):
        return (layer(x) + F.linear(F.linear(x, down), up) / 64).sin()

    def step(function):
        return torch.autograd.grad(function(x).sum(), (x, down, up))

    compiled = torch.compile(lora, backend=backend(), options=ALWAYS)
    torch.testing.assert_close(step(compiled), step(lora), rtol=1e-4, atol=1e-4)
    with kernels_that_run() as ran:
        step(compiled)
    assert ran
    # A small weight's bytes are copied, in case they change. Floats would be 4 bytes a value.
    assert (
        peak_bytes(lambda: step(compiled)) < 2 * depth * features < peak_bytes(lambda: step(lora))
    )
