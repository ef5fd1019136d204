"""A weight of each format without its values, to compile kernels for."""

import torch
from torch import Tensor, empty

from mylib.kernels.product.formats import bnb


def weights(size: int) -> list[tuple[str, list[Tensor]]]:
    """Square ones, in the groups that their libraries make by default."""
    values, halves = empty(size, size, dtype=torch.int8), empty(size, size // 2, dtype=torch.uint8)
    scales, pairs = empty(size, size // 64), empty(size // 128, size, 2)
    by_row, by_group = [values, empty(size)], [values, scales, scales.char()]
    nested = scales.byte(), empty(scales.numel() // bnb.NESTED_BLOCK), empty(256), empty(())
    trainable = [
        ("int8", by_row),
        ("int8", by_group),
        ("float8", [values.view(torch.float8_e4m3fn), empty(size)]),
        ("table4", [halves, scales, empty(16)]),
        ("nf4", [halves, *nested]),
        ("fp4", [halves, scales]),
    ]
    return [
        *trainable,
        *((f"{name}.T", parts) for name, parts in trainable),
        ("tiled4", [empty(size // 8, size // 128, 32, 4, dtype=torch.int32), pairs]),
        ("int4", [halves, pairs]),
        ("int4/groups", [halves, pairs]),
        ("int8/groups", by_row),
        ("int8/given", by_row),
        ("int8/symmetric", by_row),
        ("int8/asymmetric", by_group),
    ]
