"""The host side of every Triton kernel. Triton modules are imported on a kernel's first call."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import triton
from torch import Tensor

from mylib.registry.host import machine


def launch(kernel: Any, device: torch.device, programs: int, *args: Any, **constants: Any) -> None:
    """On the current stream of `device`. Grids have one axis, as only that one is long enough."""
    if torch.cuda.is_initialized() and device.index not in (None, torch.cuda.current_device()):
        with torch.cuda.device(device):
            launch(kernel, device, programs, *args, **constants)
    elif programs > 0:
        kernel.run(*args, grid=(programs,), warmup=False, **constants)


def ceil_div(a: int, b: int) -> int:
    """Triton's own helpers cost microseconds on the host."""
    return -(-a // b)


def power_of_two(at_least: int) -> int:
    return 1 << max(at_least - 1, 0).bit_length()


def all_registers(warps: int) -> int:
    """For `maxnreg`. Without it, ptxas may spill a few values to make room for one more block."""
    return min(2048 // warps, 255)


def processors(device: torch.device) -> int:
    """The GPU's multiprocessors, or one where there is no GPU."""
    if device.type != "cuda" or not torch.cuda.is_available():
        return 1
    return torch.cuda.get_device_properties(device).multi_processor_count


def has_large_shared_memory(device: torch.device) -> bool:
    """227 kB, on Hopper and data-centre Blackwell. Tiles for other GPUs stay within 99 kB."""
    return architecture(device) // 10 in (9, 10)


def architecture(device: torch.device) -> int:
    """As in "sm_90", and 0 in the interpreter."""
    if triton.knobs.runtime.interpret:
        return 0
    if torch.cuda.is_initialized() and device.index != torch.cuda.current_device():
        major, minor = torch.cuda.get_device_capability(device)
        return 10 * major + minor
    driver = triton.runtime.driver.active
    return _architecture(driver, driver.get_current_device())


@functools.cache
def _architecture(driver: Any, device: object) -> int:
    return driver.get_current_target().arch


def precision(dtype: torch.dtype) -> str:
    """How `triton_math.dot` multiplies this dtype.

    "exact" is in float64. Triton 3.6 cannot compile that if it traces an operand back to a load
    of fewer than 32 bits.
    """
    if dtype == torch.float32:
        return "tf32" if machine.uses_tf32() else "exact"
    return "widened" if triton.knobs.runtime.interpret else "native"


def ptx(lines: Sequence[str]) -> Any:
    """A block for `tl.inline_asm_elementwise`."""
    return triton.language.constexpr("{" + "; ".join(lines) + ";}")


def as_rows(tensor: Tensor) -> Tensor:
    """A matrix with contiguous rows, and a view if the strides allow that."""
    rows = tensor if tensor.ndim == 2 else tensor.reshape(-1, tensor.shape[-1])
    return rows if rows.stride(1) == 1 else rows.contiguous()


def dense(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()
