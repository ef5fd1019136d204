"""Library calls that cannot simply run on a confirmation's samples."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

WITHOUT_FLOAT64 = frozenset(
    {
        "_weight_int4pack_mm_for_cpu",
        "bitsandbytes::gemm_4bit",
        "bitsandbytes::dequantize_4bit",
        "bitsandbytes::dequantize_blockwise",
    }
)
NO_SIZES = frozenset({"blocksize", "qGroupSize"})
"""Integer parameters that stay as they are when a site is made smaller."""


def is_tiled(value: Tensor) -> bool:
    """Whether it may hold int4 tiles for CUDA: eight values a word, and two axes of fixed sizes."""
    return value.dtype == torch.int32 and value.ndim == 4 and str(value.shape[2]) == "32"


def int4_product(self: Tensor, mat2: Tensor, qGroupSize: int, qScaleAndZeros: Tensor) -> Tensor:
    """`_weight_int4pack_mm`, which runs on CUDA alone."""
    blocks, tiles, _, run = mat2.shape
    feature, depth = torch.arange(8 * blocks)[:, None], torch.arange(32 * run * tiles)
    lane, nibble = feature % 8 * 4 + depth % 8 // 2, depth % 2 * 4 + depth % 32 // 8
    codes = mat2[feature // 8, depth // (32 * run), lane, depth // 32 % run] >> 4 * nibble & 15
    scale, offset = qScaleAndZeros.repeat_interleave(qGroupSize, 0).permute(2, 1, 0)
    return self @ ((codes - 8) * scale + offset).T


def grouped_product(self: Tensor, mat2: Tensor, offs: Tensor, **_: Any) -> Tensor:
    """`_grouped_mm` of rows, which takes neither float64 nor rows of any length."""
    groups = self.tensor_split(offs[:-1].tolist())
    return torch.cat([rows @ weight for rows, weight in zip(groups, mat2, strict=True)])


def require_sizes(name: str, given: Mapping[str, Any]) -> None:
    """bitsandbytes checks none, and would read past the end of a tensor that shrank too much."""
    if name == "bitsandbytes::dequantize_blockwise":
        fits = _covers(given["absmax"], given["code"], given["A"].numel(), given["blocksize"])
    elif name in ("bitsandbytes::gemm_4bit", "bitsandbytes::dequantize_4bit"):
        packed, (rows, cols) = given.get("B", given["A"]), given.get("shapeB") or given["shape"]
        scales, is_nested = given["absmax"], given.get("absmax_8bit") is not None
        fits = 2 * packed.nbytes == rows * cols
        if is_nested:
            fits &= _covers(scales, given["absmax_code"], given["absmax_8bit"].numel(), 256)
            scales = given["absmax_8bit"]
        fits &= scales.numel() * given["blocksize"] >= rows * cols
    else:
        return
    if not fits:
        raise ValueError(f"the sizes of {name}'s tensors do not fit")


def _covers(scales: Any, table: Any, count: int, block: int) -> bool:
    return scales.numel() * block >= count and table.numel() == 256
