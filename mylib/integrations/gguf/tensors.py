"""What a layer of blocks gives to code that reads its `weight`."""

from __future__ import annotations

from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from mylib.kernels.matmul import formats

aten = torch.ops.aten

HOW_TO_EXPAND = "Load the file with mylib.load_gguf(..., expand=True) for that."


class BlockTensor(Tensor):
    """It reads as the decoded weight. Rows are picked before they are decoded."""

    blocks: Tensor
    format: str
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls, blocks: Tensor, format: str, dtype: torch.dtype) -> BlockTensor:
        shape = *blocks.shape[:-1], formats.named(format).shape([blocks])[1]
        self = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=blocks.device)
        self.blocks, self.format = blocks, format
        return self

    def decoded(self) -> Tensor:
        return formats.named(self.format).decode([self.blocks], self.dtype)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, self = kwargs or {}, args[0]
        given = dict(zip((x.name for x in op._schema.arguments), args, strict=False)) | kwargs
        written = [given.get(x.name) for x in op._schema.arguments if x.is_write]
        if any(isinstance(x, cls) for x in pytree.tree_leaves(written)):
            _refuse_write()
        if op in (aten.detach.default, aten.alias.default):
            return cls(self.blocks, self.format, self.dtype)
        picks = op in (aten.slice.Tensor, aten.select.int)
        if picks and given.get("dim", 0) % self.ndim < self.ndim - 1:
            return cls(op(self.blocks, *args[1:], **kwargs), self.format, self.dtype)
        args, kwargs = pytree.tree_map_only(cls, cls.decoded, (args, kwargs))
        return op(*args, **kwargs)

    def __setitem__(self, *_: Any) -> NoReturn:
        _refuse_write()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"BlockTensor({self.format}, shape={list(self.shape)}, dtype={self.dtype})"


def _refuse_write() -> NoReturn:
    raise RuntimeError(
        f"A weight in GGUF's blocks cannot be written to or merged into. {HOW_TO_EXPAND}"
    )
