"""One op's kernels against its compiled reference, over a range of sizes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import torch
from pydantic import BaseModel

from mylib.compile_backend.select.agreement import positional_reference
from mylib.registry import torch_private
from mylib.registry.declare.op import FusedOp
from mylib.registry.definition import examples
from mylib.registry.schema.signature import Arguments, map_tensors, tensors_in
from mylib.registry.text import table
from mylib.tools.bench import compare
from mylib.tools.bench.results import Benchmark
from mylib.tools.errors import BadInput
from mylib.tools.sharing import catalogue

_LONGEST_KEPT = 4  # shorter axes are batches and heads


class Sweep(BaseModel):
    format: Literal[1] = 1
    op: str
    sizes: list[int]
    results: list[Benchmark]

    def __str__(self) -> str:
        rows = [("size", "eager, ms", "Inductor, ms", "mylib, ms", "vs Inductor", "arguments")]
        for size, result in zip(self.sizes, self.results, strict=True):
            eager, inductor, ours = (
                f"{t.median_ms:.3g} ({t.low_ms:.3g} to {t.high_ms:.3g})"
                for t in result.timings.values()
            )
            rows.append((str(size), eager, inductor, ours, f"{result.speedup:.2f}x", result.name))
        return f"{self.op} on {self.results[0].machine}\n{table(rows)}"

    def plot(self, file: Path) -> None:
        from matplotlib.figure import Figure

        figure = Figure(figsize=(9, 3.6), layout="constrained")
        times, ratios = figure.subplots(1, 2)
        for who in self.results[0].timings:
            timings = [result.timings[who] for result in self.results]
            times.loglog(self.sizes, [t.median_ms for t in timings], "o-", label=who)
            bounds = [t.low_ms for t in timings], [t.high_ms for t in timings]
            times.fill_between(self.sizes, *bounds, alpha=0.2)
        times.set(xlabel="size", ylabel="ms")
        times.legend()
        ratios.semilogx(self.sizes, [result.speedup for result in self.results], "o-", color="C2")
        ratios.axhline(1, color="black", linewidth=0.8)
        ratios.set(xlabel="size", ylabel="speed relative to Inductor", ylim=(0, None))
        for axes in (times, ratios):
            axes.set_xticks(self.sizes, list(map(str, self.sizes)))
            axes.set_xticks([], minor=True)
        figure.suptitle(f"{self.op} on {self.results[0].machine}", fontsize=10, parse_math=False)
        figure.savefig(file)


def sweep(
    op: FusedOp,
    sizes: Sequence[int],
    fixed: Mapping[int, int],
    dtype: torch.dtype,
    device: str,
    seconds: float,
) -> Sweep:
    """The first example's long axes take each size in turn, but for those in `fixed`."""
    example = examples.converted(op.examples()[0], dtype)
    own = examples.sizes_in(example)
    for size in fixed.keys() - own:
        raise BadInput(
            f"The example has no axis of {size}: {catalogue.describe(op.spec, example)}."
        )
    swept = [size for size in own if size > _LONGEST_KEPT] or own
    results = []
    for size in sizes:
        arguments = examples.resized(example, dict.fromkeys(swept, size) | dict(fixed))
        arguments = op.with_own_samples(arguments)
        results.append(
            _race(op, map_tensors(lambda x: x.to(device), arguments), seconds / len(sizes))
        )
    return Sweep(op=op.name, sizes=list(sizes), results=results)


def _race(op: FusedOp, arguments: Arguments, seconds: float) -> Benchmark:
    name = catalogue.describe(op.spec, arguments)
    own, given = (op.in_full_form(arguments) if not op.kernels else None) or (op, arguments)
    kernels = [kernel for kernel in own.kernels if kernel.serves(tensors_in(given)[0].device)]
    with torch_private.faked(given) as fakes:
        reasons = [kernel.why_unsupported(fakes) for kernel in kernels]
    if None not in reasons:
        why = "; ".join(filter(None, reasons)) or "it has none for this device"
        raise BadInput(f"No kernel of {op.name} takes {name}: {why}.")

    def direct(*args: Any) -> Any:
        return op(*args)

    options = {"mylib.strict": True, "mylib.only": [op.name]}
    return compare(
        name, positional_reference(op), direct, [*arguments.values()], {}, options, seconds
    )
