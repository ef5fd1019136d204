"""When a graph must stay whole."""

from __future__ import annotations

from collections import Counter
from typing import Any

import torch
from torch import Tensor, fx

from mylib.compile_backend import dynamo_nodes, torch_private
from mylib.compile_backend.dynamo_nodes import example, storages
from mylib.compile_backend.split import nodes
from mylib.compile_backend.split.dataflow import Dataflow

_READING_STORAGE = ("as_strided", "storage_offset")


def why_by_settings(module: fx.GraphModule, config: dict[str, Any]) -> str | None:
    if not torch_private.is_dynamos_whole_graph(module):
        return "it is not a whole graph of Dynamo's"
    if setting := torch_private.setting_that_needs_whole_graphs(config):
        return f"{setting} is set"
    return None


def why_by_content(flow: Dataflow) -> str | None:
    if torch_private.has_sizes_from_data():
        return "a size depends on the data"
    if any(map(nodes.is_collective, flow.calls)):
        return "it has collectives, which Inductor overlaps with other layers' work"
    if any(map(nodes.is_compile_region, flow.calls)):
        return "it has compile regions of its own"
    if any(dynamo_nodes.name_of(node).startswith(_READING_STORAGE) for node in flow.calls):
        return "it reads memory by its strides"
    if not all(isinstance(x, fx.Node) for x in flow.graph.output_node().args[0]):  # type: ignore[union-attr]
        return "it returns a constant"
    if not _has_subgraphs_alone(flow.graph) or any(x.op == "call_module" for x in flow.calls):
        return "it holds tensors or modules"
    if not all(
        _is_ordinary(example(x)) and id(example(x)) not in flow.restyled for x in flow.inputs
    ):
        return "an input is neither a number nor a strided tensor of one shape"
    given = Counter(storage for node in flow.inputs for storage in storages(example(node)))
    shared = {storage for storage, count in given.items() if count > 1}
    if not shared.isdisjoint(flow.last_write):
        return "it writes to inputs that share memory"
    return None


def _has_subgraphs_alone(graph: fx.Graph) -> bool:
    """A subgraph that no node names, such as a hook for saved tensors, is for the whole graph."""
    assert graph.owning_module is not None
    named = list(map(dynamo_nodes.attribute, graph.find_nodes(op="get_attr")))
    are_graphs = all(isinstance(x, fx.GraphModule) for x in named)
    return are_graphs and set(graph.owning_module.children()) <= set(named)


def _is_ordinary(value: Any) -> bool:
    if isinstance(value, Tensor):
        is_special = value.is_nested or torch_private.overrides_functions(value)
        return value.layout == torch.strided and not is_special and not _is_sharded(value)
    return torch_private.is_symbolic(value)


def _is_sharded(value: Tensor) -> bool:
    return type(value).__module__.startswith("torch.distributed")
