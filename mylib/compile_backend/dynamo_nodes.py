"""What Dynamo's nodes mean. Like torch_private, this rests on torch's private interfaces."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, fx
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensor
from torch.amp.autocast_mode import _enter_autocast, _exit_autocast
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
_KNOWN_OPS = ("aten::", "prims::", "mylib_runtime::")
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


def set_example(node: fx.Node, value: Any) -> None:
    """Without one, AOTAutograd's cache is bypassed."""
    node.meta["example_value"] = value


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


def may_hide_gradient(target: Any, op: Any) -> bool:
    """Whether `op`, as a part of a call of `target`, may get another gradient than its own."""
    if isinstance(target, str):  # a method, or Dynamo's note
        return target == "autograd.Function"
    if isinstance(target, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        packet: Any = getattr(target, "overloadpacket", target)
        is_known = packet._qualified_op_name.startswith(_KNOWN_OPS)
        return not is_known and packet is not getattr(op, "overloadpacket", None)
    is_module = isinstance(target, type) and issubclass(target, torch.nn.Module)
    is_plain = target in (getattr, torch.ops.higher_order.tag_activation_checkpoint)
    return not (is_module or is_plain or getattr(target, "__module__", None) in _PYTORCHS)


def plain_value(node: fx.Node) -> Any:
    """The node's result, with a plain fake tensor for a tensor of any kind."""
    value = example(node)
    if not isinstance(value, Tensor):
        return value if torch_private.is_symbolic(value) else None
    if value.layout != torch.strided or value.is_nested:
        return None
    return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=value.device)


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
    inherit(new, place)
    return new


def inherit(node: fx.Node, place: fx.Node) -> None:
    node.meta.update({key: place.meta[key] for key in _INHERITED if key in place.meta})


def add_call(graph: fx.Graph, target: Any, /, *args: Any, **kwargs: Any) -> fx.Node:
    """Of a function, or of a method by its name, with its example value."""
    is_method = isinstance(target, str)
    node = graph.create_node("call_method" if is_method else "call_function", target, args, kwargs)
    (first, *others), named = fx.map_arg((args, kwargs), example)
    with enable_python_dispatcher():  # under which ATen's functions take symbolic sizes
        if is_method:
            set_example(node, getattr(first, target)(*others, **named))
        else:
            set_example(node, target(first, *others, **named))
    return node


def memory_order(value: Tensor) -> list[int]:
    """The axes from the outermost to the innermost."""
    plain = list(range(value.ndim))
    strides = torch_private.hint(value.stride())
    return plain if has_order(value, plain) else sorted(plain, key=lambda axis: -strides[axis])


def has_order(value: Tensor, axes: list[int]) -> bool:
    """For a dense tensor. The place of an axis of size 1 does not matter."""
    sizes, strides = torch_private.hint(tuple(value.shape)), torch_private.hint(value.stride())
    steps = [strides[axis] for axis in axes if sizes[axis] > 1]
    return steps == sorted(steps, reverse=True)


def inverse(axes: list[int]) -> list[int]:
    return sorted(range(len(axes)), key=axes.__getitem__)


def has_subclass(node: fx.Node) -> bool:
    values = [example(node), *map(example, node.all_input_nodes)]
    return any(type(x) is not FakeTensor for x in torch_private.tensors_within(values))


def is_plain(node: fx.Node, restyled: set[int]) -> bool:
    """Whether its inputs are ordinary tensors, and were as Dynamo's records show them."""
    return not has_subclass(node) and all(
        id(example(x)) not in restyled for x in node.all_input_nodes
    )


def handed_back(node: fx.Node) -> set[fx.Node]:
    """The inputs that are results too, as of a needless cast. No grad mode cuts their history."""
    results = set(map(id, torch_private.tensors_within(example(node))))
    return {source for source in node.all_input_nodes if id(example(source)) in results}


def hides_writes(target: Any) -> bool:
    """Whether it gives an alias with a version counter of its own, as `.data` does."""
    return _name(target) in _UNCOUNTED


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


def checkpointed(node: fx.Node) -> fx.GraphModule | None:
    """The body, if this node is a call of `torch.utils.checkpoint`."""
    if node.target is not torch.ops.higher_order.tag_activation_checkpoint:
        return None
    return getattr(node.graph.owning_module, node.args[0].target)  # type: ignore[union-attr, arg-type]


def checkpoints_in(module: fx.GraphModule) -> list[fx.GraphModule]:
    """Their bodies, with those within them."""
    bodies = filter(None, map(checkpointed, module.graph.nodes))
    return [x for body in bodies for x in (body, *checkpoints_in(body))]


def name_of(node: fx.Node) -> str:
    return _name(node.target) if node.op.startswith("call_") else ""


def _name(target: Any) -> str:
    name = target if isinstance(target, str) else getattr(target, "__name__", "")
    return name.partition(".")[0]  # an ATen overload's name ends in that of the overload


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
