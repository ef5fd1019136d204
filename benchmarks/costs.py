"""What mylib costs beside Inductor: building, compiling, matching and memory.

Run `python -m benchmarks.costs`. Each figure comes from a new process with caches of its own.
"""

import compileall
import functools
import itertools
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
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


def main() -> None:
    # As pip does for torch. A checkout has no bytecode where Python is told to write none.
    for package in (mylib, mylib_entry):
        compileall.compile_dir(package.__path__[0], quiet=1)
    with tempfile.TemporaryDirectory() as folder:

        def run(label: str, cache: str, *words: str, ours: str = "ours") -> None:
            caches = {
                "MYLIB_CACHE_DIR": f"{folder}/{ours}",
                "TORCHINDUCTOR_CACHE_DIR": f"{folder}/{cache}",
            }
            command = [sys.executable, "-m", "benchmarks.costs", *words]
            result = subprocess.run(
                command, env=os.environ | caches, capture_output=True, text=True
            )
            print(
                label,
                result.stdout.strip() if result.returncode == 0 else result.stderr,
                flush=True,
            )

        for backend in ("inductor", "mylib"):
            run(f"a new machine, {backend}:", f"new-{backend}", "new_machine", backend, ours="new")
        run("every kernel built:", "primed", "build")
        run("priming:", "primed", "prime")
        for backend in ("inductor", "mylib"):
            shutil.copytree(f"{folder}/primed", f"{folder}/{backend}")
        for mode, state in itertools.product(("inference", "training"), ("cold", *["warm"] * 3)):
            for backend in ("inductor", "mylib"):
                run(f"BERT {mode}, {backend}, {state}:", backend, "first_call", backend, mode)
        run("matching:", "primed", "matching")


if len(sys.argv) > 1:
    with torch.no_grad():
        figures = globals()[sys.argv[1]](*sys.argv[2:])
    print(json.dumps({name: round(value, 2) for name, value in figures.items()}))
else:
    main()
