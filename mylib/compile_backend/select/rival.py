"""A site's own nodes as a function, so that Inductor can compile them alone."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, fx

from mylib.compile_backend import torch_private
from mylib.compile_backend.form.normalize import is_given
from mylib.compile_backend.match.sites import Site


def nodes_of(site: Site) -> tuple[Callable[..., Any], list[fx.Node]]:
    """The function, at the present sizes, and the nodes whose tensors it takes."""
    steps = sorted(node for node in site.inside if not is_given(node))
    steps = [node for node in steps if torch_private.tensors_within(node.meta["val"])]
    read = [x for step in steps for x in step.all_input_nodes if x not in steps]
    leaves = [x for x in dict.fromkeys(read) if isinstance(x.meta["val"], Tensor)]
    numbers = {x: torch_private.hint(x.meta["val"]) for x in read if x not in leaves}
    calls: dict[fx.Node, Any] = {step: (step.target, step.args, step.kwargs) for step in steps}

    def function(*tensors: Tensor) -> list[Tensor]:
        values = numbers | dict(zip(leaves, tensors, strict=True))
        for step, call in calls.items():
            args, kwargs = fx.map_arg(call[1:], values.__getitem__)
            values[step] = call[0](*args, **kwargs)
        return [values[node] for node in site.outputs]

    return function, leaves
