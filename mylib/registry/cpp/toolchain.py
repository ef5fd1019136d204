"""The compiler, and the flags for this processor and this torch."""

import shlex
import sys
import sysconfig
from pathlib import Path

import torch

from mylib.registry import torch_private
from mylib.registry.host import machine
from mylib.registry.host.compilers import compiler, identity, users_flags

__all__ = ["code_flags", "compiler", "python_flags", "torch_flags"]

_TORCH = Path(torch.__file__).parent
_AVX2 = ["-mavx2", "-mfma", "-mf16c"]
_VECTOR_FLAGS = {
    "AVX2": _AVX2,
    "AVX512": [*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512vl", "-mavx512dq"],
}


def code_flags() -> list[str]:
    """The flags that decide what the binary holds. They are part of its cache key."""
    flags = ["-std=c++20", "-O2", "-ftree-vectorize", "-fPIC", "-shared", "-fvisibility=hidden"]
    flags += ["-Xclang"] * _is_apples()  # whose driver refuses the next flag
    flags += ["-fopenmp", "-fno-math-errno", "-fno-strict-aliasing", "-DNDEBUG", "-w"]
    flags += [f"-D_GLIBCXX_USE_CXX11_ABI={int(torch_private.uses_cxx11_abi())}"]
    isa = machine.instruction_set()
    if isa in _VECTOR_FLAGS:
        flags += [*_VECTOR_FLAGS[isa], f"-DCPU_CAPABILITY={isa}", f"-DCPU_CAPABILITY_{isa}"]
    else:
        flags += ["-DCPU_CAPABILITY=DEFAULT"]
    for feature in ("bf16", "vnni") if isa == "AVX512" else ():
        flags += [f"-mavx512{feature}"] * machine.has_feature(f"avx512_{feature}")
    return flags + shlex.split(users_flags())


def torch_flags() -> list[str]:
    """For a library that needs torch alone."""
    # An undefined name should fail the build with the linker's message, not the load.
    is_strict = sys.platform == "linux" and "-fsanitize" not in users_flags()
    return _where_torch_is() + (["-Wl,--no-undefined"] if is_strict else [])


def python_flags() -> list[str]:
    """For a Python module, whose undefined names the interpreter has."""
    flags = [*_where_torch_is(), "-ltorch_python", f"-I{sysconfig.get_path('include')}"]
    return flags + (["-undefined", "dynamic_lookup"] if sys.platform == "darwin" else [])


def _where_torch_is() -> list[str]:
    """The binary needs no search path: torch is loaded before it."""
    include = _TORCH / "include"
    flags = [f"-I{include}", f"-I{include / 'torch/csrc/api/include'}"]
    flags += [f"-L{_TORCH / 'lib'}", "-lc10", "-ltorch_cpu"]
    return flags + ["-lomp"] * _is_apples()  # torch brings it


def _is_apples() -> bool:
    return "Apple" in (identity() or "")
