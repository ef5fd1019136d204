"""Writing a transformers model as a GGUF file, with the keys that llama.cpp's converter gives."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from torch import Tensor

Encode = Callable[[str, np.ndarray], tuple[np.ndarray, gguf.GGMLQuantizationType]]
"""From a matrix's name and values to its bytes and their type."""

_ARCHITECTURES = {"mistral": "llama", "mixtral": "llama", "gemma3_text": "gemma3"}


def as_type(name: str) -> Encode:
    kind = gguf.GGMLQuantizationType[name]
    return lambda _, values: (gguf.quantize(values, kind), kind)


def write(model: Any, file: Path, encode: Encode, tokenizer: Any = None, **splitting: int) -> None:
    """`tokenizer` is one of byte pairs."""
    model_type = model.config.model_type
    architecture = _ARCHITECTURES.get(model_type, model_type.replace("_", ""))
    writer = gguf.GGUFWriter(file, architecture, **splitting)
    _add_sizes(writer, model.config)
    _add_rope(writer, model)
    _add_tokenizer(writer, tokenizer)
    for name, weight in _tensors(model, architecture):
        values = weight.detach().float().numpy()
        if values.ndim == 1 or "gate_inp" in name:
            writer.add_tensor(name, values)
        else:
            data, kind = encode(name, values)
            writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _head_size(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def _add_sizes(writer: gguf.GGUFWriter, config: Any) -> None:
    for add, field in (
        (writer.add_vocab_size, "vocab_size"),
        (writer.add_context_length, "max_position_embeddings"),
        (writer.add_block_count, "num_hidden_layers"),
        (writer.add_embedding_length, "hidden_size"),
        (writer.add_feed_forward_length, "intermediate_size"),
        (writer.add_head_count, "num_attention_heads"),
        (writer.add_head_count_kv, "num_key_value_heads"),
        (writer.add_layer_norm_rms_eps, "rms_norm_eps"),
        (writer.add_expert_count, "num_experts"),
        (writer.add_expert_used_count, "num_experts_per_tok"),
        (writer.add_expert_feed_forward_length, "moe_intermediate_size"),
        (writer.add_expert_shared_feed_forward_length, "shared_expert_intermediate_size"),
        (writer.add_attn_logit_softcapping, "attn_logit_softcapping"),
        (writer.add_final_logit_softcapping, "final_logit_softcapping"),
        (writer.add_bos_token_id, "bos_token_id"),
        (writer.add_eos_token_id, "eos_token_id"),
    ):
        if (value := getattr(config, field, None)) is not None:
            add(value)
    writer.add_key_length(_head_size(config))
    writer.add_value_length(_head_size(config))
    if config.model_type.startswith("gemma"):
        writer.add_sliding_window(config.sliding_window)


def _add_rope(writer: gguf.GGUFWriter, model: Any) -> None:
    rope = model.config.rope_parameters.get("full_attention", model.config.rope_parameters)
    writer.add_rope_freq_base(rope["rope_theta"])
    if rope["rope_type"] in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
        writer.add_rope_scaling_factor(rope["factor"])
    if rope["rope_type"] == "yarn":
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
    if rope["rope_type"] == "llama3":
        size = _head_size(model.config)
        plain = rope["rope_theta"] ** -(torch.arange(0, size, 2) / size)
        writer.add_tensor("rope_freqs.weight", (plain / model.model.rotary_emb.inv_freq).numpy())


def _add_tokenizer(writer: gguf.GGUFWriter, tokenizer: Any) -> None:
    if tokenizer is None:
        return writer.add_tokenizer_model("none")
    pairs = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    is_special = [index in tokenizer.added_tokens_decoder for index in range(len(tokenizer))]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(range(len(tokenizer))))
    writer.add_token_types(
        [gguf.TokenType.CONTROL if x else gguf.TokenType.NORMAL for x in is_special]
    )
    writer.add_token_merges([" ".join(pair) for pair in pairs])
    return writer.add_chat_template(tokenizer.chat_template)


def _tensors(model: Any, architecture: str) -> Iterator[tuple[str, Tensor]]:
    config, known = model.config, {name: arch for arch, name in gguf.MODEL_ARCH_NAMES.items()}
    names = gguf.get_tensor_name_map(known[architecture], config.num_hidden_layers)
    for name, weight in model.named_parameters():
        if ".experts." in name:
            parts = ("gate", "up") if "gate_up" in name else ("down",)
            for part, own in zip(parts, weight.chunk(len(parts), 1), strict=True):
                yield f"blk.{name.split('.')[2]}.ffn_{part}_exps.weight", own.contiguous()
            continue
        if architecture == "llama" and ("q_proj" in name or "k_proj" in name):
            # llama.cpp rotates neighbours, not halves.
            weight = weight.unflatten(0, (-1, 2, _head_size(config) // 2))
            weight = weight.transpose(1, 2).flatten(0, 2)
        if architecture.startswith("gemma") and name.endswith("norm.weight"):
            weight = weight + 1
        yield names.get_name(name, [".weight", ".bias"]), weight.squeeze(0)
