"""The rows of the GPU suite. Models have random weights, so nothing is downloaded."""

import importlib.util
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import mylib
from benchmarks import training
from benchmarks.case import Case
from mylib.tools.demo import Block


class Suite:
    """`tiny` shrinks every size, for Triton's interpreter."""

    def __init__(self, tiny: bool) -> None:
        self.tiny = tiny
        self.dtype = torch.float32 if tiny else torch.bfloat16
        self.liger: Any = None
        if not tiny and importlib.util.find_spec("liger_kernel"):
            self.liger = importlib.import_module("liger_kernel.transformers.functional")

    def ops(self) -> dict[str, Callable[[], Case]]:
        return {
            "rms_norm": self.rms_norm,
            "rms_norm-train": lambda: self.with_backward(self.rms_norm(), passes=2.5),
            "add_layer_norm": self.add_layer_norm,
            "glu": self.glu,
            "glu-train": lambda: self.with_backward(self.glu(), passes=8 / 3),
            "rope": self.rope,
            "scan-first-axis": partial(self.scan, (2048, 1024), 0),
            "scan-last-axis": partial(self.scan, (1024, 2048), 1),
            "scan-large": partial(self.scan, (8192, 8192), 0),
            "discounted": self.discounted,
            "linear-gelu": self.linear,
            "gated_linear": self.gated_linear,
            "int8_linear-8-rows": self.int8_linear,
            "attention-causal": partial(self.attention, _causal),
            "attention-soft-cap": partial(self.attention, _soft_capped),
            "attention-soft-cap-train": lambda: self.with_backward(self.attention(_soft_capped)),
            "cross_entropy-train": self.cross_entropy,
            "loss-4096x576x49152": partial(self.loss, 4096, 576, 49152),
            "loss-16384x2048x128256": partial(self.loss, 16384, 2048, 128256),
        }

    def models(self) -> dict[str, Callable[[], Case]]:
        return {
            "transformer": self.transformer,
            "llama": partial(self.language_model, "Llama", train=False),
            "llama-step": partial(self.language_model, "Llama", train=True),
            "gemma2-step": partial(self.language_model, "Gemma2", train=True),
        }

    def size(self, full: int) -> int:
        return full if not self.tiny else 16 if full >= 64 else min(full, 2)

    def randn(self, *shape: int) -> Tensor:
        return torch.randn([self.size(n) for n in shape], dtype=self.dtype)

    def streaming(self, function: Any, args: tuple[Any, ...], passes: int, liger: str = "") -> Case:
        """A case that reads or writes its first argument's size `passes` times."""
        rivals = {"liger": getattr(self.liger, liger)} if liger and self.liger else {}
        return Case(function, args, moved_bytes=passes * args[0].nbytes, rivals=rivals)

    def with_backward(self, case: Case, passes: float = 0) -> Case:
        upstream = torch.randn_like(case.function(*case.args))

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
        if self.liger:
            case.rivals["liger"] = partial(self.liger.liger_rms_norm, eps=1e-6, in_place=False)
        return case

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

    def int8_linear(self) -> Case:
        weight = self.randn(16384, 8192).mul(30).char()
        args = self.randn(8, 8192), weight, self.randn(16384) / 3000
        case = Case(lambda x, w, scale: F.linear(x, w.to(x.dtype)) * scale, args)
        return replace(case, moved_bytes=weight.nbytes)

    def attention(self, function: Callable[..., Tensor]) -> Case:
        return Case(function, tuple(self.randn(4, 16, 2048, 128) for _ in range(3)))

    def cross_entropy(self) -> Case:
        logits = self.randn(4096, 49152).requires_grad_()
        args = logits, torch.randint(logits.shape[1], logits.shape[:1])
        case = self.streaming(lambda x, y: F.cross_entropy(x.float(), y), args, 3)
        return replace(case, driver=partial(training.step, [logits]), trains=True)

    def loss(self, *sizes: int) -> Case:
        args = training.loss_inputs(*map(self.size, sizes), dtype=self.dtype)
        rivals = {"liger": self.liger.liger_fused_linear_cross_entropy} if self.liger else {}
        driver = partial(training.step, args[:2])
        return Case(training.head_loss, args, driver=driver, rivals=rivals, trains=True)

    def transformer(self) -> Case:
        width = self.size(768)
        blocks = [Block(width, max(width // 64, 1)) for _ in range(1 if self.tiny else 6)]
        x = self.randn(16, 512, 768)
        return Case(torch.nn.Sequential(*blocks).to(self.dtype).eval(), (x,))

    def language_model(self, family: str, train: bool) -> Case:
        import transformers

        config = getattr(transformers, f"{family}Config")(
            num_hidden_layers=1 if self.tiny else 2,
            hidden_size=self.size(2048),
            intermediate_size=self.size(5632),
            vocab_size=self.size(49152),
            num_attention_heads=2 if self.tiny else 16,
            num_key_value_heads=1 if self.tiny else 4,
            head_dim=self.size(128),
        )
        # With SDPA, transformers leaves out Gemma 2's soft cap.
        attention = "eager" if family == "Gemma2" else "sdpa"
        model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)
        case = training.language_model(model.to(self.dtype), self.size(4), self.size(2048))
        if train:
            return case
        return Case(lambda tokens: model.model(tokens, use_cache=False)[0], case.args)


def _causal(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def _soft_capped(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return (30 * torch.tanh(q @ k.mT * q.shape[-1] ** -0.5 / 30)).softmax(-1) @ v
