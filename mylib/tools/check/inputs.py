"""Deriving hard inputs from an example."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor

from mylib.registry.declare.op import FusedOp
from mylib.registry.definition import examples
from mylib.registry.definition.kernel import dtype_name
from mylib.registry.lists import gathered, spread
from mylib.registry.schema.signature import Arguments, map_tensors, tensors_in
from mylib.registry.schema.specs import OpSpec, ParameterSpec
from mylib.tools.check import layouts
from mylib.tools.sharing.catalogue import describe

Change = Literal["none", "size", "layout", "dtype", "not finite", "mask", "scalar"]


_LAYOUTS = {
    "transposed": layouts.transposed,
    "sliced with a step of 2": layouts.sliced,
    "with padded rows": layouts.padded,
    "at an offset in memory": layouts.offset,
    "expanded along the first axis": layouts.expanded,
}


@dataclass(frozen=True)
class Case:
    spec: OpSpec
    change: Change
    label: str
    values: Arguments
    layout: Callable[[Tensor], Tensor] = layouts.contiguous
    original: Case | None = None

    def arguments(self, device: str = "cpu") -> Arguments:
        """New tensors on every call."""
        return map_tensors(lambda x: self.layout(x.detach().to(device)), self.values)

    def __str__(self) -> str:
        return f"{self.label}: {describe(self.spec, self.values)}"


def derived(example: Case, dtypes: Sequence[torch.dtype]) -> Iterator[Case]:
    """The reference or a kernel's `supports` may refuse any of these."""
    values = example.values

    def case(change: Change, label: str, values: Arguments, **layout: Any) -> Case:
        return Case(example.spec, change, label, values, original=example, **layout)

    for label, layout in _LAYOUTS.items():
        yield case("layout", label, values, layout=layout)
    for p in example.spec.parameters:
        for value in _other_values(p, values):
            change: Change = "size" if p.kind == "tensor" else "scalar"
            yield case(change, f"with {p.name}={value!r}", values | {p.name: value})
    sizes = [size for size in examples.sizes_in(values) if size > 1]
    yield case("size", "one element", examples.resized(values, dict.fromkeys(sizes, 1)))
    for size in sizes:
        for other in (0, 1, 7, 129):
            label = "empty" if other == 0 else f"with axes of {other} in place of {size}"
            yield case("size", label, examples.resized(values, {size: other}))
    for dtype in dtypes:
        if dtype != tensors_in(values)[0].dtype:
            yield case("dtype", f"in {dtype_name(dtype)}", examples.converted(values, dtype))
    for name, x in (entries := spread(values)).items():
        if isinstance(x, Tensor) and x.is_floating_point() and x.numel():
            for special in (math.nan, math.inf, -math.inf):
                planted = layouts.contiguous(x)
                planted.view(-1)[min(1, x.numel() - 1)] = special
                yield case(
                    "not finite", f"with {special} in `{name}`", gathered(entries | {name: planted})
                )


def resampled(op: FusedOp, case: Case) -> Case:
    """At other sizes, an example's own elements may not be valid values."""
    try:
        return replace(case, values=op.with_own_samples(case.values))
    except Exception:  # it has none for these sizes, so the reference decides
        return case


def _other_values(p: ParameterSpec, arguments: Arguments) -> list[Any]:
    value = arguments[p.name]
    if p.holds_tensors:
        return [None] if p.optional and value is not None else []
    rank = tensors_in(arguments)[0].ndim
    if p.choices:
        values: list[Any] = list(p.choices)
    elif p.traits.container is None:
        values = p.traits.neighbours(value, rank)
    else:  # one member at a time, so that a kernel cannot take one for another
        value = value and tuple(value)
        values = [
            (*value[:index], other, *value[index + 1 :])
            for index, member in enumerate(value or ())
            for other in p.traits.neighbours(member, rank)
        ]
    return [x for x in dict.fromkeys(values + [None] * p.optional) if x != value]
