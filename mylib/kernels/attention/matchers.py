"""Finding attention: as PyTorch's own call, or written out around a softmax."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

from mylib.kernels.attention import dropout, readings
from mylib.registry.definition.matcher import Found, Term, holds

SOFTMAXES = ("softmax", "_safe_softmax")


def library_call(call: Term) -> Iterator[Found | str]:
    if call.attrs["dropout_p"]:
        yield "it has dropout, which PyTorch's own kernel draws"
        return
    if any(user.attrs["1"] != 0 for user in call.users):
        yield "the backward pass needs its row statistics"
        return
    query, key, value, *mask = call.args
    # Of CUDA's kernels, flash attention aligns a causal mask to the last key.
    is_flash = "return_debug_mask" in call.attrs and "attn_bias" not in call.attrs
    if is_flash and call.attrs["is_causal"] and query.shape[-2] != key.shape[-2]:
        yield "its causal mask is aligned to the last key"
        return
    mask = [before_alignment(term) for term in mask]
    arguments = {"query": query, "causal": call.attrs["is_causal"], "scale": call.attrs["scale"]}
    if not isinstance(arguments["scale"], float | None):
        yield "its scale is symbolic"
        return
    if mask and mask[0].op == "where" and mask[0].args[1:] == (0, -math.inf):
        arguments["keep"] = mask[0].args[0]
    elif mask:
        arguments["bias"] = mask[0]
    for out in call.users:
        yield Found(out, **arguments, **_ungrouped(key, value))
        yield Found(out, **arguments, key=key, value=value)


def by_hand(softmax: Term) -> Iterator[Found | str]:
    if dropout.is_inductors(softmax):
        yield "it has dropout, which Inductor draws"
    if dropout.after(softmax) is None:
        yield from _without_steps(softmax)


def with_dropout(softmax: Term) -> Iterator[Found | str]:
    """The same scores, for the overload that can drop weights."""
    for found in _without_steps(softmax) if dropout.after(softmax) else ():
        if isinstance(found, str) or "softcap" not in found.arguments:  # that takes steps
            yield found


def _without_steps(softmax: Term) -> Iterator[Found | str]:
    arguments = scoring_of(softmax)
    if arguments is None or not _results_of(softmax):
        return
    if softmax.attrs["dim"] != len(softmax.shape) - 1:
        yield f"its softmax is over axis {softmax.attrs['dim']}, not over the keys"
        return
    yield from with_values(softmax, arguments)


def scoring_of(softmax: Term) -> dict[str, Any] | None:
    """The arguments that give its scores without steps."""
    arguments = _scores(softmax.args[0])
    return readings.as_sdpa(arguments) if arguments and softmax.op != "softmax" else arguments


def _results_of(softmax: Term) -> list[tuple[Term, Term]]:
    dropped = dropout.after(softmax)
    start = (dropped.out, dropped.dtypes) if dropped else (softmax, ())
    return [
        (out, value)
        for weights, dtypes in readings.casts_of(*start)
        for out, value in _products_with(weights)
        if all(holds(dtype, out.dtype) for dtype in dtypes)
    ]


def with_values(softmax: Term, arguments: dict[str, Any]) -> Iterator[Found]:
    """Each way to complete the arguments that give its scores."""
    if dropped := dropout.after(softmax):
        arguments = arguments | {"seeds": dropped.seeds, "dropout": dropped.rate}
    outs = _results_of(softmax)
    for (product, value), scaled in itertools.product(outs, readings.unscaled(arguments)):
        for out, reading in readings.unwidened(product, scaled | {"value": value}):
            if out.dtype == reading["key"].dtype:
                yield Found(out, **reading | _ungrouped(reading["key"], reading["value"]))
                yield Found(out, **reading)


def before_alignment(mask: Term) -> Term:
    """On CUDA, SDPA pads a mask's rows, cuts the padding off again, and expands the result."""
    while mask.op == "expand":
        mask = mask.args[0]
    from_the_front = mask.op == "slice" and (mask.attrs["start"], mask.attrs["step"]) == (0, 1)
    if from_the_front and mask.args[0].op == "constant_pad_nd":
        source, pad = mask.args[0].args[0], mask.args[0].attrs["pad"]
        only_at_the_end = len(pad) == 2 and pad[0] == 0 and mask.attrs["dim"] == len(mask.shape) - 1
        return source if source.shape == mask.shape and only_at_the_end else mask
    return mask


