"""From the profiler's events to rows and regions."""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import fx

from mylib.compile_backend import torch_private
from mylib.compile_backend.form.normalize import is_given, op_name
from mylib.compile_backend.match.sites import is_matmul, is_view
from mylib.compile_backend.report.decisions import any_layer, one_name, source_line
from mylib.tools.profile.limits import Limits
from mylib.tools.profile.marks import PREFIX, Step
from mylib.tools.profile.results import Kind, Profile, Region, Row
from mylib.tools.scaffold.outline import ORDINARY

_NAMED_OPS = 3


@dataclass
class _Timed:
    """A step, or an op that ran outside any graph. The figures are for one call of the model."""

    kind: Kind
    op: str
    nodes: list[fx.Node]
    calls: float
    ms: float
    limit_ms: float = 0

    @property
    def is_unfused(self) -> bool:
        is_product = any(map(is_matmul, self.nodes))
        return self.kind in ("inductor", "library") and not is_product


def summarise(steps: Sequence[Step], events: Any, seconds: list[float]) -> Profile:
    """`seconds` has the time of each call."""
    is_on_gpu = any(event.device_time_total for event in events)
    counts: Counter[Any] = Counter()
    spent: dict[Any, float] = defaultdict(float)
    for event in events:
        if event.device_type.name != "CPU":
            continue
        if event.name.startswith(PREFIX):
            key = steps[int(event.name.removeprefix(PREFIX))]
            # What a call takes beyond the op itself is the wrapper's and the dispatcher's.
            parts = event.cpu_children if key.is_call and event.cpu_children else [event]
        elif _is_eager_op(event):
            key, parts = event.name, [event]
        else:
            continue
        counts[key] += 1
        on_host = sum(part.cpu_time_total for part in parts)
        spent[key] += (event.device_time_total if is_on_gpu else on_host) / 1e3 / len(seconds)

    limits = Limits()
    called = {step: _called(step, limits) for step in steps if step.is_call}
    all_called = {node for nodes in called.values() for node in nodes}
    timed = []
    for step in filter(counts.__contains__, steps):
        nodes = called[step] if step.is_call else _functions(step.nodes - all_called)
        calls = counts[step] / len(seconds)
        limit_ms = 1e3 * calls * limits.seconds(nodes, step.moved_bytes)
        timed.append(
            _Timed(*_kind_and_op(step, nodes, limits), nodes, calls, spent[step], limit_ms)
        )
    eager = [name for name in counts if isinstance(name, str)]
    timed += [_Timed("eager", name, [], counts[name] / len(seconds), spent[name]) for name in eager]
    call_ms = 1e3 * sum(seconds) / len(seconds)
    regions = sorted(_regions(timed), key=lambda found: -found.ms)
    rows = sorted(_rows(timed), key=lambda row: -row.ms)
    return Profile(calls=len(seconds), call_ms=call_ms, rows=rows, regions=regions)


def _is_eager_op(event: Any) -> bool:
    def is_op(name: str) -> bool:
        return "::" in name and not name.startswith(("autograd::", "torch::"))

    outer = event.cpu_parent
    while outer is not None and not is_op(outer.name) and not outer.name.startswith(PREFIX):
        outer = outer.cpu_parent
    return outer is None and is_op(event.name)


def _functions(nodes: Collection[fx.Node]) -> list[fx.Node]:
    return sorted(node for node in nodes if node.op == "call_function")


def _called(step: Step, limits: Limits) -> list[fx.Node]:
    """A step's nodes may include those that made its operands."""
    nodes = _functions(step.nodes)
    products = [x for x in nodes if x.target in limits.ops or is_matmul(x)]
    return (products or _computing(nodes) or nodes)[-1:]


def _kind_and_op(step: Step, nodes: list[fx.Node], limits: Limits) -> tuple[Kind, str]:
    if step.is_call and nodes and (op := limits.ops.get(nodes[0].target)):
        return "mylib", op.spec.public_name
    return "library" if step.is_call else "inductor", _named(nodes)


def _rows(timed: list[_Timed]) -> Iterator[Row]:
    groups = defaultdict(list)
    for x in timed:
        groups[any_layer(_module(x.nodes)), x.kind, x.op].append(x)
    for (_, kind, op), own in groups.items():
        ms, limit_ms = sum(x.ms for x in own), sum(x.limit_ms for x in own)
        yield Row(
            module=one_name([_module(x.nodes) for x in own]),
            op=op,
            kind=kind,
            calls=round(sum(x.calls for x in own)),
            ms=ms,
            share_of_limit=limit_ms / ms if limit_ms and ms else None,
        )


def _regions(timed: list[_Timed]) -> Iterator[Region]:
    """Runs of steps between two products or kernels of ours. Equal layers make one region."""
    groups = defaultdict(list)
    for graph, run in itertools.groupby(
        timed, lambda x: x.is_unfused and x.nodes and x.nodes[0].graph
    ):
        own = list(run)
        nodes = sorted({node for x in own for node in x.nodes}) if graph else []
        if _computing(nodes):
            groups[any_layer(_module(nodes)), _named(nodes)].append((nodes, sum(x.ms for x in own)))
    for (_, ops), sites in groups.items():
        costliest = max(sites, key=lambda site: site[1])[0]
        file, line = source_line(_most_telling(costliest)[0])
        region = Region(
            where=f"{Path(file).name}:{line}" * (line > 0),
            module=one_name([_module(nodes) for nodes, _ in sites]),
            ops=ops,
            sites=len(sites),
            ms=sum(ms for _, ms in sites),
        )
        region._nodes = costliest
        yield region


def _computing(nodes: Collection[fx.Node]) -> list[fx.Node]:
    return [x for x in nodes if op_name(x) != "getitem" and not (is_given(x) or is_view(x))]


def _most_telling(nodes: list[fx.Node]) -> list[fx.Node]:
    return sorted(_computing(nodes) or nodes, key=lambda node: _short(node) in ORDINARY)


def _short(node: fx.Node) -> str:
    return op_name(node).removeprefix("prims::")


def _named(nodes: list[fx.Node]) -> str:
    names = list(dict.fromkeys(map(_short, _most_telling(nodes))))
    return ", ".join(names[:_NAMED_OPS]) + ", …" * (len(names) > _NAMED_OPS)


def _module(nodes: list[fx.Node]) -> str:
    """The one that most of the nodes belong to."""
    counts = Counter(map(torch_private.module_path, _computing(nodes) or nodes))
    return max(counts, key=counts.__getitem__, default="")
