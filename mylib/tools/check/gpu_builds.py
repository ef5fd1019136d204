"""Compiling Triton kernels for GPUs that need not be there.

Each CUDA kernel is called on fake tensors while Triton takes a stand-in for its driver. A launch
then compiles what it would on the real GPU, and goes no further.
"""

from __future__ import annotations

import contextlib
import itertools
import multiprocessing
import re
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any, Literal

import torch
from pydantic import BaseModel
from torch import Tensor

from mylib.compile_backend import torch_private
from mylib.registry.declare import catalog
from mylib.registry.declare.op import FusedOp
from mylib.registry.definition import examples
from mylib.registry.definition.kernel import Kernel
from mylib.registry.dispatch import gradients
from mylib.registry.lists import floats_among
from mylib.registry.schema.signature import Arguments, invoke, map_tensors, tensors_in
from mylib.registry.text import printable_lines, table
from mylib.tools.errors import BadInput

# The most shared memory that one block can have, in kB.
_SHARED = {80: 163, 86: 99, 87: 163, 89: 99, 90: 227, 100: 227, 120: 99}
_SHOWN_LINES = 12
_FLOATS = ("float32", "bfloat16", "float16")


class Build(BaseModel):
    """One configuration of one Triton function."""

    op: str
    architecture: str
    dtype: str
    function: str = ""
    configuration: str = ""
    registers: int = 0
    spilled_bytes: int = 0
    shared_bytes: int = 0
    problem: str | None = None


class Builds(BaseModel):
    format: Literal[1] = 1
    builds: list[Build]

    @property
    def ok(self) -> bool:
        return not any(build.problem for build in self.builds)

    def __str__(self) -> str:
        rows: list[tuple[str, ...]] = [
            ("op", "function", "for", "dtype", "registers", "spills", "shared", "with")
        ]
        for b in self.builds:
            usage = map(str, (b.registers, b.spilled_bytes, b.shared_bytes))
            rows.append((b.op, b.function, b.architecture, b.dtype, *usage, b.configuration))
        failures = [b for b in self.builds if b.problem]
        lines = [f"FAILED {b.op}, {b.architecture}, {b.dtype}: {b.problem}" for b in failures]
        spills = sum(build.spilled_bytes > 0 for build in self.builds)
        lines.append(f"{spills} spill registers")
        lines.append(f"{len(self.builds) - len(failures)} of {len(self.builds)} compile and fit")
        return "\n".join([table(rows), *(printable_lines(line, "    ") for line in lines)])


def capability(architecture: str) -> int:
    known = {f"sm_{number}": number for number in _SHARED}
    if architecture not in known:
        raise BadInput(f"Unknown architecture {architecture!r}. Use one of {', '.join(known)}.")
    return known[architecture]


def build_all(
    ops: list[FusedOp], architectures: list[str], jobs: int, only: Sequence[str] = ()
) -> Builds:
    """With several jobs, in forked processes: they know the ops that this one has declared."""
    for architecture in architectures:
        capability(architecture)
    if find_spec("triton") is None:
        raise BadInput("triton is not installed, so no CUDA kernel can be compiled.")
    tasks = [(op.name, arch, only) for op in ops for arch in architectures]
    if min(jobs, len(tasks)) == 1 or "fork" not in multiprocessing.get_all_start_methods():
        results = list(itertools.starmap(_build_named, tasks))
    else:
        with ProcessPoolExecutor(jobs, multiprocessing.get_context("fork")) as pool:
            results = list(pool.map(_build_named, *zip(*tasks, strict=True)))
    return Builds(builds=[build for result in results for build in result])


def _build_named(name: str, architecture: str, only: Sequence[str]) -> list[Build]:
    torch.set_num_threads(1)  # a forked process must not enter its parent's thread pool
    return build(catalog.find(name), architecture, only)


def build(op: FusedOp, architecture: str, only: Sequence[str] = ()) -> list[Build]:
    """Every CUDA kernel of the op and its backward, on each example, in each dtype or `only`'s."""
    found: dict[Any, Build] = {}
    for member in op.family():
        for kernel in (k for k in member.kernels if k.spec.device == "cuda"):
            for dtype, arguments in cases(op, member, kernel, only):
                blank = Build(op=member.name, architecture=architecture, dtype=dtype)
                with _compiling_for(capability(architecture)) as compiled:
                    try:
                        assert callable(kernel.body)
                        invoke(kernel.body, member.spec, arguments)
                    except Exception as problem:
                        cause = f"{type(problem).__name__}: {_innermost(problem)}"
                        found[member, dtype, cause] = blank.model_copy(update={"problem": cause})
                for binary, settings in compiled:
                    if binary.hash not in found:
                        found[binary.hash] = _measured(blank, binary, settings)
    return list(found.values())


