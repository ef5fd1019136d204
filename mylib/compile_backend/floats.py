"""Python floats in a dynamic graph, which Dynamo passes as tensors.

Where a float cannot stay a tensor, torch traces the whole function again. We write its value into
the graph and guard it, so that one trace is enough.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from typing import TypeVar

from torch import fx
from torch.fx.experimental.symbolic_shapes import guard_scalar

from mylib.compile_backend import guards, torch_private

T = TypeVar("T")


def settle(module: fx.GraphModule) -> None:
    """Inlines the floats that Dynamo has guarded, and constants such as `math.pi`."""
    graph = module.graph
    inputs = graph.find_nodes(op="placeholder")
    for index, number in torch_private.python_floats(graph).items():
        name = re.findall(r"\w+", torch_private.source_name(inputs[index]))[-1]
        if torch_private.hint(number) == getattr(math, name, None):
            guard_scalar(number)
    _inline_fixed(module)


def compiled_once(module: fx.GraphModule, compile_module: Callable[[], T]) -> T:
    """Runs the compile again, and not Dynamo, if AOTAutograd needs the value of a float."""
    while True:
        inputs = module.graph.find_nodes(op="placeholder")
        floats = torch_private.python_floats(module.graph)
        dynamic = [number for index, number in floats.items() if inputs[index].users]
        backup = torch_private.Backup(module) if dynamic else None
        with torch_private.watching_floats(dynamic) as needed:
            try:
                return compile_module()
            except Exception as problem:
                if backup is None or not torch_private.is_restart(problem):
                    raise
                backup.restore()
                torch_private.forget_traced_regions()
                for number in needed():
                    guard_scalar(number)
                if not _inline_fixed(module):
                    raise


def _inline_fixed(module: fx.GraphModule) -> bool:
    """Returns whether there was a float to inline. Its input stays, with no reader."""
    graph, changed = module.graph, False
    inputs = graph.find_nodes(op="placeholder")
    for index, number in torch_private.python_floats(graph).items():
        readers = list(inputs[index].users)
        if not guards.is_dynamic(number) and all(node.target == "item" for node in readers):
            for node in readers:
                node.replace_all_uses_with(torch_private.hint(number))
                graph.erase_node(node)
                changed = True
    if changed:
        module.recompile()
    return changed
