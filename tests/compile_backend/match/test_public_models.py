"""How public model files spell the built-in ops. Each is written anew, after the file it names."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import randn

from mylib.kernels.kit.formulas import wide
from tests.helpers import fused, trained

HEADS = (2, 9, 4, 16)
QKV = [(2, 4, 9, 16)] * 3
NORM = [(2, 9, 24), (24,), (24,)]
LATER = torch.ones(9, 9, dtype=torch.bool).triu(1)


def meta_rope(x, table):
    """meta-llama/llama, llama/model.py, and transformers' llama4: a complex product."""
    pairs = torch.view_as_complex(wide(x).reshape(*x.shape[:-1], -1, 2))
    rotations = torch.view_as_complex(table).view(1, x.shape[1], 1, -1)
    return torch.view_as_real(pairs * rotations).flatten(3).type_as(x)


def gpt_fast_rope(x, table):
    """pytorch-labs/gpt-fast, model.py: both tables in one, and every member picked by index."""
    p, t = wide(x).reshape(*x.shape[:-1], -1, 2), table.view(1, x.shape[1], 1, -1, 2)
    first = p[..., 0] * t[..., 0] - p[..., 1] * t[..., 1]
    second = p[..., 1] * t[..., 0] + p[..., 0] * t[..., 1]
    return torch.stack([first, second], -1).flatten(3).type_as(x)


def llama2c_rope(x, cos, sin):
    """karpathy/llama2.c, model.py."""
    a, b = wide(x).reshape(*x.shape[:-1], -1, 2).unbind(-1)
    cos, sin = cos[None, :, None], sin[None, :, None]
    return torch.stack([a * cos - b * sin, a * sin + b * cos], -1).flatten(3).type_as(x)


def gpt_oss_rope(x, cos, sin):
    """transformers' gpt_oss: halves, with one table entry for each pair."""
    a, b = x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


def olmo_rope(x, cos, sin):
    """transformers' olmo: float32 tables, and a cast back."""
    return (x * cos + torch.cat([-x[..., 8:], x[..., :8]], -1) * sin).to(x.dtype)


def ernie_rope(x, cos, sin):
    """transformers' ernie4_5: neighbours, widened after they are swapped."""
    swapped = torch.stack([-x[..., 1::2], x[..., 0::2]], -1).flatten(-2)
    return (wide(x) * cos + wide(swapped) * sin).to(x.dtype)


def qwen2_vl_rope(x, cos, sin):
    """transformers' qwen2_vl, in its vision tower: everything widened first."""
    h = wide(x)
    return (h * wide(cos) + torch.cat([-h[..., 8:], h[..., :8]], -1) * wide(sin)).to(x.dtype)


def nanochat_rope(x, cos, sin):
    """transformers' nanochat: it turns the other way."""
    return x * cos + torch.cat([x[..., 8:], -x[..., :8]], -1) * sin


def palm_rope(x, cos, sin):
    """lucidrains/PaLM-pytorch, palm_pytorch.py: the halves get an axis of their own."""
    a, b = x.unflatten(-1, (2, -1)).unbind(-2)
    return x * cos + torch.cat([-b, a], -1) * sin


def palm_attention(q, k, v):
    """The same file: one key for all heads, and the maximum subtracted by hand."""
    scores = torch.einsum("bhid,bjd->bhij", q * 0.25, k).masked_fill(LATER, -3e38)
    scores = scores - scores.amax(-1, keepdim=True).detach()
    return torch.einsum("bhij,bjd->bhid", scores.softmax(-1), v)


def whisper_attention(q, k, v):
    """openai/whisper, whisper/model.py: half of the scale on either operand."""
    scores = (q.permute(0, 2, 1, 3) * 0.5) @ (k.permute(0, 2, 3, 1) * 0.5)
    return (wide(scores).softmax(-1).to(q.dtype) @ v.permute(0, 2, 1, 3)).transpose(1, 2).flatten(2)


def whisper_norm(x, w, b):
    """The same file."""
    return F.layer_norm(wide(x), (24,), w, b).type(x.dtype)


def diffusion_attention(q, k, v):
    """CompVis/stable-diffusion, ldm/modules/attention.py: the heads are a part of the batch."""
    q, k, v = (x.transpose(1, 2).flatten(0, 1) for x in (q, k, v))
    weights = torch.einsum("bid,bjd->bij", q, k * 0.25).softmax(-1)
    return torch.einsum("bij,bjd->bid", weights, v)


