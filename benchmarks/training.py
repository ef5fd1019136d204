"""Forward and backward passes together."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn, randn

from benchmarks.case import Case
from benchmarks.models import SMOL, image_model
from mylib.tools.models import workloads


def step(
    parameters: Sequence[Tensor], function: Callable[..., Any], args: tuple[Any, ...]
) -> Callable[[], Any]:
    """A driver. The call gives the loss and the gradients."""

    @torch.enable_grad()
    def run() -> Any:
        loss = function(*args)
        return loss.detach(), torch.autograd.grad(loss, parameters)

    return run


class Loss(nn.Module):
    """Returns the loss alone, so the logits need not exist."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: Tensor) -> Tensor:
        return self.model(input_ids=tokens, labels=tokens, use_cache=False).loss


def language_model(model: Any, batch: int, length: int) -> Case:
    tokens = torch.randint(model.config.vocab_size, (batch, length))
    trainable = [p for p in model.parameters() if p.requires_grad]
    matrices = [m.weight for m in model.modules() if isinstance(m, nn.Linear)]
    products = sum(weight.numel() * (2 + weight.requires_grad) for weight in matrices)
    config = model.config
    attention = 3 * config.num_hidden_layers * length * config.hidden_size  # causal: half of it
    flops = 2 * batch * length * (products + attention)
    return Case(Loss(model).train(), (tokens,), flops, driver=partial(step, trainable), trains=True)


def smollm2(lora: bool = False) -> Case:
    model = workloads.pretrained(SMOL, 1, 256, torch.float32).model
    if lora:
        import peft

        # Both factors are random, as they are after some training. Zeros would hide errors.
        config = peft.LoraConfig(r=8, target_modules="all-linear", init_lora_weights=False)
        model = peft.get_peft_model(model, config)
    return language_model(model, 1, 256)


def distilbert(batch: int = 8, length: int = 128) -> Case:
    """Fine-tuning a classifier, with dropout."""
    from transformers import AutoModelForSequenceClassification

    name = "distilbert/distilbert-base-uncased"
    model = AutoModelForSequenceClassification.from_pretrained(name).train()
    tokens = torch.randint(model.config.vocab_size, (batch, length))
    args = tokens, torch.ones_like(tokens), torch.randint(2, (batch,))
    layers = model.distilbert.transformer.parameters()
    attention = 2 * model.config.n_layers * length * model.config.dim
    flops = 6 * batch * length * (sum(p.numel() for p in layers) + attention)

    def function(tokens: Tensor, mask: Tensor, labels: Tensor) -> Tensor:
        return model(input_ids=tokens, attention_mask=mask, labels=labels).loss

    driver = partial(step, [*model.parameters()])
    return Case(function, args, flops, driver=driver, trains=True, is_random=True)


def classifier(name: str, batch: int) -> Case:
    case = image_model(name)
    model: Any = case.function
    model.train()
    args = randn(batch, 3, 224, 224), torch.randint(1000, (batch,))
    driver = partial(step, [*model.parameters()])

    def function(images: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(model(images), labels)

    return Case(function, args, 3 * batch * case.flops, driver=driver, trains=True)


def head_loss(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(F.linear(x, weight).float(), target)


def loss_inputs(
    tokens: int, width: int = 576, classes: int = 49152, dtype: torch.dtype = torch.float32
) -> tuple[Tensor, ...]:
    x, weight = randn(tokens, width), randn(classes, width) / width**0.5
    return *(y.to(dtype).requires_grad_() for y in (x, weight)), torch.randint(classes, (tokens,))


def loss(tokens: int) -> Case:
    args = loss_inputs(tokens)
    driver, extras = partial(step, args[:2]), {}
    if hasattr(F, "linear_cross_entropy"):
        chunked = partial(F.linear_cross_entropy, options=nn.LinearCrossEntropyOptions())
        extras["F.linear_cross_entropy"] = driver(chunked, args)
    if hasattr(torch._inductor.config, "auto_chunker"):
        options = {"auto_chunker.enable": True}
        extras["auto-chunker"] = driver(torch.compile(head_loss, options=options), args)
    flops = 6 * args[1].numel() * tokens
    return Case(head_loss, args, flops, driver=driver, extras=extras, trains=True)


CASES: dict[str, Callable[[], Case]] = {
    "smollm2-step": smollm2,
    "smollm2-lora-step": partial(smollm2, lora=True),
    "distilbert-step": distilbert,
    "resnet18-step": partial(classifier, "resnet18.a1_in1k", 8),
    "loss-512": partial(loss, 512),
    "loss-4096": partial(loss, 4096),
}
