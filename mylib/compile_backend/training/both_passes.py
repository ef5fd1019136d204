"""An op's forward and backward pass at one site, traced through its autograd rule."""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from mylib.compile_backend import torch_private
from mylib.compile_backend.joint.backward import Backward, Wiring
from mylib.compile_backend.match import operands
from mylib.compile_backend.match.sites import Site
from mylib.compile_backend.training.snapshots import snapshot
from mylib.registry.dispatch import deferred
from mylib.registry.lists import gathered, spread
from mylib.registry.schema.signature import as_tuple


def inputs_of(backward: Backward) -> list[list[fx.Node]]:
    """The operands, the dynamic numbers, the outgoing gradients, and each incoming one's terms.

    Of the outgoing gradients, the trace reads only shapes and dtypes.
    """
    site = backward.site
    numbers = operands.nodes_in([*site.numbers.values(), *site.views.values()])
    return [site.reads(), numbers, backward.outgoing, *map(list, backward.incoming)]


def trace(
    backward: Backward, wiring: Wiring, kernel: str, copied: Collection[str | int]
) -> fx.Graph:
    """It gives the site's outputs, then its outgoing gradients. `copied` get a snapshot."""
    site, groups = backward.site, inputs_of(backward)

    def both_passes(*flat: Any) -> list[Tensor]:
        rest = iter(flat)
        reads, numbers, outgoing, *incoming = ([next(rest) for _ in group] for group in groups)
        trained = {place: reads[place].detach().requires_grad_() for place in wiring.places()}
        with torch.enable_grad():
            reads = [trained.get(*x) for x in enumerate(reads)]
            outputs = _forward(site, [*reads, *numbers], kernel, copied)
        pairs = zip(outputs, wiring.routing.outputs, strict=True)
        given = {y: _total(incoming[index], y) for y, index in pairs if index is not None}
        found = torch.autograd.grad([*given], [*trained.values()], [*given.values()])
        of_place = dict(zip(trained, found, strict=True))
        gradients = [
            _total([of_place[place] for place in each], like)
            for each, like in zip(wiring.operands, outgoing, strict=True)
        ]
        return [*outputs, *gradients]

    fakes = [node.meta["val"] for group in groups for node in group]
    with (
        torch_private.fake_mode_of(site.work),
        torch_private.unobserved_autograd(),
        torch.autograd.set_multithreading_enabled(False),
    ):
        return torch_private.trace_to_aten(both_passes, fakes).graph


def _forward(
    site: Site, values: Sequence[Any], kernel: str, copied: Collection[str | int]
) -> list[Tensor]:
    """`values` has one for each node in the site's recipes, numbers and views, in their order."""
    rest = iter(values)

    def evaluated(recipes: dict[Any, Any]) -> dict[Any, Any]:
        return {k: operands.evaluate(x, lambda _: next(rest), _call) for k, x in recipes.items()}

    entries = spread(evaluated(site.recipes))
    arguments = gathered({key: snapshot(x) if key in copied else x for key, x in entries.items()})
    if site.numbers:
        arguments |= evaluated(site.numbers)
        outputs = deferred.overload(*deferred.pack(site.op, kernel, arguments))
    else:
        outputs = as_tuple(site.op.registration.overload(*arguments.values()))
    results = [snapshot(y) if index in copied else y for index, y in enumerate(outputs)]
    for index, steps in evaluated(site.views).items():
        for view, numbers in steps:
            results[index] = view(results[index], numbers)
    return results[: len(site.outputs)]


def _call(target: Any, *args: Any, **kwargs: Any) -> Any:
    if target is torch.ops.prims.convert_element_type.default:  # it has no derivative
        return args[0].to(args[1])
    return target(*args, **kwargs)


def _total(terms: Sequence[Tensor], like: Tensor) -> Tensor:
    """Their sum, in the shape and dtype of `like`."""
    shaped = (x if str(x.shape) == str(like.shape) else x.reshape(like.shape) for x in terms)
    return functools.reduce(torch.add, shaped).to(like.dtype)
