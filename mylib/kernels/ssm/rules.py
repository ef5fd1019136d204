"""The shapes that the recurrences take, and what their kernels add to that."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from mylib.kernels.kit.rules import FLOATS

WIDEST_KEY_IN_TRITON = 256  # a program holds all of that side of its state


def sizes_of(**operands: tuple[Tensor | None, str]) -> dict[str, Any]:
    """For the names of each operand's axes. Raises unless all operands agree on them."""
    sizes: dict[str, Any] = {}
    for name, (tensor, spelled) in operands.items():
        if tensor is None:
            continue
        if not tensor.is_floating_point():
            raise TypeError(f"`{name}` must hold floats, not {tensor.dtype}")
        axes = spelled.split()
        if tensor.ndim == len(axes):
            sizes = dict(zip(axes, tensor.shape, strict=True)) | sizes
        if tensor.ndim != len(axes) or tensor.shape != tuple(sizes[axis] for axis in axes):
            wanted = ", ".join(f"{axis}={sizes[axis]}" if axis in sizes else axis for axis in axes)
            raise ValueError(f"`{name}` has the shape {list(tensor.shape)}, not [{wanted}]")
    if "groups" in sizes and (sizes["groups"] == 0 or sizes["heads"] % sizes["groups"] != 0):
        raise ValueError(f"{sizes['heads']} heads cannot share {sizes['groups']} groups")
    return sizes


def require_chunk(chunk: int) -> None:
    if chunk < 1:
        raise ValueError(f"`chunk` must be at least 1, not {chunk}")


def why_unfit(sizes: dict[str, Any], *arguments: Any) -> str | None:
    if any(x.dtype not in FLOATS for x in arguments if isinstance(x, Tensor)):
        return "an operand is not float32, bfloat16 or float16"
    return "the state is empty" if sizes["size"] == 0 or sizes["width"] == 0 else None


def why_too_wide(sizes: dict[str, Any]) -> str | None:
    is_wide = sizes["size"] > WIDEST_KEY_IN_TRITON
    return f"the state has more than {WIDEST_KEY_IN_TRITON} values a feature" if is_wide else None
