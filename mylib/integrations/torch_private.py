"""Every use of torch's private interfaces that only `mylib.compile` has."""

from __future__ import annotations

import contextlib
import inspect
import itertools
import threading
import types
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch._dynamo import convert_frame, utils
from torch.fx import _symbolic_trace
from torch.fx.experimental import _config as shapes_config

from mylib.compile_backend import interpreter

MOST_GRAPHS = 64
REPLICATE = "_replicate_for_data_parallel"
_DYNAMO = {
    "skip_nnmodule_hook_guards": False,  # or a hook that is added after the first call never runs
    # Or a checkpointed layer that sets any attribute stays in eager, and with it all the others.
    "skip_fwd_side_effects_in_bwd_under_checkpoint": True,
}
_numbers = itertools.count(1)


class Frame:
    """A frame that Dynamo is about to trace."""

    def __init__(self, frame: Any, entry: types.CodeType, name: str) -> None:
        code = frame.f_code
        self.is_entry = code is entry
        self.arguments = frame.f_locals
        self.result: Any = None
        self._where = name if self.is_entry else _where(code.co_filename, code.co_firstlineno)
        self._refusals, self._breaks = _refusals(), len(utils.graph_break_reasons)

    def left_in_eager(self) -> list[tuple[str, str]]:
        """Afterwards: where Dynamo gave up, and why."""
        breaks = utils.graph_break_reasons[self._breaks :]
        stacks = [x.user_stack for x in breaks if x.user_stack]
        where = _where(stacks[0][-1].filename, stacks[0][-1].lineno) if stacks else self._where
        reasons = [x.reason for x in breaks] or list(_refusals() - self._refusals)
        if self.is_entry and not reasons and self.result.guarded_code is None:
            reasons = [getattr(self.result, "skip_reason", None) or "Dynamo skipped it"]
        return [(where, reason.strip().partition("\n")[0].rstrip(".")) for reason in reasons[:1]]


def _refusals() -> Counter[str]:
    return utils.counters["unimplemented"] + utils.counters["graph_break"]


def _where(file: str, line: int | None) -> str:
    return f"{Path(file).name}:{line}"


def compile_apart(
    function: Any, name: str, backend: Any, options: dict[str, Any], around: Callable[[Frame], Any]
) -> Callable[..., Any]:
    """`torch.compile` on code of its own, as Dynamo counts graphs and remembers sizes by code.

    Dynamo's settings are ours only while it traces, within the context `around(frame)`.
    """
    code = function.__code__.replace(co_name=f"{name}_{next(_numbers)}".replace(".", "_"))
    can_isolate = "isolate_recompiles" in inspect.signature(torch.compile).parameters
    compiler = torch._TorchCompileWrapper(backend, None, options, None)
    keywords = {"isolate_recompiles": True} if can_isolate else {}
    context: Any = torch._dynamo.optimize(compiler, **keywords)
    if convert := getattr(context, "callback", None):  # there is none under TORCHDYNAMO_DISABLE

        def convert_within(frame: Any, *args: Any) -> Any:
            with convert_frame.compile_lock:
                own = Frame(frame, code, name)
                with around(own), _settings():
                    own.result = interpreter.tuned_for_compiling(lambda: convert(frame, *args))
            return own.result

        convert_within._torchdynamo_orig_backend = convert  # type: ignore[attr-defined]
        context.callback = convert_within
    return context(types.FunctionType(code, function.__globals__))


@contextlib.contextmanager
def _settings() -> Iterator[None]:
    """With duck shaping, sizes that happen to be equal in the first call must stay so."""
    limit = max(MOST_GRAPHS, torch._dynamo.config.recompile_limit)
    with (
        torch._dynamo.config.patch(_DYNAMO | {"recompile_limit": limit}),
        shapes_config.patch(use_duck_shape=False),  # type: ignore[attr-defined]
    ):
        yield


@contextlib.contextmanager
def marked_dynamic(tensors: list[tuple[Tensor, Sequence[int]]]) -> Iterator[None]:
    """The marks go afterwards, since the tensors are the caller's."""
    before = [(x, vars(x)) for x, _ in tensors]
    for tensor, axes in tensors:
        tensor.__dict__ = {name: _own(x) for name, x in vars(tensor).items()}
        for axis in axes:
            torch._dynamo.maybe_mark_dynamic(tensor, axis)
    try:
        yield
    finally:
        for tensor, attributes in before:
            tensor.__dict__ = attributes


def _own(value: Any) -> Any:
    return set(value) if isinstance(value, set) else value  # marking adds to the set of axes


def traces() -> bool:
    """Whether a tracer other than Dynamo is at work, which wants the plain model."""
    return (
        torch._C._is_tracing()
        or torch.compiler.is_exporting()
        or _symbolic_trace.is_fx_symbolic_tracing()
    )


def without_base(value: Any) -> Any:
    """The same memory, as a tensor that is no view of another."""
    is_view = type(value) is Tensor and value._base is not None
    return value.detach() if is_view and not value.requires_grad else value


def forward_hooks(module: torch.nn.Module) -> dict[int, Any]:
    return module._forward_hooks


def calls_forward_alone(module: torch.nn.Module) -> bool:
    """Whether a call of it, without gradients, does nothing else."""
    every = torch.nn.modules.module
    hooks = [module._forward_hooks, module._forward_pre_hooks]
    hooks += [every._global_forward_hooks, every._global_forward_pre_hooks]
    return not any(hooks) and type(module).__call__ is torch.nn.Module.__call__


def keep_address(tensor: Tensor) -> None:
    """A CUDA graph then writes to it where it lies."""
    torch._dynamo.mark_static_address(tensor, guard=False)


def has_cuda_graphs_here() -> bool:
    """Older versions keep their state for the main thread alone."""
    from torch._inductor import cudagraph_trees

    is_main = threading.current_thread() is threading.main_thread()
    return is_main or hasattr(cudagraph_trees, "_initialize_tls")
