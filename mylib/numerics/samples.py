"""Random tensors that are the same on every run, and leave the user's generator alone."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from mylib.numerics import torch_private


class Sampler:
    """It draws on the CPU, whatever the default device and dtype are."""

    def __init__(self, seed: int = 0) -> None:
        self._generator = torch.Generator().manual_seed(seed)

    def normal(self, shape: Sequence[int], dtype: torch.dtype = torch.float32) -> Tensor:
        with torch_private.without_function_modes():  # the float64 oracle's would widen it
            return torch.randn(shape, generator=self._generator, dtype=dtype, device="cpu")

    def uniform(self, shape: Sequence[int]) -> Tensor:
        return torch.rand(shape, generator=self._generator, dtype=torch.float32, device="cpu")

    def mask(self, shape: Sequence[int]) -> Tensor:
        """Mostly true, so that few rows are hidden whole."""
        return self.uniform(shape) < 0.75

    def below(self, shape: Sequence[int], limit: int) -> Tensor:
        return torch.randint(limit, shape, generator=self._generator, device="cpu")

    def codes(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Any bits, as a quantised weight has."""
        return self.below(shape, 1 << torch.iinfo(dtype).bits).to(dtype)
