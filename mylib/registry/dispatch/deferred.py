"""Calls that are settled at run time, so that a compiled graph needs no guard for them.

The dispatcher would specialise a dynamic float, so here it travels as a 0-d tensor. The kernel's
`supports` is asked on every call, and the reference serves where it refuses.
"""

from __future__ import annotations

import functools
import json
import urllib.parse
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mylib.registry.definition import live
from mylib.registry.definition.op import Definition, Derived
from mylib.registry.lists import gathered, spread
from mylib.registry.schema.signature import Arguments, as_tuple, tensors_in

library = torch.library.Library("mylib_runtime", "FRAGMENT")
library.define(
    "deferred(Tensor[] tensors, str plan) -> Tensor[]",
    tags=[torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides, torch.Tag.cudagraph_unsafe],
)
overload: Any = torch.ops.mylib_runtime.deferred.default


def floats_in(op: Definition, arguments: Arguments) -> list[str]:
    """The float parameters that are given as tensors."""
    floats = (p.name for p in op.spec.parameters if p.kind == "float")
    return [name for name in floats if isinstance(arguments[name], Tensor)]


def with_any_floats(op: Definition, arguments: Arguments) -> Arguments:
    """For what asks only about shapes, which rest on no float."""
    floats = floats_in(op, arguments)
    return arguments | dict.fromkeys(floats, 0.5) if floats else arguments


def pack(op: Definition, kernel: str | None, arguments: Arguments) -> tuple[list[Any], str]:
    """The arguments of `overload`. With no `kernel`, the first that supports the call runs."""
    entries = spread(arguments)
    plain = {k: x for k, x in entries.items() if isinstance(x, int | float | str | tuple | None)}
    keys = [key for key in entries if key not in plain]
    tensors = [entries[key] for key in keys]
    plan = json.dumps({"op": op.name, "kernel": kernel, "arguments": plain, "tensors": keys})
    # Inductor's C++ wrapper pastes a string between quotes as it is.
    return tensors, urllib.parse.quote(plan, safe=" {}:,")


def op_of(plan: str) -> Definition:
    return live.ops[_parse(plan)["op"]]


@functools.lru_cache(maxsize=1024)
def _parse(plan: str) -> dict[str, Any]:
    return json.loads(urllib.parse.unquote(plan))


def unpack(tensors: Sequence[Tensor], plan: str) -> tuple[Definition, Arguments]:
    op, parsed = op_of(plan), _parse(plan)
    given = gathered(parsed["arguments"] | dict(zip(parsed["tensors"], tensors, strict=True)))
    return op, {p.name: given[p.name] for p in op.spec.parameters}


def _run(tensors: Sequence[Tensor], plan: str) -> list[Tensor]:
    op, arguments = unpack(tensors, plan)
    arguments |= {name: arguments[name].item() for name in floats_in(op, arguments)}
    if (owner := _runs_for(op, tensors_in(arguments)[0].device)) is None:
        return _with_kernel(op, _parse(plan)["kernel"], arguments)
    assert owner.saving is not None
    convention = owner.saving.convention
    outputs = _with_kernel(owner, None, {p.name: arguments[p.name] for p in owner.spec.parameters})
    saved = [
        x if x is None else x.clone(memory_format=torch.contiguous_format)
        for x in convention.saved(arguments)
    ]
    return list(convention.outputs([*outputs, *saved], arguments))


def _runs_for(op: Definition, device: torch.device) -> Definition | None:
    """The op whose kernel runs first, if this is its `saves` and that has no kernel."""
    if isinstance(op, Derived) and op is op.owner.saving and not op.has_kernel(device):
        return op.owner
    return None


def can_run_a_kernel(op: Definition, device: torch.device) -> bool:
    return (_runs_for(op, device) or op).has_kernel(device)


def _with_kernel(op: Definition, name: str | None, arguments: Arguments) -> list[Tensor]:
    device = tensors_in(arguments)[0].device
    for kernel in op.kernels:
        is_meant = name in (kernel.spec.name, None)
        if is_meant and kernel.serves(device) and kernel.why_unsupported(arguments) is None:
            return list(as_tuple(kernel.overload(*arguments.values())))
    return list(as_tuple(op.registration.run_reference(arguments)))


def _fake(tensors: Sequence[Tensor], plan: str) -> list[Tensor]:
    op, arguments = unpack(tensors, plan)
    return list(as_tuple(op.registration.fake(with_any_floats(op, arguments))))


library.impl("deferred", _run, "CompositeExplicitAutograd")
torch.library.register_fake(overload, _fake, lib=library)
