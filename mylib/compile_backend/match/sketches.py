"""Sketches: an op's patterns as traced on its examples, one for each variant.

A sketch finds an op's operands by structure alone. It says nothing of shapes, dtypes or constants.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from mylib.compile_backend import torch_private
from mylib.compile_backend.match import scalars
from mylib.compile_backend.match.patterns import Pattern, trace, upstream
from mylib.registry import examples, traces
from mylib.registry.fingerprint import fingerprint
from mylib.registry.lists import on_entries, spread
from mylib.registry.op import FusedOp
from mylib.registry.signature import Arguments, invoke, map_tensors


@dataclass(frozen=True, eq=False)
class Sketch:
    op: FusedOp
    spelling: Callable[..., Any]
    arguments: Arguments
    """By entry: fake tensors, this variant's choices, and probe values for the numbers."""
    pattern: Pattern

    def numbers(self, *kinds: str) -> dict[str, Any]:
        """The probe values of the parameters of these kinds that the variant leaves open."""
        return {
            p.name: self.arguments[p.name]
            for p in self.op.spec.parameters
            if p.kind in kinds and not p.choices and self.arguments[p.name] is not None
        }


_known: dict[FusedOp, tuple[str, list[Sketch]]] = {}


def sketches(op: FusedOp) -> list[Sketch]:
    # A matcher replaces the reference.
    spellings = op.spellings[1:] if op.matchers else op.spellings
    if not spellings:
        return []
    version = fingerprint(*spellings, traces.digest_of(op))  # what they read may have changed
    if op not in _known or _known[op][0] != version:
        _known[op] = version, _trace_all(op, spellings)
    return _known[op][1]


def _trace_all(op: FusedOp, spellings: list[Callable[..., Any]]) -> list[Sketch]:
    with torch_private.outside_tracing():
        variants = examples.variants(op.spec, op.examples(), scalars.probe, torch.Tensor.dim)
    distinct: dict[Any, Sketch] = {}
    failures = []
    with torch_private.fresh_fake_mode():
        for spelling, arguments in itertools.product(spellings, variants):
            fakes = map_tensors(lambda t: torch.empty(t.shape, dtype=t.dtype), arguments)
            try:
                pattern = trace(on_entries(partial(invoke, spelling, op.spec)), spread(fakes))
            except Exception as problem:  # a reference may refuse some combinations of choices
                failures.append(problem)
                continue
            choices = [
                fakes[p.name] if p.traits.matching == "kept" or p.choices else fakes[p.name] is None
                for p in op.spec.parameters
            ]
            structure = [term.op for term in upstream(*pattern.outputs)]
            distinct.setdefault(
                (spelling, *choices, *structure), Sketch(op, spelling, spread(fakes), pattern)
            )
    if not distinct:
        raise RuntimeError(
            f"the reference of {op.name} cannot be traced ({failures[0]}); "
            "declare it with match=False"
        )
    return list(distinct.values())
