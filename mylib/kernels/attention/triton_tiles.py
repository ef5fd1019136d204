"""The tiles of the Triton attention kernels.

The tiles of 64 by 64 were chosen on an H100. The others are what fits the registers: with wide
heads, masks, steps, dropout or padding, a turn takes fewer keys or rows.
"""

from typing import NamedTuple

import torch

from mylib.kernels.attention.triton_scores import Problem
from mylib.kernels.kit.triton_launch import all_registers, architecture, has_large_shared_memory

_WITH_99_KB = (86, 89, 120, 121)


class Tile(NamedTuple):
    ROWS: int
    KEYS: int
    num_warps: int
    num_stages: int
    maxnreg: int | None = None


def forward(problem: Problem) -> Tile:
    return _within_shared_memory(_forward(problem), problem)


def backward(problem: Problem) -> tuple[Tile, ...]:
    """For the queries' kernel and the keys'."""
    return tuple(_within_shared_memory(tile, problem) for tile in _backward(problem))


def of_term(problem: Problem) -> Tile:
    if problem.widest > 64:
        return _within_shared_memory(_small(16, 32, 8), problem)
    return _small(32 if _is_float32(problem) or problem.is_odd else 64, 32, 4)


def _within_shared_memory(tile: Tile, problem: Problem) -> Tile:
    """Each further stage holds a tile of every operand, and float32 is held as float64."""
    is_small = architecture(problem.call.query.device) in _WITH_99_KB
    if is_small and _is_float32(problem) and problem.widest > 128:
        tile = tile._replace(KEYS=16)
    return tile._replace(num_stages=1) if problem.tiles_of_operands > 1 else tile


def _small(rows: int, keys: int, warps: int, stages: int = 1) -> Tile:
    return Tile(rows, keys, warps, stages, all_registers(warps))


def _is_float32(problem: Problem) -> bool:
    return problem.call.query.dtype == torch.float32


def _is_hopper(problem: Problem) -> bool:
    return has_large_shared_memory(problem.call.query.device)


def _forward(problem: Problem) -> Tile:
    width, is_hopper = problem.widest, _is_hopper(problem)
    if _is_float32(problem):
        is_short = problem.rows <= 16 or width > 64 or problem.has_masks
        return _small(16 if is_short else 32, 32, 8 if width > 64 else 4)
    if problem.rows <= 16 or problem.is_odd:
        return _small(16, 64 if width <= 128 else 32, 4, 2)
    if width <= 64:
        return Tile(64, 32 if problem.has_masks and not is_hopper else 64, 4, 3)
    if width <= 128:
        return Tile(64, 64 if is_hopper and not problem.has_masks else 32, 4, 3 if is_hopper else 2)
    if problem.has_masks:
        return _small(32, 32, 8, 2 if is_hopper else 1)
    return Tile(64, 16, 4, 2) if is_hopper else Tile(64, 32, 8, 1)


def _backward(problem: Problem) -> tuple[Tile, Tile]:
    width, rows = problem.widest, 16 if problem.has_masks else 32
    if _is_float32(problem):
        if width > 64:
            return _small(16, 16, 8), _small(16, 16, 8)
        return _small(rows, 32, 4), _small(32, 32, 4)
    if problem.is_odd or width > 128:
        warps = 8 if width > 128 else 4
        return _small(rows, 32, warps), _small(32, 32, warps)
    is_hopper = _is_hopper(problem)
    if width <= 64:
        by_keys = Tile(64 if problem.is_plain else 32 if is_hopper else rows, 64, 4, 3)
        return Tile(64, 64 if problem.is_plain or is_hopper else 32, 4, 3), by_keys
    by_queries = Tile(64, 64 if problem.is_plain and is_hopper else 32, 4, 2)
    if problem.has_masks:
        return by_queries, _small(32, 32, 4, 2)
    return by_queries, Tile(32 if problem.is_plain else 16, 64, 4, 2)
