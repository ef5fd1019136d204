"""One row of the GPU suite: its contenders are compiled, and then timed."""

import functools
import gc
import time
from collections.abc import Callable
from typing import Any

import torch
from filelock import FileLock
from torch._inductor.runtime.benchmarking import benchmarker

from benchmarks.case import Case
from benchmarks.gpu_cases import Suite
from benchmarks.memory import peak_bytes
from mylib.compile_backend import torch_private
from mylib.compile_backend.recorder import Recorder
from mylib.compile_backend.select import timing
from mylib.tools.bench.race import race

Call = Callable[[], Any]


class _Generating(Recorder):
    """The real backend, with its report."""

    def compile(self, *arguments: Any) -> Any:
        return super().compile(*arguments, lower=torch_private.lower_with_inductor)


def prepare(tiny: bool, name: str, lock: FileLock) -> Callable[[], dict[str, Any]]:
    """An op is timed with its kernels forced, on the device alone. A model runs as users run it."""
    _take_turns(lock)
    torch.compiler.reset()
    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    gc.collect()
    suite, device = Suite(tiny), "cpu" if tiny else "cuda"
    is_op = name in suite.ops()
    with torch.device(device), torch.enable_grad():
        case = (suite.ops() | suite.models())[name]()
    functions, recorder = _contenders(case, is_op, tiny)
    calls = {who: case.driver(f, case.args) for who, f in functions.items()} | case.extras
    row: dict[str, Any] = {"moved_bytes": case.moved_bytes, "compile_seconds": {}}
    for who, call in calls.items():
        start = time.perf_counter()
        for _ in range(1 if tiny else 3):  # CUDA graphs are recorded on the second call
            call()
        row["compile_seconds"][who] = round(time.perf_counter() - start, 1)
        torch.cuda.empty_cache()
    row["fused"] = recorder.report().counts()

    def measure() -> dict[str, Any]:
        if case.trains and not tiny:
            row["peak_mb"] = {who: peak_bytes(call, "cuda") / 1e6 for who, call in calls.items()}
        if case.moved_bytes:
            source = torch.zeros(int(case.moved_bytes) // 2, dtype=torch.uint8, device=device)
            calls["copy"] = lambda out=torch.empty_like(source): out.copy_(source)[:0]  # noqa: B008
        # Liger's loss waits for the device, which a graph cannot. It is long enough without.
        is_captured = is_op and not tiny and not name.startswith("loss")
        timed = {who: _captured(call) if is_captured else call for who, call in calls.items()}
        seconds, rounds = (0, 2) if tiny else (0.4 if is_op else 1.5, 7)
        result = race(name, timed, seconds, fewest_rounds=rounds)
        print(result, recorder.report(), row, "", sep="\n", flush=True)
        return result.model_dump() | row

    return measure


def _contenders(case: Case, is_op: bool, tiny: bool) -> tuple[dict[str, Any], Recorder]:
    mode = "max-autotune" if case.replays else "max-autotune-no-cudagraphs"
    options = {"mylib.strict": True, "mylib.mode": mode}
    options |= {"mylib.select": "always"} if is_op or tiny else {}
    compile = functools.partial(torch.compile, case.function, dynamic=False)
    # In the interpreter, compiling for the CPU would take minutes and prove nothing more.
    inductor, recorder = (
        case.function if tiny else compile(mode=mode),
        (Recorder if tiny else _Generating)(),
    )
    ours = compile(backend=recorder, options=options)
    functions = {"eager": case.function, "inductor": inductor, "mylib": ours} | case.rivals
    return functions, recorder


def _captured(call: Call) -> Call:
    """As a CUDA graph, so that the time is the device's."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        call(), call()
    with torch.cuda.graph(graph, stream=stream):
        result = call()
    return lambda: graph.replay() or result


@functools.cache
def _take_turns(lock: FileLock) -> None:
    """Inductor's tuning and our selection both time kernels, and need the device to themselves."""

    def alone(function: Callable[..., Any], calls_in: Callable[[Any], list[Call]]) -> Any:
        def call(first: Any, *args: Any, **kwargs: Any) -> Any:
            for each in calls_in(first):  # it may compile, which need keep nobody waiting
                each()
            with lock.acquire(poll_interval=0.002):
                return function(first, *args, **kwargs)

        return call

    benchmarker.benchmark_gpu = alone(benchmarker.benchmark_gpu, lambda call: [call])
    timing.race = alone(timing.race, list)
