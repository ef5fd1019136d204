"""What Dynamo's nodes mean. Like torch_private, this rests on torch's private interfaces."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, fx
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensor
from torch.amp.autocast_mode import _enter_autocast, _exit_autocast
from torch.autograd.function import BackwardCFunction
from torch.fx.experimental.proxy_tensor import make_fx

from mylib.compile_backend import torch_private

# Their functions are made of ATen ops. Anything else may hide an autograd.Function.
_PYTORCHS = frozenset(
    {
        "torch",
        "torch._C._linalg",
        "torch._C._nn",
        "torch._C._special",
        "torch.functional",
        "torch.nn.functional",
        "_operator",
    }
)
_INHERITED = ("stack_trace", "nn_module_stack", "source_fn_stack", "custom")
_DEVICES = ("cpu", "cuda")
_RESTYLING = frozenset(
    {
        *("as_strided_", "resize_", "resize_as_", "set_", "squeeze_", "unsqueeze_"),
        *("swapaxes_", "swapdims_", "t_", "transpose_", "detach_", "requires_grad_"),
    }
)
_UNCOUNTED = frozenset(
    {"_get_data_attr", "_unsafe_view", "unsafe_chunk", "unsafe_split", "unsafe_split_with_sizes"}
)


def example(node: fx.Node) -> Any:
    return node.meta.get("example_value")


def lacks_example(node: fx.Node) -> bool:
    """As may a call that an earlier pass has added."""
    return node.op.startswith("call_") and "example_value" not in node.meta


def set_example(node: fx.Node, value: Any) -> None:
    """Without one, AOTAutograd's cache is bypassed."""
    node.meta["example_value"] = value


def is_number(node: fx.Node) -> bool:
    value = example(node)
    return torch_private.is_symbolic(value) or isinstance(value, int | float | torch.Size)


def sizes_of(value: Any) -> list[Any]:
    """A tensor's shape, strides and offset, and those of a subclass's inner tensors."""
    if not isinstance(value, Tensor):
        return []
    inner = (size for x in torch_private.flattened(value)[0].values() for size in sizes_of(x))
    return [*value.shape, *value.stride(), value.storage_offset(), *inner]


def attribute(node: fx.Node) -> Any:
    return operator.attrgetter(str(node.target))(node.graph.owning_module)


def subgraphs(node: fx.Node) -> list[fx.GraphModule]:
    """The bodies of a higher-order op, such as a checkpoint, with those within them."""
    values = (attribute(x) for x in node.all_input_nodes if x.op == "get_attr")
    modules = (x for value in values if isinstance(value, fx.GraphModule) for x in value.modules())
    return [x for x in modules if isinstance(x, fx.GraphModule)]


def needs_gradient(node: fx.Node) -> bool:
    return any(x.requires_grad for x in torch_private.tensors_within(example(node)))


def is_pytorchs(node: fx.Node) -> bool:
    """Whether this is a call of one of PyTorch's own functions that gives tensors."""
    if node.op == "call_method":
        known = isinstance(example(node.args[0]), Tensor)  # type: ignore[arg-type]
    else:
        module = getattr(node.target, "__module__", None)
        is_op = isinstance(node.target, torch._ops.OpOverload | torch._ops.OpOverloadPacket)
        known = node.op == "call_function" and (is_op or module in _PYTORCHS)
    return known and bool(torch_private.tensors_within(example(node)))


def plain_value(node: fx.Node) -> Any:
    """The node's result, with a plain fake tensor for a tensor of any kind."""
    value = example(node)
    if not isinstance(value, Tensor):
        return value if torch_private.is_symbolic(value) else None
    if value.layout != torch.strided or value.is_nested:
        return None
    return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=value.device)


def trace(node: fx.Node, inputs: list[Any]) -> fx.Graph | None:
    """The node's ATen graph, if that gives what Dynamo recorded and holds no constant."""

    def call(*values: Any) -> Any:
        given = dict(zip(node.all_input_nodes, values, strict=True))
        args, kwargs = fx.map_arg((node.args, node.kwargs), given.__getitem__)
        with autocast(state):
            if isinstance(node.target, str):
                result = getattr(args[0], node.target)(*args[1:], **kwargs)
            else:
                result = node.target(*args, **kwargs)
        return result if isinstance(result, Tensor) else list(result)

    state = autocast_state()
    graph = torch_private.trace_to_aten(call, inputs).graph
    results = fx.map_arg(graph.output_node().args[0], lambda result: result.meta["val"])
    ours, theirs = (
        [(str(x.shape), x.dtype) for x in torch_private.tensors_within(value)]
        for value in (results, example(node))
    )
    has_constant = any(own.op == "get_attr" for own in graph.nodes)
    return graph if ours == theirs and not has_constant else None


