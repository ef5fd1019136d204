"""GGUF's blocks in plain PyTorch. A block is the last axis of a tensor of bytes."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

Widen: TypeAlias = Callable[[Tensor], Tensor]
"""From a block's float16 to the dtype in which it is decoded."""


class BlockType(NamedTuple):
    name: str
    size: int
    nbytes: int
    halves: slice
    """The bytes that hold float16s."""
    decode: Callable[[Tensor, Widen], Tensor]


def _half(blocks: Tensor, at: int) -> Tensor:
    """From its two bytes, since a view needs an even address and a loop of its own in Inductor."""
    low, high = blocks[..., at : at + 1].short(), blocks[..., at + 1 : at + 2].short()
    return (low | high << 8).view(torch.float16)


def _fields(packed: Tensor, bits: int, width: int) -> Tensor:
    """Each `width` bytes give their lowest `bits` in a row, then their next ones, and so on."""
    shifts = torch.arange(0, 8, bits, device=packed.device, dtype=torch.uint8)[:, None]
    fields = packed.unflatten(-1, (-1, 1, width)) >> shifts & (1 << bits) - 1
    return fields.flatten(-3)


def _q8_0(blocks: Tensor, widen: Widen) -> Tensor:
    return widen(_half(blocks, 0)) * blocks[..., 2:].to(torch.int8)


def _q4_0(blocks: Tensor, widen: Widen) -> Tensor:
    return widen(_half(blocks, 0)) * (_fields(blocks[..., 2:], 4, 16).to(torch.int8) - 8)


def _q5_0(blocks: Tensor, widen: Widen) -> Tensor:
    codes = _fields(blocks[..., 6:], 4, 16) | _fields(blocks[..., 2:6], 1, 1) << 4
    return widen(_half(blocks, 0)) * (codes.to(torch.int8) - 16)


def _with_minima(blocks: Tensor, codes: Tensor, widen: Widen) -> Tensor:
    """Each run of 32 has a scale and a minimum of 6 bits, in units that the block gives."""

    def unpacked(first: Tensor, rest: Tensor) -> Tensor:
        return torch.cat([first & 63, rest & 15 | first >> 2 & 48], -1)

    scales = widen(_half(blocks, 0)) * unpacked(blocks[..., 4:8], blocks[..., 12:16])
    minima = widen(_half(blocks, 2)) * unpacked(blocks[..., 8:12], blocks[..., 12:16] >> 4)
    return (scales[..., None] * codes.unflatten(-1, (8, 32)) - minima[..., None]).flatten(-2)


def _q4_k(blocks: Tensor, widen: Widen) -> Tensor:
    return _with_minima(blocks, _fields(blocks[..., 16:], 4, 32), widen)


def _q5_k(blocks: Tensor, widen: Widen) -> Tensor:
    codes = _fields(blocks[..., 48:], 4, 32) | _fields(blocks[..., 16:48], 1, 32) << 4
    return _with_minima(blocks, codes, widen)


def _q6_k(blocks: Tensor, widen: Widen) -> Tensor:
    codes = _fields(blocks[..., :128], 4, 64) | _fields(blocks[..., 128:192], 2, 32) << 4
    scales = widen(_half(blocks, 208)) * blocks[..., 192:208].to(torch.int8)
    return (scales[..., None] * (codes.to(torch.int8) - 32).unflatten(-1, (16, 16))).flatten(-2)


TYPES = {
    each.name: each
    for each in (
        BlockType("q4_0", 32, 18, slice(0, 2), _q4_0),
        BlockType("q5_0", 32, 22, slice(0, 2), _q5_0),
        BlockType("q8_0", 32, 34, slice(0, 2), _q8_0),
        BlockType("q4_k", 256, 144, slice(0, 4), _q4_k),
        BlockType("q5_k", 256, 176, slice(0, 4), _q5_k),
        BlockType("q6_k", 256, 210, slice(208, 210), _q6_k),
    )
}
