"""Timing a kernel against what Inductor would run at its site."""

from __future__ import annotations

import functools
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from mylib.compile_backend import operands, torch_private
from mylib.compile_backend.normalize import op_name
from mylib.compile_backend.samples import Pool
from mylib.compile_backend.sites import Site
from mylib.compile_backend.verdicts import Verdict
from mylib.registry import machine
from mylib.registry.kernel import Kernel
from mylib.registry.op import FusedOp
from mylib.registry.signature import Arguments, as_tuple, invoke, map_tensors, tensors_in

# Inductor hands these to a library and generates loops for everything else.
_LIBRARY_CALLS = frozenset({"mm", "addmm", "bmm", "baddbmm", "sdpa"})
_COLD_BYTES = 64 << 20  # more than a core's share of the last cache level
_ROUNDS = 21
_ROUND_SECONDS = 0.001
_CLEAR_RATIO = 1.5
_CLOSE_RATIO = 1.15
_BUDGET_SECONDS = 0.15
_WARM_UP_SECONDS = 0.02
_HALVES = (torch.float16, torch.bfloat16)

Call = Callable[[], Any]


def library_calls(site: Site) -> list[fx.Node]:
    return [node for node in sorted(site.work) if op_name(node) in _LIBRARY_CALLS]


@dataclass(frozen=True)
class Trial:
    site: Site
    kernel: Kernel
    fakes: Arguments
    """With plain sizes."""

    def key(self) -> object:
        calls = [(str(node.target), _describe(_fake_args(node))) for node in self._baseline_calls()]
        operands_seen = _describe(list(self.fakes.values()))
        return self.site.op.fingerprint(), self.kernel.spec.name, operands_seen, calls

    def measure(self) -> Verdict:
        calls = [
            (n.target, _fake_args(n), _fake_kwargs(n), self._cold(n.args))
            for n in self._baseline_calls()
        ]
        with torch_private.outside_tracing(), torch.no_grad():
            return self._measure(self._cold(self.site.recipes.values()), calls)

    def _baseline_calls(self) -> list[fx.Node]:
        return library_calls(self.site) if self.kernel.profitable else []

    def _cold(self, recipes: Any) -> list[int]:
        """For each argument, through how many bytes of copies to cycle. Weights arrive cold."""
        placeholders = max(self.site.outputs).graph.find_nodes(op="placeholder")
        values = [node.meta.get("val") for node in placeholders]
        model = sum(_bytes(value) for value in values if isinstance(value, Tensor))
        return [min(model, _COLD_BYTES) if _is_graph_input(recipe) else 0 for recipe in recipes]

    def _measure(self, cold: list[int], calls: list[Any]) -> Verdict:
        op, pool = self.site.op, Pool()
        ours = pool.call(self.kernel.overload, list(self.fakes.values()), {}, cold)
        arguments = dict(zip(self.fakes, ours.args(), strict=True))
        correct = _agrees(as_tuple(self.kernel.overload(*arguments.values())), op, arguments)
        seconds = [0.0, 0.0]
        if correct and calls:
            parts = [pool.call(*call) for call in calls]
            has_loop = self.site.size > len(calls) + sum(
                op_name(n) == "sdpa" for n in self.site.work
            )
            seconds = _race([ours, functools.partial(_run_baseline, parts, has_loop)], arguments)
        elif correct:
            compiled = torch_private.compile_with_inductor(
                lambda *args: invoke(
                    op.reference, op.spec, dict(zip(arguments, args, strict=True))
                ),
                list(arguments.values()),
            )
            seconds = _race(
                [ours, pool.call(compiled, list(self.fakes.values()), {}, cold)], arguments
            )
        return Verdict(
            op=op.name,
            kernel=self.kernel.spec.name,
            site=_describe(list(self.fakes.values())),
            machine=machine.identity(),
            correct=correct,
            kernel_seconds=seconds[0],
            inductor_seconds=seconds[1],
        )


def _run_baseline(calls: Sequence[Call], has_loop: bool) -> None:
    """Inductor's loops cost at least one pass over the largest intermediate result."""
    results = [as_tuple(call())[0] for call in calls]
    if has_loop:
        max(results, key=Tensor.numel).neg_()


def _race(contenders: list[Call], arguments: Arguments) -> list[float]:
    """Median seconds per call, interleaved, and longer where the result is close."""
    device = tensors_in(arguments)[0].device

    def clock(call: Call, repeats: int) -> float:
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return (time.perf_counter() - start) / repeats

    start = time.perf_counter()
    first = [clock(call, 1) for call in contenders]
    while time.perf_counter() - start < _WARM_UP_SECONDS:  # sleeping threads and cores wake slowly
        first = [clock(call, 1) for call in contenders]
    repeats = max(1, round(_ROUND_SECONDS / max(first)))
    times: list[list[float]] = [[] for _ in contenders]
    for done in range(1, _ROUNDS + 1):
        for call, own in zip(contenders, times, strict=True):
            own.append(clock(call, repeats))
        medians = [statistics.median(own) for own in times]
        spent, ratio = time.perf_counter() - start, max(medians) / min(medians)
        if ratio > _CLEAR_RATIO and spent > _BUDGET_SECONDS:
            break
        if done >= 3 and spent > _BUDGET_SECONDS * (1 if ratio > _CLOSE_RATIO else 5):
            break
    return medians


def _agrees(outputs: tuple[Tensor, ...], op: FusedOp, arguments: Arguments) -> bool:
    """A net for gross faults, against the reference in at least float32."""
    floats = [t.dtype for t in [*tensors_in(arguments), *outputs] if t.is_floating_point()]
    tolerance = max((torch.finfo(dtype).eps ** 0.5 / 2 for dtype in floats), default=0.0)
    widened = map_tensors(lambda t: t.float() if t.dtype in _HALVES else t, arguments)
    for got, want in zip(outputs, as_tuple(invoke(op.reference, op.spec, widened)), strict=True):
        if got.shape != want.shape:
            return False
        scale = want.nan_to_num(0, 0, 0).abs().max().item() if want.numel() else 0
        if not torch.allclose(got.to(want.dtype), want, 0, tolerance * scale, equal_nan=True):
            return False
    return True


def _is_graph_input(recipe: Any) -> bool:
    nodes = operands.nodes_in(recipe)
    node = nodes[0] if nodes else None
    while node is not None and op_name(node) in ("permute", "view", "reshape"):
        node = node.all_input_nodes[0]
    return node is not None and node.op == "placeholder"


def _hinted(arg: Any) -> Any:
    value = arg.meta["val"] if isinstance(arg, fx.Node) else arg
    return torch_private.at_hint(value) if isinstance(value, Tensor) else torch_private.hint(value)


def _fake_args(node: fx.Node) -> list[Any]:
    return [_hinted(arg) for arg in node.args]


def _fake_kwargs(node: fx.Node) -> dict[str, Any]:
    return {name: _hinted(arg) for name, arg in node.kwargs.items()}


def _bytes(tensor: Tensor) -> int:
    return (torch_private.hint(tensor.numel()) or 0) * tensor.element_size()


def _describe(values: list[Any]) -> str:
    return ", ".join(
        f"{x.dtype}{list(x.shape)} strides {list(x.stride())} on {x.device.type}"
        if isinstance(x, Tensor)
        else repr(x)
        for x in values
    )
