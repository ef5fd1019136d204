"""What mylib costs beside Inductor: building, compiling, matching and memory.

Run `python -m benchmarks.costs`. Each figure comes from a new process with caches of its own.
"""

import collections
import compileall
import functools
import itertools
import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import torch

import mylib
import mylib_entry
from benchmarks import models, training
from mylib.compile_backend import torch_private
from mylib.compile_backend.fuse import fuse
from mylib.compile_backend.rewrite.rewriter import Rewriter
from mylib.compile_backend.select.selector import Selector
from mylib.registry import catalog
from mylib.tools import demo, prebuild

BACKENDS = "inductor", "mylib"
MODES = "inference", "training"
ROUNDS = 3  # one compile can be a third off the next


def build() -> dict[str, float]:
    start = time.perf_counter()
    prebuild.build(list(catalog.ops()), os.cpu_count())
    return {"seconds": time.perf_counter() - start}


def prime() -> dict[str, float]:
    """Inductor probes the compiler once per cache."""
    torch.compile(lambda x: x.sin().cos())(torch.randn(64))
    return {}


def new_machine(backend: str) -> dict[str, float]:
    model, args = demo.transformer()
    start = time.perf_counter()
    torch.compile(model, backend=backend)(*args)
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
        fuse(Rewriter(module.graph), "inference", catalog.ops(), Selector("rules", fail), fail)
        seconds[f"{layers} layers"] = time.perf_counter() - start
    return seconds


def measure(ours: Path, inductors: Path, *words: str) -> dict[str, float]:
    """Calls one of the functions above in a new process, with these two caches."""
    caches = {"MYLIB_CACHE_DIR": str(ours), "TORCHINDUCTOR_CACHE_DIR": str(inductors)}
    command = [sys.executable, "-m", "benchmarks.costs", *words]
    result = subprocess.run(command, env=os.environ | caches, capture_output=True, text=True)
    if result.returncode != 0:
        sys.exit(result.stderr)
    figures: dict[str, float] = json.loads(result.stdout)
    return figures


def compiles(built: Path, primed: Path, folder: Path) -> Iterator[tuple[str, dict[str, float]]]:
    """One round, in which the backends take turns. It starts with no verdict and no graph."""
    ours = shutil.copytree(built, folder / "ours")
    for backend in BACKENDS:
        empty = folder / "new", folder / f"new-{backend}"
        yield f"a new machine, {backend}", measure(*empty, "new_machine", backend)
        shutil.copytree(primed, folder / backend)
    for mode, state, backend in itertools.product(MODES, ("cold", "warm"), BACKENDS):
        figures = measure(ours, folder / backend, "first_call", backend, mode)
        yield f"BERT {mode}, {state}, {backend}", figures


def main() -> None:
    # As pip does for torch. A checkout has no bytecode where Python is told to write none.
    for package in (mylib, mylib_entry):
        compileall.compile_dir(package.__path__[0], quiet=1)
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


if len(sys.argv) > 1:
    with torch.no_grad():
        figures = globals()[sys.argv[1]](*sys.argv[2:])
    print(json.dumps({name: round(value, 2) for name, value in figures.items()}))
else:
    main()
