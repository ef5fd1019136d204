"""The machine's two limits, measured with kernels that are declared as a user's would be."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

import mylib
from mylib.tools.bench.results import Timing


@mylib.fused_op("ceilings::multiply_adds", match=False)
def multiply_adds(seed: Tensor, flops: int) -> Tensor:
    return seed.clone()


@mylib.fused_op("ceilings::read_all", match=False)
def read_all(x: Tensor, streams: int) -> Tensor:
    return x.sum()


multiply_adds.cpp_kernel("ceilings.cpp")
read_all.cpp_kernel("ceilings.cpp")


FLOPS, BYTES = 4_000_000_000, 480_000_000
STREAMS = (1, 3, 6)


def contenders(with_memory: bool) -> dict[str, Callable[[], object]]:
    """Calls to time in the same rounds as a case. Reading empties the caches, so it is optional."""
    for op in (multiply_adds, read_all):
        op.kernels[0].prepare()  # timing a fallback would give a false ceiling
    calls = {"multiply-adds": partial(multiply_adds, torch.full((16,), 0.5), FLOPS)}
    if with_memory:
        memory = torch.ones(BYTES // 4)
        calls |= {f"read {n}": partial(read_all, memory, n) for n in STREAMS}
    return calls


def take_from(timings: dict[str, Timing]) -> dict[str, float]:
    """Removes those calls' timings, and gives GFLOP/s and GB/s."""
    ceilings = {"gflops": FLOPS / timings.pop("multiply-adds").median_ms / 1e6}
    if reads := [timings.pop(who).median_ms for who in list(timings) if who.startswith("read ")]:
        ceilings["gbytes"] = BYTES / min(reads) / 1e6
    return ceilings
