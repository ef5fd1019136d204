"""Timing a kernel against what Inductor would run at its site."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, fx

from mylib.compile_backend import memory, torch_private
from mylib.compile_backend.form.normalize import op_name
from mylib.compile_backend.match import operands
from mylib.compile_backend.match.sites import PRODUCTS, Site, is_view
from mylib.compile_backend.select import agreement, rival, sizing
from mylib.compile_backend.select.samples import MOST_COPIES, Pool
from mylib.compile_backend.select.sizing import Sizing
from mylib.compile_backend.select.stopwatch import Call, race
from mylib.compile_backend.select.verdicts import MARGIN, Verdict
from mylib.registry import machine
from mylib.registry.fingerprint import digest
from mylib.registry.kernel import Kernel
from mylib.registry.lists import gathered, spread
from mylib.registry.matcher import GROUPED_PRODUCTS
from mylib.registry.op import FusedOp
from mylib.registry.signature import Arguments, as_tuple, map_tensors, tensors_in
from mylib.registry.steps import primitives

# In a loop on the CPU, each of these costs as much as a sigmoid at least.
_SLOW_STEPS = frozenset({"exp", "tanh", "erf", "sigmoid"})
_REDUCTIONS = frozenset({"amax", "amin", "sum"})
# More than a core's share of the last cache level, or than twice a GPU's.
_COLD_BYTES, _COLD_BYTES_ON_CUDA = 64 << 20, 256 << 20


def library_calls(site: Site) -> list[fx.Node]:
    return [node for node in sorted(site.work) if op_name(node) in PRODUCTS | GROUPED_PRODUCTS]


@dataclass(frozen=True)
class Trial:
    site: Site
    kernel: Kernel
    fakes: Arguments
    """With plain sizes."""
    sized: Sizing
    """What made them so."""

    @staticmethod
    def of(site: Site, kernel: Kernel, fakes: Arguments, sized: Sizing) -> Trial:
        return Trial(site, kernel, _as_they_arrive(site, map_tensors(sized, fakes)), sized)

    @staticmethod
    def affordable(site: Site, kernel: Kernel, fakes: Arguments, start: Sizing) -> Sizing | None:
        """Sizes at which the timing stays within the bound on memory."""
        op, tensors = site.op, tensors_in(fakes)
        most = memory.most_bytes(tensors[0].device)
        if not Trial.of(site, kernel, fakes, start)._baseline_calls():
            return agreement.affordable(op, kernel, fakes, start, agreement.plain_reference(op))

        def cost(sized: Sizing) -> int:
            return Trial.of(site, kernel, fakes, sized)._bytes()

        def is_valid(sized: Sizing) -> bool:
            if _races_own_nodes(site, fakes):  # which hold their sizes as constants
                return False
            with contextlib.suppress(Exception), torch_private.quiet_fakes():
                return agreement.takes(op, kernel, fakes, sized) and cost(sized) > 0
            return False

        return sizing.fitting(start, tensors, is_valid, cost, most)

    def _bytes(self) -> int:
        """Each contender has its own operands, and all of the baseline's results are kept."""
        total = memory.peak_bytes(self.site.op.registration.overload, *self.fakes.values())
        for call in self._baseline_calls():
            args, kwargs = self._passed(call)
            function: Any = call.target
            total += memory.peak_bytes(functools.partial(function, **kwargs), *args)
        made = sum(x.nbytes for x in self._plain(_made(self.site)))
        weights = zip(self._cold(self.site.recipes.values()), self.fakes.values(), strict=True)
        copies = [_cycled_bytes(cold, value) for cold, value in weights]
        return total + made + max(copies)

    def key(self) -> str:
        calls = [(str(x.target), _describe(self._plain(x.args))) for x in self._baseline_calls()]
        nodes = [str(x.target) for x in sorted(self.site.work)] if _is_on_cuda(self.fakes) else []
        return digest(_identity(self.site.op, self.fakes), self.kernel.spec.name, calls + nodes)

    def measure(self) -> Verdict:
        calls = [(n.target, *self._passed(n), self._cold(n.args)) for n in self._baseline_calls()]
        cold, made = self._cold(self.site.recipes.values()), self._plain(_made(self.site))
        own = None
        if calls and _races_own_nodes(self.site, self.fakes):
            function, leaves = rival.nodes_of(self.site)
            own = function, self._plain(leaves), self._cold(leaves)
        correct = agreement.is_correct(self.site.op, self.kernel, self.fakes, None)
        seconds = [0.0, 0.0]
        if correct:
            with torch_private.outside_tracing(), torch.no_grad():
                seconds = self._measure(cold, calls, made, own)
        return _verdict(self.key(), self.kernel, self.fakes, correct, seconds)

    def _baseline_calls(self) -> list[fx.Node]:
        return library_calls(self.site) + _reductions(self.site) if self.kernel.profitable else []

    def _plain(self, args: Iterable[Any]) -> list[Any]:
        """A list of sizes may hold nodes too."""
        return [fx.map_arg(arg, lambda node: self.sized(node.meta["val"])) for arg in args]

    def _passed(self, node: fx.Node) -> tuple[list[Any], dict[str, Any]]:
        """Inductor keeps images with their channels last. The library then converts the weight."""
        args = self._plain(node.args)
        images = {"convolution": 1, "convolution_backward": 2}.get(op_name(node), 0)
        args[:images] = [_channels_last(x) if x.ndim == 4 else x for x in args[:images]]
        return args, dict(zip(node.kwargs, self._plain(node.kwargs.values()), strict=True))

    def _cold(self, recipes: Any) -> list[int]:
        """For each argument, through how many bytes of copies to cycle. Weights arrive cold."""
        placeholders = max(self.site.outputs).graph.find_nodes(op="placeholder")
        values = [node.meta.get("val") for node in placeholders]
        model = sum(_bytes(value) for value in values if isinstance(value, Tensor))
        most = _COLD_BYTES_ON_CUDA if _is_on_cuda(self.fakes) else _COLD_BYTES
        return [min(model, most) if _is_graph_input(recipe) else 0 for recipe in recipes]

    def _measure(
        self, cold: list[int], calls: list[Any], made: list[Tensor], own: Any
    ) -> list[float]:
        op, pool = self.site.op, Pool(self.site.op, self.fakes)
        ours = pool.call(self.kernel.overload, list(self.fakes.values()), {}, cold)
        arguments = dict(zip(self.fakes, ours.args(), strict=True))
        device = tensors_in(arguments)[0].device
        seconds = [0.0, 0.0]
        if calls:
            if not (is_grouped := _is_grouped(self.site)):
                parts = [pool.call(*call) for call in calls]
                fills = [(x.shape, {"dtype": x.dtype, "device": x.device}) for x in made]
                passes = _passes(self.site, device)
                baseline = functools.partial(_run_baseline, fills, parts, passes)
                seconds = race([ours, baseline], device)
            # On CUDA, Inductor may decode a weight within a product, or turn the nodes into SDPA.
            if own is not None and (is_grouped or seconds[0] < MARGIN * seconds[1]):
                function, fakes, their_cold = own
                theirs = pool.call(function, fakes, {}, their_cold)
                compiled = torch_private.compile_with_inductor(function, theirs.args())
                seconds = race([ours, replace(theirs, function=compiled)], device)
        else:
            reference = agreement.plain_reference(op)
            compiled = torch_private.compile_with_inductor(reference, list(arguments.values()))
            seconds = race([ours, pool.call(compiled, list(self.fakes.values()), {}, cold)], device)
        return seconds


