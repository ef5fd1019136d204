"""`mylib.compile`: what to compile in a model, by the library that it comes from."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeVar

from mylib.compile_backend.options import validated
from mylib.integrations import libraries, methods
from mylib.integrations.reports import Status

Model = TypeVar("Model")


def compile(model: Model, *, options: Mapping[str, Any] | None = None, warm: bool = False) -> Model:
    """Compiles a module or a pipeline in place, and returns it.

    `options` are those of `torch.compile`. With `warm`, the graphs that ordinary calls need are
    compiled now, and not by the first calls.
    """
    options = validated(options or {})
    for entry in libraries.entries(model):
        methods.install(entry, options)
    if warm:
        libraries.warm(model)
    return model


def uncompile(model: Model) -> Model:
    """Undoes `mylib.compile`, and returns the model."""
    for method in methods.within(libraries.modules(model)):
        method.remove()
    return model


def status(model: Any) -> Status:
    """The graphs that `mylib.compile` has made so far, what they fuse, and what runs in eager."""
    return Status(methods.within(libraries.modules(model)))
