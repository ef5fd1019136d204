"""The processor at hand, and the settings that a choice of kernel rests on."""

import functools
import importlib
import os
import platform
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from mylib.registry.host import compilers

_CPUINFO = Path("/proc/cpuinfo")
_ONEDNN_VARIABLES = [
    f"{prefix}_{name}"
    for prefix in ("ONEDNN", "DNNL")
    for name in ("DEFAULT_FPMATH_MODE", "MAX_CPU_ISA")
]


def interpreting() -> bool:
    """Whether CPU tensors go to the CUDA kernels, for Triton's interpreter to run."""
    return os.environ.get("MYLIB_INTERPRET") == "1"


def is_distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def instruction_set() -> str:
    """On x86 as torch chose it, so that `ATEN_CPU_CAPABILITY` steers our kernels too."""
    return "NEON" if has_feature("neon") else torch.backends.cpu.get_cpu_capability()


def is_vectorised() -> bool:
    """Whether the kernels have more than their portable path here."""
    return instruction_set() in ("AVX2", "AVX512", "NEON")


def has_feature(name: str) -> bool:
    """By its name in `torch.cpu.get_capabilities`."""
    return bool(torch.cpu.get_capabilities().get(name))


def multiplies_bfloat16() -> bool:
    return has_feature("avx512_bf16") or has_feature("bf16")


def processor() -> str:
    first = _cpuinfo()[0]
    if "cpu family" in first and "model" in first:
        # Virtual machines often give one name to several generations.
        name = first.get("model name") or platform.machine()
        return f"{name} (family {first['cpu family']}, model {first['model']})"
    # Arm cores have numbers in place of names, and one chip may have several kinds.
    kinds = {
        f"implementer {core.get('CPU implementer')}, part {core['CPU part']}"
        for core in _cpuinfo()
        if "CPU part" in core
    }
    if kinds:
        return f"{platform.machine()} ({'; '.join(sorted(kinds))})"
    # `platform` calls every Apple chip "arm".
    return str(torch.cpu.get_capabilities().get("cpu_name") or platform.machine())


def identity() -> tuple[str, ...]:
    """Everything about this machine that a choice of kernel rests on.

    What a program may switch on comes last, so that a fresh process has a prefix of it.
    """
    return (
        processor(),
        instruction_set(),
        str(torch.get_num_threads()),
        str(torch.__version__),
        f"{compilers.identity() or 'no compiler'} {compilers.users_flags()}".strip(),
        *_onednn(),
        *_gpus(),
    )


def uses_tf32() -> bool:
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


def product_dtype(device: torch.device) -> torch.dtype:
    """As precise as the user's settings let torch multiply float32 there. TF32 is like float16."""
    if device.type == "cuda":
        return torch.float16 if uses_tf32() else torch.float32
    modes = {*_precisions().values(), os.environ.get("ONEDNN_DEFAULT_FPMATH_MODE", "").lower()}
    if modes & {"bf16", "any"}:
        return torch.bfloat16
    return torch.float16 if modes & {"tf32", "f16"} else torch.float32


def _precisions() -> dict[str, str]:
    backend: Any = torch.backends.mkldnn
    return {kind: getattr(backend, kind).fp32_precision for kind in ("matmul", "conv")}


def _onednn() -> list[str]:
    """The settings, where not the default, that change the speed of the calls that we race."""
    precisions = _precisions()
    return [
        *(f"{name}={os.environ[name]}" for name in _ONEDNN_VARIABLES if os.environ.get(name)),
        *(f"oneDNN {kind} in {p}" for kind, p in precisions.items() if p not in ("none", "ieee")),
        *([] if torch.backends.mkldnn.enabled else ["no oneDNN"]),
    ]


def _gpus() -> list[str]:
    """None until the program uses CUDA, which asking would start."""
    if not torch.cuda.is_initialized():
        return []
    names = {torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())}
    return [*sorted(names), "TF32" if uses_tf32() else "no TF32", f"triton {_triton_version()}"]


@functools.cache
def _triton_version() -> str:
    return importlib.import_module("triton").__version__ if find_spec("triton") else "missing"


@functools.cache
def _cpuinfo() -> list[dict[str, str]]:
    """The fields of each core."""
    try:
        cores = _CPUINFO.read_text().split("\n\n")
    except OSError:
        return [{}]
    fields = ((line.partition(":") for line in core.splitlines()) for core in cores)
    return [{key.strip(): value.strip() for key, _, value in core} for core in fields]
