"""Copies of a set of tensors that share memory as the originals do, in any dtype."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from mylib.registry.schema.signature import Arguments
from mylib.registry.torch_private import is_plain
from mylib.tools import torch_private
from mylib.tools.errors import BadInput

_ALIGNMENT = 64  # elements: a kernel may take another path for data that is not aligned


class Copier:
    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self.memory: Arguments = {}
        """What the tensors hold, each stretch of memory once. `copy` takes any version of it."""
        self._places: list[tuple[Tensor, str, int | None]] = []
        for path, x in tensors.items():
            if torch.nn.parameter.is_lazy(x):
                raise BadInput(f"{path} is not initialized. Run the model once first.")
        self._bases = _shared_bases(list(tensors.values()))
        groups: dict[Any, dict[int, Tensor]] = defaultdict(dict)
        for x in (*self._bases.values(), *tensors.values()):  # a base is copied before its views
            key = (x.untyped_storage().data_ptr(), x.device, x.dtype) if _is_flat(x) else id(x)
            groups[key][id(x)] = x
        for number, group in enumerate(groups.values()):
            name, members = str(number), list(group.values())
            if not _is_flat(members[0]):
                self.memory[name] = members[0].detach()
                self._places.append((members[0], name, None))
                continue
            start = min(int(x.storage_offset()) for x in members) // _ALIGNMENT * _ALIGNMENT
            length = max(map(_end, members)) - start
            self.memory[name] = members[0].detach().as_strided([length], [1], start)
            self._places += [(x, name, int(x.storage_offset()) - start) for x in members]

    def copy(self, memory: Arguments) -> dict[int, tuple[Tensor, Tensor]]:
        """By the `id` of each original: its copy, and the leaf that gets the copy's gradient."""
        fresh = {name: x.clone() for name, x in memory.items()}
        copies: dict[int, tuple[Tensor, Tensor]] = {}
        for original, name, offset in self._places:
            if (base := self._bases.get(id(original))) is not None:
                whole, leaf = copies[id(base)]
                with torch.set_grad_enabled(original.requires_grad):
                    view = whole.as_strided(original.shape, original.stride(), offset)
                copies[id(original)] = view, leaf
                continue
            leaf = _placed(fresh[name], original, offset)
            leaf = torch_private.as_type_of(leaf, original).requires_grad_(original.requires_grad)
            copy = leaf if original.is_leaf else torch_private.writable_alias(leaf)
            vars(copy).update(vars(original) | vars(copy))
            if original.is_leaf and original.grad is not None:
                leaf.grad = original.grad.detach().to(leaf.dtype, copy=True)
            copies[id(original)] = copy, leaf
        return copies

    def views(self, memory: Arguments) -> dict[int, Tensor]:
        """By the `id` of each original: the values with which its copy starts."""
        return {id(x): _placed(memory[name], x, offset) for x, name, offset in self._places}


def _shared_bases(tensors: list[Tensor]) -> dict[int, Tensor]:
    """By the `id` of each view. torch compiles a write to one of two aliases only if it is one."""
    roots = {id(x): torch_private.base_of(x) for x in tensors if _is_flat(x)}
    users = Counter(map(id, roots.values()))
    return {key: x for key, x in roots.items() if users[id(x)] > 1 and key != id(x) and _is_flat(x)}


def _placed(memory: Tensor, like: Tensor, offset: int | None) -> Tensor:
    if offset is None:
        return memory
    # Not a view, or a write to one tensor would count as a write to its neighbours.
    offset += int(memory.storage_offset())
    return memory.new_empty(0).set_(memory.untyped_storage(), offset, like.shape, like.stride())


def _is_flat(x: Tensor) -> bool:
    odd = x.is_quantized or x.is_meta or x.is_conj() or x.is_neg()
    return is_plain(x) and not odd and x.numel() > 0


def _end(x: Tensor) -> int:
    last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return int(x.storage_offset()) + last + 1
