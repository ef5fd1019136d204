"""The GPU suite's single ops, with the least known first."""

import importlib
import itertools
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import mylib
from benchmarks import training
from benchmarks.case import Case
from benchmarks.gpu_models import Models
from mylib.kernels.matmul import formats
from mylib.kernels.matmul.formats.gguf_blocks import TYPES

_WINDOW, _DOCUMENT = 512, 500


class Suite(Models):
    def ops(self) -> dict[str, Callable[[], Case]]:
        attention = {
            "causal": partial(self.attention, _causal),
            "soft-cap": partial(self.attention, _soft_capped, _capped),
            "window": partial(self.attention, _windowed, _sloped, _is_near),
            "documents": self.documents,
        }
        return {
            "loss-8192x2048x128256": partial(self.loss, 8192, 2048, 128256),
            "loss-4096x576x49152": partial(self.loss, 4096, 576, 49152),
            **{f"experts-{n}": partial(self.experts, n) for n in (1, 4096)},
            "state_space": self.state_space,
            "cross_entropy-train": self.cross_entropy,
            **{f"attention-{name}": make for name, make in attention.items()},
            **{
                f"attention-{name}-train": partial(self.trained, x) for name, x in attention.items()
            },
            **{f"attention-decode-{n}": partial(self.decoding_attention, n) for n in (1, 8)},
            **{f"mlp-{x}-{n}": partial(self.mlp, x, n) for x in self.formats for n in (1, 8)},
            **{f"gguf-{x}-{n}": partial(self.gguf, x, n) for x, n in self.gguf_rows()},
            "linear-gelu": self.linear,
            "gated_linear": self.gated_linear,
            "scan-first-axis": partial(self.scan, (2048, 1024), 0),
            "scan-last-axis": partial(self.scan, (1024, 2048), 1),
            "scan-large": partial(self.scan, (8192, 8192), 0),
            "discounted": self.discounted,
            "rms_norm": self.rms_norm,
            "rms_norm-train": partial(self.trained, self.rms_norm, passes=2.5),
            "add_layer_norm": self.add_layer_norm,
            "glu": self.glu,
            "glu-train": partial(self.trained, self.glu, passes=8 / 3),
            "rope": self.rope,
        }

    def liger(self, name: str, **settings: Any) -> dict[str, Any]:
        if self.tiny or not find_spec("liger_kernel"):
            return {}
        functions = importlib.import_module("liger_kernel.transformers.functional")
        return {"liger": partial(getattr(functions, f"liger_{name}"), **settings)}

    def streaming(self, function: Any, args: tuple[Any, ...], passes: int) -> Case:
        """A case that reads or writes its first argument's size `passes` times."""
        return Case(function, args, moved_bytes=passes * args[0].nbytes)

    def trained(self, make: Callable[[], Case], passes: float = 0) -> Case:
        case = make()
        upstream = torch.randn_like(case.args[0])

        def driver(function: Any, args: tuple[Tensor, ...]) -> Callable[[], Any]:
            @torch.enable_grad()
            def run() -> Any:
                leaves = [x.detach().requires_grad_() for x in args]
                return torch.autograd.grad(function(*leaves), leaves, upstream)

            return run

        return replace(case, driver=driver, moved_bytes=passes * case.moved_bytes, trains=True)

    def rms_norm(self) -> Case:
        args = self.randn(16384, 4096), self.randn(4096)
        case = self.streaming(lambda x, w: F.rms_norm(x, w.shape, w, 1e-6), args, 2)
        return replace(case, rivals=self.liger("rms_norm", eps=1e-6, in_place=False))

    def add_layer_norm(self) -> Case:
        args = self.randn(16384, 4096), self.randn(16384, 4096), self.randn(4096), self.randn(4096)
        return self.streaming(lambda *xs: mylib.ops.add_layer_norm.reference(*xs), args, 4)

    def glu(self) -> Case:
        args = self.randn(8192, 8192), self.randn(8192, 8192)
        return self.streaming(lambda gate, up: F.silu(gate) * up, args, 3)

    def rope(self) -> Case:
        args = self.randn(8, 32, 2048, 128), *self.randn(2, 2048, 128)
        return self.streaming(lambda *xs: mylib.ops.rope.reference(*xs), args, 2)

    def scan(self, shape: tuple[int, int], dim: int) -> Case:
        args = (self.randn(*shape).float(),)
        return self.streaming(lambda x: x.flip(dim).cumsum(dim).flip(dim), args, 2)

    def discounted(self) -> Case:
        """No graph spells this op, so Inductor gets the plain scan, which does less."""
        x = self.randn(8192, 8192).float()
        case = self.streaming(lambda x: x.flip(0).cumsum(0).flip(0), (x,), 2)
        return replace(
            case, extras={"discounted": partial(mylib.ops.discounted_cumsum, x, 0.99, 0)}
        )

    def linear(self) -> Case:
        args = self.randn(8192, 1024), self.randn(4096, 1024) / 32, self.randn(4096)
        return Case(lambda x, w, b: F.gelu(F.linear(x, w, b)), args)

    def gated_linear(self) -> Case:
        args = self.randn(4096, 2048), self.randn(5632, 2048) / 45, self.randn(5632, 2048) / 45
        return Case(lambda x, gate, up: F.silu(F.linear(x, gate)) * F.linear(x, up), args)

    def mlp(self, format: str, rows: int) -> Case:
        """Llama 3 8B's. Its weights are more than the cache holds."""
        width, hidden = self.size(4096), self.size(14336)
        sizes = (width, hidden), (width, hidden), (hidden, width)
        layers = nn.ModuleList(nn.Linear(*own, bias=False, dtype=self.dtype) for own in sizes)
        self.quantise(layers.eval(), format)
        gate, up, down = layers
        moved = 3 * width * hidden * (0.5 if "4" in format else 1)
        x = self.randn(rows, 4096)
        return Case(lambda x: x + down(F.silu(gate(x)) * up(x)), (x,), moved_bytes=moved)

    def gguf_rows(self) -> list[tuple[str, int]]:
        rows = itertools.product(("q4_k", "q4_0", "q6_k", "q8_0"), (1, 8, 512))
        return [*rows][: 1 if self.tiny else None]

    def gguf(self, format: str, rows: int) -> Case:
        """`blocks` reads them in place. The others have the same weight as floats."""
        kind, features, depth = TYPES[format], self.size(14336), 256 if self.tiny else 4096
        blocks = formats.gguf.random_blocks(kind, (features, depth // kind.size * kind.nbytes))
        weight = formats.named(format).decode([blocks], self.dtype)
        x = torch.randn(self.size(rows), depth, dtype=self.dtype)
        extras = {"blocks": partial(mylib.kit.product, x, [blocks], format=format)}
        return Case(
            lambda x, w: F.linear(x, w), (x, weight), extras=extras, moved_bytes=blocks.nbytes
        )

    def attention(self, function: Any, scores: Any = None, is_seen: Any = None) -> Case:
        """The last two are FlexAttention's spelling."""
        args, rivals = tuple(self.randn(4, 16, 2048, 128) for _ in range(3)), {}
        if (scores or is_seen) and not self.tiny:
            blocks = is_seen and create_block_mask(is_seen, None, None, 2048, 2048)
            flex = torch.compile(flex_attention, mode="max-autotune-no-cudagraphs", dynamic=False)
            rivals["flex"] = partial(flex, score_mod=scores, block_mask=blocks)
        return Case(function, args, rivals=rivals)

    def documents(self) -> Case:
        """Packed sequences, under a mask that is a tensor."""
        places = torch.arange(self.size(2048))
        keep = _is_earlier_in_document(0, 0, places[:, None], places)

        def function(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            return F.scaled_dot_product_attention(q, k, v, keep)

        return self.attention(function, None, _is_earlier_in_document)

    def decoding_attention(self, batch: int) -> Case:
        """As transformers spells it for a static cache, which is half full."""

        def function(query: Tensor, key: Tensor, value: Tensor, keep: Tensor) -> Tensor:
            repeated = (x[:, :, None].expand(-1, -1, 4, -1, -1).flatten(1, 2) for x in (key, value))
            return F.scaled_dot_product_attention(query, *repeated, keep)

        key, value = self.randn(2, batch, 8, 8192, 128)
        query = self.randn(batch, 8, 1, 128).repeat(1, 4, 1, 1)
        keep = (torch.arange(key.shape[2]) < key.shape[2] // 2).repeat(len(key), 1, 1, 1)
        return Case(function, (query, key.clone(), value.clone(), keep))

    def experts(self, tokens: int) -> Case:
        """A layer of OLMoE-1B-7B, through transformers' grouped products."""
        import transformers
        from transformers.models.olmoe.modeling_olmoe import OlmoeExperts

        sizes = {"hidden_size": 2048, "intermediate_size": 1024, "num_experts": 64}
        config = transformers.OlmoeConfig(**{name: self.size(n) for name, n in sizes.items()})
        config._experts_implementation = "grouped_mm"
        layer = OlmoeExperts(config).to(self.dtype).requires_grad_(False)
        for weight in layer.parameters():
            weight.normal_(std=0.02)
        scores = (self.randn(tokens, 64) + self.randn(64) / 4).softmax(-1)
        shares, chosen = scores.topk(self.size(8))
        return Case(layer, (self.randn(tokens, 2048), chosen, shares))

    def state_space(self) -> Case:
        """A layer of Mamba-2 2.7B, in float32 as transformers computes it."""
        x, (B, C) = self.randn(1, 4096, 80, 64).float(), self.randn(2, 1, 4096, 1, 128).float()
        dt, A = torch.rand(x.shape[:3]) / 10, -torch.rand(x.shape[2])
        scan = partial(mylib.ops.state_space.reference, chunk=self.size(256))
        return Case(lambda *given: scan(*given)[0], (x, dt, A, B, C))

    def cross_entropy(self) -> Case:
        logits = self.randn(4096, 49152).requires_grad_()
        args = logits, torch.randint(logits.shape[1], logits.shape[:1])
        case = self.streaming(lambda x, y: F.cross_entropy(x.float(), y), args, 3)
        return replace(case, driver=partial(training.step, [logits]), trains=True)

    def loss(self, *sizes: int) -> Case:
        args = training.loss_inputs(*map(self.size, sizes), dtype=self.dtype)
        rivals = self.liger("fused_linear_cross_entropy")
        driver = partial(training.step, args[:2])
        return Case(training.head_loss, args, driver=driver, rivals=rivals, trains=True)


def _causal(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def _soft_capped(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return (30 * torch.tanh(q @ k.mT * q.shape[-1] ** -0.5 / 30)).softmax(-1) @ v


def _capped(score: Tensor, item: Any, head: Any, row: Tensor, col: Tensor) -> Tensor:
    return 30 * torch.tanh(score / 30)


def _windowed(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    places = torch.arange(q.shape[-2], device=q.device)
    scores = _sloped((q @ k.mT * q.shape[-1] ** -0.5).float(), 0, 0, places[:, None], places)
    weights = scores.masked_fill(~_is_near(0, 0, places[:, None], places), -torch.inf).softmax(-1)
    return weights.to(v.dtype) @ v


def _sloped(score: Tensor, item: Any, head: Any, row: Tensor, col: Tensor) -> Tensor:
    return score + (col - row) * 0.01


def _is_near(item: Any, head: Any, row: Tensor, col: Tensor) -> Tensor:
    return (col <= row) & (col > row - _WINDOW)


def _is_earlier_in_document(item: Any, head: Any, row: Tensor, col: Tensor) -> Tensor:
    return (col <= row) & (col // _DOCUMENT == row // _DOCUMENT)
