"""Whole models, with their pretrained weights."""

import contextlib
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from benchmarks import generative
from benchmarks.case import Case
from benchmarks.peers import onnx_runtime_int8
from benchmarks.quantised import quantised
from benchmarks.unet import UNet
from mylib.tools.models import workloads

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT, STEPS, CACHE = 64, 8, 128


class Positional(nn.Module):
    """Tensors in, one tensor out, which is what the exporters want."""

    def __init__(self, model: nn.Module, inputs: dict[str, Any]) -> None:
        super().__init__()
        self.model = model
        self.names = [name for name, x in inputs.items() if isinstance(x, Tensor)]
        self.fixed = {name: x for name, x in inputs.items() if name not in self.names}

    def forward(self, *tensors: Tensor) -> Tensor:
        return self.model(**dict(zip(self.names, tensors, strict=True)), **self.fixed)[0]


def forward(name: str, batch: int, length: int = 0, dtype: torch.dtype = torch.float32) -> Case:
    work = workloads.pretrained(name, batch, length, dtype)
    model = Positional(work.model, work.kwargs).eval()
    return _counted(model, tuple(work.kwargs[key] for key in model.names), dtype == torch.float32)


def reranker() -> Case:
    """Sixteen pairs, padded to 256 tokens. A third of those are real."""
    from transformers import AutoModelForSequenceClassification

    name, lengths = "cross-encoder/ms-marco-MiniLM-L6-v2", torch.randint(20, 150, (16, 1))
    mask = (torch.arange(256) < lengths).long()
    inputs = {"input_ids": torch.randint(1000, 30_000, mask.shape) * mask, "attention_mask": mask}
    model = Positional(AutoModelForSequenceClassification.from_pretrained(name), inputs).eval()
    return Case(model, (*inputs.values(),), exportable=True)


def with_random_weights(make: Callable[[], nn.Module], *shapes: tuple[int, ...]) -> Case:
    return _counted(make().eval(), tuple(map(torch.randn, shapes)), exportable=True)


def dynamic_int8(name: str, batch: int, length: int) -> Case:
    plain, case = (forward(name, batch, length) for _ in range(2))
    compiled = torch.compile(plain.function, backend="mylib", dynamic=False)
    quantised(case.function, "dynamic-int8")
    extras = {"mylib float32": partial(compiled, *case.args)}
    with contextlib.suppress(ImportError):
        extras["onnxruntime"] = partial(onnx_runtime_int8(plain), *case.args)
    return replace(case, exportable=False, extras=extras)


def image_model(name: str, dtype: torch.dtype = torch.float32) -> Case:
    import timm

    model = timm.create_model(name, pretrained="." in name).eval()  # a tag names the weights
    image = torch.randn(1, 3, 224, 224)
    case = _counted(model, (image,), exportable=dtype == torch.float32)
    return replace(case, function=model.to(dtype), args=(image.to(dtype),))


def speech() -> Case:
    """Three seconds of audio."""
    from transformers import Wav2Vec2Config, Wav2Vec2Model

    inputs = {"input_values": torch.randn(1, 48_000)}
    return _counted(Positional(Wav2Vec2Model(Wav2Vec2Config()), inputs).eval(), (*inputs.values(),))


def tiny() -> Case:
    model = nn.Sequential(
        nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 4)
    )
    return Case(model.eval(), (torch.randn(4, 32),))


def _counted(model: nn.Module, args: tuple[Tensor, ...], exportable: bool = False) -> Case:
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        model(*args)
    return Case(model, args, flops=counter.get_total_flops(), exportable=exportable)


def decoding(batch: int, weights: str = "") -> Case:
    """STEPS tokens after a prompt of PROMPT, on a static cache of CACHE slots."""
    from transformers import StaticCache

    model: Any = workloads.pretrained(SMOL, batch, PROMPT, torch.float32).model
    weight_bytes = STEPS * sum(p.nbytes for p in model.parameters())
    tokens = torch.randint(model.config.vocab_size, (batch, PROMPT + STEPS))

    def driver(model: Any, step: Callable[..., Any], args: tuple[Any, ...]) -> Callable[[], Tensor]:
        cache = StaticCache(config=model.config, max_cache_len=CACHE)
        model(tokens[:, :PROMPT], past_key_values=cache)
        steps = [token.contiguous() for token in tokens[:, PROMPT:].T.unsqueeze(-1)]

        def run() -> Tensor:
            for layer in cache.layers:
                layer.cumulative_length.fill_(PROMPT)
            return [step(token, past_key_values=cache).logits for token in steps][-1]

        return run

    extras = {}
    if weights:
        extras["mylib float32"] = driver(model, torch.compile(model.forward, backend="mylib"), ())
        model = quantised(workloads.pretrained(SMOL, batch, PROMPT, torch.float32).model, weights)
        weight_bytes *= {"int8": 1, "int4": 0.75}[weights] / 4  # with float32 scales and offsets
    return Case(
        model.forward, (), weight_bytes=weight_bytes, driver=partial(driver, model), extras=extras
    )


CASES: dict[str, Callable[[], Case]] = {
    "minilm": partial(forward, "sentence-transformers/all-MiniLM-L6-v2", 8, 128),
    "minilm-query": partial(forward, "sentence-transformers/all-MiniLM-L6-v2", 1, 16),
    "reranker": reranker,
    "bert": partial(forward, "google-bert/bert-base-uncased", 1, 128),
    "bert-dynamic-int8": partial(dynamic_int8, "google-bert/bert-base-uncased", 1, 128),
    "vit": partial(forward, "google/vit-base-patch16-224", 1),
    "gpt2": partial(forward, "openai-community/gpt2", 1, 256),
    "smollm2": partial(forward, SMOL, 1, 256),
    "smollm2-bf16": partial(forward, SMOL, 1, 256, torch.bfloat16),
    "decode-1": partial(decoding, 1),
    "decode-8": partial(decoding, 8),
    "decode-1-int8": partial(decoding, 1, "int8"),
    "decode-1-int4": partial(decoding, 1, "int4"),
    "t5": partial(forward, "google-t5/t5-small", 1, 128),
    "whisper": partial(forward, "openai/whisper-tiny", 1, 32),
    "dinov2": partial(forward, "facebook/dinov2-small", 1),
    "resnet18": partial(image_model, "resnet18.a1_in1k"),
    "resnet50": partial(image_model, "resnet50.a1_in1k"),
    "mobilenetv3": partial(image_model, "mobilenetv3_large_100"),
    "convnext": partial(image_model, "convnext_tiny"),
    "wav2vec2": speech,
    "u-net": partial(with_random_weights, partial(UNet, 32), (1, 3, 128, 128)),
    "diffusion": partial(
        with_random_weights, generative.Denoiser, (1, 4, 32, 32), (1,), (1, 77, 256)
    ),
    "vae": partial(with_random_weights, generative.vae_decoder, (1, 4, 32, 32)),
    "vocoder": partial(with_random_weights, generative.Vocoder, (1, 80, 120)),
    "resnet50-bf16": partial(image_model, "resnet50.a1_in1k", torch.bfloat16),
    "tiny": tiny,
}
FAMILIES: dict[str, Callable[[], Case]] = {
    name: partial(image_model, name)
    for name in (
        *("resnet10t", "mobilenetv3_small_050", "tf_efficientnet_lite0", "regnety_002"),
        *("ghostnet_050", "repvgg_a0", "cs3darknet_s", "ese_vovnet19b_slim_dw"),
    )
}
"""The deep convolutional models of the architecture sweep."""
