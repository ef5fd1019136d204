"""A transformers Llama in llama.cpp, through a GGUF file of the same weights."""

import tempfile
from pathlib import Path
from typing import Any

import gguf
import llama_cpp
import numpy as np
import torch
from torch import Tensor


def _write(model: Any, kind: str, file: Path) -> None:
    config, writer = model.config, gguf.GGUFWriter(file, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates neighbours, not halves
            weight = (
                weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
            )
        stored = gguf.GGMLQuantizationType[kind if weight.ndim == 2 else "F32"]
        data = gguf.quantize(weight.detach().numpy(), stored)
        writer.add_tensor(names.get_name(name, [".weight"]), data, raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@llama_cpp.llama_log_callback
def _quiet(*_: Any) -> None:
    pass


class Peer:
    """With llama.cpp's defaults, on as many threads as torch has."""

    def __init__(self, model: Any, kind: str, batch: int, context: int) -> None:
        llama_cpp.llama_log_set(_quiet, None)
        llama_cpp.llama_backend_init()
        with tempfile.TemporaryDirectory() as folder:
            _write(model, kind, file := Path(folder, "model.gguf"))
            loading = llama_cpp.llama_model_default_params()
            self._model = llama_cpp.llama_model_load_from_file(bytes(file), loading)
        settings = llama_cpp.llama_context_default_params()
        settings.n_ctx = settings.n_batch = batch * context
        settings.n_seq_max = batch
        settings.n_threads = settings.n_threads_batch = torch.get_num_threads()
        self._context = llama_cpp.llama_init_from_model(self._model, settings)
        if not self._context:
            raise RuntimeError("llama.cpp did not take the model")
        self._batch = llama_cpp.llama_batch_init(batch * context, 0, 1)
        self._vocabulary = model.config.vocab_size

    def forget_from(self, position: int) -> None:
        llama_cpp.llama_memory_seq_rm(llama_cpp.llama_get_memory(self._context), -1, position, -1)

    def __call__(self, tokens: Tensor, start: int) -> Tensor:
        """The logits after each sequence's last token."""
        batch, (count, length) = self._batch, tokens.shape
        batch.n_tokens = count * length
        for index, token in enumerate(tokens.flatten().tolist()):
            sequence, place = divmod(index, length)
            batch.token[index], batch.pos[index] = token, start + place
            batch.n_seq_id[index], batch.seq_id[index][0] = 1, sequence
            batch.logits[index] = place == length - 1
        if status := llama_cpp.llama_decode(self._context, batch):
            raise RuntimeError(f"llama_decode gave {status}")
        logits = llama_cpp.llama_get_logits(self._context)
        return torch.from_numpy(np.ctypeslib.as_array(logits, (count, 1, self._vocabulary)))
