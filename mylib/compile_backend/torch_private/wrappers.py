"""The Python around a graph's kernels: Inductor's wrapper, and AOTAutograd's around that."""

from __future__ import annotations

import contextlib
import inspect
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch._functorch._aot_autograd import runtime_wrappers
from torch._functorch._aot_autograd.schemas import PlainTensorMeta, SubclassCreationMeta
from torch._inductor.output_code import CompiledFxGraph

from mylib.runtime.torch_private import Wrapper

_IDLE_WRAPPERS = {"_fn", "forward", "SerializableCompiledFunction"}
mark_dynamic_axes = getattr(runtime_wrappers, "mark_dynamo_propagated_dynamic_indices", None) or (
    runtime_wrappers.maybe_mark_dynamic_helper  # type: ignore[attr-defined]
)


@dataclass
class Artifacts:
    """Of one call of Inductor, whether compiled or from a cache."""

    graphs: list[Any] = field(default_factory=list)
    wrappers: list[tuple[Any, Any]] = field(default_factory=list)


@contextlib.contextmanager
def collecting_artifacts() -> Iterator[Artifacts]:
    """A hit in AOTAutograd's cache passes no hook of ours. Needs Dynamo's lock."""
    artifacts, thread = Artifacts(), threading.current_thread()
    graph_type: Any = CompiledFxGraph
    wrapper_type: Any = runtime_wrappers.RuntimeWrapper
    finish, wrap = graph_type.post_compile, wrapper_type.post_compile

    def finish_and_note(graph: Any, *args: Any, **kwargs: Any) -> Any:
        if threading.current_thread() is thread:
            artifacts.graphs.append(graph)
        return finish(graph, *args, **kwargs)

    def wrap_and_note(wrapper: Any, *args: Any, **kwargs: Any) -> Any:
        if threading.current_thread() is thread:
            artifacts.wrappers.append((wrapper, kwargs["runtime_metadata"]))
        return wrap(wrapper, *args, **kwargs)

    graph_type.post_compile, wrapper_type.post_compile = finish_and_note, wrap_and_note
    try:
        yield artifacts
    finally:
        graph_type.post_compile, wrapper_type.post_compile = finish, wrap


def wrapper_of(graph: Any) -> Wrapper | None:
    """If `graph` is for the CPU, and calls its Python wrapper directly."""
    if not isinstance(graph, CompiledFxGraph) or not graph.device_types <= {"cpu"}:
        return None
    scope = getattr(graph.current_callable, "__globals__", {})
    if scope.get("call") is not graph.current_callable:
        return None
    are_tensors = [strides is not None for strides in graph.output_strides or ()]
    return Wrapper(graph.source_code, scope, are_tensors)


def wrap_call(graph: Any, wrap: Callable[[Any], Any]) -> None:
    graph.current_callable = wrap(graph.current_callable)


@dataclass(frozen=True)
class Interface:
    """All that AOTAutograd's wrappers do for an inference graph whose outputs alias nothing."""

    call: Any
    """Inductor's, as `wrap_call` left it."""
    operands: list[tuple[int, tuple[str, ...]]]
    """For each of its inputs: an argument, and the attributes that lead from it to a tensor."""
    written: list[int]
    dynamic_axes: list[set[int] | None]
    """For each output. They are marked on it, for a graph that takes it later."""


def interface_of(run: Any, artifacts: Artifacts) -> Interface | None:
    """Or nothing, where the wrappers do more than that."""
    if len(artifacts.graphs) != 1 or len(artifacts.wrappers) != 1 or not _is_runtime_wrapper(run):
        return None
    [graph], [(wrapper, facts)] = artifacts.graphs, artifacts.wrappers
    inputs = facts.subclass_inp_meta
    written = list(facts.mutated_graph_handled_indices_seen_by_autograd)
    plain = [*facts.subclass_fw_graph_out_meta, *(inputs[index] for index in written)]
    has_more_to_do = (
        wrapper.trace_joint
        or wrapper.disable_amp
        or facts.num_outputs_aliased
        or facts.num_intermediate_bases
        or facts.num_mutated_inp_runtime_indices
        or facts.tokens
        or facts.is_rng_op_functionalized
        or facts.grad_enabled_mutation is not None
        or not all(isinstance(x, PlainTensorMeta) for x in plain)
    )
    if has_more_to_do:
        return None
    operands = [(index, path) for index, x in enumerate(inputs) for path in _paths(x)]
    axes = [x.dynamic_dims if facts.dynamic_outputs else None for x in facts.output_info]
    return Interface(graph.current_callable, operands, written, axes)


def _is_runtime_wrapper(run: Any) -> bool:
    while hasattr(run, "__wrapped__") and _name(run) in _IDLE_WRAPPERS:
        run = run.__wrapped__
    return _name(run) == "runtime_wrapper"


def _name(run: Any) -> str:
    return run.__code__.co_name if inspect.isfunction(run) else type(run).__name__


def _paths(layout: Any) -> Iterator[tuple[str, ...]]:
    """A dynamic size of a subclass is a further input, which the count of inputs shows."""
    if isinstance(layout, SubclassCreationMeta):
        yield from ((name, *path) for name, x in layout.attrs.items() for path in _paths(x))
    else:
        yield ()
