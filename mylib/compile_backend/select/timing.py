"""Timing a kernel against its baseline, at sizes that a compile can afford."""

from __future__ import annotations

import contextlib
import functools
import math
from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from mylib.compile_backend import memory, torch_private
from mylib.compile_backend.match.sites import Site
from mylib.compile_backend.select import agreement, baselines, sizing
from mylib.compile_backend.select.samples import MOST_COPIES, Pool
from mylib.compile_backend.select.sizing import Sizing
from mylib.compile_backend.select.stopwatch import Call, race
from mylib.compile_backend.select.verdicts import MARGIN, Verdict
from mylib.registry.definition.kernel import Kernel
from mylib.registry.fingerprint import digest
from mylib.registry.host import machine
from mylib.registry.lists import gathered, spread
from mylib.registry.schema.signature import Arguments, map_tensors, tensors_in
from mylib.registry.steps import primitives

T = TypeVar("T", bound="Trial")

# For each thread. With fewer rows, a library's packing of the weight would count for too much.
_FEWEST_ROWS, _ENOUGH_BYTES = 256, 2 << 20


def trial(
    site: Site, kernel: Kernel, fakes: Arguments, needs_grad: list[bool] | None, sized: Sizing
) -> Trial:
    """With `needs_grad`, of a training step."""
    has_calls = needs_grad is None and kernel.profitable and baselines.matmuls(site)
    kind = _AgainstSite if has_calls else _AgainstReference
    return kind(site, kernel, fakes, needs_grad, sized)


class Trial(ABC):
    """A kernel beside its baseline. Make it and ask it under the graph's fake mode."""

    baseline = "Inductor"
    """What the report calls it."""

    def __init__(
        self,
        site: Site,
        kernel: Kernel,
        fakes: Arguments,
        needs_grad: list[bool] | None,
        sized: Sizing,
    ) -> None:
        self._site, self._kernel, self._needs_grad = site, kernel, needs_grad
        self._symbolic, self._sized = fakes, sized
        self._fakes = _as_they_arrive(site, map_tensors(sized, fakes))
        self._device = tensors_in(fakes)[0].device

    def affordable(self) -> Trial | None:
        """This one itself, or the same at smaller sizes."""
        sized = self._affordable_sizes()
        return self if sized is self._sized else sized and self._at(sized)

    def shortened(self) -> Trial:
        """On fewer rows, if those tell as much."""
        return self

    def key(self) -> str:
        called = primitives.digest(primitives.of_users(self._fakes.values()))
        is_on_cuda = self._device.type == "cuda"
        tuning = (*torch_private.tuning(), torch_private.uses_cuda_graphs()) if is_on_cuda else ()
        op = self._site.op.fingerprint(), self._kernel.spec.name, self._needs_grad, called
        return digest(op, self._described(), tuning, self._baseline_key())

    def measure(self) -> Verdict:
        op, kernel = self._site.op, self._kernel
        correct = agreement.is_correct(op, kernel, self._fakes, self._needs_grad)
        ours, theirs = self._race() if correct else (0.0, 0.0)
        return Verdict(
            key=self.key(),
            op=kernel.op.public_name,
            kernel=kernel.spec.name,
            site=self._described(),
            machine=machine.identity(),
            correct=correct,
            kernel_seconds=ours,
            inductor_seconds=theirs,
        )

    @abstractmethod
    def _affordable_sizes(self) -> Sizing | None: ...

    @abstractmethod
    def _race(self) -> list[float]: ...

    def _baseline_key(self) -> Any:
        return None

    def _at(self: T, sized: Sizing) -> T:
        return type(self)(self._site, self._kernel, self._symbolic, self._needs_grad, sized)

    def _cold_bytes(self) -> list[int]:
        return baselines.cold_bytes(self._site, self._site.recipes.values(), self._device)

    def _described(self) -> str:
        return _describe(list(spread(self._fakes).values()))


class _AgainstReference(Trial):
    """Against the op's reference as Inductor compiles it, in training with its backward."""

    def _affordable_sizes(self) -> Sizing | None:
        op, reference = self._site.op, self._contenders()[1]
        return agreement.affordable(op, self._kernel, self._symbolic, self._sized, reference)

    def _contenders(self) -> tuple[Any, Any]:
        if self._needs_grad is not None:
            return agreement.steps(self._site.op, self._needs_grad)
        return self._kernel.overload, agreement.plain_reference(self._site.op)

    def _race(self) -> list[float]:
        fakes = list(self._fakes.values())
        cold = self._cold_bytes() if self._needs_grad is None else [0] * len(fakes)
        with torch_private.outside_tracing(), torch.no_grad():
            ours, reference = self._contenders()
            call = Pool(self._site.op, self._fakes).call(ours, fakes, {}, cold)
            compiled = torch_private.compile_with_inductor(reference, call.args())
            return race([call, replace(call, function=compiled)], self._device)


