"""Everything that needs a GPU: the kernel tests with CUDA graph capture, then the benchmarks.

Run `python -m benchmarks.gpu --json FILE`. With `--tiny` it runs in Triton's interpreter, which
shows that the command works and says nothing about speed.
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from benchmarks.case import Case
from benchmarks.gpu_cases import Suite
from benchmarks.memory import peak_bytes
from mylib.compile_backend.recorder import Recorder
from mylib.tools.bench.race import race

ROOT = Path(__file__).parents[1]
MODE = "max-autotune-no-cudagraphs"


def run_tests(tiny: bool) -> dict[str, Any]:
    workers = ["-k", "test_every_choice and glu"] if tiny else ["-n", "auto"]
    command = [sys.executable, "-m", "pytest", "-q", "-m", "triton", "--tb=short", *workers]
    environment = {name: value for name, value in os.environ.items() if name != "MYLIB_INTERPRET"}
    result = subprocess.run(
        command,
        cwd=ROOT,
        env=environment | {"OMP_NUM_THREADS": "1"},
        stdout=subprocess.PIPE,
        text=True,
    )
    print(result.stdout, flush=True)
    return {"passed": result.returncode == 0, "summary": result.stdout.splitlines()[-1]}


def captured(call: Callable[[], Any]) -> Callable[[], Any]:
    """As a CUDA graph, so that the time is the device's."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        call(), call()
    with torch.cuda.graph(graph, stream=stream):
        result = call()
    return lambda: graph.replay() or result


def taken_by_default(case: Case) -> dict[str, int]:
    recorder = Recorder()
    case.driver(torch.compile(case.function, backend=recorder, dynamic=False), case.args)()
    return recorder.report().counts()


def measure(name: str, case: Case, is_op: bool, tiny: bool) -> dict[str, Any]:
    """An op is timed with its kernels forced, on the device alone. A model runs as users run it."""
    options = {"mylib.strict": True, "mylib.mode": MODE}
    options |= {"mylib.select": "always"} if is_op else {}
    if tiny:  # compiling for the CPU would take minutes and prove nothing more
        inductor, ours = (
            case.function,
            torch.compile(
                case.function, backend=Recorder(), options=options | {"mylib.select": "always"}
            ),
        )
    else:
        inductor = torch.compile(case.function, mode=MODE, dynamic=False)
        ours = torch.compile(case.function, backend="mylib", options=options, dynamic=False)
    functions = {"eager": case.function, "inductor": inductor, "mylib": ours} | case.rivals
    calls = {who: case.driver(f, case.args) for who, f in functions.items()} | case.extras
    row: dict[str, Any] = {"moved_bytes": case.moved_bytes}
    if case.trains and not tiny:
        row["peak_mb"] = {
            who: call() and peak_bytes(call, "cuda") / 1e6 for who, call in calls.items()
        }
    if case.moved_bytes:
        source = torch.randint(
            256, (int(case.moved_bytes) // 2,), dtype=torch.uint8, device="cpu" if tiny else "cuda"
        )
        calls["copy"] = lambda out=torch.empty_like(source): out.copy_(source)[:0]  # noqa: B008
    if is_op and not tiny:
        # Liger's loss waits for the device, which a graph cannot. It is long enough without.
        calls = {
            who: c if who == "liger" and "loss" in name else captured(c) for who, c in calls.items()
        }
    result = race(
        name, calls, seconds=0 if tiny else 0.7 if is_op else 2, fewest_rounds=2 if tiny else 7
    )
    row |= {"default": {} if tiny else taken_by_default(case)}
    print(result, row, "", sep="\n", flush=True)
    return result.model_dump() | row


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument(
        "only", nargs="*", help="tests, ops, models or cases' names; by default all"
    )
    parser.add_argument("--json", type=Path, required=True, help="the file to merge the rows into")
    parser.add_argument("--tiny", action="store_true", help="tiny sizes, in Triton's interpreter")
    arguments = parser.parse_args()
    interpreter = {"TRITON_INTERPRET": "1", "MYLIB_INTERPRET": "1"}
    if arguments.tiny and not interpreter.items() <= os.environ.items():  # read on import
        os.execve(sys.executable, sys.orig_argv, os.environ | interpreter)
    if not arguments.tiny and not torch.cuda.is_available():
        sys.exit("There is no GPU. With --tiny the command runs in Triton's interpreter.")
    import triton

    file, suite, failed = arguments.json, Suite(arguments.tiny), []
    groups = {"tests": {"tests": None}, "ops": suite.ops(), "models": suite.models()}
    for word in set(arguments.only).difference(groups, *groups.values()):
        parser.error(f"there is no case {word!r}")
    data = {"format": 1, "rows": {}} | (json.loads(file.read_text()) if file.exists() else {})
    data["device"] = "interpreter" if arguments.tiny else torch.cuda.get_device_name()
    data["versions"] = {"torch": torch.__version__, "triton": triton.__version__}
    for group, cases in groups.items():
        for name, make in cases.items():
            if arguments.only and not {group, name} & set(arguments.only):
                continue
            start = time.perf_counter()
            torch.compiler.reset()
            torch.manual_seed(0)
            try:
                if make is None:
                    row = run_tests(arguments.tiny)
                else:
                    with contextlib.nullcontext() if arguments.tiny else torch.device("cuda"):
                        case = make()
                    with torch.no_grad():
                        row = measure(name, case, group == "ops", arguments.tiny)
            except Exception:  # the other rows are still worth the machine's time
                traceback.print_exc(limit=-6)
                row = {"passed": False}
            failed += [] if row.get("passed", True) else [name]
            data["rows"][name] = row | {"seconds": round(time.perf_counter() - start)}
            file.write_text(json.dumps(data, indent=1) + "\n")
    sys.exit(f"failed: {', '.join(failed)}" if failed else 0)


main()
