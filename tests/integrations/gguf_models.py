"""Small random models of each architecture that GGUF files may hold."""

import copy

import pytest
import torch

from mylib.kernels.matmul import formats
from mylib.kernels.matmul.formats.gguf_blocks import TYPES
from tests.integrations.models import hf

gguf = pytest.importorskip("gguf")

from benchmarks import gguf_files  # noqa: E402

SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "vocab_size": 300}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 16384}
SIZES |= {"initializer_range": 0.15, "eos_token_id": 2}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 24}
LINEAR = {"rope_type": "linear", "factor": 4.0, "rope_theta": 5e4}
YARN = LINEAR | {"rope_type": "yarn", "original_max_position_embeddings": 4096}
LLAMA_3 = LINEAR | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LOCAL = {"rope_type": "default", "rope_theta": 1e4}

MODELS = {
    "llama": ("llama", {"tie_word_embeddings": True}),
    "llama with biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "llama, linear": ("llama", {"rope_parameters": LINEAR}),
    "llama 3": (
        "llama",
        {"rope_parameters": LLAMA_3 | {"original_max_position_embeddings": 8192, "factor": 32.0}},
    ),
    "llama, other factors": (
        "llama",
        {"rope_parameters": LLAMA_3 | {"original_max_position_embeddings": 64}},
    ),
    "mistral": ("mistral", {"head_dim": 32, "sliding_window": None}),
    "mixtral": ("mixtral", {"num_local_experts": 4}),
    "qwen2, yarn": ("qwen2", {"rope_parameters": YARN}),
    "qwen2 moe": ("qwen2_moe", EXPERTS | {"shared_expert_intermediate_size": 64}),
    "qwen3": ("qwen3", {"head_dim": 32}),
    "qwen3 moe": ("qwen3_moe", EXPERTS | {"head_dim": 32, "norm_topk_prob": True}),
    "gemma2": ("gemma2", GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}),
    "gemma3": (
        "gemma3_text",
        GEMMA
        | {"num_hidden_layers": 6}
        | {"rope_parameters": {"full_attention": LINEAR, "sliding_attention": LOCAL}},
    ),
}


def random_model(name, **sizes):
    """Its norms and biases are random too."""
    model_type, fields = MODELS[name]
    config = hf.AutoConfig.for_model(model_type, **copy.deepcopy(SIZES | fields | sizes))
    model = hf.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    for weight in model.parameters():
        if weight.ndim == 1:
            weight.data += torch.randn_like(weight) / 5
    return model


def written(folder, model, kind="Q8_0", **splitting):
    """`kind` is a type's name, or a function that encodes."""
    encode = gguf_files.as_type(kind) if isinstance(kind, str) else kind
    gguf_files.write(model, file := folder / "model.gguf", encode, **splitting)
    return file


def mixed_types(name, values):
    """As in a Q4_K_M file, but with random bits: `gguf` cannot quantise to these types."""
    by_layer = {"attn_v": "q6_k", "ffn_down": "q6_k", "token_embd": "q6_k", "attn_output": "q5_k"}
    kind = TYPES[next((kind for key, kind in by_layer.items() if key in name), "q4_k")]
    shape = *values.shape[:-1], values.shape[-1] // kind.size * kind.nbytes
    blocks = formats.gguf.random_blocks(kind, shape)
    blocks.view(-1, kind.nbytes)[:, kind.halves].view(torch.float16).div_(8)
    return blocks.numpy(), gguf.GGMLQuantizationType[kind.name.upper()]
