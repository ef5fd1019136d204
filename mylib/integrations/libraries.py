"""Which library an object comes from. A library's file is imported only for its own objects."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from mylib.integrations.entries import Entry
from mylib.registry.errors import warn_once

_CLASSES = {
    "diffusers": ("ModelMixin", "DiffusionPipeline"),
    "peft": ("PeftModel", "PeftMixedModel"),
    "sentence_transformers": ("SentenceTransformer", "CrossEncoder", "SparseEncoder"),
    "transformers": ("PreTrainedModel", "Pipeline"),
}


def entries(model: Any) -> Iterator[Entry]:
    """The methods that a user's calls may reach. One that another calls is traced with it."""
    seen: set[tuple[int, str]] = set()
    for root in _roots(model):
        known = (
            x for inner in root.modules() if (file := _file(inner)) for x in file.entries(inner)
        )
        for entry in (*known, *(() if _file(root) else _default_entries(root))):
            if (id(entry.module), entry.name) not in seen:
                seen.add((id(entry.module), entry.name))
                yield entry


def modules(model: Any) -> Iterator[nn.Module]:
    return (inner for root in _roots(model) for inner in root.modules())


def is_known(model: Any) -> bool:
    return _file(model) is not None


def warm(model: Any) -> None:
    """Makes ordinary calls in eval mode, and leaves the mode and the random state as they were."""
    with _in_eval_mode(list(modules(model))), _random_state_kept(model), torch.no_grad():
        is_warm = try_to_warm(model)
    if not is_warm:
        warn_once(
            f"mylib knows no inputs for a {type(model).__name__}, so its first calls will compile. "
            "Call it on a sample before it serves."
        )


def try_to_warm(model: Any) -> bool:
    file = _file(model)
    return file is not None and file.warm(model)


def _roots(model: Any) -> list[nn.Module]:
    if isinstance(model, torch._dynamo.OptimizedModule):
        raise TypeError("This is a result of torch.compile. Pass the model itself.")
    if isinstance(model, nn.Module):
        return [model]
    if file := _file(model):
        return list(file.models_of(model))
    raise TypeError(
        f"mylib.compile takes a module or a pipeline, not {type(model).__name__}. "
        'For a function, use torch.compile(function, backend="mylib").'
    )


def _default_entries(module: nn.Module) -> Iterator[Entry]:
    """Its `forward`, and that of each block which other methods may call, such as an encoder."""
    children = [child for child in module.children() if not _file(child)]
    if not _has_forward(module):
        yield from (entry for child in children for entry in _default_entries(child))
        return
    yield Entry(module)
    if type(module).forward is not nn.Sequential.forward:
        yield from (Entry(x) for x in children if _has_forward(x) and list(x.children()))


def _has_forward(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward


def _file(value: Any) -> Any:
    for kind in type(value).__mro__:
        library = kind.__module__.partition(".")[0]
        if kind.__name__ in _CLASSES.get(library, ()):
            return importlib.import_module(f"mylib.integrations.{library}")
    return None


@contextlib.contextmanager
def _in_eval_mode(found: list[nn.Module]) -> Iterator[None]:
    training = [module for module in found if module.training]
    for module in training:
        module.training = False
    try:
        yield
    finally:
        for module in training:
            module.training = True


def _random_state_kept(model: Any) -> Any:
    weights = (x for root in _roots(model) for x in root.parameters())
    return torch.random.fork_rng({x.device.index for x in weights if x.is_cuda})
