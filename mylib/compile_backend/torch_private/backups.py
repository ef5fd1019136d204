"""Undoing a compile's changes to a graph.

Inductor rewrites a module and its subgraphs in place, and turns functional ops into mutating ones.
Compiled a second time, such a graph computes something else.
"""

from __future__ import annotations

import copy

from torch import fx
from torch._guards import HopDispatchSetCache, TracingContext

from mylib.compile_backend.torch_private.parts import WHOLE, part_of


class Backup:
    """The graphs of a module and of its submodules. Tensors are shared, and not copied."""

    def __init__(self, module: fx.GraphModule) -> None:
        self._saved = [
            (inner, _attributes(inner), _copied(inner.graph))
            for inner in module.modules()
            if isinstance(inner, fx.GraphModule)
        ]

    def restore(self) -> None:
        for module, attributes, graph in self._saved:
            vars(module).clear()
            vars(module).update(attributes)
            module.graph = graph


def copy_of_whole(module: fx.GraphModule) -> fx.GraphModule:
    """One that may get more inputs. Dynamo reads its own graph's again after the compile."""
    copied = part_of(module, fx.GraphModule(module, _copied(module.graph)))
    copied.meta[WHOLE] = True
    return copied


def forget_traced_regions() -> None:
    """AOTAutograd keeps each `nested_compile_region` that it traced, as Inductor then left it."""
    if (context := TracingContext.try_get()) is not None:
        context.hop_dispatch_set_cache = HopDispatchSetCache()


def _attributes(module: fx.GraphModule) -> dict[str, object]:
    return {name: copy.copy(x) if isinstance(x, dict) else x for name, x in vars(module).items()}


def _copied(graph: fx.Graph) -> fx.Graph:
    copied = copy.deepcopy(graph)
    inputs = (own.find_nodes(op="placeholder") for own in (graph, copied))
    for old, new in zip(*inputs, strict=True):
        # Dynamo notes an input's source on the node itself, where a copy does not look.
        vars(new).update({name: x for name, x in vars(old).items() if name not in vars(new)})
    return copied
