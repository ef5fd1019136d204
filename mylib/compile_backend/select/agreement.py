"""Holding a kernel against its op's reference, on samples of a site's operands."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from mylib.compile_backend import memory, torch_private
from mylib.compile_backend.select import sizing
from mylib.compile_backend.select.samples import Pool
from mylib.compile_backend.select.sizing import Sizing
from mylib.numerics.accuracy import allowed_error
from mylib.numerics.gradients import gradients
from mylib.numerics.measures import (
    computable,
    difference,
    is_inexact,
    largest,
    norm,
    same_where_not_finite,
)
from mylib.registry.declare import catalog
from mylib.registry.declare.op import FusedOp
from mylib.registry.definition import nested
from mylib.registry.definition.kernel import Kernel
from mylib.registry.host import machine
from mylib.registry.lists import gathered, map_tensors, parameter_of, spread
from mylib.registry.schema.signature import Arguments, as_tuple, bind, invoke, tensors_in

Function: TypeAlias = Callable[..., Any]

_HALVES = (torch.float16, torch.bfloat16)
_WIDE_INTEGERS = (torch.int16, torch.int32, torch.int64)
_COPIES = 4  # of what the reference holds: it runs widened too, beside the kernel's results


def is_correct(
    op: FusedOp, kernel: Kernel, fakes: Arguments, needs_grad: list[bool] | None
) -> bool:
    """With `needs_grad`, a training step of the op. `fakes` have plain sizes."""
    ours, reference = kernel.overload, plain_reference(op)
    if needs_grad is not None:
        ours, reference = steps(op, needs_grad, varied=True)
    sized = affordable(op, kernel, fakes, torch_private.at_hint, reference)
    smaller = sized and map_tensors(sized, fakes)
    with torch_private.outside_tracing(), torch.no_grad():
        calls = [samples(op, smaller, varied=True)] if smaller else []
        if not smaller or _has_unknown_integers(op, fakes):
            calls += _examples(op, kernel, tensors_in(fakes)[0])
        if not calls:
            raise RuntimeError("the site is too large to compare, and the kernel takes no example")
        return all(agrees(ours, reference, args, op.spec.outputs) for args in calls)


def affordable(
    op: FusedOp, kernel: Kernel, fakes: Arguments, start: Sizing, reference: Function
) -> Sizing | None:
    """Sizes at which the reference stays within the bound on memory."""

    def cost(sized: Sizing) -> int:
        args = [*map_tensors(sized, fakes).values()]
        try:
            return _COPIES * memory.peak_bytes(reference, *args)
        except Exception:  # a reference with a fake of its own may need real values
            return _COPIES * memory.peak_bytes(op.registration.overload, *args)

    tensors = tensors_in(fakes)
    is_valid = functools.partial(takes, op, kernel, fakes)
    return sizing.fitting(start, tensors, is_valid, cost, memory.most_bytes(tensors[0].device))


def takes(op: FusedOp, kernel: Kernel, fakes: Arguments, sized: Sizing) -> bool:
    """Whether the arguments still fit together at these sizes, and the kernel supports them."""
    arguments = map_tensors(sized, fakes)
    try:
        with torch_private.quiet_fakes():
            op.registration.fake(arguments)
        return _supports(op, kernel, arguments)
    except Exception:
        return False


def _supports(op: FusedOp, kernel: Kernel, arguments: Arguments) -> bool:
    """A kernel of the backward pass has other parameters. Its op's own kernels speak for it."""
    own = [kernel] if kernel.op == op.spec else op.kernels
    return not own or any(k.why_unsupported(arguments) is None for k in own)


def _has_unknown_integers(op: FusedOp, fakes: Arguments) -> bool:
    """They may be offsets or lengths, so only the user's own values are sure to be valid."""
    is_unknown = op.spec.namespace != catalog.BUILT_IN and op.sample_function is None
    return is_unknown and any(x.dtype in _WIDE_INTEGERS for x in tensors_in(fakes))


def _examples(op: FusedOp, kernel: Kernel, like: Tensor) -> Iterator[list[Any]]:
    def converted(x: Tensor) -> Tensor:
        is_like = x.is_floating_point() and like.is_floating_point()
        return x.to(like.device, like.dtype if is_like else x.dtype)

    for example in op.examples():
        if _supports(op, kernel, arguments := map_tensors(converted, example)):
            yield [*arguments.values()]