@dataclass(frozen=True)
class Step:
    """An op with its backward, against its reference with Inductor's backward."""

    op: FusedOp
    kernel: Kernel
    fakes: Arguments
    needs_grad: list[bool]

    def key(self) -> str:
        return digest(_identity(self.op, self.fakes), self.needs_grad)

    def measure(self) -> Verdict:
        correct = agreement.is_correct(self.op, self.kernel, self.fakes, self.needs_grad)
        seconds = [0.0, 0.0]
        if correct:
            with torch_private.outside_tracing():
                ours, reference = agreement.steps(self.op, self.needs_grad)
                args = agreement.samples(self.op, self.fakes)
                calls = [ours, torch_private.compile_with_inductor(reference, args)]
                device = tensors_in(self.fakes)[0].device
                seconds = race([functools.partial(call, *args) for call in calls], device)
        return _verdict(self.key(), self.kernel, self.fakes, correct, seconds)


def _identity(op: FusedOp, fakes: Arguments) -> tuple[str, ...]:
    called = primitives.digest(primitives.of_users(fakes.values()))
    how = (*torch_private.tuning(), torch_private.uses_cuda_graphs()) if _is_on_cuda(fakes) else ()
    return op.fingerprint(), _describe_all(fakes), called, *map(str, how)


def _is_grouped(site: Site) -> bool:
    """Such a call cannot be timed apart from the nodes that give it its offsets."""
    return any(op_name(node) in GROUPED_PRODUCTS for node in site.work)


