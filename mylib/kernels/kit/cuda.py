"""Declaring a family's Triton kernels without importing Triton."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from mylib.kernels.kit.rules import FLOATS
from mylib.registry.declare.op import FusedOp
from mylib.registry.definition.advice import Measure, Skip
from mylib.registry.definition.examples import Examples
from mylib.registry.definition.kernel import Rule


def triton_kernel(
    op: FusedOp,
    module: str,
    *,
    supports: Rule = lambda *_: True,
    profitable: Rule = lambda *_: True,
    examples: Examples = list,
) -> None:
    """Adds the function with the op's name in `module`, a path such as "norm.triton_norm"."""

    supports = op.in_full(supports)

    def runs(*arguments: Any, **keywords: Any) -> bool | str:
        device = next(_tensors(arguments)).device
        return _why_no_triton(device) or supports(*arguments, **keywords)

    function = _Deferred(module, op.spec.function_name)
    op.kernel(
        "cuda",
        name="triton",
        dtypes=FLOATS,
        supports=runs,
        profitable=profitable,
        examples=examples,
    )(function)


def only_if_timed(*arguments: object) -> str:
    """For a site that has a library call, which `auto` times whatever the rule says."""
    return "on CUDA it is taken only where it was timed faster"


def must_beat_inductor(*arguments: object) -> Measure:
    """For any other site, and for a training step. Inductor compiles their baseline."""
    return Measure(Skip("it is taken only where it was timed faster than Inductor's own kernels"))


def why_not_in_triton(steps: str) -> str | None:
    """A user's primitive may have no Triton, which a kernel would find out too late."""
    return _load("kit.triton_steps", "why_not")(steps)


@dataclass(frozen=True)
class _Deferred:
    module: str
    name: str

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return _load(self.module, self.name)(*arguments, **keywords)


@functools.cache
def _load(module: str, name: str) -> Callable[..., Any]:
    return getattr(importlib.import_module(f"mylib.kernels.{module}"), name)


def _tensors(values: Sequence[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, tuple | list):
            yield from _tensors(value)
        elif isinstance(value, Tensor):
            yield value


def _why_no_triton(device: torch.device) -> str | None:
    if find_spec("triton") is None:
        return "triton is not installed"
    if device.type != "cuda" or not torch.cuda.is_available():
        return None
    if torch.version.hip:
        return "the Triton kernels are for NVIDIA GPUs"
    major, minor = torch.cuda.get_device_capability(device)
    return (
        None if major >= 8 else f"the GPU has compute capability {major}.{minor}, not 8.0 or more"
    )
