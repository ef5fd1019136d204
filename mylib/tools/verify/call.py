"""Running the user's call on copies of its tensors, and collecting all that it gives or changes."""

from __future__ import annotations

import contextlib
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mylib.numerics.gradients import upstream_like
from mylib.numerics.measures import is_inexact
from mylib.registry.schema.signature import Arguments
from mylib.tools import torch_private
from mylib.tools.models.calls import compiled_within
from mylib.tools.models.reach import Reach
from mylib.tools.verify.copies import Copier
from mylib.tools.verify.randomness import Generators

OUTPUT, MUTATED, GRADIENT = "output", "mutated ", "gradient of "
"""How the names of a call's results start."""

Wrap = Callable[[Callable[..., Any]], contextlib.AbstractContextManager[Callable[..., Any]]]


@dataclass
class Results:
    values: dict[str, Any] = field(default_factory=dict)
    """Tensors, and the plain values among the outputs."""
    unchanged: dict[str, Tensor] = field(default_factory=dict)
    """What stands for a name that another run has: an input's first value."""


class Call:
    def __init__(
        self, model: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> None:
        self._parts: list[Any] = [model, list(args), dict(kwargs)]
        self._reach = self._look()
        self._copier = Copier(self._reach.tensors())
        self.memory = self._copier.memory
        self.generators = Generators(self._reach.objects.values())
        # The options are those with which the model was compiled already.
        self._uncompiled, self.options = compiled_within(self._reach)
        self._has_own_backward: bool | None = None
        """A whole training step has, and leaves no graph to differentiate."""

    def run(self, memory: Arguments, wrap: Wrap = contextlib.nullcontext) -> Results:
        """Calls what `wrap` makes of the model, with its tensors holding `memory`."""
        copies = self._copier.copy(memory)
        arrays = {id(x): x.copy() for x in self._reach.leaves.values() if type(x) is np.ndarray}
        swaps = self._uncompiled | arrays | {key: copy for key, (copy, _) in copies.items()}
        first = self._copier.views(memory)
        starts = {id(copies[key][0]): values for key, values in first.items()}
        results = Results()
        with self.generators.rewound(), self._reach.swapped(lambda x: swaps.get(id(x), x)):
            before = self._look().tensors()
            writes = {id(x): torch_private.times_written(x) for x in before.values()}
            results.unchanged = {MUTATED + p: starts.get(id(x), x) for p, x in before.items()}
            gradient_holders = {id(copy): leaf for copy, leaf in copies.values()}
            leaves = {p: gradient_holders.get(id(x), x) for p, x in _once(before).items()}
            leaves = {path: x for path, x in leaves.items() if x.requires_grad}
            reached: list[Tensor] = []
            for x in leaves.values() if self._has_own_backward is None else ():
                x.register_hook(reached.append)  # in the first run only, which is eager
            model, args, kwargs = self._parts
            try:
                with wrap(model) as function:
                    output = function(*args, **kwargs)
                    values = dict(Reach({OUTPUT: output}, through_code=False).leaves)
                    for path, x in self._look().tensors().items():
                        kept = before.get(path) is x and _equal(x, starts.get(id(x), x))
                        if not kept or torch_private.times_written(x) != writes[id(x)]:
                            values[MUTATED + path] = x
                    # The backward pass may write too, as when a checkpoint runs a batch norm again.
                    results.values = {name: _kept(x) for name, x in values.items()}
                    if self._has_own_backward is None:
                        self._has_own_backward = bool(reached)
                    own = self._has_own_backward
                    results.values |= _accumulated(leaves) if own else _gradients(values, leaves)
            finally:
                torch.clear_autocast_cache()
        return results

    def _look(self) -> Reach:
        model, args, kwargs = self._parts
        return Reach({"args": args, "kwargs": kwargs, "model": model, "call": self._parts})


def _once(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Tied weights go by their first name."""
    paths = {id(x): path for path, x in reversed(tensors.items())}
    return {path: x for path, x in tensors.items() if paths[id(x)] == path}


def _equal(a: Tensor, b: Tensor) -> bool:
    if a.layout != torch.strided or a.is_meta or type(a.detach()) is not Tensor:
        return True  # these may lack the ops, so only their count of writes tells
    return a.shape == b.shape and (
        torch.equal(a, b) or bool(((a == b) | (a != a) & (b != b)).all())
    )


def _kept(value: Any) -> Any:
    if isinstance(value, float):  # as from `item()`, so no more precise than a tensor
        return torch.tensor(value, dtype=torch.float32)
    if isinstance(value, np.ndarray | np.generic):
        return torch.tensor(value) if value.dtype.kind in "biufc" else value.tolist()
    if not isinstance(value, Tensor):
        return value if type(value).__module__ == "builtins" else repr(value)
    return value.detach().clone() if value.layout == torch.strided else value.detach().to_dense()


def _accumulated(leaves: dict[str, Tensor]) -> dict[str, Tensor]:
    return {GRADIENT + path: x.grad.to_dense() for path, x in leaves.items() if x.grad is not None}


def _gradients(values: dict[str, Any], leaves: dict[str, Tensor]) -> dict[str, Tensor]:
    live = {
        name: y
        for name, y in values.items()
        if isinstance(y, Tensor) and y.requires_grad and is_inexact(y) and y.grad_fn is not None
    }
    if not live or not torch.is_grad_enabled():
        return {}
    known = set(map(id, leaves.values()))
    others = [x for x in _leaves_behind(list(live.values())) if id(x) not in known]
    leaves |= {f"an unnamed tensor {list(x.shape)}, number {n}": x for n, x in enumerate(others, 1)}
    earlier = [(x, x.grad) for x in leaves.values()]
    try:
        for x in leaves.values():
            x.grad = None
        with torch_private.without_autocast():
            upstream = [_upstream(name, y) for name, y in live.items()]
            torch_private.backward_under_modes(list(live.values()), upstream)
        return _accumulated(leaves)
    finally:
        for x, grad in earlier:
            x.grad = grad


def _leaves_behind(outputs: list[Tensor]) -> Iterator[Tensor]:
    seen = set()
    waiting: list[Any] = [y.grad_fn for y in outputs]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            waiting += [source for source, _ in node.next_functions]
            if hasattr(node, "variable"):
                yield node.variable


def _upstream(name: str, like: Tensor) -> Tensor:
    """By its name, since another run may have other outputs before it."""
    return upstream_like([like], seed=zlib.crc32(name.encode()))[0]
