"""`mylib build`: every C++ kernel, ahead of its first use."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from mylib.kernels.matmul import formats
from mylib.registry.cpp.library import CppFunction
from mylib.registry.cpp.parts import Part
from mylib.registry.cpp.source import KIT, sources
from mylib.registry.declare.op import FusedOp
from mylib.registry.host import cache, machine
from mylib.registry.steps import native
from mylib.registry.text import table
from mylib.runtime import library
from mylib.tools.errors import BadInput


class Built(BaseModel):
    format: Literal[1] = 1
    instruction_set: str
    binaries: dict[str, str]
    """By source file."""

    def __str__(self) -> str:
        summary = f"{len(self.binaries)} file(s) are built for {self.instruction_set}."
        return f"{table(list(self.binaries.items()))}\n{summary}".lstrip()


def build(ops: list[FusedOp], jobs: int) -> Built:
    if reason := cache.why_refused("builds"):
        raise BadInput(f"The cache is not used: {reason}. Set MYLIB_CACHE_DIR.")
    bodies = (kernel.body for op in ops for member in op.family() for kernel in member.kernels)
    files: dict[str, CppFunction | Part] = {
        str(body.path): body for body in bodies if isinstance(body, CppFunction)
    }
    paths = [*map(Path, files)]
    if any(map(native.is_included_by, paths)):
        files |= {part.label: part for part in native.parts()}
    if any(KIT / "mylib" / "weight.h" in sources(path) for path in paths):
        files |= {part.label: part for part in formats.parts()}
    builders = {name: file.build for name, file in files.items()} | {
        str(library.SOURCE): library.build
    }
    with ThreadPoolExecutor(jobs) as pool:
        binaries = list(pool.map(lambda builder: builder(), builders.values()))
    if not all(binary.is_relative_to(cache.configured()) for binary in binaries):
        raise BadInput(f"{cache.configured()} cannot hold the builds. Set MYLIB_CACHE_DIR.")
    by_file = dict(zip(builders, map(str, binaries), strict=True))
    return Built(instruction_set=machine.instruction_set(), binaries=by_file)
