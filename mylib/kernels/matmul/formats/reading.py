"""Pieces of the formats' spellings in a graph."""

from collections.abc import Callable, Collection
from typing import Any

import torch

from mylib.registry.definition.matcher import Term

_FARTHEST = 48  # terms
_GIVEN = ("input", "opaque", "mylib_runtime::snapshot")


def stored_behind(term: Any, dtypes: Collection[torch.dtype]) -> Term | None:
    """The tensor of bytes that `term` is a cast of, whether it was transposed before or after."""
    if isinstance(term, Term) and term.op == "permute" and len(term.shape) == 2:
        stored = stored_behind(term.args[0], dtypes)
        return stored and stored.mT
    while isinstance(term, Term) and term.op == "cast" and holds_bytes(term.dtype):
        term = term.args[0]
        if term.dtype in dtypes:
            return term
    return None


def holds_bytes(dtype: torch.dtype) -> bool:
    """Any int8, any difference of two, and any 8-bit float."""
    return dtype.is_floating_point and dtype.itemsize > 1


def without(term: Term, *ops: str) -> Term:
    while term.op in ops:
        term = term.args[0]
    return term


def nearest_before(term: Term, wanted: Callable[[Term], bool]) -> Term | None:
    """The search stops at any product, which belongs to an earlier layer."""
    found = [term]
    for each in found:
        if wanted(each):
            return each
        if len(found) < _FARTHEST and each.op != "matmul":
            found += [x for x in each.args if isinstance(x, Term) and x not in found]
    return None


def inputs_behind(term: Term) -> list[Term]:
    """The graph's inputs from which a weight is decoded, if that takes few steps."""
    found = [term]
    for each in found:
        if len(found) > _FARTHEST or each.op == "matmul":
            return []
        if each.op not in _GIVEN:
            found += [x for x in dict.fromkeys(each.args) if isinstance(x, Term) and x not in found]
    return [each for each in found if each.op in _GIVEN]
