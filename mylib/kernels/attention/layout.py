"""The layout of attention's results."""

from collections.abc import Sequence

from torch import Tensor


def heads_like(x: Tensor, shape: Sequence[int] | None = None) -> Tensor:
    """Empty, with its heads interleaved if those of `x` are: merging them is then a view."""
    shape = x.shape if shape is None else shape
    if len(shape) == x.ndim == 4 and x.stride(1) < x.stride(2):
        return x.new_empty((shape[0], shape[2], shape[1], shape[3])).transpose(1, 2)
    return x.new_empty(shape)