def agrees(ours: Function, reference: Function, args: list[Any], outputs: int) -> bool:
    """The accuracy rule, with more slack: float32 stands in for float64, which would take too long.

    Results after the `outputs` are gradients.
    """
    got = as_tuple(ours(*args))
    widened = map_tensors(lambda x: x.float() if x.dtype in _HALVES else x, _by_position(args))
    wanted = as_tuple(reference(*widened.values()))
    if [y.shape for y in got] != [y.shape for y in wanted]:
        return False
    unwidened = functools.cache(lambda: as_tuple(reference(*args)))
    tolerance = _tolerance(torch_private.tensors_within((args, got)))
    sizes = [_size(y) for y in wanted]
    # A gradient may cancel to zero, and is then judged at the size of the others.
    floor = _Size(*(max(own) / 16 for own in zip(*sizes[outputs:], (0, 0), strict=True)))
    for index, (result, want, size) in enumerate(zip(got, wanted, sizes, strict=True)):
        is_gradient = index >= outputs
        if not _is_as_finite(result, want, is_gradient):
            return False
        share = tolerance * (4 if is_gradient else 1)
        size = _Size(*map(max, size, floor)) if is_gradient else size
        slack = _Size(4 * share * size.largest, share * size.mean)
        error = _size(difference(result, want))
        if error.exceeds(slack):  # the reference may round that much itself
            own = _size(difference(unwidened()[index], want))
            if error.exceeds(_Size(*map(allowed_error, own, slack))):
                return False
    return True


class _Size(NamedTuple):
    largest: float
    mean: float
    """The root of the mean square."""

    def exceeds(self, other: _Size) -> bool:
        return self.largest > other.largest or self.mean > other.mean


def _size(x: Tensor) -> _Size:
    return _Size(largest(x), norm(x) / max(x.numel(), 1) ** 0.5)


def _tolerance(tensors: Sequence[Tensor]) -> float:
    """Of a result's mean size: half an ulp in half precision, and else half of the digits."""
    floats = [x for x in tensors if x.is_floating_point() and x.element_size() > 1]
    # Under a setting that lets torch round its products, the widened reference does so too.
    summed = [machine.product_dtype(x.device) for x in floats if x.dtype == torch.float32]
    summed += [x.dtype for x in floats if x.dtype == torch.float64]
    rounded = [torch.finfo(x.dtype).eps / 2 for x in floats if x.dtype in _HALVES]
    return max([*rounded, *(torch.finfo(dtype).eps ** 0.5 / 4 for dtype in summed)], default=0.0)


def _is_as_finite(ours: Tensor, want: Tensor, is_gradient: bool) -> bool:
    """A kernel may keep a masked row's NaN out of a gradient."""
    if not is_inexact(want):
        return True
    ours, want = computable(ours), computable(want.to(ours.dtype))  # both overflow alike
    if is_gradient:
        return bool((ours.isfinite() | ~want.isfinite()).all())
    return same_where_not_finite(ours, want)


def samples(op: FusedOp, fakes: Arguments, varied: bool = False) -> list[Any]:
    return Pool(op, fakes, varied).call(None, [*fakes.values()], {}, [0] * len(fakes)).args()


def positional_reference(op: FusedOp) -> Function:
    """With every argument by position, as in the schema."""
    return lambda *args: invoke(op.reference, op.spec, bind(op.spec, args, {}))


def plain_reference(op: FusedOp) -> Function:
    """Without the kernels of the ops that it calls, as the model has it."""
    return nested.spelled_out()(positional_reference(op))


def steps(op: FusedOp, needs_grad: list[bool], varied: bool = False) -> tuple[Function, Function]:
    """A forward and a backward pass through the op, and through its reference.

    For a comparison the upstream gradients are `varied`. A timing takes the results for those,
    which cost nothing to draw.
    """
    ours, reference = op.registration.overload, plain_reference(op)
    return _with_gradients(ours, needs_grad, varied), _with_gradients(reference, needs_grad, varied)


def _by_position(args: Sequence[Any]) -> Arguments:
    return {str(index): x for index, x in enumerate(args)}


def _with_gradients(function: Function, needs_grad: list[bool], varied: bool) -> Function:
    @torch.enable_grad()
    def step(*args: Any) -> tuple[Tensor, ...]:
        given = spread(_by_position(args))
        leaves = {
            key: x.detach().requires_grad_()
            for key, x in given.items()
            if needs_grad[int(parameter_of(key))] and (x.is_floating_point() or x.is_complex())
        }
        results = as_tuple(function(*gathered(given | leaves).values()))
        upstream = None if varied else [y.detach() for y in results]
        found = gradients(results, [*leaves.values()], upstream)
        return *(y.detach() for y in results), *found

    return step
