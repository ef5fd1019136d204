"""Dynamo's frames, caches and log."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from pathlib import Path
from types import CodeType
from typing import Any

import torch
from torch import fx
from torch._dynamo.exc import RestartAnalysis
from torch._dynamo.symbolic_convert import InstructionTranslator


def python_floats(dynamo_graph: fx.Graph) -> dict[int, torch.SymFloat]:
    """Under dynamic shapes, Dynamo passes Python floats as 0-d tensors. These are, by position."""
    floats = {}
    for index, node in enumerate(dynamo_graph.find_nodes(op="placeholder")):
        memo = getattr(node.meta.get("example_value"), "item_memo", None)
        was_float = getattr(node.meta.get("grapharg"), "pass_arg_as_tensor", False)
        if was_float and isinstance(memo, torch.SymFloat):
            floats[index] = memo
    return floats


def source_name(placeholder: fx.Node) -> str:
    """The Python expression from which Dynamo takes this input."""
    return placeholder.meta["grapharg"].source.name


def is_restart(problem: Exception) -> bool:
    return isinstance(problem, RestartAnalysis)


def trace_artifact(name: str, make_json: Callable[[], str]) -> None:
    """For `TORCH_TRACE` and tlparse."""
    metadata = {"name": name, "encoding": "json"}
    torch._logging.trace_structured("artifact", lambda: metadata, payload_fn=make_json)


def code_being_compiled() -> CodeType | None:
    try:
        return InstructionTranslator.current_tx().f_code
    except AttributeError:  # called outside Dynamo
        return None


def omit_pregraph_range() -> None:
    """The frame's bytecode gets no range for the profiler, which costs 4 microseconds a call."""
    try:
        output = InstructionTranslator.current_tx().output
    except AttributeError:  # called outside Dynamo
        return
    until_traced = contextlib.ExitStack()
    until_traced.enter_context(torch._dynamo.config.patch(record_runtime_overhead=False))
    output.add_cleanup_hook(until_traced.close)


def graph_break(module: fx.GraphModule) -> tuple[str, str] | None:
    """Where Dynamo had to end this graph, and why."""
    ending = getattr(module, "compile_subgraph_reason", None)
    if ending is None or not ending.graph_break:
        return None
    places = [f"{Path(frame.filename).name}:{frame.lineno}" for frame in ending.user_stack]
    return "".join(places[-1:]), ending.reason.strip().partition("\n")[0]


def has_traced_overrides() -> bool:
    """Then Dynamo runs this graph with its inputs' `__torch_function__` switched off."""
    try:
        return bool(InstructionTranslator.current_tx().output.torch_function_subclass_inlined)
    except AttributeError:  # called outside Dynamo, or in an older one
        return False


def without_overrides(function: Callable[..., Any]) -> Callable[..., Any]:
    def run(*args: Any) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args)

    return run


def forget_compiled(code: CodeType) -> None:
    torch._dynamo.eval_frame.reset_code(code)


def unlimited_recompiles() -> Any:
    return torch._dynamo.config.patch(recompile_limit=1 << 20, accumulated_recompile_limit=1 << 20)
