"""diffusers' models and pipelines."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from typing import Any

from torch import nn

from mylib.integrations.entries import Entry, batch_and_length, compiled
from mylib.integrations.methods import Method


def models_of(pipeline: Any) -> Iterator[nn.Module]:
    return (x for x in pipeline.components.values() if isinstance(x, nn.Module))


def entries(model: Any) -> Iterator[Entry]:
    """A pipeline calls an autoencoder's `encode` and `decode`, and never its `forward`."""
    yield Entry(model)
    for name in ("encode", "decode"):
        if hasattr(type(model), name):
            yield Entry(model, name, batch_and_length, _unless_in_pieces)
        if isinstance(half := getattr(model, f"{name}r", None), nn.Module):
            yield Entry(half)


def _unless_in_pieces(method: Method, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A loop over tiles would be unrolled for each size. Its body is compiled instead."""
    model = method.entry.module
    if getattr(model, "use_tiling", False) or getattr(model, "use_slicing", False):
        return method.__wrapped__(*args, **kwargs)
    return compiled(method, args, kwargs)


def warm(pipeline: Any) -> bool:
    """One image of the default size, if the pipeline needs nothing but a prompt."""
    if isinstance(pipeline, nn.Module):
        return False
    parameters = inspect.signature(pipeline.__call__).parameters
    if "num_inference_steps" not in parameters or "image" in parameters:
        return False
    prompt = {"prompt": "a photo"} if "prompt" in parameters else {}
    pipeline(**prompt, num_inference_steps=2)
    return True
