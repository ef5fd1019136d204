"""Library calls that cannot simply run on a confirmation's samples."""

from collections.abc import Mapping
from typing import Any

WITHOUT_FLOAT64 = frozenset(
    {
        "_weight_int4pack_mm_for_cpu",
        "bitsandbytes::gemm_4bit",
        "bitsandbytes::dequantize_4bit",
        "bitsandbytes::dequantize_blockwise",
    }
)
NO_SIZES = frozenset({"blocksize"})
"""Integer parameters that stay as they are when a site is made smaller."""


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
