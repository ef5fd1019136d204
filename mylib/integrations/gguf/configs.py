"""transformers' configuration for a file, as llama.cpp reads its keys.

transformers' own conversion leaves out RoPE scaling, soft caps and several sizes.
"""

from __future__ import annotations

import math
from typing import Any

import transformers

from mylib.integrations.gguf.bounds import BadFile
from mylib.integrations.gguf.files import Contents

MODEL_TYPES = {
    "llama": "llama",  # and Mistral, whose files say the same
    "qwen2": "qwen2",
    "qwen2moe": "qwen2_moe",
    "qwen3": "qwen3",
    "qwen3moe": "qwen3_moe",
    "gemma2": "gemma2",
    "gemma3": "gemma3_text",
}
_LARGEST = 1 << 24  # of any size or setting
_FEWEST_TENSORS = 8  # of a layer
_GEMMA_27B = {"gemma2": 46, "gemma3": 62}  # its layers tell it, and it scales attention otherwise


class _Keys:
    def __init__(self, file: Contents) -> None:
        name = file.metadata.get("general.architecture")
        if not isinstance(name, str) or name not in MODEL_TYPES:
            known = ", ".join(MODEL_TYPES)
            raise BadFile(f"its architecture is {name!r:.80}, and mylib loads {known}")
        self.architecture, self._file = name, file

    def raw(self, key: str) -> Any:
        return self._file.metadata.get(f"{self.architecture}.{key}")

    def size(self, key: str, default: int | None = None) -> int:
        return int(self._positive(key, default, (int,), _LARGEST))

    def number(self, key: str, default: float | None = None) -> float:
        return float(self._positive(key, default, (int, float), math.inf))

    def _positive(self, key: str, default: Any, types: tuple[type, ...], limit: float) -> Any:
        value = self.raw(key)
        if not value and default is not None:
            return default
        if type(value) not in types or not 0 < value <= limit or value == math.inf:
            raise BadFile(f"its key {self.architecture}.{key} is {value!r:.80}")
        return value

    def shape(self, tensor: str, rank: int) -> list[int]:
        found = self._file.tensors.get(tensor)
        if found is None or len(found.shape) != rank:
            raise BadFile(f"it lacks a tensor {tensor} of {rank} axes")
        return found.shape.tolist()[::-1]


def of_file(file: Contents) -> Any:
    keys = _Keys(file)
    name, model_type = keys.architecture, MODEL_TYPES[keys.architecture]
    fields = _common(keys, file) | _token_ids(file)
    if name == "llama":
        fields["attention_bias"] = "blk.0.attn_output.bias" in file.tensors
        fields["mlp_bias"] = "blk.0.ffn_down.bias" in file.tensors
    if name.startswith("gemma"):
        fields |= _of_gemma(keys, fields)
    if name.endswith("moe") or (name == "llama" and keys.raw("expert_count")):
        model_type = "mixtral" if name == "llama" else model_type
        fields |= _of_experts(keys)
    try:
        return transformers.AutoConfig.for_model(model_type, **fields)
    except Exception as problem:  # its checks raise several kinds
        raise BadFile(f"transformers refuses its configuration ({problem})") from None


