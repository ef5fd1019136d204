"""The compiler, and the flags for this processor and this torch."""

import functools
import os
import shlex
import subprocess
import sys
from pathlib import Path

import torch

from mylib.registry import machine, torch_private
from mylib.registry.errors import BuildError

NO_COMPILER = (
    "mylib found no working C++ compiler ({tried}), so PyTorch's own kernels run. "
    "Install g++ or clang++, or name a compiler in the CXX variable."
)

_TORCH = Path(torch.__file__).parent
_AVX2 = ["-mavx2", "-mfma", "-mf16c"]
_VECTOR_FLAGS = {
    "AVX2": _AVX2,
    "AVX512": [*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512vl", "-mavx512dq"],
}


def compiler() -> list[str]:
    """`$CXX` and no other where that is set. Raises `BuildError`."""
    chosen = os.environ.get("CXX")
    names = [chosen] if chosen else ["g++", "clang++", "c++"]
    for name in names:
        command = [name] if os.path.exists(name) else shlex.split(name)
        if _runs(tuple(command)):
            return command
    raise BuildError(NO_COMPILER.format(tried=f"tried {', '.join(names)}"))


@functools.cache
def _runs(command: tuple[str, ...]) -> bool:
    try:
        return subprocess.run([*command, "--version"], capture_output=True).returncode == 0
    except OSError:
        return False


def code_flags() -> list[str]:
    """The flags that decide what the binary holds. They are part of its cache key."""
    flags = ["-std=c++20", "-O2", "-ftree-vectorize", "-fPIC", "-shared", "-fvisibility=hidden"]
    flags += ["-fopenmp", "-fno-math-errno", "-fno-strict-aliasing", "-DNDEBUG", "-w"]
    flags += [f"-D_GLIBCXX_USE_CXX11_ABI={int(torch_private.uses_cxx11_abi())}"]
    isa = machine.instruction_set()
    if isa in _VECTOR_FLAGS:
        flags += [*_VECTOR_FLAGS[isa], f"-DCPU_CAPABILITY={isa}", f"-DCPU_CAPABILITY_{isa}"]
    else:
        flags += ["-DCPU_CAPABILITY=DEFAULT"]
    if isa == "AVX512" and machine.has_feature("avx512_bf16"):
        flags += ["-mavx512bf16"]
    return flags + shlex.split(os.environ.get("MYLIB_CXXFLAGS", ""))


def torch_flags() -> list[str]:
    """Where torch is. The binary needs no search path: torch is loaded before it."""
    include = _TORCH / "include"
    flags = [f"-I{include}", f"-I{include / 'torch/csrc/api/include'}"]
    flags += [f"-L{_TORCH / 'lib'}", "-lc10", "-ltorch_cpu"]
    # An undefined name should fail the build with the linker's message, not the load.
    sanitized = "-fsanitize" in os.environ.get("MYLIB_CXXFLAGS", "")
    return flags + (["-Wl,--no-undefined"] if sys.platform == "linux" and not sanitized else [])
