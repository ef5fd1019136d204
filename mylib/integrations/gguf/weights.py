"""A file's tensors as torch's, in the form in which transformers keeps them."""

from __future__ import annotations

import warnings
from collections import Counter
from typing import Any

import gguf
import numpy as np
import torch
from torch import Tensor, nn

from mylib.integrations.gguf.bounds import BadFile
from mylib.integrations.gguf.files import Contents
from mylib.kernels.matmul.formats.gguf_blocks import TYPES

_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


class Weights:
    def __init__(
        self, file: Contents, config: Any, dtype: torch.dtype | None, expand: bool
    ) -> None:
        self._tensors, self._config, self._expands = file.tensors, config, expand
        self._architecture = file.metadata["general.architecture"]
        self.dtype = dtype or self._own_dtype()
        self._growth: Counter[str] = Counter()

    def _own_dtype(self) -> torch.dtype:
        kinds = {tensor.tensor_type.name for tensor in self._tensors.values()} - {"F32"}
        return _FLOATS.get(kinds.pop(), torch.float32) if len(kinds) == 1 else torch.float32

    def format(self, name: str) -> str | None:
        """If it can stay in its blocks."""
        kind = self._tensors[name].tensor_type.name.lower()
        return kind if kind in TYPES and not self._expands else None

    def blocks(self, name: str) -> nn.Parameter:
        return nn.Parameter(self._stored(name), requires_grad=False)

    def floats(self, name: str, dtype: torch.dtype | None = None) -> Tensor:
        stored, kind = self._stored(name), self._tensors[name].tensor_type
        if kind.name in _FLOATS:
            values = stored.view(_FLOATS[kind.name])
        else:
            try:
                values = torch.from_numpy(gguf.dequantize(stored.numpy(), kind))
            except NotImplementedError:
                raise BadFile(f"gguf cannot decode {name}, whose type is {kind.name}") from None
        if self._architecture.startswith("gemma") and name.endswith("norm.weight"):
            values = values - 1  # transformers adds it again
        values = values.to(dtype or self.dtype)
        if values.ndim > 1 and values.nbytes > stored.nbytes:
            self._growth[kind.name] += values.nbytes
        return values

    def warn_of_growth(self) -> None:
        if self._growth and not self._expands:
            sizes = ", ".join(f"{kind} to {n / 1e6:,.1f} MB" for kind, n in self._growth.items())
            message = f"mylib.load_gguf expanded the tensors of these types to floats: {sizes}."
            warnings.warn(message, stacklevel=4)

    def _stored(self, name: str) -> Tensor:
        """Call it once for each."""
        data = self._tensors[name].data
        if self._architecture == "llama" and name.split(".")[-2] in ("attn_q", "attn_k"):
            # llama.cpp rotates neighbours, and transformers halves. The pages become private.
            pairs = data.reshape(-1, self._config.head_dim // 2, 2, *data.shape[1:])
            data[...] = np.ascontiguousarray(pairs.swapaxes(1, 2)).reshape(data.shape)
        return torch.from_numpy(data)
