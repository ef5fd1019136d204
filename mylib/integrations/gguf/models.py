"""Building a transformers model around a file's tensors."""

from __future__ import annotations

import functools
from typing import Any, NoReturn

import gguf
import torch
import transformers
from torch import Tensor, nn

from mylib.integrations.gguf import configs
from mylib.integrations.gguf.bounds import BadFile
from mylib.integrations.gguf.files import Contents
from mylib.integrations.gguf.layers import BlockEmbedding, BlockExperts, BlockLinear
from mylib.integrations.gguf.tensors import HOW_TO_EXPAND
from mylib.integrations.gguf.weights import Weights

_ROPE_FACTORS = "rope_freqs.weight"
_EXPERTS = {"gate_up_proj": ("gate", "up"), "down_proj": ("down",)}
_LLAMA_3 = {
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}


def load(file: Contents, dtype: torch.dtype | None, expand: bool) -> Any:
    config = configs.of_file(file)
    weights = Weights(file, config, dtype, expand)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=weights.dtype)
    sources = _sources(model, file)
    embedding = model.model.embed_tokens
    if hasattr(embedding, "embed_scale"):
        embedding.embed_scale = torch.tensor(config.hidden_size**0.5)
    _keep_blocks(model, sources, weights)
    for name, parts in sources.items():
        owner, _, attribute = name.rpartition(".")
        values = [*map(weights.floats, parts)]
        value = torch.cat(values, 1) if len(values) > 1 else values[0]
        if name.endswith("shared_expert_gate.weight"):
            value = value.view(1, -1)
        setattr(model.get_submodule(owner), attribute, nn.Parameter(value))
    _tie_head(model, weights.dtype)
    _set_rope(
        model,
        weights.floats(_ROPE_FACTORS, torch.float32) if _ROPE_FACTORS in file.tensors else None,
    )
    if any(weight.dtype == torch.uint8 for weight in model.parameters()):
        model.save_pretrained = functools.partial(
            _refuse, f"its weights are blocks. {HOW_TO_EXPAND}"
        )
    weights.warn_of_growth()
    return model.eval()


def _sources(model: Any, file: Contents) -> dict[str, list[str]]:
    """For each parameter, the file's tensors. Raises unless all fit, and none is left over."""
    architectures = {name: arch for arch, name in gguf.MODEL_ARCH_NAMES.items()}
    architecture = architectures[file.metadata["general.architecture"]]
    names = gguf.get_tensor_name_map(architecture, model.config.num_hidden_layers)
    shapes = {name: [*weight.shape] for name, weight in model.named_parameters()}
    if model.config.tie_word_embeddings:
        shapes.pop("lm_head.weight", None)
    sources = {}
    for name, shape in shapes.items():
        if halves := _EXPERTS.get(name.rpartition(".")[2]):
            sources[name] = [f"blk.{name.split('.')[2]}.ffn_{x}_exps.weight" for x in halves]
            shape[1] //= len(halves)
        else:
            sources[name] = [names.get_name(name, (".weight", ".bias")) or name]
        for part in sources[name]:
            _require(file, part, shape)
    if _ROPE_FACTORS in file.tensors and model.config.model_type in ("llama", "mixtral"):
        _require(file, _ROPE_FACTORS, [model.config.head_dim // 2])
        used = {_ROPE_FACTORS}
    else:
        used = set()
    if left := file.tensors.keys() - used.union(*sources.values()):
        raise BadFile(f"transformers' {type(model).__name__} has no place for its {min(left)}")
    return sources


def _require(file: Contents, name: str, shape: list[int]) -> None:
    if name not in file.tensors:
        raise BadFile(f"it lacks the tensor {name}")
    own = file.tensors[name].shape.tolist()[::-1]
    if own != shape and [1, *own] != shape:
        raise BadFile(f"its {name} has the sizes {own}, where its header's keys give {shape}")


def _keep_blocks(model: Any, sources: dict[str, list[str]], weights: Weights) -> None:
    """Replaces layers, and takes their weights out of `sources`."""
    for path, module in list(model.named_modules()):
        if isinstance(module, nn.Linear | nn.Embedding) and f"{path}.weight" in sources:
            [name] = sources[f"{path}.weight"]
            if (format := weights.format(name)) and len(module.weight) > 1:
                given = weights.blocks(name), format, weights.dtype
                if isinstance(module, nn.Linear):
                    model.set_submodule(path, BlockLinear(*given))
                else:
                    model.set_submodule(path, BlockEmbedding(*given, module))
                del sources[f"{path}.weight"]
        elif f"{path}.gate_up_proj" in sources:
            names = [name for key in _EXPERTS for name in sources[f"{path}.{key}"]]
            gate, up, down = map(weights.format, names)
            if up and down and gate == up:
                model.set_submodule(path, BlockExperts(map(weights.blocks, names), up, down))
                del sources[f"{path}.gate_up_proj"], sources[f"{path}.down_proj"]


def _tie_head(model: Any, dtype: torch.dtype) -> None:
    embedding = model.model.embed_tokens
    if not model.config.tie_word_embeddings:
        return
    if not isinstance(embedding, BlockEmbedding):
        model.lm_head.weight = embedding.weight
        return
    model.lm_head = BlockLinear(embedding.blocks, embedding.format, dtype)
    tied = {"lm_head.blocks": "model.embed_tokens.blocks"}
    model._tied_weights_keys, model.all_tied_weights_keys = tied, dict(tied)


def _set_rope(model: Any, factors: Tensor | None) -> None:
    """The file's `factors` divide the frequencies. They are Llama 3's scaling, as a rule."""
    make, config = type(model.model.rotary_emb), model.config
    rotary = make(config)
    if factors is not None:
        if not (factors.isfinite() & (factors > 0)).all():
            raise BadFile(f"its {_ROPE_FACTORS} are not all positive")
        wanted, own = rotary.inv_freq / factors, config.rope_parameters
        if own["rope_type"] == "default" and config.max_position_embeddings > 8192:
            config.rope_parameters = (
                own | _LLAMA_3 | {"rope_type": "llama3", "factor": float(factors.max())}
            )
        if not torch.allclose(make(config).inv_freq, wanted, rtol=1e-5, atol=0):
            config.rope_parameters = own
            model.save_pretrained = functools.partial(_refuse, "no configuration gives its RoPE.")
        rotary = make(config)
        rotary.inv_freq, rotary.original_inv_freq = wanted, wanted.clone()
    model.model.rotary_emb = rotary


def _refuse(reason: str, *args: Any, **kwargs: Any) -> NoReturn:
    raise RuntimeError(f"transformers could not load this model again, since {reason}")