def cases(
    op: FusedOp, member: FusedOp, kernel: Kernel, only: Sequence[str]
) -> Iterator[tuple[str, Arguments]]:
    """Fake arguments from each example in each dtype. Those in float32 come again with TF32 on."""
    drawn = op.examples()
    if kernel.examples is not None:
        drawn += examples.draw(op.spec, kernel.examples)
    dtypes = [x for x in kernel.spec.dtypes or _FLOATS if not only or x in only]
    with torch_private.fresh_fake_mode(), torch.no_grad():
        for dtype in dtypes:
            for precision in ("ieee", "tf32") if dtype == "float32" else ("ieee",):
                with _replaced(torch.backends.cuda.matmul, "fp32_precision", precision):
                    for example in drawn:
                        calls = _calls_of(op, member, _on_gpu(example, getattr(torch, dtype)))
                        supported = (x for x in calls if kernel.why_unsupported(x) is None)
                        if arguments := next(supported, None):
                            yield dtype, arguments


def _on_gpu(example: Arguments, dtype: torch.dtype) -> Arguments:
    """Floats unlike the first stay as they are, such as float32 scales beside a half input."""
    floats = (x.dtype for x in tensors_in(example) if x.is_floating_point() and x.itemsize > 1)
    usual = next(floats, None)

    def moved(x: Tensor) -> Tensor:
        wanted = dtype if x.dtype == usual else x.dtype
        return torch.empty_strided(x.shape, x.stride(), dtype=wanted, device="cuda:0")

    return map_tensors(moved, example)


def _calls_of(op: FusedOp, member: FusedOp, inputs: Arguments) -> Iterator[Arguments]:
    """In training, with gradients for all floats, and then for ever fewer."""
    if member is op:
        yield inputs
        return
    floats = floats_among(inputs)
    for count in range(len(floats), 0, -1):
        needs_grad = floats[:count] + [False] * (len(floats) - count)
        with contextlib.suppress(RuntimeError):  # the op has no gradient for one of these
            calls = dict(gradients.calls(op, inputs, needs_grad))
            if member in calls:
                yield calls[member]


@dataclass(frozen=True)
class _Driver:
    target: Any

    def get_current_target(self) -> Any:
        return self.target

    def get_current_device(self) -> str:
        return f"sm_{self.target.arch}"  # Triton keeps its binaries by device

    def get_current_stream(self, device: object) -> int:
        return 0


@dataclass(frozen=True)
class _Pointer:
    """All that Triton asks of a tensor."""

    dtype: torch.dtype
    offset: int

    def data_ptr(self) -> int:
        return self.offset


def _pointers(value: Any) -> Any:
    if isinstance(value, Tensor):
        return _Pointer(value.dtype, int(value.storage_offset()) * value.element_size())
    if isinstance(value, tuple):
        items = list(map(_pointers, value))
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    return value


@contextlib.contextmanager
def _compiling_for(number: int) -> Iterator[list[tuple[Any, dict[str, Any]]]]:
    """Yields a list that receives each launch's binary and its keywords."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.runtime import Autotuner, JITFunction, driver

    if triton.knobs.runtime.interpret:
        raise BadInput("TRITON_INTERPRET is set, so nothing would be compiled.")
    compiled: list[tuple[Any, dict[str, Any]]] = []
    run = JITFunction.run

    def compile_only(function: Any, *args: Any, grid: Any, warmup: bool, **keywords: Any) -> None:
        keywords = {name: _pointers(value) for name, value in keywords.items()}
        binary = run(function, *map(_pointers, args), grid=grid, warmup=True, **keywords)
        given = dict(zip(function.arg_names, args, strict=False)) | keywords
        constants = {
            p.name: given.get(p.name, p.default) for p in function.params if p.is_constexpr
        }
        compiled.append((binary, constants))

    def each_configuration(tuner: Any, *args: Any, **keywords: Any) -> None:
        for configuration in tuner.configs:
            tuner.fn.run(*args, **keywords, **configuration.all_kwargs())

    with (
        _replaced(driver, "_active", _Driver(GPUTarget("cuda", number, 32))),
        _replaced(JITFunction, "run", compile_only),
        _replaced(Autotuner, "run", each_configuration),
        _replaced(torch.cuda, "device", lambda _: contextlib.nullcontext()),
    ):
        yield compiled


@contextlib.contextmanager
def _replaced(owner: object, name: str, value: object) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


def _measured(blank: Build, binary: Any, constants: dict[str, Any]) -> Build:
    import triton

    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    usage = {name: int(number) for name, number in re.findall(r"(REG|STACK):(\d+)", text)}
    facts, most = binary.metadata, 1024 * _SHARED[capability(blank.architecture)]
    settings = constants | {"warps": facts.num_warps, "stages": facts.num_stages}
    too_large = f"{binary.name} needs {facts.shared} bytes of shared memory, of {most}"
    return blank.model_copy(
        update={
            "function": binary.name,
            "configuration": " ".join(f"{name}={value}" for name, value in settings.items()),
            "registers": usage["REG"],
            "spilled_bytes": usage["STACK"],
            "shared_bytes": facts.shared,
            "problem": too_large if facts.shared > most else None,
        }
    )


def _innermost(problem: BaseException) -> str:
    """Triton wraps an error once for each function on the way to it."""
    while problem.__cause__ is not None:
        problem = problem.__cause__
    return "\n".join(str(problem).strip().splitlines()[-_SHOWN_LINES:])[-2000:]
