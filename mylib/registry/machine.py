"""The processor at hand, and the folder where mylib remembers things about it."""

import functools
import importlib
import os
import platform
from importlib.util import find_spec
from pathlib import Path

import platformdirs
import torch


def cache_directory() -> Path:
    chosen = os.environ.get("MYLIB_CACHE_DIR")
    return Path(chosen).expanduser().absolute() if chosen else platformdirs.user_cache_path("mylib")


def interpreting() -> bool:
    """Whether CPU tensors go to the CUDA kernels, for Triton's interpreter to run."""
    return os.environ.get("MYLIB_INTERPRET") == "1"


def instruction_set() -> str:
    """As torch chose it, so that `ATEN_CPU_CAPABILITY` steers our kernels too."""
    return torch.backends.cpu.get_cpu_capability()


def has_feature(flag: str) -> bool:
    return flag in _cpuinfo().get("flags", "").split()


def processor() -> str:
    info = _cpuinfo()
    name = info.get("model name") or platform.processor() or platform.machine()
    # Virtual machines often give one name to several generations.
    return (
        f"{name} (family {info['cpu family']}, model {info['model']})" if "model" in info else name
    )


def identity() -> tuple[str, ...]:
    """Everything about this machine that a choice of kernel rests on."""
    return (
        processor(),
        instruction_set(),
        str(torch.get_num_threads()),
        str(torch.__version__),
        *_gpus(),
    )


def uses_tf32() -> bool:
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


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
def _cpuinfo() -> dict[str, str]:
    try:
        first = Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
    except OSError:
        return {}
    fields = (line.partition(":") for line in first.splitlines())
    info = {key.strip(): value.strip() for key, _, value in fields}
    return info if "cpu family" in info else {}
