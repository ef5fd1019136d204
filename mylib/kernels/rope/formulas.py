"""The rotation and its gradients in plain PyTorch."""

from typing import Any

import torch
from torch import Tensor

from mylib.kernels.kit.formulas import like, wide


def turned(x: Tensor, interleaved: bool) -> Tensor:
    """Each pair of features, turned by a right angle."""
    if interleaved:
        return torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2)
    half = x.shape[-1] // 2
    return torch.cat((-x[..., half:], x[..., :half]), -1)


def per_feature(table: Tensor, width: int, interleaved: bool) -> Tensor:
    """From a table that may have one entry for each pair."""
    if not _is_per_pair(table, width):
        return table
    return torch.stack((table, table), -1 if interleaved else -2).flatten(-2)


def _is_per_pair(table: Tensor, width: int) -> bool:
    return table.ndim > 0 and 2 * table.shape[-1] == width


def gradients(grads: Any, inputs: Any, outputs: Any, saved: Any, needs_grad: Any) -> Any:
    _, cos, sin, interleaved = inputs[:4]
    sign = -1 if getattr(inputs, "reverse", False) else 1
    grad, x = wide(grads[0]), saved[0]
    width = grad.shape[-1]

    def of_table(products: Tensor, table: Tensor) -> Tensor:
        if _is_per_pair(table, width):
            pairs = products.unflatten(-1, (width // 2, 2) if interleaved else (2, width // 2))
            products = pairs.sum(-1 if interleaved else -2)
        return like(products, table)

    scaled = sign * grad * per_feature(sin, width, interleaved)
    if interleaved:
        back = -turned(scaled, interleaved)
    else:  # of an odd width, the first half is the shorter
        split = (width + 1) // 2
        back = torch.cat((scaled[..., split:], -scaled[..., :split]), -1)
    return (
        (grad * per_feature(cos, width, interleaved) + back).to(grads[0].dtype),
        of_table(grad * x, cos) if needs_grad.cos else None,
        of_table(sign * grad * turned(x, interleaved), sin) if needs_grad.sin else None,
    )
