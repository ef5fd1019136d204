"""A small U-Net with the blocks of a diffusion model: group norms, SiLU and residuals."""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.shortcut = nn.Conv2d(inputs, outputs, 1)
        self.layers = nn.Sequential(
            *(nn.GroupNorm(8, inputs), nn.SiLU(), nn.Conv2d(inputs, outputs, 3, padding=1)),
            *(nn.GroupNorm(8, outputs), nn.SiLU(), nn.Conv2d(outputs, outputs, 3, padding=1)),
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.shortcut(x) + self.layers(x)


class UNet(nn.Module):
    def __init__(self, width: int = 16) -> None:
        super().__init__()
        pairs = list(itertools.pairwise([width, 2 * width, 4 * width]))
        self.first, self.last = nn.Conv2d(3, width, 3, padding=1), nn.Conv2d(width, 3, 3, padding=1)
        self.down = nn.ModuleList(Block(narrow, wide) for narrow, wide in pairs)
        self.up = nn.ModuleList(Block(narrow + wide, narrow) for narrow, wide in reversed(pairs))

    def forward(self, x: Tensor) -> Tensor:
        x, skipped = self.first(x), []
        for block in self.down:
            skipped.append(x)
            x = block(F.avg_pool2d(x, 2))
        for block in self.up:
            x = block(torch.cat([F.interpolate(x, scale_factor=2), skipped.pop()], 1))
        return self.last(x)
