"""Compiling one translation unit into the cache.

Each build has a folder named by everything that goes into it. The binary is named by its own
checksum and arrives by a rename, so a reader needs no lock and never loads a damaged file.
"""

import atexit
import contextlib
import ctypes
import functools
import hashlib
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import filelock
import torch

from mylib.registry.cpp import toolchain
from mylib.registry.cpp.source import KIT, source_digest
from mylib.registry.errors import BuildError, CompilerKilled
from mylib.registry.fingerprint import digest
from mylib.registry.host import cache, compilers, machine

_SHOWN_LINES = 12
# How the drivers of GCC and clang report that a signal ended one of their programs.
_SIGNALLED = re.compile(
    r"^\S+: (fatal |internal compiler )?error: "
    r".*(signal terminated program|terminated with signal|failed due to signal|\(program \w+\))",
    re.MULTILINE,
)
_THREADS = KIT / "mylib" / "torch_threads.h"


def build(
    source: Path,
    binding: str,
    prelude: str = "#include <torch/library.h>",
    libraries: Callable[[], list[str]] = toolchain.torch_flags,
) -> Path:
    """The shared library for `source` between those two texts. Raises `BuildError`."""
    inputs, unit = source_digest(source), f'{_full(prelude)}\n#include "{source}"\n{binding}'
    name = _name(source, inputs, binding, prelude)
    if compilers.identity() is None and (binary := _by_any_compiler(name.rpartition("-")[0])):
        return binary
    folder = cache.folder("builds", name)
    try:
        return _published(folder) or _build_in(folder, source, inputs, unit, libraries())
    except OSError as problem:
        _say(f"cannot write to {folder.parent} ({problem}); set MYLIB_CACHE_DIR to keep builds")
    try:
        return _build_in(_temporary_cache() / name, source, inputs, unit, libraries())
    except OSError as problem:
        raise BuildError(f"mylib has nowhere to build {source.name}: {problem}") from problem


def is_built(source: Path, binding: str, prelude: str) -> bool:
    """Whether the cache holds what the present compiler made of it."""
    name = _name(source, source_digest(source), binding, prelude)
    with contextlib.suppress(OSError):
        return _published(cache.folder("builds", name)) is not None
    return False


def _full(prelude: str) -> str:
    return f"#include <mylib/{_THREADS.name}>  // {source_digest(_THREADS)}\n{prelude}"


def _name(source: Path, inputs: str, binding: str, prelude: str) -> str:
    """Of a build's folder. The compiler comes last."""
    torch_build = torch.__version__, torch.version.git_version
    flags, compiler = toolchain.code_flags(), compilers.identity()
    native = "=native" in f"{compiler} {flags}"
    target = machine.processor() if native else platform.machine()
    code = digest(inputs, _full(prelude), binding, flags, torch_build, target)
    return f"{source.stem}-{code}-{digest(compiler)[:8]}"


def load(binary: Path, source: Path) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(str(binary))
    except OSError as problem:
        raise BuildError(f"mylib could not load its build of {source}: {problem}") from None


def _by_any_compiler(stem: str) -> Path | None:
    """What `mylib build` left for a machine that has no compiler."""
    with contextlib.suppress(OSError):
        names = sorted(name for name in os.listdir(cache.folder("builds")) if name.startswith(stem))
        folders = (cache.folder("builds", name) for name in names)
        return next(filter(None, map(_published, folders)), None)
    return None


def _published(folder: Path) -> Path | None:
    files = filter(cache.may_read, folder.glob("*.so"))
    return next((file for file in files if file.stem == _checksum(file)), None)


def _checksum(file: Path) -> str:
    return hashlib.sha256(file.read_bytes()).hexdigest()[:24]


def _build_in(folder: Path, source: Path, inputs: str, unit: str, libraries: list[str]) -> Path:
    compiler = toolchain.compiler()
    cache.make_folder(folder)
    with filelock.FileLock(folder / "lock"):  # the kernel frees it when its owner dies
        if binary := _published(folder):
            return binary
        for abandoned in folder.glob("work-*"):
            shutil.rmtree(abandoned, ignore_errors=True)
        _say(f"compiling {source.name} for this processor; later runs use the cached build")
        with tempfile.TemporaryDirectory(prefix="work-", dir=folder) as work:
            binary = _compile(compiler, source, unit, libraries, Path(work))
            if source_digest(source) != inputs:
                raise BuildError(f"{source} changed while mylib compiled it. Run again.")
            cache.protect(binary)
            return binary.replace(folder / f"{_checksum(binary)}.so")


def _compile(
    compiler: list[str], source: Path, text: str, libraries: list[str], work: Path
) -> Path:
    unit, binary = work / "binding.cpp", work / "kernel.so"
    unit.write_text(text, "utf-8")
    command = [*compiler, *toolchain.code_flags(), str(unit), f"-I{KIT}", *libraries]
    result = subprocess.run(
        [*command, "-o", str(binary)],
        capture_output=True,
        text=True,
        errors="replace",
        env=os.environ | {"LANGUAGE": "en"},  # we read its messages
    )
    if result.returncode == 0 and binary.is_file():
        return binary
    if "No space left" in result.stderr:
        raise OSError("no space left on the device")
    if compilers.was_killed(result.returncode) or _SIGNALLED.search(result.stderr):
        raise CompilerKilled(
            f"A signal ended {compiler[0]} while it compiled {source}. mylib will try again later."
        )
    lines = result.stderr.splitlines()
    first = next((i for i, line in enumerate(lines) if "error" in line or "undefined" in line), 0)
    output = "\n".join(lines[first : first + _SHOWN_LINES])
    raise BuildError(f"mylib could not compile {source} with {compiler[0]}:\n{output}")


@functools.cache
def _temporary_cache() -> Path:
    folder = tempfile.mkdtemp(prefix="mylib-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


def _say(message: str) -> None:
    print(f"mylib: {message}", file=sys.stderr, flush=True)
