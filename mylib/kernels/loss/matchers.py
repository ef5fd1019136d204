"""Finding cross entropy around the `gather` that picks each target's log-probability.

The walks only propose arguments. `Term.equals` then holds each proposal against PyTorch's own loss.
"""

from collections.abc import Iterator
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from mylib.kernels.loss import rules
from mylib.registry.definition.matcher import Found, Term, holds

_BETWEEN = ("cast", "reshape")
_TO_A_LOSS = (*_BETWEEN, "mul", "where", "sum", "add")
_FARTHEST_LOSS = 12
_LONGEST_STEPS = 12


def cross_entropy(gather: Term) -> Iterator[Found]:
    for out, logits, arguments in _readings(gather):
        inner = _through_views(logits)
        for source, steps in [(logits, {}), (inner, {}), *_steps_before(inner)]:
            if _rounds_like(out, source):
                given = arguments | steps | {"upcast": out.dtype != source.dtype}
                yield Found(out, logits=source.reshape(logits.shape), **given)


def linear_cross_entropy(gather: Term) -> Iterator[Found]:
    for out, logits, arguments in _readings(gather):
        if (product := _product_behind(logits)) and _rounds_like(out, x := product["x"]):
            x = x.reshape(logits.shape[:-1] + x.shape[-1:])
            yield Found(out, **product | {"x": x}, **arguments, upcast=out.dtype != x.dtype)


def _readings(gather: Term) -> Iterator[tuple[Term, Term, dict[str, Any]]]:
    """Each loss, with the classes of its logits along the last axis."""
    for out, logits, arguments in _losses(gather):
        if len(logits.shape) > 2:
            logits = logits.permute([0, *range(2, len(logits.shape)), 1])
        yield out, logits, arguments


def _rounds_like(out: Term, source: Term) -> bool:
    """The ops give their input's dtype, or float32 for half precision."""
    return out.dtype == source.dtype or out.dtype.itemsize == 4 > source.dtype.itemsize


def _losses(gather: Term) -> Iterator[tuple[Term, Term, dict[str, Any]]]:
    scores, index = (_past(arg, *_BETWEEN) for arg in gather.args)
    weight = None
    if scores.op == "mul" and isinstance(scores.args[1], Term):
        scores, weight = (_past(arg, *_BETWEEN) for arg in scores.args)
    if scores.op != "add" or scores.args[0].op != "add":
        return
    if index.op != "where" or index.args[0].op != "ne":
        return
    logits, ignore_index = scores.args[0].args[0], index.args[0].attrs["other"]
    while logits.op == "cast" and holds(logits.dtype, logits.args[0].dtype):
        logits = logits.args[0]
    if not isinstance(ignore_index, int):
        return
    target = _past(index.args[1], "reshape").reshape(logits.shape[:1] + logits.shape[2:])
    for out in _after(gather):
        for reduction, smoothing in _guesses(out, target):
            if out.equals(_pytorchs, logits, target, weight, ignore_index, reduction, smoothing):
                yield (
                    out,
                    logits,
                    {
                        "target": target,
                        "class_weight": weight,
                        "ignore_index": ignore_index,
                        "reduction": reduction,
                        "label_smoothing": smoothing,
                    },
                )
                break


def _pytorchs(logits: Tensor, target: Tensor, weight: Any, *settings: Any) -> Tensor:
    names = "ignore_index", "reduction", "label_smoothing"
    weight = None if weight is None else weight.to(logits.dtype)
    return F.cross_entropy(logits, target, weight, **dict(zip(names, settings, strict=True)))


def _after(gather: Term) -> list[Term]:
    found = [gather]
    level = found[:]
    for _ in range(_FARTHEST_LOSS):
        users = (user for term in level for user in term.users if user.op in _TO_A_LOSS)
        level = [user for user in dict.fromkeys(users) if user not in found]
        found += level
    return found


def _guesses(out: Term, target: Term) -> Iterator[tuple[str, float]]:
    """The reduction and the smoothing that the last steps to `out` suggest."""
    last, smoothings = _past(out, *_BETWEEN), [0.0]
    if last.op == "add" and last.args[0].op == "mul":
        plain, factor = last.args[0].args
        if isinstance(factor, Term) or not 0 <= factor < 1:
            return
        # A factor that was computed at run time has been rounded to float32.
        smoothings = list(dict.fromkeys(float(f"{1 - factor:.{digits}g}") for digits in (6, 13)))
        last = _past(plain, *_BETWEEN)
    reduction = {"where": "none", "sum": "sum", "mul": "mean"}.get(last.op)
    if reduction and out.shape == (target.shape if reduction == "none" else ()):
        yield from ((reduction, smoothing) for smoothing in smoothings)


def _steps_before(logits: Term) -> Iterator[tuple[Term, dict[str, Any]]]:
    """Each term from which steps lead to the logits, the nearest first."""
    start = logits
    for _ in range(_LONGEST_STEPS):
        as_large = (x for x in start.args if isinstance(x, Term) and x.shape == start.shape)
        if start.op == "matmul" or (earlier := next(as_large, None)) is None:
            return
        for cut in (start := earlier).cuts():
            if cut.out is logits and not rules.why_not_on_logits(cut.steps, cut.operands):
                yield start, {"steps": cut.steps, "operands": cut.operands}


def _through_views(term: Term) -> Term:
    """Back past reshapes that keep the classes apart, and casts that lose nothing."""
    while term.op in _BETWEEN and term.args[0].shape[-1:] == term.shape[-1:]:
        if term.op == "cast" and not holds(term.dtype, term.args[0].dtype):
            break
        term = term.args[0]
    return term


def _product_behind(logits: Term, takes_steps: bool = True) -> dict[str, Any] | None:
    """Shifting drops the last position's logits, and so the same row of the product's input."""
    term = _through_views(logits)
    if term.op == "slice" and term.attrs["step"] == 1:
        dim, start = term.attrs["dim"], term.attrs["start"]
        whole = term.args[0]
        found = _product_behind(whole, takes_steps) if dim < len(term.shape) - 1 else None
        if found:
            x = found["x"].reshape(whole.shape[:-1] + found["x"].shape[-1:])
            return found | {"x": x.narrow(dim, start, term.shape[dim])}
    if term.op == "add" and isinstance(term.args[1], Term):
        for product in term.args:
            bias = term.other(product)
            is_row = bias.shape[-1:] == term.shape[-1:] and set(bias.shape[:-1]) <= {1}
            if product.op == "matmul" and is_row and product.shape == term.shape:
                found = _product_behind(product, takes_steps=False)
                return found and found | {"bias": bias.reshape(bias.shape[-1:])}
    if term.op == "matmul" and len(term.args[1].shape) == 2:
        return {"x": term.args[0], "weight": term.args[1].mT}
    for before, steps in _steps_before(term) if takes_steps else ():
        if found := _product_behind(before, takes_steps=False):
            return found | steps
    return None


def _past(term: Term, *ops: str) -> Term:
    while term.op in ops:
        term = term.args[0]
    return term
