"""The tiles of the Triton product."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mylib.kernels.kit.triton_launch import has_large_shared_memory

FEW_ROWS = 16


class Tile(NamedTuple):
    ROWS: int
    COLS: int
    DEPTH: int
    PARTS: int
    STAGES: int
    num_warps: int


def choose(x: Tensor, features: int, format: str, groups: Sequence[int | None]) -> Tile:
    """`groups` has an entry for each weight of a column. No run may cross a group."""
    is_transposed = format.endswith(".T")
    if x.dtype == torch.float32 or len(x) > FEW_ROWS or is_transposed:
        # Each turn of float16 codes has sums of its own, and int4 an address for each value.
        is_crowded = format == "int4" or ("/" in format and x.dtype == torch.float16)
        tile = _for_many_rows(x, 0 if is_crowded else features, len(groups) > 1)
    else:
        tile = _for_few_rows(len(x))
    if format == "tiled4":  # its tiles are so deep
        tile = tile._replace(DEPTH=128, STAGES=tile.STAGES if tile.PARTS > 1 else 2)
        if x.dtype == torch.float32:
            tile = tile._replace(ROWS=min(tile.ROWS, 32), COLS=32)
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


def _for_few_rows(rows: int) -> Tile:
    return Tile(8 if rows <= 8 else 16, 16, 128, 4, 3, 4)


def _for_many_rows(x: Tensor, features: int, gated: bool) -> Tile:
    """A gated product has two sums and two weights for each column."""
    rows = len(x)
    if x.dtype == torch.float32:
        return Tile(16, 32, 64, 1, 3, 4) if rows <= FEW_ROWS else Tile(64, 64, 32, 1, 3, 4)
    if rows * features < 128 * 128 * 100:
        return Tile(64, 64, 64, 1, 4, 4)
    if not has_large_shared_memory(x.device):
        return Tile(128, 128 >> gated, 64, 1, 3, 8)
    return Tile(128 if gated or rows * features < 128 * 256 * 100 else 256, 128, 64, 1, 3, 8)
