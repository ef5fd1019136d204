"""Building a graph's C++ kernels side by side, with each other and with Inductor's preparations."""

import contextlib
import functools
import sys
import time
from collections.abc import Iterable
from concurrent import futures

import torch

from mylib.compile_backend import torch_private
from mylib.registry.cpp import toolchain
from mylib.registry.cpp.library import CppFunction
from mylib.registry.definition.kernel import Kernel
from mylib.registry.host import machine
from mylib.registry.steps import native
from mylib.registry.text import printable

_LOOKUP_SECONDS = 1  # a build that takes longer was not in the cache


def together(kernels: Iterable[Kernel]) -> None:
    """A kernel that does not build raises later, when it is prepared."""
    files = {k.body.path: k.body for k in kernels if isinstance(k.body, CppFunction)}
    parts = native.parts() if any(map(native.is_included_by, files)) else []
    start = time.monotonic()
    pool = futures.ThreadPoolExecutor()
    try:
        primitives = {pool.submit(part.try_to_build): part.path.name for part in parts}
        names = {pool.submit(body.try_to_build): path.name for path, body in files.items()}
        names |= primitives
        running = futures.wait(names, _LOOKUP_SECONDS).not_done
        if running:
            futures.wait(primitives)  # they are quick, and spare Inductor its probes
            _prepare_inductor()
        for done, build in enumerate(futures.as_completed(running), 1):
            progress = f"{done} of {len(running)}, after {time.monotonic() - start:.0f} s"
            if build.result():
                print(f"mylib: {printable(names[build])} is built ({progress})", file=sys.stderr)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)  # Ctrl-C must not wait for the compilers


def spare_inductors_probes() -> None:
    """In a new cache, Inductor tries AVX-512 in three builds. One of ours has shown as much."""
    if machine.instruction_set() == "AVX512" and not torch_private.has_probed_vector_instructions():
        with contextlib.suppress(Exception):  # it then probes, and reports what is wrong
            if native.parts()[0].is_built():
                torch_private.trust_vector_instructions(toolchain.compiler())


@functools.cache
def _prepare_inductor() -> None:
    """Its first kernel in a new cache probes the compiler and precompiles a header."""
    spare_inductors_probes()
    with contextlib.suppress(Exception), torch_private.outside_tracing():  # or it does so later
        torch_private.compile_with_inductor(torch.neg, [torch.zeros(64, device="cpu")])
