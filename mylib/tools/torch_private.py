"""Every use of torch's private interfaces that only the tools have."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Iterator, Sequence
from types import CodeType
from typing import Any

import torch
from torch import Tensor

from mylib.compile_backend.torch_private import forget_compiled, unlimited_recompiles


def behind_compile(value: Any) -> tuple[Any, dict[str, Any]] | None:
    """For a result of `torch.compile`: what was compiled, and its options if they were for us."""
    original: Any
    backend: Any
    if isinstance(value, torch._dynamo.OptimizedModule):
        original, backend = value._orig_mod, value.dynamo_ctx.callback
    elif inspect.isfunction(value) and hasattr(value, "get_compiler_config"):
        original = torch._dynamo.eval_frame.innermost_fn(value)
        backend = inspect.getclosurevars(value).nonlocals.get("callback")
    else:
        return None
    if original is value or not backend:  # a decorator's copy of the attributes, or `disable`
        return None
    while hasattr(backend, "_torchdynamo_orig_backend") and not hasattr(backend, "kwargs"):
        backend = backend._torchdynamo_orig_backend
    given = backend.kwargs if getattr(backend, "compiler_name", None) == "mylib" else {}
    mode = {"mylib.mode": given["mode"]} if "mode" in given else {}
    return original, mode | given.get("options", {})


@contextlib.contextmanager
def compiled_aside(
    function: Any, backend: Any, options: dict[str, Any], dynamic: bool | None = False
) -> Iterator[Any]:
    """`torch.compile`, after which Dynamo has what it had compiled before."""
    dynamo, frames = torch._dynamo, torch._C._dynamo.eval_frame
    isolates = "isolate_recompiles" in inspect.signature(torch.compile).parameters
    keywords: dict[str, Any] = {"isolate_recompiles": True} if isolates else {}
    compiled: Any = torch.compile(
        function, backend=backend, options=options, dynamic=dynamic, **keywords
    )

    def entries() -> dict[int, tuple[CodeType, list[Any]]]:
        codes = filter(None, (seen() for seen in dynamo.convert_frame.input_codes.seen))
        return {id(code): (code, frames._debug_get_cache_entry_list(code)) for code in codes}

    before = {key: {id(e.code) for e in found} for key, (_, found) in entries().items()}
    sizes_seen, dynamo.pgo._CODE_STATE = dynamo.pgo._CODE_STATE, None
    try:
        with unlimited_recompiles():
            yield compiled
    finally:
        dynamo.pgo._CODE_STATE = sizes_seen
        for key, (code, found) in entries().items():
            added = [e.guard_manager for e in found if id(e.code) not in before.get(key, ())]
            if added and not (isolates and before.get(key)):
                forget_compiled(code)
                continue
            for guards in added:  # torch can empty one entry, but remove only all of them
                if getattr(guards, "extra_state", None) is not None:
                    deleted = dynamo.guards.DeletedGuardManagerWrapper("the tool of mylib is done")
                    guards.extra_state.invalidate(guards.cache_entry, deleted)


def times_written(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def writable_alias(leaf: Tensor) -> Tensor:
    """The same memory and a gradient, but neither a leaf nor a view, which refuse writes."""
    return torch.ops.aten._unsafe_view(leaf, leaf.shape)


def as_type_of(tensor: Tensor, like: Tensor) -> Tensor:
    if type(tensor) is type(like):
        return tensor
    return Tensor._make_subclass(type(like), tensor)


def backward_under_modes(outputs: Sequence[Tensor], upstream: Sequence[Tensor]) -> None:
    """`torch.autograd.backward` would leave the function modes, which checkpointing needs."""
    torch.autograd.graph._engine_run_backward(
        tuple(outputs),
        tuple(upstream),
        False,
        False,
        (),
        allow_unreachable=True,
        accumulate_grad=True,
    )


def without_autocast() -> Any:
    return torch._C._DisableAutocast()


def base_of(tensor: Tensor) -> Tensor:
    """The tensor itself, unless it is a view in the dtype and the grad mode of its base."""
    base = tensor._base
    if base is None or (base.dtype, base.requires_grad) != (tensor.dtype, tensor.requires_grad):
        return tensor
    return base


def parameter_kinds(op: Any) -> list[str]:
    """As the op's schema spells them, such as `SymInt[]?`."""
    return [formal.real_type.str() for formal in op._schema.arguments]


def returns_a_list(op: Any) -> bool:
    return len(op._schema.returns) == 1