def _races_own_nodes(site: Site, fakes: Arguments) -> bool:
    return _is_on_cuda(fakes) or _is_grouped(site)


def _cycled_bytes(cold: int, value: Any) -> int:
    """Of the further copies of an argument."""
    own = sum(x.nbytes for x in torch_private.tensors_within(value))
    return max(min(cold, MOST_COPIES * own) - own, 0)


def _is_on_cuda(fakes: Arguments) -> bool:
    return tensors_in(fakes)[0].is_cuda


def _verdict(
    key: str, kernel: Kernel, fakes: Arguments, correct: bool, seconds: list[float]
) -> Verdict:
    return Verdict(
        key=key,
        op=kernel.op.public_name,
        kernel=kernel.spec.name,
        site=_describe_all(fakes),
        machine=machine.identity(),
        correct=correct,
        kernel_seconds=seconds[0],
        inductor_seconds=seconds[1],
    )


def _describe_all(fakes: Arguments) -> str:
    return _describe(list(spread(fakes).values()))


def _passes(site: Site, device: torch.device) -> list[Callable[[Tensor], Tensor]]:
    """What stands in for Inductor's loops at a site: one pass at least, if it needs any."""
    names = [op_name(node) for node in site.work]
    if site.size <= len(library_calls(site)) + names.count("sdpa"):
        return []
    slow = len(_SLOW_STEPS.intersection(names)) if device.type == "cpu" else 0
    return [Tensor.sigmoid_] * slow or [Tensor.neg_]


def _prepared(site: Site) -> set[fx.Node]:
    """What Inductor computes at a site that waits for no library call, and the views of that."""
    calls = library_calls(site)
    computed: set[fx.Node] = set()
    later = set(calls)
    for node in sorted(site.inside.difference(calls)):
        if not later.isdisjoint(node.all_input_nodes):
            later.add(node)
        elif not is_view(node) or not computed.isdisjoint(node.all_input_nodes):
            computed.add(node)
    return computed


def _made(site: Site) -> list[fx.Node]:
    """The operands that Inductor would write before any library call, such as a decoded weight."""
    read = {x for call in library_calls(site) for x in call.all_input_nodes}
    return sorted(read & _prepared(site))


def _reductions(site: Site) -> list[fx.Node]:
    """Of the operands, as for a quantiser's scales. ATen's stand in for Inductor's loops."""
    return sorted(node for node in _prepared(site) if op_name(node) in _REDUCTIONS)


def _run_baseline(
    fills: Sequence[Any], calls: Sequence[Call], passes: Sequence[Callable[[Tensor], Tensor]]
) -> None:
    for shape, kind in fills:
        torch.ones(shape, **kind)
    # A convolution's backward gives None for the gradients that it is not asked for.
    results = [next(y for y in as_tuple(call()) if y is not None) for call in calls]
    if passes:  # integer sums are all scaled
        results = [y if y.is_floating_point() else y.float() for y in results]
    for step in passes:
        step(max(results, key=Tensor.numel))


def _is_graph_input(recipe: Any) -> bool:
    nodes = operands.nodes_in(recipe)
    node = nodes[0] if nodes else None
    while node is not None and op_name(node) in ("permute", "view", "reshape"):
        node = node.all_input_nodes[0]
    return node is not None and node.op == "placeholder"


def _as_they_arrive(site: Site, fakes: Arguments) -> Arguments:
    """For an op that sets the layout, what the graph computes will have its channels last."""
    if not site.op.sets_layout:
        return fakes
    given, recipes = spread(fakes), spread(site.recipes)
    computed = [key for key, x in given.items() if isinstance(x, Tensor) and x.ndim > 2]
    return gathered(
        given | {k: _channels_last(given[k]) for k in computed if not _is_graph_input(recipes[k])}
    )


def _channels_last(x: Tensor) -> Tensor:
    order = 0, *range(2, x.ndim), 1
    return torch.empty_permuted(x.shape, order, dtype=x.dtype, device=x.device)


def _bytes(tensor: Tensor) -> int:
    return (torch_private.hint(tensor.numel()) or 0) * tensor.element_size()


def _describe(values: list[Any]) -> str:
    return ", ".join(
        f"{x.dtype}{list(x.shape)} strides {list(x.stride())} on {x.device.type}"
        if isinstance(x, Tensor)
        else repr(x)
        for x in values
    )
