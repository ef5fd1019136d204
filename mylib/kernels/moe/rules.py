"""Which layers of experts the kernels take, and where they are expected to win."""

from __future__ import annotations

from typing import Any

import torch

from mylib.kernels.kit import steps as kit
from mylib.kernels.kit.cuda import why_not_in_triton
from mylib.kernels.kit.rules import FLOATS, why_no_features, why_not_like
from mylib.kernels.matmul import formats
from mylib.kernels.moe.formulas import Layer
from mylib.registry.host import machine

_MOST_ROWS_FOR_STREAMING = 8


def require_routing(layer: Layer) -> None:
    """Broadcasting would let the reference take these mistakes."""
    x, chosen, shares = layer[:3]
    if chosen.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"`chosen` must hold int32 or int64, not {chosen.dtype}")
    if x.ndim == 0 or chosen.ndim != x.ndim or chosen.shape[:-1] != x.shape[:-1]:
        raise ValueError(
            f"`chosen` has the shape {list(chosen.shape)}, and needs a row for each token of `x`, "
            f"which has {list(x.shape)}"
        )
    if shares.shape != chosen.shape:
        raise ValueError(f"`shares` has the shape {list(shares.shape)}, not {list(chosen.shape)}")
    if "/" in layer.format.replace("/groups", ""):
        raise ValueError(f"experts do not quantise their input, as {layer.format} would")
    parts = [*layer.up, *layer.down, *layer.gate]
    counts = [part.shape[0] if part.ndim > 1 else 0 for part in parts]
    if not layer.up or not layer.down or any(n == 0 or n != counts[0] for n in counts):
        raise ValueError("each tensor of each weight must start with the same axis of experts")


def why_unfit(layer: Layer) -> str | None:
    require_routing(layer)
    x, format, count = layer.x, formats.named(layer.up_format), layer.up[0].shape[0]
    for weight in layer.first:
        if reason := why_no_features(x) or format.why_not(x, [part[0] for part in weight]):
            return reason
    width, halves = sum(layer.widths), 1 + kit.has_second(layer.steps)
    hidden, down = x.new_empty((0, width // halves)), [part[0] for part in layer.down]
    format = formats.named(layer.down_format)
    if reason := why_no_features(hidden) or format.why_not(hidden, down):
        return reason
    if width % halves != 0 or format.features(down) != x.shape[-1]:
        return "the weights' shapes do not fit each other"
    if kit.has_positions(layer.steps):
        return "the steps of experts have no positions"
    reasons = (
        why_not_like("shares", layer.shares, layer.chosen.shape, *FLOATS),
        why_not_like("up_bias", layer.up_bias, (count, width), x.dtype),
        why_not_like("down_bias", layer.down_bias, (count, x.shape[-1]), x.dtype),
        kit.why_unfit(layer.steps, hidden.shape, (), "xy"),
    )
    return next(filter(None, reasons), None)


def in_cpp(*arguments: Any) -> bool | str:
    layer = Layer(*arguments)
    reason = why_unfit(layer) or formats.why_not_built(layer.up_format)
    reason = reason or formats.why_not_built(layer.down_format)
    return reason or kit.why_not_built(layer.steps) or True


def in_triton(*arguments: Any) -> bool | str:
    layer = Layer(*arguments)
    if reason := why_unfit(layer):
        return reason
    for name in layer.up_format, layer.down_format:
        if not formats.named(name).is_by_row or "/" in name:
            return f"on CUDA, experts do not take the format {name}"
        if reason := formats.why_not_in_triton(name):
            return reason
    return why_not_in_triton(layer.steps) or True


def why_no_gradients(layer: Layer) -> str | None:
    if layer.format != "float":
        return "only float experts have a backward kernel"
    if kit.rounds(layer.steps):  # the kernels apply a slot's share last
        return "a cast between the products rounds the gradient too"
    return kit.why_no_gradients(layer.steps, (), False)


def profitable(*arguments: Any) -> bool | str:
    layer = Layer(*arguments)
    is_tall = layer.chosen.numel() > _MOST_ROWS_FOR_STREAMING * layer.up[0].shape[0]
    if is_tall and layer.x.dtype == torch.bfloat16 and machine.has_feature("amx_bf16"):
        return "oneDNN has AMX for this"
    if is_tall and not machine.is_vectorised():
        return "the portable kernel is not expected to beat the BLAS library"
    return True
