"""A weight of each format without its values, to compile kernels for."""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, empty

from mylib.kernels.matmul.formats import bnb
from mylib.kernels.matmul.formats.gguf_blocks import TYPES

ROWS = (1, 16, 64, 512, 4096)
"""With 4,096 features, these reach each tile of the Triton product."""


def calls(after_x: Callable[[list[Tensor]], Any], formats: str, size: int = 4096) -> list[Any]:
    """A product's arguments for each tile, and each format that the pattern matches."""
    cases = [(rows, size, *each) for each in weights(size) for rows in ROWS]
    # Widths and features that are no multiples of 16 have tiles of their own.
    for rows, features, width in ((64, size, 1000), (512, size - 1, size)):
        cases.append((rows, width, "float", [empty(features, width, dtype=torch.bfloat16)]))
    return [
        (empty(rows, width, dtype=torch.bfloat16), *after_x(weight), format)
        for rows, width, format, weight in cases
        if re.fullmatch(formats, format)
    ]


def weights(size: int) -> list[tuple[str, list[Tensor]]]:
    """Square ones, in the groups that their libraries make by default, with float32 scales.

    Groups of 32 with zero points take the most shared memory.
    """
    values, halves = empty(size, size, dtype=torch.int8), empty(size, size // 2, dtype=torch.uint8)
    scales, pairs = empty(size, size // 64), empty(size // 128, size, 2, dtype=torch.bfloat16)
    short = empty(size, size // 32)
    by_row, by_group = [values, empty(size)], [values, short, short.char()]
    nested = scales.byte(), empty(scales.numel() // bnb.NESTED_BLOCK), empty(256), empty(())
    trainable = [
        ("int8", by_row),
        ("int8", by_group),
        ("float8", [values.view(torch.float8_e4m3fn), empty(size)]),
        ("table4", [halves, scales, empty(16)]),
        ("nf4", [halves, *nested]),
        ("fp4", [halves, scales]),
    ]
    blocks = {
        name: [empty(size, size // kind.size * kind.nbytes, dtype=torch.uint8)]
        for name, kind in TYPES.items()
    }
    return [
        ("float", [empty(size, size, dtype=torch.bfloat16)]),
        *blocks.items(),
        # These differ from the others in code that all types share.
        *((name, blocks["q4_k"]) for name in ("q4_k_half", "q4_k.T", "q4_k/groups")),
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