class _AgainstSite(Trial):
    """Against the site's library calls, and where those tell too little, its compiled nodes.

    On CUDA, Inductor may decode a weight within a matmul, or turn the nodes into SDPA.
    """

    @property
    def baseline(self) -> str:  # type: ignore[override]
        if baselines.is_grouped(self._site):
            return "Inductor"
        return "the library calls or Inductor" if self._compiles() else "the library calls"

    @functools.cached_property
    def _library(self) -> baselines.LibraryCalls:
        return baselines.LibraryCalls(self._site, self._sized, self._device)

    def _compiles(self) -> bool:
        return self._device.type == "cuda" or baselines.is_grouped(self._site)

    def _baseline_key(self) -> Any:
        calls = [(str(call.function), _describe(call.args)) for call in self._library.calls]
        return calls, [str(x.target) for x in sorted(self._site.work) if self._compiles()]

    def _affordable_sizes(self) -> Sizing | None:
        def cost(sized: Sizing) -> int:
            return self._at(sized)._peak_bytes()

        tensors, most = tensors_in(self._symbolic), memory.most_bytes(self._device)
        return sizing.fitting(self._sized, tensors, self._runs_at, cost, most)

    def shortened(self) -> Trial:
        tensors, threads = tensors_in(self._fakes), torch.get_num_threads()
        rows, held = math.prod(tensors[0].shape[:-1]), self._operand_bytes()
        if rows >= 2 * _FEWEST_ROWS * threads and held > _ENOUGH_BYTES * threads:
            sized = sizing.half_the_batch(self._sized, tensors_in(self._symbolic))
            if sized is not None and self._runs_at(sized):
                return self._at(sized).shortened()
        return self

    def _runs_at(self, sized: Sizing) -> bool:
        if self._compiles():  # the nodes hold their sizes as constants
            return False
        with contextlib.suppress(Exception), torch_private.quiet_fakes():
            smaller = self._at(sized)
            takes = agreement.takes(self._site.op, self._kernel, self._symbolic, sized)
            return takes and smaller._library.sizes_fit() and smaller._peak_bytes() > 0
        return False

    def _peak_bytes(self) -> int:
        copies = map(_cycled_bytes, self._cold_bytes(), self._fakes.values())
        return self._operand_bytes() + self._library.peak_bytes() + max(copies)

    def _operand_bytes(self) -> int:
        """With the results."""
        return memory.peak_bytes(self._site.op.registration.overload, *self._fakes.values())

    def _race(self) -> list[float]:
        site, library, cold = self._site, self._library, self._cold_bytes()
        nodes = self._nodes() if self._compiles() else None
        with torch_private.outside_tracing(), torch.no_grad():
            pool = Pool(site.op, self._fakes)
            ours: Call = pool.call(self._kernel.overload, list(self._fakes.values()), {}, cold)
            if nodes is None or not baselines.is_grouped(site):
                seconds = race([ours, library.on_samples(pool)], self._device)
                if nodes is None or seconds[0] >= MARGIN * seconds[1]:
                    return seconds
            theirs = pool.call(*nodes)
            compiled = torch_private.compile_with_inductor(theirs.function, theirs.args())
            return race([ours, replace(theirs, function=compiled)], self._device)

    def _nodes(self) -> baselines.FakeCall:
        function, leaves = baselines.nodes_of(self._site)
        cold = baselines.cold_bytes(self._site, leaves, self._device)
        return baselines.FakeCall(function, baselines.at_sizes(leaves, self._sized), {}, cold)


def _cycled_bytes(cold: int, value: Any) -> int:
    """Of the further copies of an argument."""
    own = sum(x.nbytes for x in torch_private.tensors_within(value))
    return max(min(cold, MOST_COPIES * own) - own, 0)


def _as_they_arrive(site: Site, fakes: Arguments) -> Arguments:
    """For an op that sets the layout, what the graph computes will have its channels last."""
    if not site.op.sets_layout:
        return fakes
    given, recipes = spread(fakes), spread(site.recipes)
    images = [key for key, x in given.items() if isinstance(x, Tensor) and x.ndim > 2]
    computed = [key for key in images if not baselines.is_graph_input(recipes[key])]
    return gathered(given | {key: baselines.channels_last(given[key]) for key in computed})


def _describe(values: list[Any]) -> str:
    return ", ".join(
        f"{x.dtype}{list(x.shape)} strides {list(x.stride())} on {x.device.type}"
        if isinstance(x, Tensor)
        else repr(x)
        for x in values
    )
