"""The attribute that stands in for a module's method."""

from __future__ import annotations

import contextlib
import copy
import functools
import operator
import weakref
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from mylib.integrations import torch_private
from mylib.integrations.entries import Entry
from mylib.integrations.functions import Function
from mylib.registry.errors import warn_once

_installed: weakref.WeakKeyDictionary[Method, None] = weakref.WeakKeyDictionary()
"""In order. Another library may wrap one, and then the module's attributes no longer show it."""


class Method:
    """A deep copy is compiled too. A pickle holds the plain method."""

    def __init__(self, entry: Entry, plain: Any, options: dict[str, Any], was_own: bool) -> None:
        functools.update_wrapper(self, plain, updated=())
        self.__wrapped__ = plain
        self.entry, self.function = entry, _function(entry, options)
        self._was_own = was_own
        self._is_active = True
        _installed[self] = None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or not self._is_active or torch_private.traces():
            return self.__wrapped__(*args, **kwargs)
        return self.entry.call(self, args, kwargs)

    @property
    def __code__(self) -> Any:
        """`torch.export` reads it."""
        return self.__wrapped__.__code__

    def remove(self) -> None:
        self.leave(self.entry.module)
        self._is_active = False
        del _installed[self]

    def leave(self, module: nn.Module) -> None:
        attributes, name = vars(module), self.entry.name
        if attributes.get(name) is self:
            del attributes[name]
            if self._was_own:
                attributes[name] = self.__wrapped__

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        module, plain = copy.deepcopy((self.entry.module, self.__wrapped__), memo)
        if not self._is_active:
            return plain
        entry = replace(self.entry, module=module)
        return Method(entry, plain, self.function.options, self._was_own)

    def __reduce__(self) -> Any:
        return operator.getitem, ((self.__wrapped__,), 0)


def install(entry: Entry, options: dict[str, Any]) -> None:
    _install(entry, options)
    _install(Entry(entry.module, torch_private.REPLICATE, call=_plain_replica), options)


def _plain_replica(method: Method, args: tuple[Any, ...], kwargs: dict[str, Any]) -> nn.Module:
    """A replica gets the module's attributes, and through ours it would call the original."""
    replica = method.__wrapped__(*args, **kwargs)
    for own in within([method.entry.module]):
        own.leave(replica)
    warn_once("nn.DataParallel runs its replicas in eager. Use DistributedDataParallel.")
    return replica


def _install(entry: Entry, options: dict[str, Any]) -> None:
    """A method that is compiled already keeps its graphs, unless the options differ."""
    module, name = entry.module, entry.name
    for method in within([module]):
        if method.entry.name == name:
            if method.function.options != options:
                method.function = _function(entry, options)
            return
    vars(module)[name] = Method(entry, getattr(module, name), options, name in vars(module))


def _function(entry: Entry, options: dict[str, Any], backend: Any = "mylib") -> Function:
    name = f"{type(entry.module).__name__}.{entry.name}"
    return Function(name, entry.dynamic_axes, options, backend)


@contextlib.contextmanager
def compiled_by(backend: Any, entries: Sequence[Entry], options: dict[str, Any]) -> Iterator[None]:
    """For a while. Afterwards each method is plain again, or has the graphs that it had."""
    modules = [entry.module for entry in entries]
    earlier = {method: method.function for method in within(modules)}
    try:
        for entry in entries:
            install(entry, options)
        for method in within(modules):
            method.function = _function(method.entry, options, backend)
        yield
    finally:
        for method in within(modules):
            if method in earlier:
                method.function = earlier[method]
            else:
                method.remove()


def within(modules: Iterable[nn.Module]) -> list[Method]:
    wanted = set(map(id, modules))
    return [method for method in list(_installed) if id(method.entry.module) in wanted]
