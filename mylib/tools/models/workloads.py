"""From a name on the command line to a model and its inputs."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from mylib.integrations.gguf import load_gguf
from mylib.tools.errors import BadInput
from mylib.tools.models import demo


@dataclass(frozen=True)
class Workload:
    model: Callable[..., Any]
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)


def load(
    target: str | None,
    batch: int = 1,
    length: int = 128,
    dtype: torch.dtype = torch.float32,
    train: bool = False,
) -> Workload:
    """`file.py:function`, a GGUF file, a Hugging Face name or folder, or None for the demo."""
    work = _find(target, batch, length, dtype)
    if train and isinstance(work.model, torch.nn.Module):
        work.model.train()
    return work


def _find(target: str | None, batch: int, length: int, dtype: torch.dtype) -> Workload:
    if target is None:
        return Workload(*demo.transformer())
    file, _, function = target.rpartition(":")
    if file.endswith(".py"):
        return _from_file(Path(file), function)
    if target.endswith(".py"):
        raise BadInput(
            f"Name the function that returns the model and its inputs: {target}:function"
        )
    return pretrained(target, batch, length, dtype)


def import_source(source: str) -> ModuleType:
    """A module by its name, or a Python file."""
    if not source.endswith(".py"):
        sys.path.append(str(Path.cwd()))
        try:
            return importlib.import_module(source)
        except ModuleNotFoundError as problem:
            raise BadInput(f"Cannot import {source}: {problem}.") from None
    file = Path(source)
    # Under its own name if that is free, so that a model which imports it gets the same ops.
    taken = importlib.util.find_spec(file.stem) if file.stem.isidentifier() else None
    is_free = taken is None or taken.origin == str(file.resolve())
    name = file.stem if is_free else f"_mylib_{file.stem}"
    spec = importlib.util.spec_from_file_location(name, file.resolve())
    if not file.is_file() or spec is None or spec.loader is None:
        raise BadInput(f"There is no file {file}.")
    if (known := sys.modules.get(spec.name)) and known.__file__ == spec.origin:
        return known  # named twice, by --import and as the model's file
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(file.resolve().parent))  # so that it finds its neighbours
    spec.loader.exec_module(module)
    return module


def _from_file(file: Path, function: str) -> Workload:
    module = import_source(str(file))
    if not callable(make := getattr(module, function, None)):
        raise BadInput(f"{file} defines no function `{function}`.")
    match make():
        case (model, Mapping() as kwargs) if callable(model):
            return Workload(model, (), dict(kwargs))
        case (model, torch.Tensor() as x) if callable(model):
            return Workload(model, (x,))
        case (model, [*args]) if callable(model):
            return Workload(model, tuple(args))
        case (model, [*args], Mapping() as kwargs) if callable(model):
            return Workload(model, tuple(args), dict(kwargs))
    raise BadInput(
        f"`{function}` must return (model, args), (model, kwargs) or (model, args, kwargs)."
    )


def pretrained(name: str, batch: int, length: int, dtype: torch.dtype) -> Workload:
    """Random inputs. A language model keeps its head, an encoder gets a padding mask."""
    try:
        import transformers
    except ImportError:
        raise BadInput(
            "A Hugging Face model needs the package transformers: pip install transformers"
        ) from None
    try:
        if name.lower().endswith(".gguf"):
            model, generates = load_gguf(name, dtype=dtype), True
        else:
            kinds = transformers.AutoConfig.from_pretrained(name).architectures or ()
            generates = any(kind.endswith(("ForCausalLM", "LMHeadModel")) for kind in kinds)
            loader = transformers.AutoModelForCausalLM if generates else transformers.AutoModel
            model = loader.from_pretrained(name, dtype=dtype).eval()
    except (OSError, ValueError, ImportError) as problem:
        reason = str(problem).strip().splitlines()[0].removeprefix(f"Cannot load {name}: ")
        raise BadInput(f"Cannot load the model {name}: {reason}") from None

    torch.manual_seed(0)
    config = model.config
    inputs: dict[str, Any] = {}
    if model.main_input_name == "input_ids":
        if length > (longest := getattr(config, "max_position_embeddings", length)):
            raise BadInput(f"{name} takes at most {longest} tokens. Lower --length.")
        inputs["input_ids"] = torch.randint(config.vocab_size, (batch, length))
        if not generates:
            inputs["attention_mask"] = torch.ones(batch, length, dtype=torch.long)
            inputs["attention_mask"][::2, length - length // 4 :] = 0
    elif model.main_input_name == "pixel_values":
        side = getattr(config, "image_size", 224)
        inputs["pixel_values"] = torch.randn(
            batch, getattr(config, "num_channels", 3), side, side
        ).to(dtype)
    elif model.main_input_name == "input_features" and hasattr(config, "num_mel_bins"):
        frames = 2 * config.max_source_positions
        inputs["input_features"] = torch.randn(batch, config.num_mel_bins, frames).to(dtype)
    else:
        raise BadInput(
            f"mylib cannot make up `{model.main_input_name}` for {name}. "
            "Pass file.py:function, with a function that returns the model and its inputs."
        )
    if config.is_encoder_decoder:
        inputs["decoder_input_ids"] = torch.randint(config.vocab_size, (batch, length))
    if generates or config.is_encoder_decoder:
        inputs["use_cache"] = False
    return Workload(model, (), inputs)
