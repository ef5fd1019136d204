"""What a user's functions compute just now, for cache keys.

A reference may take a number from anywhere: an object, a property, the environment. So it is run
on fake tensors, and each ATen call is noted with its constants. No graph is built.
"""

from __future__ import annotations

import functools
import hashlib
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mylib.registry import torch_private
from mylib.registry.definition import examples
from mylib.registry.definition.op import Definition
from mylib.registry.fingerprint import digest, is_own
from mylib.registry.lists import floats_among
from mylib.registry.schema.signature import Arguments, as_tuple, invoke, map_tensors
from mylib.registry.schema.specs import BUILT_IN

Run = Callable[[Arguments], Any]

_by_compile: weakref.WeakKeyDictionary[Any, dict[Definition, str]] = weakref.WeakKeyDictionary()


def digest_of(op: Definition) -> str:
    """Of the op's spellings, fake and autocast functions, `saves` and `backward`.

    One compile asks many times, and is answered from one trace.
    """
    if not (runs := _runs(op)):
        return ""
    compilation = torch_private.current_compile()
    known = {} if compilation is None else _by_compile.setdefault(compilation, {})
    if op not in known:
        known[op] = _trace(op, runs)
    return known[op]


def _runs(op: Definition) -> list[Run]:
    def counts(function: Any) -> bool:
        is_built_in = op.spec.namespace == BUILT_IN and is_own(function)
        return function is not None and not is_built_in

    functions: Any = filter(counts, [*op.spellings, op.fake_function, op.autocast_function])
    runs: list[Run] = [functools.partial(invoke, function, op.spec) for function in functions]
    if any(companion and counts(companion.declared) for companion in (op.saving, op.gradient)):
        runs.append(functools.partial(_training_step, op))
    return runs


def _training_step(op: Definition, inputs: Arguments) -> Any:
    needs_grad = floats_among(inputs)
    saved: tuple[Tensor | None, ...] = ()
    if op.saving is not None:
        saved = op.saving.convention.saved(op.saving.convention.arguments(inputs, needs_grad))
    if op.gradient is None:
        return saved
    outputs = as_tuple(op.registration.fake(inputs))
    grads = [y.new_empty(y.shape) for y in outputs]
    later = op.gradient.convention.arguments(grads, [*inputs.values()], outputs, saved, needs_grad)
    return saved, invoke(op.gradient.reference, op.gradient.spec, later)


def _trace(op: Definition, runs: list[Run]) -> str:
    notes = _Notes()
    with torch_private.afresh():
        try:
            variants = examples.variants(op.spec, op.examples(), _probe, _layout)
        except Exception as problem:  # a key must not fail a graph that never meets the op
            return type(problem).__name__
        with torch_private.watched_fake_mode(notes.add):
            for variant in variants:
                fakes = map_tensors(lambda x: torch.empty(x.shape, dtype=x.dtype), variant)
                for run in runs:
                    try:
                        notes.add("gives", run(fakes))
                    except Exception as problem:  # what cannot be traced is in no compiled graph
                        notes.add("raises", type(problem).__name__)
    return digest(*notes.lines)


def _probe(position: int) -> float:
    """Not the example's value, which could be a zero that hides a factor."""
    return 0.37 + position / 7


def _layout(x: Tensor) -> tuple[Any, ...]:
    return x.shape, x.dtype


class _Notes:
    """Calls as text, in which a tensor is the number of its first appearance."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._names: dict[int, tuple[str, Tensor]] = {}  # held, so that no id is used again

    def add(self, *values: Any) -> None:
        self.lines.append(self._text(values))

    def _text(self, value: Any) -> str:
        if isinstance(value, dict):
            value = list(value.items())
        if isinstance(value, tuple | list):
            return f"({', '.join(map(self._text, value))})"
        if not isinstance(value, Tensor):
            return str(value) if type(value).__repr__ is not object.__repr__ else "object"
        if id(value) not in self._names:
            name = f"%{len(self._names)} {_layout(value)} {_checksum(value)}"
            self._names[id(value)] = name, value
        return self._names[id(value)][0]


def _checksum(x: Tensor) -> str:
    """Of a constant's values. Other tensors have none."""
    if torch_private.is_fake(x) or x.is_meta:
        return ""
    with torch_private.afresh():
        dense = x.detach().to_dense().cpu().resolve_conj().resolve_neg()
        flat = torch.empty(x.numel(), dtype=x.dtype).copy_(dense.flatten())
        return hashlib.sha256(flat.view(torch.uint8).numpy().data).hexdigest()
