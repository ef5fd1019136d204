"""The grad mode and the autocast regions at each call of a graph."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import fx

from mylib.compile_backend.split import nodes


class Mode(NamedTuple):
    has_grad: bool
    regions: tuple[fx.Node, ...]
    """The calls that entered the autocast regions which are open, the outermost first."""


def before_each(calls: list[fx.Node]) -> list[Mode]:
    """With one more for the end."""
    modes = [Mode(torch.is_grad_enabled(), ())]
    for node in calls:
        mode = modes[-1]
        if node.target is nodes.SET_GRAD_MODE:
            mode = mode._replace(has_grad=bool(node.args[0]))
        elif node.target is nodes.ENTER_AUTOCAST:
            mode = mode._replace(regions=(*mode.regions, node))
        elif node.target is nodes.EXIT_AUTOCAST:
            mode = mode._replace(regions=tuple(x for x in mode.regions if x is not node.args[0]))
        modes.append(mode)
    return modes


def is_tracked(node: fx.Node) -> bool:
    switches = nodes.SET_GRAD_MODE, nodes.ENTER_AUTOCAST, nodes.EXIT_AUTOCAST
    return any(node.target is switch for switch in switches)