def _common(keys: _Keys, file: Contents) -> dict[str, Any]:
    width, heads = keys.size("embedding_length"), keys.size("attention.head_count")
    layers, key_heads = keys.size("block_count"), keys.size("attention.head_count_kv", heads)
    head = keys.size("attention.key_length", width // heads)
    if layers * _FEWEST_TENSORS > len(file.tensors):
        raise BadFile(f"it has only {len(file.tensors)} tensors for {layers} layers")
    if heads % key_heads or head % 2 or head == 0:
        raise BadFile(f"its {heads} heads of {head} features do not fit {key_heads} key heads")
    if keys.size("rope.dimension_count", head) != head:
        raise BadFile("it rotates only a part of each head")
    return {
        "vocab_size": keys.shape("token_embd.weight", 2)[0],
        "hidden_size": width,
        "intermediate_size": keys.size("feed_forward_length", 1),
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": key_heads,
        "head_dim": head,
        "max_position_embeddings": keys.size("context_length"),
        "rms_norm_eps": keys.number("attention.layer_norm_rms_epsilon"),
        "tie_word_embeddings": "output.weight" not in file.tensors,
        "rope_parameters": _rope(keys),
    }


def _token_ids(file: Contents) -> dict[str, Any]:
    count = int(file.tensors["token_embd.weight"].shape[-1])

    def ids(*names: str) -> list[int]:
        found = (file.metadata.get(f"tokenizer.ggml.{name}_token_id") for name in names)
        return [x for x in found if type(x) is int and 0 <= x < count]

    ends = [*dict.fromkeys(ids("eos", "eot", "eom") + [x for x in file.ends_of_turns if x < count])]
    return {
        "bos_token_id": next(iter(ids("bos")), None),
        "pad_token_id": next(iter(ids("padding")), None),
        "eos_token_id": ends[0] if len(ends) == 1 else ends or None,
    }


def _rope(keys: _Keys) -> dict[str, Any]:
    plain = {"rope_type": "default", "rope_theta": keys.number("rope.freq_base", 10_000)}
    kind = keys.raw("rope.scaling.type") or "linear"
    factor = keys.number("rope.scaling.factor", keys.number("rope.scale_linear", 1))
    gain = keys.number("rope.scaling.attn_factor", 1)
    if kind not in ("none", "linear", "yarn") or (gain != 1 and kind != "yarn"):
        raise BadFile(
            f"its RoPE scaling {kind!r:.80} with an attention factor of {gain} is unknown"
        )
    if kind == "yarn":
        trained = keys.size("rope.scaling.original_context_length", keys.size("context_length"))
        return plain | {
            "rope_type": kind,
            "factor": factor,
            "original_max_position_embeddings": trained,
            "attention_factor": gain * (1 + 0.1 * math.log(max(factor, 1))),
        }
    return plain if kind == "none" or factor == 1 else plain | {"rope_type": kind, "factor": factor}


def _of_gemma(keys: _Keys, common: dict[str, Any]) -> dict[str, Any]:
    is_second, layers = keys.architecture == "gemma2", common["num_hidden_layers"]
    window = keys.size("attention.sliding_window", 4096 if is_second else 0)
    slides = keys.raw("attention.sliding_window_pattern")
    if not isinstance(slides, list):
        period = keys.size("attention.sliding_window_pattern", 2 if is_second else 6)
        slides = [(index + 1) % period for index in range(layers)]
    per_head = common["hidden_size"] // common["num_attention_heads"]
    is_largest = layers == _GEMMA_27B[keys.architecture]
    fields = {
        "sliding_window": window or common["max_position_embeddings"],
        "layer_types": ["sliding_attention" if window and x else "full_attention" for x in slides],
        "query_pre_attn_scalar": per_head if is_largest else common["head_dim"],
        "final_logit_softcapping": keys.number("final_logit_softcapping", 30 * is_second) or None,
    }
    if is_second:  # transformers' other attentions leave out the soft cap
        cap = keys.number("attn_logit_softcapping", 50)
        return fields | {"attn_logit_softcapping": cap, "attn_implementation": "eager"}
    local = {"rope_type": "default", "rope_theta": keys.number("rope.freq_base_swa", 10_000)}
    ropes = {"full_attention": common["rope_parameters"], "sliding_attention": local}
    return fields | {"rope_parameters": ropes}


def _of_experts(keys: _Keys) -> dict[str, Any]:
    count, used = keys.size("expert_count"), keys.size("expert_used_count")
    if used > count:
        raise BadFile(f"it uses {used} experts of {count}")
    inner = keys.shape("blk.0.ffn_up_exps.weight", 3)[1]
    fields = {"num_experts_per_tok": used}
    if keys.architecture == "llama":
        return fields | {"num_local_experts": count, "intermediate_size": inner}
    fields |= {"num_experts": count, "moe_intermediate_size": inner}
    if keys.architecture == "qwen3moe":
        return fields | {"norm_topk_prob": True}
    shared = keys.shape("blk.0.ffn_up_shexp.weight", 2)[0]
    return fields | {"shared_expert_intermediate_size": shared}
