"""Holding a kernel against its op's reference, on samples of a site's operands."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

import torch
from torch import Tensor

from mylib.compile_backend import torch_private
from mylib.compile_backend.match.sites import Site
from mylib.compile_backend.select.samples import Pool
from mylib.registry import machine, nested
from mylib.registry.kernel import Kernel
from mylib.registry.lists import gathered, map_tensors, parameter_of, spread
from mylib.registry.op import FusedOp
from mylib.registry.signature import Arguments, as_tuple, bind, invoke

Function: TypeAlias = Callable[..., Any]

_HALVES = (torch.float16, torch.bfloat16)
_MOST_ELEMENTS = 1 << 27


def is_correct(site: Site, kernel: Kernel, fakes: Arguments, needs_grad: list[bool] | None) -> bool:
    """With `needs_grad`, a training step of the op. `fakes` have plain sizes."""
    fakes = _affordable(site, kernel, fakes)
    with torch_private.outside_tracing(), torch.no_grad():
        if needs_grad is None:
            return agrees(kernel.overload, plain_reference(site.op), samples(site.op, fakes))
        return agrees(*steps(site.op, needs_grad), samples(site.op, fakes))


def rehearse(site: Site, kernel: Kernel, fakes: Arguments, needs_grad: list[bool] | None) -> None:
    """Raises now what the first call would: only a launch shows that a GPU can run a kernel."""
    ours = kernel.overload if needs_grad is None else steps(site.op, needs_grad)[0]
    # The samples need memory that the model's own call does not.
    with torch_private.outside_tracing(), torch.no_grad(), suppress(torch.OutOfMemoryError):
        ours(*samples(site.op, fakes))


def _affordable(site: Site, kernel: Kernel, fakes: Arguments) -> Arguments:
    """At an example's shapes, if the reference would need the memory that the kernel saves."""
    values = torch_private.tensors_within([node.meta["val"] for node in site.work])
    if sum(torch_private.hint(x.numel()) or 0 for x in values) <= _MOST_ELEMENTS:
        return fakes
    with torch_private.outside_tracing():
        examples = site.op.examples()
    for example in examples:
        with suppress(Exception):  # it does not fit the site's other arguments
            like = spread(example)
            small = gathered(
                {
                    key: x.new_empty(like[key].shape) if isinstance(x, Tensor) else x
                    for key, x in spread(fakes).items()
                }
            )
            site.op.registration.fake(small)
            if kernel.op != site.op.spec or not kernel.why_unsupported(small):
                return small
    return fakes


def agrees(ours: Function, reference: Function, args: list[Any]) -> bool:
    """A net for gross faults, against the reference in at least float32."""
    outputs = as_tuple(ours(*args))
    tensors = [x for x in torch_private.tensors_within((args, outputs)) if x.is_floating_point()]
    rounded = [x.dtype for x in tensors if x.element_size() > 1]  # nothing is computed in 8 bits
    rounded += [machine.product_dtype(x.device) for x in tensors if x.dtype == torch.float32]
    tolerance = max((torch.finfo(dtype).eps ** 0.5 / 2 for dtype in rounded), default=0.0)
    widened = map_tensors(lambda x: x.float() if x.dtype in _HALVES else x, _by_position(args))
    for got, want in zip(outputs, as_tuple(reference(*widened.values())), strict=True):
        if got.shape != want.shape:
            return False
        scale = want.nan_to_num(0, 0, 0).abs().max().item() if want.numel() else 0
        if not torch.allclose(got.to(want.dtype), want, 0, tolerance * scale, equal_nan=True):
            return False
    return True


def samples(op: FusedOp, fakes: Arguments) -> list[Any]:
    return Pool(op, fakes).call(None, [*fakes.values()], {}, [0] * len(fakes)).args()


def positional_reference(op: FusedOp) -> Function:
    """With every argument by position, as in the schema."""
    return lambda *args: invoke(op.reference, op.spec, bind(op.spec, args, {}))


def plain_reference(op: FusedOp) -> Function:
    """Without the kernels of the ops that it calls, as the model has it."""
    return nested.spelled_out()(positional_reference(op))


def steps(op: FusedOp, needs_grad: list[bool]) -> tuple[Function, Function]:
    """A forward and a backward pass through the op, and through its reference."""
    ours, reference = op.registration.overload, plain_reference(op)
    return _with_gradients(ours, needs_grad), _with_gradients(reference, needs_grad)


def _by_position(args: Sequence[Any]) -> Arguments:
    return {str(index): x for index, x in enumerate(args)}


def _with_gradients(function: Function, needs_grad: list[bool]) -> Function:
    @torch.enable_grad()
    def step(*args: Any) -> tuple[Tensor, ...]:
        given = spread(_by_position(args))
        leaves = {
            key: x.detach().requires_grad_()
            for key, x in given.items()
            if needs_grad[int(parameter_of(key))] and (x.is_floating_point() or x.is_complex())
        }
        results = as_tuple(function(*gathered(given | leaves).values()))
        live = [y for y in results if y.requires_grad]
        values = [y.detach() for y in live]  # they serve as upstream gradients too
        found = torch.autograd.grad(live, [*leaves.values()], values, materialize_grads=True)
        return *values, *found

    return step
