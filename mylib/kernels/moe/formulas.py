"""A mixture of experts and its gradients in plain PyTorch.

No shape may depend on the routing, or these could not be traced. So a few slots gather their
weights, and otherwise each expert gets every token.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mylib.kernels.kit import steps as kit
from mylib.kernels.kit.formulas import rows, wide
from mylib.kernels.matmul import formats
from mylib.registry.steps.meaning import evaluate

_MOST_COPIES = 8  # of all weights, that gathering may make


class Layer(NamedTuple):
    """The op's arguments."""

    x: Tensor
    chosen: Tensor
    shares: Tensor
    up: Sequence[Tensor]
    down: Sequence[Tensor]
    gate: Sequence[Tensor]
    up_bias: Tensor | None
    down_bias: Tensor | None
    steps: str
    format: str
    interleaved: bool
    drops: bool

    @property
    def first(self) -> list[Sequence[Tensor]]:
        """The weights whose results lie side by side before the steps."""
        return [self.gate, self.up] if self.gate else [self.up]

    @property
    def up_format(self) -> str:
        """Of those weights. After a comma, the format may name another for `down`."""
        return self.format.partition(",")[0]

    @property
    def down_format(self) -> str:
        return self.format.partition(",")[2] or self.format

    @property
    def widths(self) -> list[int]:
        """Of those results."""
        features = formats.named(self.up_format).features
        return [features([part[0] for part in weight]) for weight in self.first]


def experts_of(layer: Layer) -> Tensor:
    """Each slot's expert, counted from the front, or their number for a slot that is dropped."""
    count = layer.up[0].shape[0]
    chosen = layer.chosen.clamp(max=count - 1) if layer.drops else layer.chosen
    found = torch.arange(count, device=chosen.device)[chosen]  # this raises out of range
    return torch.where(layer.chosen < count, found, count)


def _gathered(table: Tensor, ids: Tensor) -> Tensor:
    return table.index_select(0, ids.flatten()).unflatten(0, ids.shape)


def _routed(x: Tensor, ids: Tensor, weight: Sequence[Tensor], format: str, drops: bool) -> Tensor:
    """`x @ weight[id].T` for each slot."""
    slots, count = ids.numel(), weight[0].shape[0]
    is_few = not isinstance(slots * count, torch.SymInt) and slots <= _MOST_COPIES * count
    if format == "float" and not drops and is_few:
        return (_gathered(weight[0], ids) @ x[..., None]).squeeze(-1)
    multiply, out = formats.named(format).multiply, x.new_zeros(())
    for expert in range(count):
        own = multiply(x, [part[expert] for part in weight])
        out = torch.where(ids[..., None] == expert, own, out)
    return out


def _biased(y: Tensor, ids: Tensor, bias: Tensor | None, drops: bool) -> Tensor:
    if bias is None:
        return y
    return y + _gathered(F.pad(bias, (0, 0, 0, 1)) if drops else bias, ids)


def projected(layer: Layer, ids: Tensor) -> Tensor:
    x = layer.x[..., None, :]
    parts = [_routed(x, ids, weight, layer.up_format, layer.drops) for weight in layer.first]
    return _biased(torch.cat(parts, -1), ids, layer.up_bias, layer.drops)


def _halves(layer: Layer, y: Tensor) -> dict[str, Any]:
    if not kit.has_second(layer.steps):
        return {"x": y, "y": y}
    if y.shape[-1] % 2 != 0:
        raise ValueError(f"the steps read `y`, but {y.shape[-1]} features have no two halves")
    half = y.shape[-1] // 2
    if layer.interleaved:
        return {"x": y[..., ::2], "y": y[..., 1::2]}
    return {"x": y[..., :half], "y": y[..., half:]}


def output(layer: Layer) -> Tensor:
    ids = experts_of(layer)
    hidden = kit.value(layer.steps, **_halves(layer, projected(layer, ids))).to(layer.x.dtype)
    results = _routed(hidden, ids, layer.down, layer.down_format, layer.drops)
    results = _biased(results, ids, layer.down_bias, layer.drops)
    is_kept = ids < layer.up[0].shape[0]
    return (wide(results) * layer.shares.where(is_kept, 0)[..., None]).sum(-2).to(layer.x.dtype)


def gradients(layer: Layer, grad: Tensor, kept: Tensor) -> tuple[Any, ...]:
    """`kept` is what `projected` gave. The weights' gradients are those of their float values."""
    ids, shares, count = experts_of(layer), layer.shares[..., None], layer.up[0].shape[0]
    x, grad = layer.x[..., None, :], grad[..., None, :]

    def own(y: Tensor, expert: int) -> Tensor:
        return rows(torch.where(ids[..., None] == expert, y, 0))

    def back(y: Tensor, weight: Sequence[Tensor], format: str, depth: int) -> Tensor:
        if format == "float":
            return wide(_routed(y, ids, [weight[0].mT], "float", layer.drops))
        eye = torch.eye(depth, dtype=y.dtype, device=y.device)
        multiply = formats.named(format).multiply
        decoded = [multiply(eye, [part[expert] for part in weight]) for expert in range(count)]
        return wide(_routed(y, ids, [torch.stack(decoded)], "float", layer.drops))

    def of_weight(y: Tensor, inputs: Tensor) -> list[Tensor]:
        y, inputs = y.to(x.dtype), inputs.to(x.dtype)
        return [torch.stack([own(y, e).T @ own(inputs, e) for e in range(count)])]

    def of_bias(y: Tensor) -> Tensor:
        return torch.stack([own(y, e).sum(0) for e in range(count)])

    halves = _halves(layer, kept)
    through = back(grad, layer.down, layer.down_format, halves["x"].shape[-1])
    others = {"y": halves["y"], "g": through * shares}
    hidden, *slopes = evaluate(layer.steps, halves["x"], (), ("x", "y"), **others)
    slopes = slopes[: 1 + kit.has_second(layer.steps)]
    inner = torch.stack(slopes, -1 if layer.interleaved else -2).flatten(-2)
    bias = _biased(wide(grad.new_zeros(())), ids, layer.down_bias, layer.drops)
    of_shares = (through * hidden).sum(-1) + (bias * wide(grad)).sum(-1)
    parts = inner.to(x.dtype).split(layer.widths, -1)
    pairs = zip(parts, layer.first, strict=True)
    of_x = sum(back(y, weight, layer.up_format, x.shape[-1]).sum(-2) for y, weight in pairs)
    return (
        of_x,
        None,
        of_shares,
        of_weight(parts[-1], x),
        of_weight(grad, hidden * shares),
        of_weight(parts[0], x) if layer.gate else None,
        of_bias(inner),
        of_bias(wide(grad) * shares),
    )
