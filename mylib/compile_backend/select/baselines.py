"""What a kernel is timed against: a site's library calls alone, or all its nodes compiled."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from mylib.compile_backend import memory, torch_private
from mylib.compile_backend.form.normalize import is_given, op_name
from mylib.compile_backend.match import operands
from mylib.compile_backend.match.sites import Site, is_matmul, is_view
from mylib.compile_backend.select.samples import Pool
from mylib.compile_backend.select.sizing import Sizing
from mylib.compile_backend.select.stopwatch import Call
from mylib.registry.definition import library_calls
from mylib.registry.schema.signature import as_tuple

# In a loop on the CPU, each of these costs as much as a sigmoid at least.
_SLOW_STEPS = frozenset({"exp", "tanh", "erf", "sigmoid"})
_REDUCTIONS = frozenset({"amax", "amin", "sum"})
# More than a core's share of the last cache level, or than twice a GPU's.
_COLD_BYTES, _COLD_BYTES_ON_CUDA = 64 << 20, 256 << 20


class FakeCall(NamedTuple):
    """As `Pool.call` takes it."""

    function: Any
    args: list[Any]
    kwargs: dict[str, Any]
    cold: list[int]


class LibraryCalls:
    """The least that Inductor would run at a site, found with no compile.

    One pass over memory stands in for each loop that it would generate around the calls.
    """

    def __init__(self, site: Site, sized: Sizing, device: torch.device) -> None:
        prepared = _before_the_matmuls(site)
        reductions = sorted(node for node in prepared if op_name(node) in _REDUCTIONS)
        self._nodes = matmuls(site) + reductions  # those are a quantiser's scales, for one
        self.calls = [_as_inductor_calls(site, node, sized, device) for node in self._nodes]
        read = {x for call in matmuls(site) for x in call.all_input_nodes}
        copied = {x for call in matmuls(site) for x in _copied_to_channels_last(call)}
        self._written = at_sizes(sorted(read & prepared | copied), sized)  # as a decoded weight
        self._epilogue = _epilogue(site, device)

    def sizes_fit(self) -> bool:
        return all(
            library_calls.named(op_name(node)).sizes_fit(
                torch_private.arguments_by_name(call.function, call.args, call.kwargs)
            )
            for node, call in zip(self._nodes, self.calls, strict=True)
        )

    def peak_bytes(self) -> int:
        """Each call has its own operands, and all results are kept."""
        calls = (functools.partial(call.function, **call.kwargs) for call in self.calls)
        held = (memory.peak_bytes(f, *call.args) for f, call in zip(calls, self.calls, strict=True))
        return sum(held) + sum(x.nbytes for x in self._written)

    def on_samples(self, pool: Pool) -> Call:
        calls = [pool.call(*call) for call in self.calls]
        fills = [(x.shape, {"dtype": x.dtype, "device": x.device}) for x in self._written]

        def run() -> None:
            for shape, kind in fills:
                torch.ones(shape, **kind)
            # A convolution's backward gives None for the gradients that it is not asked for.
            results = [next(y for y in as_tuple(call()) if y is not None) for call in calls]
            if self._epilogue:  # integer sums are all scaled
                results = [y if y.is_floating_point() else y.float() for y in results]
            for step in self._epilogue:
                step(max(results, key=Tensor.numel))

        return run


def matmuls(site: Site) -> list[fx.Node]:
    return sorted(filter(is_matmul, site.work))


def is_grouped(site: Site) -> bool:
    """Such a call cannot be timed apart from the nodes that give it its offsets."""
    return any(library_calls.named(op_name(node)).is_grouped for node in site.work)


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


def at_sizes(args: Iterable[Any], sized: Sizing) -> list[Any]:
    """A list of sizes may hold nodes too."""
    return [fx.map_arg(arg, lambda node: sized(node.meta["val"])) for arg in args]


def cold_bytes(site: Site, recipes: Iterable[Any], device: torch.device) -> list[int]:
    """For each argument, through how many bytes of copies to cycle. Weights arrive cold."""
    inputs = max(site.outputs).graph.find_nodes(op="placeholder")
    tensors = [x for node in inputs if isinstance(x := node.meta.get("val"), Tensor)]
    model = sum((torch_private.hint(x.numel()) or 0) * x.element_size() for x in tensors)
    most = _COLD_BYTES_ON_CUDA if device.type == "cuda" else _COLD_BYTES
    return [min(model, most) if is_graph_input(recipe) else 0 for recipe in recipes]


def is_graph_input(recipe: Any) -> bool:
    nodes = operands.nodes_in(recipe)
    node = nodes[0] if nodes else None
    while node is not None and op_name(node) in ("permute", "view", "reshape"):
        node = node.all_input_nodes[0]
    return node is not None and node.op == "placeholder"


def channels_last(x: Tensor) -> Tensor:
    order = 0, *range(2, x.ndim), 1
    return torch.empty_permuted(x.shape, order, dtype=x.dtype, device=x.device)


def _as_inductor_calls(site: Site, node: fx.Node, sized: Sizing, device: torch.device) -> FakeCall:
    """It keeps images with their channels last. The library converts the weight again."""
    images = library_calls.named(op_name(node)).channels_last
    names = torch_private.arguments_by_name(node.target, node.args, node.kwargs)
    args = [
        channels_last(x) if name in images and x.ndim == 4 else x
        for name, x in zip(names, at_sizes(node.args, sized), strict=False)
    ]
    kwargs = dict(zip(node.kwargs, at_sizes(node.kwargs.values(), sized), strict=True))
    return FakeCall(node.target, args, kwargs, cold_bytes(site, node.args, device))


def _copied_to_channels_last(call: fx.Node) -> list[fx.Node]:
    """Inductor copies the graph's inputs on each call: a model's first image, and the weights."""
    if not library_calls.named(op_name(call)).channels_last or torch_private.is_freezing():
        return []
    values = {x: x.meta["val"] for x in call.all_input_nodes if is_graph_input(x)}
    images = {x: torch_private.at_hint(y) for x, y in values.items() if getattr(y, "ndim", 0) == 4}
    return [x for x, y in images.items() if not y.is_contiguous(memory_format=torch.channels_last)]


def _epilogue(site: Site, device: torch.device) -> Sequence[Callable[[Tensor], Tensor]]:
    """What stands in for Inductor's loops after the calls: one pass at least, if it needs any."""
    names = [op_name(node) for node in site.work]
    if site.size <= len(matmuls(site)) + names.count("sdpa"):  # whose result takes a `getitem`
        return []
    slow = len(_SLOW_STEPS.intersection(names)) if device.type == "cpu" else 0
    extra = sum("pool" in name for name in names) + _residuals(site)
    return ([Tensor.sigmoid_] * slow or [Tensor.neg_]) + [Tensor.neg_] * extra


def _residuals(site: Site) -> int:
    """After a convolution, reading one may take as long as the library's call."""
    if not site.op.sets_layout:
        return 0
    read = operands.nodes_in(list(site.recipes.get("operands", ())))
    values = (node.meta["val"] for node in (site.outputs[0], *read))
    result, *others = (torch_private.hint(x.shape) for x in values if isinstance(x, Tensor))
    return others.count(result)


def _before_the_matmuls(site: Site) -> set[fx.Node]:
    """What Inductor computes at a site that waits for no library call, and the views of that."""
    calls = matmuls(site)
    computed: set[fx.Node] = set()
    later = set(calls)
    for node in sorted(site.inside.difference(calls)):
        if not later.isdisjoint(node.all_input_nodes):
            later.add(node)
        elif not is_view(node) or not computed.isdisjoint(node.all_input_nodes):
            computed.add(node)
    return computed
