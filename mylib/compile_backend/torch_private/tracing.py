"""Fake tensors and dispatch modes: how to trace, and how to step outside a trace."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._dispatch.python import enable_python_dispatcher, no_python_dispatcher
from torch._dynamo.utils import _disable_saved_tensors_hooks_during_tracing
from torch._inductor.decomposition import select_decomp_table
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily
from torch.fx.experimental import symbolic_shapes
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _disable_current_modes,
)

from mylib.compile_backend.torch_private.schemas import mutates


def mode_of(nodes: Iterable[fx.Node]) -> Any:
    values = (x for node in nodes for x in pytree.tree_leaves(node.meta.get("val")))
    return next(
        (x.fake_mode for x in values if isinstance(x, FakeTensor)), contextlib.nullcontext()
    )


@contextlib.contextmanager
def fake_mode_of(nodes: Iterable[fx.Node]) -> Iterator[None]:
    with mode_of(nodes), enable_python_dispatcher(), torch._C._DisableAutocast():
        yield


@contextlib.contextmanager
def outside_tracing() -> Iterator[None]:
    with (
        unset_fake_temporarily(),
        _disable_current_modes(),
        no_python_dispatcher(),
        torch._guards.tracing(None),
        torch._C.DisableTorchFunction(),
        torch._C._DisableAutocast(),
        unobserved_autograd(),
    ):
        yield


@contextlib.contextmanager
def unobserved_autograd() -> Iterator[None]:
    """A compile may run inside the user's checkpoint, which counts the tensors that are saved."""
    with _disable_saved_tensors_hooks_during_tracing(), torch.autograd.set_detect_anomaly(False):
        yield


def rounded(number: float, dtype: torch.dtype) -> float:
    with outside_tracing():
        return torch.tensor(number, dtype=torch.float64).to(dtype).item()


class observing_ops(TorchDispatchMode):
    """Calls `observer(op, args, kwargs)` in place of each ATen op."""

    supports_higher_order_operators = True

    def __init__(self, observer: Callable[..., Any]) -> None:
        super().__init__()
        self._observer = observer

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._observer(op, args, kwargs or {})


@contextlib.contextmanager
def fresh_fake_mode() -> Iterator[None]:
    with outside_tracing(), FakeTensorMode(shape_env=symbolic_shapes.ShapeEnv()):
        yield


def trace_to_aten(function: Callable[..., Any], fakes: Sequence[Any]) -> fx.GraphModule:
    """As Inductor would see the function: functional, and with its decompositions."""
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        torch._C._DisableAutocast(),
        enable_python_dispatcher(),
        torch._guards.tracing(None),
        quiet_fakes(),
    ):
        fakes = [
            x.new_empty_strided(x.shape, x.stride()) if isinstance(x, Tensor) else x for x in fakes
        ]
        module = make_fx(function, select_decomp_table())(*fakes)
        if any(map(mutates, module.graph.nodes)):
            module = make_fx(torch.func.functionalize(module), select_decomp_table())(*fakes)
    module.graph.eliminate_dead_code()
    return module


@contextlib.contextmanager
def quiet_fakes() -> Iterator[None]:
    """A fake kernel logs its errors, but for us a reference that refuses operands is an answer."""
    log = logging.getLogger(FakeTensor.__module__)
    was_disabled, log.disabled = log.disabled, True
    try:
        yield
    finally:
        log.disabled = was_disabled