def trace_calls(node: fx.Node, function: Callable[..., Any]) -> fx.Graph:
    """`function` on the node's arguments, as the calls that autograd and autocast would see."""

    def call(*values: Any) -> Any:
        given = dict(zip(node.all_input_nodes, values, strict=True))
        args, kwargs = fx.map_arg((node.args, node.kwargs), given.__getitem__)
        return function(*args, **kwargs)

    with torch.inference_mode(False), as_dynamo_runs(node), torch._guards.tracing(None):
        inputs = list(map(plain_value, node.all_input_nodes))
        graph = make_fx(call, pre_dispatch=True)(*inputs).graph
    graph.eliminate_dead_code()
    return graph


@contextlib.contextmanager
def as_dynamo_runs(node: fx.Node) -> Iterator[None]:
    gradients = torch.set_grad_enabled(needs_gradient(node))
    with gradients, enable_python_dispatcher(), autocast(autocast_state()):
        yield


def call_for(place: fx.Node, target: Any, /, *args: Any, **kwargs: Any) -> fx.Node:
    """A new node that comes from the same line and module as `place`."""
    new = place.graph.call_function(target, args, kwargs)
    new.meta.update({key: place.meta[key] for key in _INHERITED if key in place.meta})
    return new


def has_subclass(node: fx.Node) -> bool:
    values = [example(node), *map(example, node.all_input_nodes)]
    return any(type(x) is not FakeTensor for x in torch_private.tensors_within(values))


def is_plain(node: fx.Node, restyled: set[int]) -> bool:
    """Whether its inputs are ordinary tensors, and were as Dynamo's records show them."""
    return not has_subclass(node) and all(
        id(example(x)) not in restyled for x in node.all_input_nodes
    )


def cuts_gradient(node: fx.Node) -> bool:
    """Grad mode aside: a view that is made without gradients still says that it requires them."""
    results = torch_private.tensors_within(example(node))
    floats = [y for y in results if y.is_floating_point() or y.is_complex()]
    return name_of(node) == "detach" or (bool(floats) and not needs_gradient(node))


def handed_back(node: fx.Node) -> set[fx.Node]:
    """The inputs that are results too, as of a needless cast. No grad mode cuts their history."""
    results = set(map(id, torch_private.tensors_within(example(node))))
    return {source for source in node.all_input_nodes if id(example(source)) in results}


def hides_writes(node: fx.Node) -> bool:
    """Whether it gives an alias with a version counter of its own, as `.data` does."""
    return name_of(node) in _UNCOUNTED


def restyled(graph: fx.Graph) -> set[int]:
    """The ids of the example values whose shape, storage or `requires_grad` changes in place.

    Dynamo's record of such a value shows only its last state.
    """
    changes = (node for node in graph.nodes if name_of(node) in _RESTYLING)
    return {id(example(node.all_input_nodes[0])) for node in changes}


def storages(value: Any) -> set[int]:
    """Equal for tensors that share memory."""
    return {
        x.untyped_storage()._cdata if torch._C._has_storage(x) else id(x)
        for x in torch_private.tensors_within(value)
    }


def saved_by_autograd(calls: Iterable[fx.Node], operands: Iterable[fx.Node]) -> set[int]:
    """The storages that eager saves in `calls`, read off the example values' own history."""

    def histories(nodes: Iterable[fx.Node]) -> list[Any]:
        found = []
        for x in torch_private.tensors_within(list(map(example, nodes))):
            with contextlib.suppress(RuntimeError):  # a piece of a split that was written to
                found.append(x.grad_fn)
        return found

    saved: set[int] = set()
    seen, waiting = {None, *histories(operands)}, histories(calls)
    while waiting:
        if (step := waiting.pop()) not in seen:
            seen.add(step)
            waiting += [earlier for earlier, _ in step.next_functions]
            for name in (name for name in dir(step) if name.startswith("_raw_saved_")):
                plain = name.removeprefix(
                    "_raw_" if isinstance(step, BackwardCFunction) else "_raw"
                )
                with contextlib.suppress(RuntimeError):  # it was written to afterwards
                    saved |= storages(getattr(step, plain))
    return saved