def diffusion_gate(x):
    """The same file: the second half is the gate."""
    values, gate = x.chunk(2, -1)
    return values * F.gelu(gate)


def sam_attention(q, k, v, bias):
    """transformers' sam: the result is unfolded to an image at once."""
    weights = wide((q * 0.25) @ k.mT + bias).softmax(-1).to(q.dtype)
    return (weights @ v).reshape(2, 4, 3, 3, -1)


def deberta_norm(x, w, b):
    """transformers' deberta: rounded before the weight, with the mean subtracted twice."""
    h = wide(x)
    mean = h.mean(-1, keepdim=True)
    spread = torch.sqrt((h - mean).pow(2).mean(-1, keepdim=True) + 1e-7)
    return w * ((h - mean) / spread).to(x.dtype) + b


def t5_norm(x, w, b):
    """transformers' cpmant and t5: only the squares are widened."""
    return (x * torch.rsqrt(wide(x).pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype) * w


def imagegpt_norm(x, w, b):
    """transformers' imagegpt: all in the input's own dtype."""
    return x / torch.sqrt(torch.square(x).mean(-1, keepdim=True) + 1e-5) * w


def gemma3n_norm(x, w, b):
    """transformers' gemma3n: a power in place of the root."""
    h = wide(x)
    return (h * torch.pow(h.pow(2).mean(-1, keepdim=True) + 1e-6, -0.5) * wide(w)).type_as(x)


def esm_gate(h, up):
    """The activation of transformers' esm, as a gate."""
    return h * 0.5 * (1 + torch.erf(h / math.sqrt(2))) * up


def nanogpt_loss(x, w):
    """karpathy/nanoGPT, model.py."""
    logits, targets = F.linear(x, w), torch.arange(-1, 17).view(2, 9)
    return F.cross_entropy(logits.view(-1, logits.size(-1)), targets.view(-1), ignore_index=-1)


# function: (op, shapes, the positions of operands that stay in float32)
MODELS = {
    meta_rope: ("rope", [HEADS, (9, 8, 2)], {1}),
    gpt_fast_rope: ("rope", [HEADS, (9, 8, 2)], ()),
    llama2c_rope: ("rope", [HEADS, (9, 8), (9, 8)], {1, 2}),
    gpt_oss_rope: ("rope", [QKV[0], (9, 8), (9, 8)], ()),
    olmo_rope: ("rope", [QKV[0], (9, 16), (9, 16)], {1, 2}),
    ernie_rope: ("rope", [QKV[0], (9, 16), (9, 16)], {1, 2}),
    qwen2_vl_rope: ("rope", [HEADS, (9, 1, 16), (9, 1, 16)], ()),
    nanochat_rope: ("rope", [QKV[0], (9, 16), (9, 16)], ()),
    palm_rope: ("rope", [QKV[0], (9, 16), (9, 16)], ()),
    palm_attention: ("attention", [QKV[0], (2, 9, 16), (2, 9, 16)], ()),
    whisper_attention: ("attention", [HEADS] * 3, ()),
    diffusion_attention: ("attention", [HEADS] * 3, ()),
    sam_attention: ("attention", [*[(8, 9, 16)] * 3, (8, 9, 9)], ()),
    whisper_norm: ("layer_norm", NORM, {1, 2}),
    deberta_norm: ("layer_norm", NORM, ()),
    t5_norm: ("rms_norm", NORM, ()),
    imagegpt_norm: ("rms_norm", NORM, ()),
    gemma3n_norm: ("rms_norm", NORM, ()),
    diffusion_gate: ("glu", NORM[:1], ()),
    esm_gate: ("glu", NORM[:1] * 2, ()),
    nanogpt_loss: ("linear_cross_entropy", [NORM[0], (40, 24)], ()),
}
each_model = pytest.mark.parametrize("function", MODELS, ids=lambda function: function.__name__)


@each_model
def test_it_fuses_in_half_precision(function):
    op, shapes, in_float32 = MODELS[function]
    args = [randn(s) if i in in_float32 else randn(s).bfloat16() for i, s in enumerate(shapes)]
    report = fused(function, *args)
    assert report.counts() == {f"mylib::{op}": 1}, report


@each_model
def test_it_fuses_in_training(function):
    op, shapes, _ = MODELS[function]
    report = trained(function, *map(randn, shapes), frozen=(1, 2) if op == "rope" else ())
    assert report.counts().keys() >= {f"mylib::{op}", f"mylib::{op}_backward"}, report
