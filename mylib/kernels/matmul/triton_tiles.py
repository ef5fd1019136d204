"""The tiles of the Triton product."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mylib.kernels.kit.triton_launch import all_registers, has_large_shared_memory

FEW_ROWS = 16


class Tile(NamedTuple):
    ROWS: int
    COLS: int
    DEPTH: int
    PARTS: int
    STAGES: int
    num_warps: int
    maxnreg: int | None = None


def choose(
    x: Tensor, features: int, format: str, groups: Sequence[int | None], reads_tiles: bool
) -> Tile:
    """`groups` has an entry for each weight of a column. No run may cross a group.

    With `reads_tiles`, an operand of the steps is as large as the result.
    """
    is_transposed = format.endswith(".T")
    if x.dtype == torch.float32 or len(x) > FEW_ROWS or is_transposed:
        # Each turn of float16 codes has sums of its own, and int4 an address for each value.
        is_crowded = format == "int4" or ("/" in format and x.dtype == torch.float16)
        tile = _for_many_rows(x, 0 if is_crowded else features, len(groups) > 1, reads_tiles)
    else:
        tile = Tile(8 if len(x) <= 8 else 16, 16, 64 if format == "int4" else 128, 4, 3, 4)
        if len(groups) > 1 and len(x) > 8 and not has_large_shared_memory(x.device):
            tile = tile._replace(STAGES=2)  # a third, of two weights, would take up to 112 kB
    if format == "tiled4":  # its tiles are so deep
        tile = tile._replace(DEPTH=128, STAGES=tile.STAGES if tile.PARTS > 1 else 2)
        if x.dtype == torch.float32:
            tile = tile._replace(ROWS=min(tile.ROWS, 32), COLS=32)
        elif x.dtype == torch.float16:  # only bfloat16 is decoded in pairs
            tile = tile._replace(COLS=min(tile.COLS, 64))
    longest = min((group & -group for group in groups if group), default=None)
    if longest is None:
        return tile
    if is_transposed:
        return tile._replace(COLS=min(tile.COLS, longest))
    depth = min(tile.DEPTH, longest)
    parts = 1 if tile.PARTS == 1 else tile.PARTS * tile.DEPTH // depth
    return tile._replace(DEPTH=depth, PARTS=parts)


def for_groups(dtype: torch.dtype, rows: int, group: int | None) -> Tile:
    """For experts that get so many rows on average."""
    depth = min(32 if dtype == torch.float32 else 64, group & -group if group else 64)
    return Tile(16, 32, depth, 1, 4, 4) if rows <= FEW_ROWS else Tile(64, 64, depth, 1, 3, 4)


def _for_many_rows(x: Tensor, features: int, gated: bool, reads_tiles: bool) -> Tile:
    """A gated product has two sums and two weights for each column."""
    rows = len(x)
    if x.dtype == torch.float32:
        if rows <= FEW_ROWS:
            return Tile(16, 32, 64, 1, 3, 4)
        return Tile(64, 64, 32, 1, 3, 8, all_registers(8))
    # Where rows are not aligned, a thread holds an address for each value that it loads or stores.
    if x.stride(1) == 1 and x.shape[1] % 16:
        return Tile(64, 64, 32, 1, 3, 8)
    if rows * features < 128 * 128 * 100:
        return Tile(64, 64, 64, 1, 4, 4)
    if features % 16:
        return Tile(128, 64, 64, 1, 3, 8)
    if not has_large_shared_memory(x.device):
        return Tile(128, 128 >> gated, 64, 1, 3, 8)
    is_tall = rows * features >= 128 * 256 * 100 and not (gated or reads_tiles)
    return Tile(256 if is_tall else 128, 128, 64, 1, 3, 8)
