"""Cross entropy and its gradients in plain PyTorch. Classes lie along the last axis."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mylib.kernels.kit import steps as kit
from mylib.kernels.kit.formulas import like, rows, wide


class Settings(NamedTuple):
    """The parameters with which both ops end."""

    class_weight: Tensor | None
    ignore_index: int
    reduction: str
    label_smoothing: float
    steps: str
    operands: Sequence[Tensor]
    upcast: bool

    @classmethod
    def of(cls, arguments: tuple[Any, ...]) -> Settings:
        return cls._make(arguments[-len(cls._fields) :])


def loss(logits: Tensor, target: Tensor, settings: Settings) -> Tensor:
    if logits.shape[:-1] != target.shape:
        raise ValueError(
            f"the target has the shape {list(target.shape)}, but the logits {list(logits.shape)}. "
            "Give one class index for each row of logits."
        )
    if settings.steps != "x":
        logits = _after_steps(logits, settings).to(torch.result_type(logits, 1.0))
    losses = F.cross_entropy(
        rows(wide(logits) if settings.upcast else logits),
        target.flatten(),
        settings.class_weight,
        ignore_index=settings.ignore_index,
        reduction=settings.reduction,
        label_smoothing=settings.label_smoothing,
    )
    return losses.view(target.shape) if settings.reduction == "none" else losses


def statistics(logits: Tensor, target: Tensor, settings: Settings) -> tuple[Tensor, Tensor]:
    """Each row's peak and sum of `exp(logit - peak)`, and what divides the sum of the losses."""
    scores = _after_steps(logits, settings)
    peak = scores.amax(-1, keepdim=True)
    total = (scores - peak).exp().sum(-1, keepdim=True)
    divisor = _token_weights(scores, target, settings).sum()
    if settings.reduction != "mean":
        divisor = torch.ones_like(divisor)
    return torch.cat([peak, total], -1), divisor


def of_logits(
    logits: Tensor,
    target: Tensor,
    of_rows: Tensor,
    upstream: Tensor,
    settings: Settings,
    learned: bool = False,
) -> tuple[Tensor, list[Tensor | None]]:
    """The gradients of the logits and of `learned` operands. `upstream` weights each token's loss.

    `of_rows` is their `statistics`. No sum runs over the logits, so Inductor can overwrite them.
    """
    scores = _after_steps(logits, settings)
    classes, smoothing = logits.shape[-1], settings.label_smoothing
    peak, total = of_rows.split(1, -1)
    hit = torch.arange(classes, device=logits.device) == target.unsqueeze(-1)
    mass = (1 - smoothing) * _token_weights(scores, target, settings).unsqueeze(-1)
    wanted = torch.where(hit, mass, 0)
    if smoothing:
        weights = (
            scores.new_ones(classes) if settings.class_weight is None else settings.class_weight
        )
        soft = smoothing / classes * wide(weights)
        mass, wanted = mass + soft.sum(), wanted + soft
    factor = torch.where(target == settings.ignore_index, 0, upstream).unsqueeze(-1)
    of_scores = factor * ((scores - peak).exp() * (mass / total) - wanted)
    return kit.gradients(settings.steps, logits, settings.operands, of_scores, learned)


def of_product(
    gradient: Tensor, x: Tensor, weight: Tensor, needs_grad: Any
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """For the input, the weight and the bias, from the logits' gradient."""
    return (
        gradient @ wide(weight) if needs_grad.x else None,
        rows(gradient).T @ rows(wide(x)) if needs_grad.weight else None,
        rows(gradient).sum(0) if needs_grad.bias else None,
    )


def per_token(grad: Tensor, divisor: Tensor) -> Tensor:
    """With every label ignored the mean is NaN, but its gradients are zero."""
    return torch.where(divisor == 0, 0, wide(grad) / divisor)


def scaled(sums: Any, factor: Tensor | float, inputs: Any) -> tuple[Tensor | None, ...]:
    """As a backward returns them."""
    x, weight, bias = (
        None if gradient is None else like(gradient * factor, own)
        for gradient, own in zip(sums, (inputs.x, inputs.weight, inputs.bias), strict=True)
    )
    return x, weight, None, bias


def _after_steps(logits: Tensor, settings: Settings) -> Tensor:
    return kit.value(settings.steps, logits, settings.operands)


def _token_weights(logits: Tensor, target: Tensor, settings: Settings) -> Tensor:
    counted = target != settings.ignore_index
    if settings.class_weight is None:
        return counted.to(logits.dtype)
    return torch.where(counted, wide(settings.class_weight).take((target * counted).long()), 0)
