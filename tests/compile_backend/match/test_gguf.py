"""GGUF's blocks, where a graph decodes them in plain PyTorch."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn

import mylib
from benchmarks.memory import peak_bytes
from mylib.compile_backend.recorder import Recorder
from mylib.kernels.matmul import formats
from mylib.kernels.matmul.formats.gguf_blocks import TYPES
from tests.helpers import ALWAYS, assert_accurate, kernels_that_run

gguf = pytest.importorskip("gguf")
utils = pytest.importorskip("diffusers.quantizers.gguf.utils")

each_type = pytest.mark.parametrize("name", TYPES)


def blocks(name, features, depth):
    kind = TYPES[name]
    return formats.gguf.random_blocks(kind, (features, depth // kind.size * kind.nbytes))


def quantise(model, name, dtype=torch.float32):
    """As diffusers loads a file."""
    kind = gguf.GGMLQuantizationType[name.upper()]
    for path, old in list(model.named_modules()):
        if isinstance(old, nn.Linear) and old.in_features % TYPES[name].size == 0:
            with torch.device("meta"):
                new = utils.GGUFLinear(old.in_features, old.out_features, compute_dtype=dtype)
            new.weight = utils.GGUFParameter(blocks(name, *old.weight.shape), quant_type=kind)
            new.bias = old.bias
            model.set_submodule(path, new)
    return model.requires_grad_(False).eval()


def run(function, *args):
    """The result, the kernels that ran, and whether anything was decoded outside them."""
    compiled = torch.compile(function, backend=Recorder(), options=ALWAYS, fullgraph=True)
    compiled(*args)
    with kernels_that_run() as ran:
        result = compiled(*args)
    with torch.autograd.profiler.profile() as profile:
        compiled(*args)
    return result, ran, any(event.name == "aten::mul" for event in profile.function_events)


def decoder(name, dtype):
    """With a dtype, as ComfyUI decodes."""
    kind = TYPES[name]
    decode = utils.dequantize_functions[gguf.GGMLQuantizationType[name.upper()]]
    return lambda w: decode(w.reshape(-1, kind.nbytes), kind.size, kind.nbytes, dtype).reshape(
        len(w), -1
    )


@each_type
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_diffusers_layers(name, dtype):
    layers = quantise(nn.Sequential(nn.Linear(256, 48), nn.GELU()), name, dtype)
    x = randn(5, 256, dtype=dtype)
    got, ran, decodes = run(layers, x)
    assert ran == ["mylib::linear"] and not decodes
    weight = utils.dequantize_gguf_tensor(layers[0].weight).double()
    assert_accurate(got, layers(x), F.gelu(x.double() @ weight.T + layers[0].bias.to(dtype)))


@pytest.mark.parametrize(
    ("decoding", "layer", "is_taken"),
    [
        (torch.float32, torch.float32, True),
        (torch.bfloat16, torch.bfloat16, True),
        (torch.float16, torch.float16, True),
        (torch.bfloat16, torch.float32, False),
    ],
)
def test_a_rounding_is_kept(decoding, layer, is_taken):
    weight, x = blocks("q4_k", 256, 256), randn(5, 256, dtype=layer)
    decode = decoder("q4_k", decoding)
    got, _, decodes = run(lambda x, w: F.linear(x, decode(w).to(layer)), x, weight)
    assert decodes != is_taken
    exact = decoder("q4_k", torch.float64 if is_taken else decoding)(weight).double()
    assert_accurate(got, F.linear(x, decode(weight).to(layer)), x.double() @ exact.T)


def q4_0(w, offset=8, order=(0, 1), at=0):
    rows = w.reshape(-1, 18)
    halves = rows[:, 2:] & 15, rows[:, 2:] >> 4
    codes = torch.cat([halves[i] for i in order], 1).to(torch.int8) - offset
    return (rows[:, at : at + 2].view(torch.float16).float() * codes).reshape(len(w), -1)


LOOKALIKES = {
    "another offset": lambda w: q4_0(w, offset=7),
    "the high half first": lambda w: q4_0(w, order=(1, 0)),
    "scaled again": lambda w: q4_0(w) * 1.001,
    "clamped": lambda w: q4_0(w).clamp(max=1e4),
    "rows that are swapped": lambda w: q4_0(w).reshape(2, 32, 64).transpose(0, 1).reshape(64, 64),
    "rows that are rotated": lambda w: torch.cat(q4_0(w).split([1, 63])[::-1]),
    "a table of the same size": lambda w: utils.dequantize_blocks_IQ4_NL(
        w.reshape(-1, 18), 32, 18, torch.float32
    ).reshape(64, 64),
}


@pytest.mark.parametrize("name", LOOKALIKES)
def test_lookalikes_keep_their_values(name):
    weight, x = blocks("q4_0", 64, 64), randn(5, 64)
    got, _, decodes = run(lambda x, w: F.linear(x, LOOKALIKES[name](w)), x, weight)
    assert decodes
    torch.testing.assert_close(got, F.linear(x, LOOKALIKES[name](weight)))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: x @ q4_0(w).T,
        lambda x, w: x @ q4_0(w),
        lambda x, w: x @ q4_0(w[32:]).T,
        lambda x, w: x @ q4_0(w.flip(0)).T,
        lambda x, w: (x @ q4_0(w).T, w.zero_())[0],
        lambda x, w: x @ q4_0(w.bitwise_and_(0xBF)).T,
    ],
)
def test_transposes_slices_and_writes(function):
    weight, x = blocks("q4_0", 64, 64), randn(5, 64)
    compiled = torch.compile(function, backend=Recorder(), options=ALWAYS)
    torch.testing.assert_close(compiled(x, weight.clone()), function(x, weight.clone()))
    assert not run(function, x, weight)[2]


@pytest.mark.parametrize(
    ("name", "features", "depth"),
    [
        ("q8_0", 3072, 3072),
        ("q4_k", 3072, 3072),
        ("q5_k", 3072, 15360),
        ("q6_k", 2304, 2304),
        ("q5_0", 9216, 1536),
    ],
)
def test_large_layers_are_confirmed(name, features, depth):
    with torch.device("meta"):
        layers = nn.Sequential(nn.Linear(depth, features, bias=False))
    assert not run(quantise(layers, name), randn(1, 77, depth))[2]


def test_an_adapters_backward_pass_reads_the_blocks():
    layers = quantise(nn.Sequential(nn.Linear(256, 4096), nn.GELU(), nn.Linear(4096, 64)), "q4_k")
    compiled, x = torch.compile(layers, backend="mylib", options=ALWAYS), randn(3, 256)

    def gradient(function):
        return torch.autograd.grad(function(x.requires_grad_()).sum(), x)[0]

    expected = gradient(layers)
    torch.testing.assert_close(
        gradient(compiled), expected, rtol=0, atol=1e-5 * expected.abs().max()
    )
    assert peak_bytes(lambda: gradient(compiled)) < 256 * 4096 * 2


@torch.no_grad()
def test_a_diffusers_transformer_through_inductor():
    from diffusers import FluxTransformer2DModel

    sizes = {"in_channels": 32, "joint_attention_dim": 32, "pooled_projection_dim": 32}
    heads = {"attention_head_dim": 16, "num_attention_heads": 2, "axes_dims_rope": (4, 6, 6)}
    model = FluxTransformer2DModel(num_layers=1, num_single_layers=1, **sizes, **heads)
    inputs = {"hidden_states": randn(1, 16, 32), "encoder_hidden_states": randn(1, 8, 32)}
    inputs |= {"pooled_projections": randn(1, 32), "timestep": torch.tensor([0.5])}
    inputs |= {"img_ids": randn(16, 3), "txt_ids": randn(8, 3)}
    expected = quantise(model, "q4_0")(**inputs).sample
    mylib.compile(model, options=ALWAYS)(**inputs)
    with kernels_that_run() as ran:
        torch.testing.assert_close(model(**inputs).sample, expected, rtol=0, atol=1e-4)
    [graph] = mylib.status(model).graphs
    products = [x for x in graph.report.decisions if x.status == "fused" and "linear" in x.op]
    decoded = [name for x in products for name in x.nodes if name.startswith("bitwise_and")]
    assert len(decoded) == sum(isinstance(x, utils.GGUFLinear) for x in model.modules())
    assert sum("linear" in name for name in ran) == len(products)
