"""Layers whose weights are blocks. Their graphs hold only bytes and our own ops."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mylib.integrations.gguf.tensors import BlockTensor
from mylib.kernels.matmul import formats, steps
from mylib.kernels.moe import experts


class _FrozenProduct(torch.autograd.Function):
    """The op's own backward would decode the weight."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, blocks: Tensor, format: str) -> Tensor:
        ctx.save_for_backward(blocks)
        ctx.format = format
        return steps.linear(x, [blocks], format=format)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return steps.linear(grad, [*ctx.saved_tensors], format=f"{ctx.format}.T"), None, None


def _multiply(x: Tensor, blocks: Tensor, format: str) -> Tensor:
    if x.requires_grad and torch.is_grad_enabled():
        return _FrozenProduct.apply(x, blocks, format)
    return steps.linear(x, [blocks], format=format)


# As an op, it is one node for Dynamo: quick to trace, and the same in equal layers.
_library = torch.library.Library("mylib_runtime", "FRAGMENT")
_library.define("frozen_product(Tensor x, Tensor blocks, str format) -> Tensor")
_library.impl("frozen_product", _multiply, "CompositeImplicitAutograd")
_product = torch.ops.mylib_runtime.frozen_product.default


class _InBlocks(nn.Module):
    blocks: nn.Parameter
    like: Tensor
    """It is empty, and follows `.to()` to tell the dtype."""

    def __init__(self, blocks: nn.Parameter, format: str, dtype: torch.dtype) -> None:
        nn.Module.__init__(self)  # torch's layers would make a float weight
        self.blocks, self.format = blocks, format
        self.register_buffer("like", torch.empty(0, dtype=dtype), persistent=False)

    @property
    def weight(self) -> Tensor:
        return BlockTensor(self.blocks.detach(), self.format, self.like.dtype)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, format={self.format}"


class BlockLinear(_InBlocks, nn.Linear):  # type: ignore[override]
    def __init__(self, blocks: nn.Parameter, format: str, dtype: torch.dtype) -> None:
        super().__init__(blocks, format, dtype)
        self.out_features, self.in_features = self.weight.shape
        self.register_parameter("bias", None)

    def forward(self, x: Tensor) -> Tensor:
        out = _product(x, self.blocks, self.format)
        return out if self.bias is None else out + self.bias.to(out.dtype)


class BlockEmbedding(_InBlocks, nn.Embedding):  # type: ignore[override]
    embed_scale: Tensor | None

    def __init__(
        self, blocks: nn.Parameter, format: str, dtype: torch.dtype, replaced: nn.Embedding
    ) -> None:
        super().__init__(blocks, format, dtype)
        for name in nn.Embedding.__constants__:
            setattr(self, name, getattr(replaced, name))
        self.register_buffer("embed_scale", getattr(replaced, "embed_scale", None), False)

    def forward(self, input_ids: Tensor) -> Tensor:
        rows = F.embedding(input_ids, self.blocks)
        out = formats.named(self.format).decode([rows], self.like.dtype)
        return out if self.embed_scale is None else out * self.embed_scale.to(out.dtype)


class BlockExperts(nn.Module):
    """Gated by SiLU, as in all the architectures that we load."""

    def __init__(self, blocks: Iterable[Tensor], up_format: str, down_format: str) -> None:
        super().__init__()
        self.gate_blocks, self.up_blocks, self.down_blocks = blocks
        self.up_format, self.down_format = up_format, down_format

    def forward(self, x: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        if torch.is_grad_enabled() and (x.requires_grad or shares.requires_grad):
            return self._one_by_one(x, chosen, shares)
        weights = [self.up_blocks], [self.down_blocks], [self.gate_blocks]
        return experts(x, chosen, shares, *weights, format=f"{self.up_format},{self.down_format}")

    @torch.compiler.disable
    def _one_by_one(self, x: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        """The op's own backward would decode every expert."""
        out = torch.zeros_like(x)
        for expert in chosen.unique().tolist():
            tokens, slots = torch.where(chosen == expert)
            own = x[tokens]
            gate, up = (
                _product(own, blocks[expert], self.up_format)
                for blocks in (self.gate_blocks, self.up_blocks)
            )
            result = _product(F.silu(gate) * up, self.down_blocks[expert], self.down_format)
            out.index_add_(0, tokens, (result * shares[tokens, slots, None]).to(out.dtype))
        return out

    def extra_repr(self) -> str:
        return f"experts={len(self.up_blocks)}, format={self.up_format},{self.down_format}"
