"""The values that nodes carry."""

from __future__ import annotations

import itertools
import math
import operator
from typing import Any

import torch
from torch import Tensor, fx
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import (
    is_traceable_wrapper_subclass,
)

from mylib.compile_backend.torch_private.symbols import has_hints, hint
from mylib.compile_backend.torch_private.tracing import fake_mode_of, outside_tracing


def constant_value(node: fx.Node) -> Any:
    """A small tensor constant as lists. Anything else equals nothing."""
    module = node.graph.owning_module
    value = operator.attrgetter(str(node.target))(module) if module is not None else None
    value = getattr(value, "constant", value)
    if type(value) is not Tensor or value.numel() > 256:
        return object()
    with outside_tracing():
        return value.tolist()


def copy_constant(node: fx.Node, graph: fx.Graph) -> fx.Node:
    """A tensor constant of another graph, before this graph's first call."""
    module = graph.owning_module
    names = (f"_mylib_constant{index}" for index in itertools.count())
    name = next(name for name in names if not hasattr(module, name))
    setattr(module, name, operator.attrgetter(str(node.target))(node.graph.owning_module))
    with graph.inserting_before(next(x for x in graph.nodes if x.op != "placeholder")):
        copy = graph.get_attr(name)
    copy.meta["val"] = node.meta["val"]
    return copy


def device_of(node: fx.Node) -> torch.device:
    return pytree.tree_leaves(node.meta["val"])[0].device


def propagate(node: fx.Node) -> None:
    """Gives a new node its fake value, and pins the strides with which Inductor will call it."""
    args, kwargs = fx.map_arg((node.args, node.kwargs), lambda source: source.meta["val"])
    with fake_mode_of(node.all_input_nodes), torch.no_grad():
        node.meta["val"] = node.target(*args, **kwargs)  # type: ignore[operator]
    if torch.Tag.needs_exact_strides in getattr(node.target, "tags", ()):
        node.meta["eager_input_vals"] = args, kwargs


def is_dense(fake: Tensor) -> bool:
    """Without gaps or overlaps, at the sizes of the call that is being compiled."""
    if not has_hints([fake]):
        return False
    shape, strides = hint(tuple(fake.shape)), hint(fake.stride())
    span = 1 + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
    return span == math.prod(shape)


def tensors_within(result: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(result) if isinstance(leaf, Tensor)]


def flattened(value: Any) -> tuple[dict[str, Any], Any]:
    """A wrapper subclass's inner values by name, and its context. A plain tensor has neither."""
    if not is_traceable_wrapper_subclass(value):
        return {}, None
    names, context = value.__tensor_flatten__()
    return {name: getattr(value, name) for name in names}, context


def overrides_functions(value: Any) -> bool:
    """A subclass that stays wrapped at run time. Calling a custom op on one crashes."""
    plain = not isinstance(value, Tensor) or type(value) in (Tensor, torch.nn.Parameter, FakeTensor)
    return not plain and not is_traceable_wrapper_subclass(value)
