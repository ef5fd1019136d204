"""Finding dropout on attention's weights."""

from typing import Any, NamedTuple

import torch

from mylib.kernels.attention.readings import casts_of
from mylib.registry.definition.matcher import Term
from mylib.registry.steps import rng


class Dropout(NamedTuple):
    out: Term
    seeds: Term
    rate: float
    dtypes: tuple[torch.dtype, ...]
    """Those that the weights have passed through."""


def after(softmax: Term) -> Dropout | None:
    """As the backend spells it, from seeds."""
    for weights, dtypes in casts_of(softmax):
        for masked in (user for user in weights.users if user.op == "mul"):
            kept = _before_casts(masked.other(weights))
            if not isinstance(kept, Term) or kept.op != "ge" or kept.args[0].op != rng.TERM:
                continue
            (first, second, _), rate = kept.args[0].args, kept.attrs["other"]
            # `equals` allows a rounding to the weights' dtype, which would change a seed's mask.
            is_pair = first.op == second.op == "slice" and first.args[0] is second.args[0]
            for out in masked.users if is_pair and isinstance(rate, float) else ():
                if out.equals(rng.dropped_in_graph, weights, first.args[0], rate):
                    return Dropout(out, first.args[0], rate, dtypes)
    return None


def is_inductors(term: Term, steps: int = 4) -> bool:
    """Whether the weights are multiplied by a mask of other random numbers."""
    for user in term.users:
        if user.op == "native_dropout" or (user.op == "mul" and _is_random(user.other(term))):
            return True
        if steps and user.op in ("cast", "where") and is_inductors(user, steps - 1):
            return True
    return False


def _is_random(term: Any) -> bool:
    while isinstance(term, Term) and term.op in ("cast", "gt"):
        term = term.args[0]
    return isinstance(term, Term) and "rand" in term.op


def _before_casts(term: Any) -> Any:
    while isinstance(term, Term) and term.op == "cast":
        term = term.args[0]
    return term
