"""`mylib.load_gguf`: a transformers model whose weights stay in a GGUF file's blocks."""

from __future__ import annotations

import importlib.util
import os
from typing import Any

import torch

from mylib.kernels.kit.rules import FLOATS
from mylib.registry.text import printable


def load_gguf(
    path: str | os.PathLike[str],
    gguf_file: str | None = None,
    *,
    dtype: torch.dtype | None = None,
    expand: bool = False,
) -> Any:
    """Loads a local file, or the file `gguf_file` of a folder or a hub repository.

    `dtype` is that of the activations: by default float32, or that of a file without blocks. With
    `expand`, all weights become floats, as merging an adapter needs.
    """
    if not all(map(importlib.util.find_spec, ("gguf", "transformers"))):
        raise ImportError("mylib.load_gguf needs the extra `gguf`: pip install gguf transformers")
    if dtype not in (None, *FLOATS):
        raise TypeError(f"`dtype` must be float32, bfloat16 or float16, not {dtype!r}")
    from mylib.integrations.gguf import files, models
    from mylib.integrations.gguf.bounds import BadFile

    paths = files.find(os.fspath(path), gguf_file)
    try:
        return models.load(files.read(paths), dtype, expand)
    except BadFile as problem:
        raise ValueError(printable(f"Cannot load {paths[0]}: {problem}.")) from None
