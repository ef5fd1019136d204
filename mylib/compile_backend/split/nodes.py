"""What a cut must know of Dynamo's nodes. Like torch_private, this rests on private interfaces."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, fx
from torch._subclasses.fake_tensor import FakeTensor
from torch.amp.autocast_mode import _enter_autocast, _exit_autocast

from mylib.compile_backend import torch_private
from mylib.compile_backend.dynamo_nodes import example, name_of, subgraphs

_SIZE_METHODS = frozenset(
    {"size", "stride", "numel", "item", "sym_size", "sym_stride", "sym_numel"}
)
_ARITHMETIC = frozenset({"_operator", "builtins", "math"})
_CHECKS = ("_assert", "_check", "sym_constrain", "_log_api_usage")
_NEARLY_POINTWISE = frozenset({"dropout", "to", "float", "type_as", "truediv", "iadd", "imul"})
SET_GRAD_MODE = torch._C._set_grad_enabled
ENTER_AUTOCAST, EXIT_AUTOCAST = _enter_autocast, _exit_autocast


def is_size(node: fx.Node) -> bool:
    """A number or a shape that is an input, or the result of a call with no other effect."""
    value = example(node)
    numbers = value if isinstance(value, tuple) else (value,)
    if not all(torch_private.is_symbolic(x) or isinstance(x, int | float) for x in numbers):
        return False
    is_arithmetic = getattr(node.target, "__module__", None) in _ARITHMETIC
    is_query = name_of(node) in _SIZE_METHODS or name_of(node).lstrip("_").startswith("sym_")
    return node.op == "placeholder" or is_arithmetic or is_query


def symbol_inputs(graph: fx.Graph) -> dict[Any, fx.Node]:
    """For each size or float that may change, the input that gives it."""
    inputs, floats = graph.find_nodes(op="placeholder"), torch_private.python_floats(graph)
    numbers = ((floats.get(index, example(node)), node) for index, node in enumerate(inputs))
    return {
        torch_private.expression(x): node for x, node in numbers if torch_private.is_symbolic(x)
    }


def is_ordinary_tensor(value: Any) -> bool:
    is_strided = type(value) is FakeTensor and value.layout == torch.strided
    return is_strided and not (value.is_nested or value.is_conj() or value.is_neg())


def is_elementwise(node: fx.Node) -> bool:
    packet: Any = getattr(torch.ops.aten, name_of(node), None)
    overloads = packet.overloads() if isinstance(packet, torch._ops.OpOverloadPacket) else ()
    is_tagged = any(torch.Tag.pointwise in getattr(packet, x).tags for x in overloads)
    return is_tagged or name_of(node) in _NEARLY_POINTWISE


def is_collective(node: fx.Node) -> bool:
    names = getattr(node.target, "__module__", None) or "", _namespace(node)
    return any(word in name for name in names for word in ("c10d", "torch.distributed", "fsdp"))


def is_compile_region(node: fx.Node) -> bool:
    return node.target is torch.ops.higher_order.invoke_subgraph


def directives(owner: fx.Node | fx.GraphModule) -> dict[str, Any]:
    """The metadata that changes how it is compiled."""
    return dict(owner.meta if isinstance(owner, fx.GraphModule) else owner.meta.get("custom", {}))


def may_switch_state(node: fx.Node) -> bool:
    """A call that has no tensor to read or to give, and is no check."""
    values = list(map(example, (node, *node.all_input_nodes)))
    return not torch_private.tensors_within(values) and not name_of(node).startswith(_CHECKS)


def may_have_been_written(value: Tensor) -> bool:
    """By any call of the graph."""
    return value.is_inference() or value._version > 0


def count_of_writes(value: Tensor) -> int | None:
    """By the calls of the graph. A tensor from inference mode keeps none."""
    return None if value.is_inference() else value._version


def written_without_a_trace(node: fx.Node) -> list[Any]:
    """The values to which a call may write in a way that neither a version nor its result shows."""
    operands = list(map(example, node.all_input_nodes))
    if any(word in name_of(node) for word in ("batch_norm", "instance_norm")):
        return operands[1:]
    if name_of(node).startswith("embedding"):  # under `max_norm`
        return list(filter(may_have_been_written, torch_private.tensors_within(operands)))
    calls = [node, *(x for inner in subgraphs(node) for x in inner.graph.nodes)]
    return operands if any(map(_is_mutating_kernel, calls)) else []


def _is_mutating_kernel(node: fx.Node) -> bool:
    target: Any = node.target
    if _namespace(node) in ("", "aten"):
        return name_of(node) == "triton_kernel_wrapper_mutation"
    is_packet = isinstance(target, torch._ops.OpOverloadPacket)
    overloads = [getattr(target, x) for x in target.overloads()] if is_packet else [target]
    return any(x._schema.is_mutable for x in overloads)


def _namespace(node: fx.Node) -> str:
    if isinstance(node.target, torch._ops.OpOverloadPacket):
        return node.target._qualified_op_name.partition("::")[0]
    return node.target.namespace if isinstance(node.target, torch._ops.OpOverload) else ""