def _products_with(weights: Term) -> Iterator[tuple[Term, Term]]:
    """Each product of the weights with values, in the weights' own batch shape."""
    for view in [weights, *(user for user in weights.users if user.op == "reshape")]:
        for product in list(view.users):
            if (
                product.op == "matmul"
                and product.args[0] is view
                and view.shape[-1:] == weights.shape[-1:]
            ):
                out = product.reshape(weights.shape[:-1] + product.shape[-1:])
                if out.op == "matmul" and out.args[0] is weights:
                    yield out, out.args[1]


def _scores(term: Term) -> dict[str, Any] | None:
    """Walks back from the softmax: fill, biases, soft cap, scale, product."""
    arguments: dict[str, Any] = {"fill": -math.inf}
    dtypes, shape = [term.dtype], term.shape

    def uncast(term: Term) -> Term:
        while _keeps_the_scores(term):
            term = term.args[0]
            dtypes.append(term.dtype)
        return term

    def unscaled(term: Term) -> tuple[Term, float]:
        factor = 1.0
        while (term := uncast(term)).op == "mul" and not isinstance(term.args[1], Term):
            term, factor = term.args[0], factor * term.args[1]
        return term, factor

    term = uncast(term)
    if term.op == "where" and sum(isinstance(arg, Term) for arg in term.args) == 2:
        condition, chosen, otherwise = term.args
        kept = isinstance(chosen, Term)
        arguments |= {
            "keep": _in_batch(condition if kept else ~condition, term, shape),
            "fill": 1.0 * (otherwise if kept else chosen),
        }
        term = uncast(chosen if kept else otherwise)
        if arguments["keep"] is None:
            return None
    while term.op == "add" and isinstance(term.args[1], Term):
        scores = next((arg for arg in term.args if _leads_to_product(arg)), None)
        if scores is None or (bias := _in_batch(term.other(scores), term, shape)) is None:
            return None
        arguments["bias"] = bias + arguments["bias"] if "bias" in arguments else bias
        term = uncast(scores)
    term, scale = unscaled(term)
    if term.op == "tanh" and scale:
        arguments["softcap"] = scale
        term, inner = unscaled(term.args[0])
        scale *= inner
    if term.op == "matmul" and len(term.shape) != len(shape):
        if math.prod(term.shape) != math.prod(shape):
            return None
        term = term.reshape(shape)
    if term.op != "matmul" or not all(holds(dtype, term.dtype) for dtype in dtypes):
        return None
    return arguments | {"query": term.args[0], "key": term.args[1].mT, "scale": scale}


def _keeps_the_scores(term: Term) -> bool:
    """A cast between floats, or a reshape of the batch axes, as between bmm and a mask."""
    if term.op == "reshape":
        return term.args[0].shape[-2:] == term.shape[-2:]
    return term.op == "cast" and term.args[0].dtype.is_floating_point


def _in_batch(mask: Term, masked: Term, shape: tuple[Any, ...]) -> Term | None:
    """The mask for `masked`, once that has the softmax's shape."""
    if masked.shape == shape or len(mask.shape) <= 2:
        return mask
    fits = mask.shape[:-2] == masked.shape[:-2] and math.prod(masked.shape) == math.prod(shape)
    return mask.reshape(shape[:-2] + mask.shape[-2:]) if fits else None


def _leads_to_product(term: Term, sums: int = 2) -> bool:
    while (
        term.op == "tanh"
        or _keeps_the_scores(term)
        or (term.op == "mul" and not isinstance(term.args[1], Term))
    ):
        term = term.args[0]
    if term.op == "add" and sums and isinstance(term.args[1], Term):
        return any(_leads_to_product(arg, sums - 1) for arg in term.args)
    return term.op == "matmul"


def _ungrouped(key: Term, value: Term) -> dict[str, Term]:
    """Key and value from before their heads were repeated, which spares a copy of the cache."""
    own_key, own_value = _before_repeat(key), _before_repeat(value)
    if own_key.shape[:-1] != own_value.shape[:-1]:
        return {"key": key, "value": value}
    return {"key": own_key, "value": own_value}


def _before_repeat(term: Term) -> Term:
    """Undoes [..., heads, 1, length, features] expanded on its unit axis and then merged."""
    if term.op != "reshape" or term.args[0].op != "expand" or len(term.shape) < 3:
        return term
    expanded = term.args[0]
    source = expanded.args[0]
    batch, matrix = term.shape[:-3], term.shape[-2:]
    heads = expanded.shape[-4:-3]
    if source.shape == (*batch, *heads, 1, *matrix) and expanded.shape[:-3] + expanded.shape[
        -2:
    ] == (*batch, *heads, *matrix):
        return source.reshape((*batch, *heads, *matrix))
    return term
