"""The machine's two limits, measured with kernels that are declared as a user's would be."""

import statistics
import timeit
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

import mylib


@mylib.fused_op("ceilings::multiply_adds", match=False)
def multiply_adds(seed: Tensor, flops: int) -> Tensor:
    return seed.clone()


@mylib.fused_op("ceilings::read_all", match=False)
def read_all(x: Tensor, streams: int) -> Tensor:
    return x.sum()


multiply_adds.cpp_kernel("ceilings.cpp")
read_all.cpp_kernel("ceilings.cpp")


@dataclass(frozen=True)
class Ceilings:
    gflops: float
    gbytes: float

    def limit_ms(self, flops: float, weight_bytes: float) -> float:
        return 1e-6 * max(flops / self.gflops, weight_bytes / self.gbytes)


def measure() -> Ceilings:
    for op in (multiply_adds, read_all):
        op.kernels[0].prepare()  # timing a fallback would give a false ceiling
    flops, seed, memory = 4_000_000_000, torch.full((16,), 0.5), torch.ones(120_000_000)
    reads = [_seconds(lambda n=streams: read_all(memory, n)) for streams in (1, 3, 6)]
    return Ceilings(
        flops / _seconds(lambda: multiply_adds(seed, flops)) / 1e9, memory.nbytes / min(reads) / 1e9
    )


def _seconds(call: Callable[[], object]) -> float:
    return statistics.median(timeit.repeat(call, number=1, repeat=11))
