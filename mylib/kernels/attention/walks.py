"""Finding attention with steps: between a product and its softmax, or in the mask of SDPA."""

import math
from collections.abc import Iterator

import torch

from mylib.kernels.attention import dropout, matchers
from mylib.kernels.attention.peeling import is_as_fast_as_masks, peeled
from mylib.kernels.attention.scores import Frame
from mylib.kernels.kit import steps as kit
from mylib.registry.definition.matcher import Cut, Found, Term
from mylib.registry.steps.expression import step
from mylib.registry.steps.syntax import parse, spell


def by_hand(product: Term) -> Iterator[Found]:
    for cut in product.cuts():
        for softmax in list(cut.out.users):
            if softmax.op in matchers.SOFTMAXES:
                yield from _around(softmax, product, cut)


def library_call(call: Term) -> Iterator[Found]:
    if len(call.args) < 4:
        return
    query, key, _, mask = call.args
    mask = matchers.before_alignment(mask)
    while mask.op == "reshape" and _pads(mask):
        mask = mask.args[0]
    side = mask.as_steps((*query.shape[:-1], key.shape[-2]))
    cut = side and kit.chained(Cut(mask, "x + y", []), y=side)
    if cut is None or not kit.has_positions(cut.steps) or _overflows(cut, mask.dtype):
        return
    scoring = peeled(_by_distance(cut, query), is_safe=True)
    if scoring is None or not is_as_fast_as_masks(scoring["steps"]):
        return
    for found in matchers.library_call(call):
        if isinstance(found, Found):
            yield Found(*found.outputs, **found.arguments | {"bias": None, "keep": None} | scoring)


def _pads(view: Term) -> bool:
    """Whether it only adds leading axes of size 1."""
    inner = view.args[0].shape
    return view.shape == (1,) * (len(view.shape) - len(inner)) + inner


def _around(softmax: Term, product: Term, cut: Cut) -> Iterator[Found]:
    shape = softmax.shape
    if softmax.attrs["dim"] != len(shape) - 1 or product.shape[-2:] != shape[-2:]:
        return
    product = product.reshape(shape)
    if product.op != "matmul" or _overflows(cut, product.dtype):
        return
    query, key = product.args[0], product.args[1].mT
    scoring = peeled(_by_distance(cut, query), softmax.op == "_safe_softmax")
    if scoring is None:
        return
    gains = kit.has_positions(cut.steps) and is_as_fast_as_masks(scoring["steps"])
    plain = None if gains else matchers.scoring_of(softmax)
    if plain is not None and ("softcap" not in plain[1] or dropout.after(softmax) is None):
        return  # the matchers without steps find this as well
    scoring |= {"query": query, "key": key, "scale": scoring.get("scale", 1.0)}
    if frame := Frame.plain(softmax):
        yield from (
            x for x in matchers.with_values(softmax, frame, scoring) if isinstance(x, Found)
        )


def _by_distance(cut: Cut, query: Term) -> Cut:
    """A single query has no `row` in its steps, so a window would not show as one."""
    if query.shape[-2] != 1:
        return cut
    distance = step("sub", step("col"), step("row"))
    return cut._replace(steps=spell(parse(cut.steps).given({"col": distance})))


def _overflows(cut: Cut, dtype: torch.dtype) -> bool:
    """Whether eager may turn a number into an infinity, as -1e9 in float16."""
    numbers = (abs(value.number) for value in parse(cut.steps).steps)
    return any(torch.finfo(dtype).max < number < math.inf for number in numbers)
