"""Finding attention: as PyTorch's own call, or written out around a softmax."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

from mylib.kernels.attention import dropout, readings, scores
from mylib.kernels.attention.scores import Frame
from mylib.registry.definition.axes import Named, broadcast
from mylib.registry.definition.matcher import Found, Term, holds

SOFTMAXES = ("softmax", "_safe_softmax")
_NEARBY = 5  # terms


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
    if found := scoring_of(softmax):
        yield from with_values(softmax, *found)


def scoring_of(softmax: Term) -> tuple[Frame, dict[str, Any]] | None:
    """The arguments that give its scores without steps."""
    found = scores.scoring(softmax.args[0], softmax.attrs["dim"])
    if found is None or softmax.op == "softmax":
        return found
    return (found[0], arguments) if (arguments := readings.as_sdpa(found[1])) else None


def with_a_sink(softmax: Term) -> Iterator[Found | str]:
    """One more score takes part in the softmax, and its weight is dropped."""
    joined, dim = softmax.args[0], softmax.attrs["dim"]
    while joined.op == "cast" and holds(joined.dtype, joined.args[0].dtype):
        joined = joined.args[0]
    if joined.op != "cat" or joined.attrs["dim"] != dim or len(joined.args) != 2:
        return
    for start, (own, sink) in enumerate((joined.args, joined.args[::-1])):
        if sink.shape[dim] != 1 or (found := scores.scoring(own, dim)) is None:
            continue
        frame, arguments = found
        axes = [() if axis == dim else runs for axis, runs in enumerate(frame.axes)]
        column = Named(sink, tuple(axes))
        column = broadcast(sink.args[0], axes) if sink.op == "expand" else column
        for weights, dtypes in readings.casts_of(softmax, (joined.dtype,)):
            for kept in (user for user in weights.users if user.op == "slice"):
                if (
                    kept.shape == own.shape
                    and (kept.attrs["start"], kept.attrs["step"]) == (start, 1)
                    and (sinks := frame.mask(column))
                ):
                    yield from _completed(kept, dtypes, frame, arguments | {"sink": sinks})


def with_values(softmax: Term, frame: Frame, arguments: dict[str, Any]) -> Iterator[Found | str]:
    """Each way to complete the arguments that give its scores."""
    if not (dropped := dropout.after(softmax)):
        yield from _completed(softmax, (), frame, arguments)
    elif frame == Frame.plain(softmax):  # the seeds are for the last axis but one
        arguments = arguments | {"seeds": dropped.seeds, "dropout": dropped.rate}
        yield from _completed(dropped.out, dropped.dtypes, frame, arguments)


def _completed(
    start: Term, earlier: tuple[Any, ...], frame: Frame, arguments: dict[str, Any]
) -> Iterator[Found | str]:
    results = [
        (product, value)
        for weights, dtypes in readings.casts_of(start, earlier)
        for product, value in scores.products_with(weights, frame)
        if all(holds(dtype, product.dtype) for dtype in dtypes)
    ]
    if results and not any(value for _, value in results):
        yield "its softmax is over axis {}, not over the keys".format(*frame.keys)
    outs = [(product, value) for product, value in dict.fromkeys(results) if value]
    for (product, value), scaled in itertools.product(outs, readings.unscaled(arguments)):
        for out, reading in readings.unwidened(product, scaled | {"value": value}):
            if out.dtype == reading["key"].dtype:
                yield Found(out, **reading | _ungrouped(reading["key"], reading["value"]))
                yield Found(out, **reading)


def why_left(softmax: Term) -> str:
    """For a softmax at which no matcher has found anything."""
    if not any(x.op == "matmul" for x in _upstream(softmax)):
        return "its softmax is not of a product of queries and keys"
    later = {softmax}
    for _ in range(_NEARBY):
        later |= {user for term in later for user in term.users}
    if not any(term.op == "matmul" for term in later):
        return "the result of its softmax is not multiplied with values"
    return "what lies between its softmax and the two products is more than masks and steps"


def _upstream(term: Term) -> set[Term]:
    found = {term}
    for _ in range(4 * _NEARBY):
        found |= {x for y in found if y.op != "matmul" for x in y.args if isinstance(x, Term)}
    return found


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