def checkpointed(node: fx.Node) -> fx.GraphModule | None:
    """The body, if this node is a call of `torch.utils.checkpoint`."""
    if node.target is not torch.ops.higher_order.tag_activation_checkpoint:
        return None
    return getattr(node.graph.owning_module, node.args[0].target)  # type: ignore[union-attr, arg-type]


def is_selective(body: fx.GraphModule) -> bool:
    """A policy of selective checkpointing names ATen ops, and would not know ours."""
    return "_checkpoint_context_fn" in body.meta


def may_write(node: fx.Node) -> bool:
    """Of a call that was not traced."""
    if checkpointed(node) is not None:
        inputs = torch_private.tensors_within(list(map(example, node.all_input_nodes)))
        return any(not x.is_inference() and x._version for x in inputs)
    return node.target is not operator.getitem


def switches_grad(node: fx.Node) -> bool:
    return any(word in name_of(node) for word in ("grad_enabled", "inference_mode"))


def grad_modes_after(node: fx.Node, modes: list[bool]) -> list[bool]:
    """The last is in force. The others are those of the regions around an inference mode."""
    if "enter_inference_mode" in name_of(node):
        return [*modes, not node.args[0]]
    if "exit_inference_mode" in name_of(node):
        return modes[:-1] or [False]
    return [*modes[:-1], bool(node.args[0])] if "set_grad_enabled" in name_of(node) else modes


def name_of(node: fx.Node) -> str:
    name = node.target if node.op == "call_method" else getattr(node.target, "__name__", "")
    return str(name).partition(".")[0]  # an ATen overload's name ends in that of the overload


@contextlib.contextmanager
def fake_mode(graph: fx.Graph) -> Iterator[None]:
    """The one of Dynamo's own values, which is not the one that it gives the backend."""
    values = (x for node in graph.nodes for x in torch_private.tensors_within(example(node)))
    mode = next((x.fake_mode for x in values if isinstance(x, FakeTensor)), None)
    with mode or contextlib.nullcontext(), torch._C.DisableTorchFunction():
        yield


# Autocast. A state is the dtype for each device, or None where it is off.


def switches_autocast(node: fx.Node) -> bool:
    return node.op == "call_function" and "autocast" in name_of(node)


def autocast_state() -> tuple[torch.dtype | None, ...]:
    return tuple(
        torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
        for device in _DEVICES
    )


def replay(node: fx.Node) -> None:
    if node.target is _exit_autocast:
        _set_autocast(node.args[0].meta.pop("mylib_autocast"))  # type: ignore[union-attr]
    elif node.target is _enter_autocast:
        node.meta["mylib_autocast"] = autocast_state()
        with torch.autocast(*node.args):  # type: ignore[arg-type]
            state = autocast_state()
        _set_autocast(state)
    elif name_of(node).startswith("set_"):
        node.target(*node.args)  # type: ignore[operator]


@contextlib.contextmanager
def autocast(state: tuple[torch.dtype | None, ...]) -> Iterator[None]:
    """With no cache, which would hand one trace the cast from another."""
    with restoring_autocast():
        _set_autocast(state)
        torch.set_autocast_cache_enabled(False)
        yield


@contextlib.contextmanager
def restoring_autocast() -> Iterator[None]:
    before = [(d, torch.is_autocast_enabled(d), torch.get_autocast_dtype(d)) for d in _DEVICES]
    caching = torch.is_autocast_cache_enabled()
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(caching)
        for device, enabled, dtype in before:
            torch.set_autocast_enabled(device, enabled)
            torch.set_autocast_dtype(device, dtype)


def _set_autocast(state: tuple[torch.dtype | None, ...]) -> None:
    for device, dtype in zip(_DEVICES, state, strict=True):
        torch.set_autocast_enabled(device, dtype is not None)
        if dtype is not None:
            torch.set_autocast_dtype(device, dtype)


@contextlib.contextmanager
def inserting_without_autocast(node: fx.Node, state: tuple[Any, ...]) -> Iterator[None]:
    """New nodes go before `node`. They have their casts spelled out."""
    graph = node.graph
    with graph.inserting_before(node):
        entered = [
            graph.call_function(_enter_autocast, (device, None, False, None))
            for device, dtype in zip(_DEVICES, state, strict=True)
            if dtype is not None
        ]
        yield
        for region in reversed(entered):
            graph.call_function(_exit_autocast, (region,))
