"""What mylib costs beside Inductor: building, compiling, matching and memory.

Run `python -m benchmarks.costs`. Each figure comes from a new process with caches of its own.
"""

import collections
import functools
import itertools
import os
import re
import shutil
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import torch

from benchmarks import models, processes, training
from mylib.compile_backend import torch_private
from mylib.compile_backend.fuse import fuse
from mylib.compile_backend.rewrite.rewriter import Rewriter
from mylib.compile_backend.select.selector import Selector
from mylib.registry.declare import catalog
from mylib.tools.host import prebuild
from mylib.tools.models import demo

BACKENDS = "inductor", "mylib"
MODES = "inference", "training"
ROUNDS = 3  # one compile can be a third off the next


def build() -> dict[str, float]:
    start = time.perf_counter()
    prebuild.build(list(catalog.ops()), os.cpu_count())
    return {"seconds": time.perf_counter() - start}


def first_call(backend: str, mode: str) -> dict[str, float]:
    case = models.CASES["bert"]()
    start = time.perf_counter()
    model = torch.compile(case.function, backend=backend)
    call = functools.partial(model, *case.args)
    if mode == "training":
        # Nothing reads the pooler, so it has no gradient.
        used = [x for name, x in case.function.named_parameters() if "pooler" not in name]
        call = training.step(used, lambda *args: model(*args).square().mean(), case.args)
    call()
    seconds = time.perf_counter() - start
    Path("/proc/self/clear_refs").write_text("5")  # starts the peak again from the present size
    for _ in range(5):
        call()
    peak = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]
    return {"seconds": seconds, "peak_mb": int(peak) / 1024}


def matching() -> dict[str, float]:
    def fail(doing: str, problem: Exception) -> None:
        raise problem

    seconds = {}
    for layers in (1, 30, 300):  # the first pays for tracing the patterns
        with torch_private.fresh_fake_mode():
            model, x = torch.nn.Sequential(*[demo.Block(64, 4)] * layers), torch.randn(2, 16, 64)
            module = torch_private.trace_to_aten(model, [x])
        start = time.perf_counter()
        fuse(
            Rewriter(module.graph),
            "inference",
            catalog.ops(),
            Selector("rules", "rules", fail),
            fail,
        )
        seconds[f"{layers} layers"] = time.perf_counter() - start
    return seconds


measure = functools.partial(processes.measure, "benchmarks.costs")


def compiles(built: Path, primed: Path, folder: Path) -> Iterator[tuple[str, dict[str, float]]]:
    """One round, in which the backends take turns. It starts with no verdict and no graph."""
    ours = shutil.copytree(built, folder / "ours")
    for backend in BACKENDS:
        shutil.copytree(primed, folder / backend)
    for mode, state, backend in itertools.product(MODES, ("cold", "warm"), BACKENDS):
        figures = measure(ours, folder / backend, "first_call", backend, mode)
        yield f"BERT {mode}, {state}, {backend}", figures


def main() -> None:
    processes.keep_bytecode()
    with tempfile.TemporaryDirectory() as folder:
        built, primed = Path(folder, "built"), Path(folder, "primed")
        print("every kernel built:", measure(built, primed, "build"), flush=True)
        measure(built, primed, "prime")
        samples = collections.defaultdict(list)
        for turn in range(ROUNDS):
            for label, figures in compiles(built, primed, Path(folder, str(turn))):
                for unit, value in figures.items():
                    samples[label, unit].append(value)
        for (label, unit), values in samples.items():
            print(f"{label}, {unit}: {statistics.median(values)} ({min(values)} to {max(values)})")
        print("matching:", measure(built, primed, "matching"))


if __name__ == "__main__":
    processes.run(main, globals())
