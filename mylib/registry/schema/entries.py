"""One schema in the dispatcher, which can be withdrawn while its name's other overloads stay."""

from collections.abc import Callable
from typing import Any

import torch

from mylib.registry import torch_private
from mylib.registry.errors import DeclarationError
from mylib.registry.schema.signature import schema
from mylib.registry.schema.specs import OpSpec

# For each qualified name, the parameters of each overload that we defined.
_defined: dict[tuple[str, str], dict[str, tuple[Any, ...]]] = {}


def require_free(spec: OpSpec) -> None:
    """Raises unless the op can be defined once an older op of its name is gone."""
    name = spec.short_name.partition(".")[0]
    ours = _defined.get((spec.namespace, name), {})
    if not ours and hasattr(getattr(torch.ops, spec.namespace), name):
        raise DeclarationError(f"{spec.name} already exists outside mylib. Choose another name.")
    for overload, parameters in ours.items():
        # torch tells them apart by their parameters alone, in a call and when it withdraws one.
        if overload != spec.overload and parameters == _parameters(spec):
            other = f"{spec.namespace}::{name}.{overload}".rstrip(".")
            raise DeclarationError(
                f"{spec.name} has the parameters of {other}. An overload needs its own."
            )


def _parameters(spec: OpSpec) -> tuple[Any, ...]:
    return tuple((p.name, p.traits.schema, p.optional) for p in spec.parameters)


class Entry:
    def __init__(self, spec: OpSpec, fake: Callable[..., Any], cudagraph_safe: bool = True) -> None:
        require_free(spec)
        self._spec = spec
        self._key = spec.namespace, spec.short_name.partition(".")[0]
        if spec.overload in _defined.get(self._key, {}):
            raise DeclarationError(
                f"{spec.name} would name both an op and another's backward. Rename one of them."
            )
        tags = [torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides]
        tags += [] if cudagraph_safe else [torch.Tag.cudagraph_unsafe]
        self._library = torch.library.Library(spec.namespace, "FRAGMENT")
        self._library.define(spec.short_name + schema(spec), tags=tags)
        torch.library.register_fake(spec.name, fake, lib=self._library)
        _defined.setdefault(self._key, {})[spec.overload] = _parameters(spec)
        self.overload = overload_of(spec)

    def implement(self, key: str, function: Callable[..., Any]) -> None:
        self._library.impl(self._spec.short_name, function, key)

    def withdraw(self) -> None:
        others = _defined[self._key]
        del others[self._spec.overload]
        torch_private.destroy(self._library, self.overload, keep_others=bool(others))


def overload_of(spec: OpSpec) -> Any:
    packet = getattr(getattr(torch.ops, spec.namespace), spec.short_name.partition(".")[0])
    return getattr(packet, spec.overload or "default")
