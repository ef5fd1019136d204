"""Guessing the operands and results of a recurrence. A trace of the reference decides."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import Any

from mylib.kernels.matmul.formats.reading import without
from mylib.registry.definition.matcher import Found, Term

_PAD = "constant_pad_nd"


def state_space(so_far: Term) -> Iterator[Found]:
    """From the sum of `A * dt` within each chunk."""
    padded = without(so_far.args[0], "permute", "reshape")
    if len(so_far.shape) != 4 or padded.op != _PAD or not _is_product(padded.args[0]):
        return
    A, dt = sorted(padded.args[0].args, key=lambda term: len(term.shape))
    total = _after(so_far, lambda y: y.op == "add" and len(y.shape) == 5)
    start = _after(so_far, lambda y: y.op == "cat")
    if total is None or start is None or len(dt.shape) != 3:
        return
    inputs = [pad.args[0] for pad in _pads_before(total, start.args[0]) if len(pad.shape) == 4]
    narrow = dt.args[0] if dt.op == "cast" else dt
    dt, by_step = narrow, narrow.reshape((*dt.shape, 1)).cast(dt.dtype)
    for written in (y for y in inputs if _is_product(y) and by_step in y.args):
        x, keys = written.other(by_step), [_by_group(y) for y in inputs if y is not written]
        given = {"x": x, "dt": dt, "A": A, "chunk": so_far.args[0].shape[-1]}
        if start.args[0].op != "full":
            given["initial"] = start.args[0].reshape((start.shape[0], *start.shape[2:]))
        last = _after(start, lambda y: y.op == "select" and len(y.shape) == 4)
        ends = [last] if last and last.shape[1:] == start.shape[2:] else []
        for (y, D), (B, C) in itertools.product(
            _skipped(total, x), itertools.permutations(keys, 2)
        ):
            for state in (ends, []) if ends else ([],):
                yield Found(y, *state, B=B, C=C, D=D, **given)


def _skipped(total: Term, x: Term) -> Iterator[tuple[Term, Term | None]]:
    """Each result of the shape of `x`, and any factor of `x` that was added to it."""
    for flat in _users(total, "reshape"):
        sums: list[tuple[Term, Any]] = [(flat, None)]
        for y in _users(flat, "add"):
            if _is_product(skip := y.other(flat)):
                sums += [(y, _vector(D)) for D in skip.args if _vector(D)]
        for y, D in sums:
            cut = _users(y, "slice") or [y]
            yield from ((each, D) for each in cut if each.shape[2:] == x.shape[2:])


def state_space_step(decay: Term) -> Iterator[Found]:
    """From `exp(dt * A)`."""
    if len(decay.shape) != 4 or not _is_product(decay.args[0]):
        return
    A, dt = sorted(decay.args[0].args, key=lambda term: len(term.shape))
    new = _after(decay, lambda y: y.op == "add", depth=2)
    read = new and _after(new, lambda y: y.op == "matmul", depth=3)
    if new is None or read is None or not _has_two_tensors(new):
        return
    kept, added = (without(y, "cast") for y in new.args)
    if not _is_product(kept) or not _is_product(added):
        return
    state, (scaled, x) = without(kept.args[0], "cast"), added.args
    if not _is_product(scaled) or len(x.shape) != 4 or not _vector(A):
        return
    steps = decay.shape[:3]
    B, C = (_of_groups(y, decay.shape) for y in (scaled.args[1], read.args[1]))
    given = {"x": x.reshape(steps), "dt": without(dt, "cast").reshape(steps), "A": _vector(A)}
    for y in (y for y in _shapes_of(read) if y.shape == steps):
        results: list[tuple[Term, Any]] = [(y, None)]
        for total in _users(y, "add"):
            if _is_product(skip := total.other(y)):
                results += [(total, _vector(D)) for D in skip.args if _vector(D)]
        for out, D in results:
            yield Found(out, new.cast(state.dtype), B=B, C=C, state=state, D=D, **given)


def gated_delta(written: Term) -> Iterator[Found]:
    """From the solution for the values, which is the one whose right side has no decay."""
    system, right = written.args
    scaled = without(right, "reshape")
    if len(written.shape) != 5 or not _is_product(system) or not _is_product(scaled):
        return
    first = _after(written, lambda y: y.op == "select_scatter")
    correction = _after(written, lambda y: y.op == "add", depth=2)
    if correction is None or not _has_two_tensors(correction):
        return
    old = without(correction.args[1], "mul")
    value, beta = (without(y, "reshape") for y in scaled.args)
    if not first or old.op != "matmul" or (value.op, beta.op) != (_PAD, _PAD):
        return
    start = old.args[1]
    others = [pad.args[0] for pad in _pads_before(first, start) if pad not in (value, beta)]
    given = {"value": value.args[0], "beta": beta.args[0], "chunk": right.shape[3]}
    shape = (*written.shape[:2], start.shape[-2], written.shape[-1])
    if without(start, "reshape").op != "full":
        given["initial"] = start.reshape(shape)
    out, state = first, _next_state(start.reshape(shape))
    while later := _users(out, "select_scatter"):
        out, state = later[0], state and _next_state(state)
    keys = itertools.permutations([y for y in others if len(y.shape) == 4], 2)
    ends = [y for flat in _users(out, "reshape") for y in _users(flat, "slice") or [flat]]
    logs = [y for y in others if len(y.shape) == 3]
    for y, (query, key), log_decay in itertools.product(ends, keys, logs):
        for last in ([state], []) if state else ([],):
            yield Found(y, *last, query=query, key=key, log_decay=log_decay, **given)


def _next_state(state: Term) -> Term | None:
    return next((y for kept in _users(state, "mul") for y in _users(kept, "add")), None)


def gated_delta_step(decay: Term) -> Iterator[Found]:
    """From `exp(log_decay)`."""
    kept = _after(decay, lambda y: y.op == "mul" and len(y.shape) == 4, depth=2)
    if len(decay.shape) != 2 or kept is None or not _is_product(kept):
        return
    for new in _users(kept, "add"):
        added, read = new.other(kept), _after(new, lambda y: y.op == "sum", depth=2)
        if not read or not _is_product(added) or not _is_product(read.args[0]):
            continue
        correction = without(added.args[1], "reshape")
        if not _is_product(correction) or correction.args[0].op != "add":
            continue
        (difference, beta), keys = correction.args, kept.shape[:3]
        operands = {
            "query": (read.args[0].other(new), keys),
            "key": (added.args[0], keys),
            "value": (difference.args[0], difference.shape),
            "beta": (beta, decay.shape),
        }
        if all(_has_elements_of(term, shape) for term, shape in operands.values()):
            given = {name: term.reshape(shape) for name, (term, shape) in operands.items()}
            given |= {"log_decay": decay.args[0], "state": kept.args[0]}
            yield from (Found(y, new, **given) for y in _users(read, "reshape"))


def _is_product(term: Any) -> bool:
    return isinstance(term, Term) and term.op == "mul" and _has_two_tensors(term)


def _has_two_tensors(binary: Term) -> bool:
    """And no number."""
    return all(isinstance(arg, Term) for arg in binary.args)


def _has_elements_of(term: Term, shape: tuple[Any, ...]) -> bool:
    return [n for n in term.shape if n != 1] == [n for n in shape if n != 1]


def _users(term: Term, op: str) -> list[Term]:
    return [user for user in term.users if user.op == op]


def _shapes_of(product: Term) -> list[Term]:
    return [product, *_users(product, "reshape")]


def _vector(term: Term) -> Term | None:
    """The vector that was broadcast to this term."""
    term = without(term, "reshape", "expand", "cast")
    return term if len(term.shape) == 1 else None


def _by_group(by_head: Term) -> Term:
    """What `repeat_interleave` made this [batch, length, heads, size] of."""
    if by_head.op != "reshape" or by_head.args[0].op != "expand":
        return by_head
    once = by_head.args[0].args[0]
    shape = (*by_head.shape[:2], *once.shape[2:3], *by_head.shape[3:])
    return once.reshape(shape) if _has_elements_of(once, shape) else by_head


def _of_groups(by_head: Term, state: tuple[Any, ...]) -> Term | None:
    """The same for one token, in any shape."""
    spread = without(by_head, "reshape")
    once = spread.args[0] if spread.op == "expand" else spread
    groups = spread.shape[1] if spread.op == "expand" and len(spread.shape) == 4 else state[1]
    shape = (state[0], groups, state[3])
    return once.reshape(shape) if _has_elements_of(once, shape) else by_head


def _after(start: Term, wanted: Callable[[Term], bool], depth: int = 12) -> Term | None:
    """The nearest such term."""
    seen, level = {start}, [start]
    for _ in range(depth):
        level = list(dict.fromkeys(y for term in level for y in term.users if y not in seen))
        seen.update(level)
        if found := next(filter(wanted, level), None):
            return found
    return None


def _pads_before(end: Term, start: Term, most: int = 256) -> list[Term]:
    """Those at which the walk upstream ends, if it does not go behind the first state."""
    seen, pads = [end], []
    for term in seen:
        if term.op == _PAD:
            pads.append(term)
        elif term is not start and len(seen) < most:
            seen += [x for x in dict.fromkeys(term.args) if isinstance(x, Term) and x not in seen]
    return pads
