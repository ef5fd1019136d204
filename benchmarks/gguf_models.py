"""GGUF files that llama.cpp has quantised. They are kept, since a large one takes minutes."""

from pathlib import Path

import platformdirs
import torch
import transformers

from benchmarks.models import SMOL

KINDS = "Q8_0", "Q4_0", "Q4_K_M"
BILLION = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
BILLION |= {"num_attention_heads": 32, "num_key_value_heads": 8, "tie_word_embeddings": True}
TINY = BILLION | {"hidden_size": 256, "intermediate_size": 256, "vocab_size": 256}
MOE = BILLION | {
    "num_hidden_layers": 4,
    "head_dim": 128,
    "vocab_size": 32000,
    "norm_topk_prob": True,
}
MOE |= {"num_experts": 32, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
_RANDOM = {"tiny": ("llama", TINY), "billion": ("llama", BILLION), "moe": ("qwen3_moe", MOE)}


def file(name: str, kind: str) -> Path:
    """Of "smollm2", or of one of the random models."""
    from benchmarks import gguf_files, llama_cpp_peer

    folder = platformdirs.user_cache_path("mylib-benchmarks", ensure_exists=True)
    path, unfinished = folder / f"{name}-{kind}.gguf", folder / "unfinished.gguf"
    if path.exists():
        return path
    if kind != "BF16":
        llama_cpp_peer.quantise(file(name, "BF16"), unfinished, kind)
    elif name == "smollm2":
        model = transformers.AutoModelForCausalLM.from_pretrained(SMOL)
        tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
        gguf_files.write(model, unfinished, gguf_files.as_type(kind), tokenizer)
    else:
        torch.manual_seed(0)
        model_type, sizes = _RANDOM[name]
        config = transformers.AutoConfig.for_model(model_type, **sizes, eos_token_id=2)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        gguf_files.write(model, unfinished, gguf_files.as_type(kind))
    return unfinished.rename(path)
