"""The compiler, and the flags for this processor and this torch."""

import shlex
import sys
import sysconfig
from collections.abc import Iterable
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
# By torch's name and the compiler's. A processor with any of them has at least Armv8.2.
_ARM_EXTENSIONS = {"dot": "dotprod", "i8mm": "i8mm", "bf16": "bf16"}


def code_flags() -> list[str]:
    """The flags that decide what the binary holds. They are part of its cache key."""
    flags, isa = common_flags(), machine.instruction_set()
    if isa in _VECTOR_FLAGS:
        flags += [*_VECTOR_FLAGS[isa], f"-DCPU_CAPABILITY={isa}", f"-DCPU_CAPABILITY_{isa}"]
    else:
        flags += ["-DCPU_CAPABILITY=DEFAULT"]
    for feature in ("bf16", "vnni") if isa == "AVX512" else ():
        flags += [f"-mavx512{feature}"] * machine.has_feature(f"avx512_{feature}")
    flags += arm_flags(filter(machine.has_feature, _ARM_EXTENSIONS))
    return flags + shlex.split(users_flags())


def common_flags() -> list[str]:
    flags = ["-std=c++20", "-O2", "-ftree-vectorize", "-fPIC", "-shared", "-fvisibility=hidden"]
    flags += ["-Xclang"] * _is_clang_on_macos()  # Apple's driver refuses the next flag
    flags += ["-fopenmp", "-fno-math-errno", "-fno-strict-aliasing", "-DNDEBUG", "-w"]
    return [*flags, f"-D_GLIBCXX_USE_CXX11_ABI={int(torch_private.uses_cxx11_abi())}"]


def arm_flags(features: Iterable[str]) -> list[str]:
    extensions = "".join(f"+{_ARM_EXTENSIONS[feature]}" for feature in features)
    return [f"-march=armv8.2-a{extensions}"] if extensions else []


def torch_flags() -> list[str]:
    """For a library that needs torch alone."""
    # An undefined name should fail the build with the linker's message, not the load.
    is_strict = sys.platform == "linux" and "-fsanitize" not in users_flags()
    return _where_torch_is() + (["-Wl,--no-undefined"] if is_strict else [])


def python_flags() -> list[str]:
    """For a Python module, whose undefined names the interpreter has."""
    return [*_where_torch_is(), "-ltorch_python", f"-I{sysconfig.get_path('include')}"]


def _where_torch_is() -> list[str]:
    """The binary needs no search path: torch is loaded before it."""
    include = _TORCH / "include"
    flags = [f"-I{include}", f"-I{include / 'torch/csrc/api/include'}"]
    flags += [f"-L{_TORCH / 'lib'}", "-lc10", "-ltorch_cpu"]
    if _is_clang_on_macos():
        # As Inductor links. torch's wheel brings omp.h and libomp.
        flags += ["-lomp", "-undefined", "dynamic_lookup"]
    return flags


def _is_clang_on_macos() -> bool:
    return sys.platform == "darwin" and "clang" in (identity() or "")
