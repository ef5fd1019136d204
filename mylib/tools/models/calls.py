"""A user's model as the tools run it: without its own compiling, and with a backward pass."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from mylib.compile_backend.options import validated
from mylib.compile_backend.torch_private import tensors_within
from mylib.integrations.methods import Method
from mylib.numerics.gradients import upstream_like
from mylib.tools import torch_private
from mylib.tools.errors import BadInput
from mylib.tools.models.reach import Reach

NO_GRAPH = (
    "Dynamo compiled no graph of this model, so all of it runs eagerly. Pass the module or "
    "function that does the tensor work, outside any torch.compiler.disable."
)

Model = Callable[..., Any]


def positional(model: Model, args: Sequence[Any] | Tensor) -> Sequence[Any]:
    if not callable(model):
        raise BadInput(f"The model must be a module or a function, not {type(model).__name__}.")
    if isinstance(args, Mapping | str) or not isinstance(args, Tensor | Sequence):
        raise BadInput(
            f"`args` must be a tensor, a tuple or a list, not {type(args).__name__}. "
            "Pass named inputs as `kwargs`."
        )
    return (args,) if isinstance(args, Tensor) else args


def compiled_within(reach: Reach) -> tuple[dict[int, Any], dict[str, Any]]:
    """What stands behind each compiled function or method, by its id, and the options for mylib."""
    originals: dict[int, Any] = {}
    options: dict[str, Any] = {}
    for key, value in reach.objects.items():
        if isinstance(value, Method):
            originals[key] = value.__wrapped__
            options = options or value.function.options
        elif found := torch_private.behind_compile(value):
            # After `module.compile()`, the module calls this unless it is None.
            in_place = getattr(found[0], "__name__", None) == "_call_impl"
            originals[key] = None if in_place else found[0]
            options = options or found[1]
    return originals, options


@contextlib.contextmanager
def uncompiled(
    model: Model, options: Mapping[str, Any] | None
) -> Iterator[tuple[Model, dict[str, Any]]]:
    """For a while. With no `options`, it gives those with which the model was compiled."""
    holder = [model]
    reach = Reach({"model": model, "holder": holder})
    originals, own = compiled_within(reach)
    options = validated(own if options is None else options)
    swapped = reach.swapped(lambda x: originals.get(id(x), x))
    with swapped if originals else contextlib.nullcontext():
        yield holder[0], options


def trainable(model: Model, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Tensor]:
    reach = Reach({"model": model, "args": list(args), "kwargs": dict(kwargs)})
    return list({id(x): x for x in reach.tensors().values() if x.requires_grad}.values())


def as_call(
    model: Model, args: Sequence[Any], kwargs: Mapping[str, Any], leaves: list[Tensor] | None
) -> Callable[[], Any]:
    """With `leaves`, a training step that gives their gradients too, and leaves `.grad` alone."""
    upstream: list[Tensor] = []

    @torch.set_grad_enabled(leaves is not None)
    def call() -> Any:
        output = model(*args, **kwargs)
        if leaves is None:
            return output
        live = [y for y in tensors_within(output) if y.requires_grad]
        live = [y for y in live if y.ndim == 0] or live  # a loss, if there is one
        if not live or not leaves:
            raise BadInput("No output of the model needs a gradient, so it has no training step.")
        if [y.shape for y in upstream] != [y.shape for y in live]:
            upstream[:] = upstream_like(live)
        found = torch.autograd.grad(live, leaves, upstream, allow_unused=True)
        return [y.detach() for y in live], found

    return call
