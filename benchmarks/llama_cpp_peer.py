"""llama.cpp as a peer, and as the quantiser that makes users' files."""

import tempfile
from pathlib import Path
from typing import Any

import llama_cpp
import numpy as np
import torch
from torch import Tensor

from benchmarks import gguf_files


@llama_cpp.llama_log_callback
def _quiet(*_: Any) -> None:
    pass


llama_cpp.llama_log_set(_quiet, None)
llama_cpp.llama_backend_init()


def quantise(source: Path, file: Path, kind: str) -> None:
    """`kind` names a mix of types, such as Q4_K_M."""
    settings = llama_cpp.llama_model_quantize_default_params()
    settings.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
    if llama_cpp.llama_model_quantize(bytes(source), bytes(file), settings):
        raise RuntimeError(f"llama.cpp did not quantise {source}")


def peer_for(model: Any, kind: str, batch: int, context: int) -> "Peer":
    """With all matrices of one type."""
    with tempfile.TemporaryDirectory() as folder:
        gguf_files.write(model, file := Path(folder, "model.gguf"), gguf_files.as_type(kind))
        return Peer(file, batch, context)


class Peer:
    """With llama.cpp's defaults, on as many threads as torch has."""

    def __init__(self, file: Path, batch: int, context: int, **changes: Any) -> None:
        loading = llama_cpp.llama_model_default_params()
        self._model = llama_cpp.llama_model_load_from_file(bytes(file), loading)
        settings = llama_cpp.llama_context_default_params()
        settings.n_ctx = settings.n_batch = batch * context
        settings.n_seq_max = batch
        settings.n_threads = settings.n_threads_batch = torch.get_num_threads()
        for name, value in changes.items():
            setattr(settings, name, value)
        self._context = llama_cpp.llama_init_from_model(self._model, settings)
        if not self._context:
            raise RuntimeError("llama.cpp did not take the model")
        self._batch = llama_cpp.llama_batch_init(batch * context, 0, 1)
        vocabulary = llama_cpp.llama_model_get_vocab(self._model)
        self._vocabulary = llama_cpp.llama_vocab_n_tokens(vocabulary)

    def forget_from(self, position: int) -> None:
        llama_cpp.llama_memory_seq_rm(llama_cpp.llama_get_memory(self._context), -1, position, -1)

    def __call__(self, tokens: Tensor, start: int, keep: int = 1) -> Tensor:
        """The logits after each of the last `keep` tokens of each sequence."""
        batch, (count, length) = self._batch, tokens.shape
        batch.n_tokens = count * length
        for index, token in enumerate(tokens.flatten().tolist()):
            sequence, place = divmod(index, length)
            batch.token[index], batch.pos[index] = token, start + place
            batch.n_seq_id[index], batch.seq_id[index][0] = 1, sequence
            batch.logits[index] = place >= length - keep
        if status := llama_cpp.llama_decode(self._context, batch):
            raise RuntimeError(f"llama_decode gave {status}")
        logits = llama_cpp.llama_get_logits(self._context)
        return torch.from_numpy(np.ctypeslib.as_array(logits, (count, keep, self._vocabulary)))
