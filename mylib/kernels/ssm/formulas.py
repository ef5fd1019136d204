"""The recurrences in plain PyTorch.

A site stands only if one of these traces to its very graph. So they take their steps, views and
casts in the order that transformers' models do, also where another would be shorter.
"""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from mylib.kernels.kit.formulas import wide
from mylib.registry.torch_private import is_known


def _padded(x: Tensor, dim: int, chunk: int) -> Tensor:
    """To whole chunks. A step of zeros leaves the state as it is."""
    missing = (chunk - x.shape[dim] % chunk) % chunk
    sides = [0, 0] * (x.ndim - 1 - dim) + [0, missing]
    return F.pad(x, sides + [0, 0] * (dim == 1))


def _chunks(x: Tensor, dim: int, chunk: int) -> Tensor:
    count = -1 if x.numel() != 0 else x.shape[dim] // chunk
    return x.reshape(*x.shape[:dim], count, chunk, *x.shape[dim + 1 :])


def _lower(size: int, diagonal: int, beside: Tensor) -> Tensor:
    return torch.ones(size, size, dtype=torch.bool, device=beside.device).tril(diagonal)


def _decays(logs: Tensor) -> Tensor:
    """At [i, j], what is left at step i of what step j added."""
    size = logs.shape[-1]
    between = logs[..., None].expand(*logs.shape, size).masked_fill(~_lower(size, -1, logs), 0)
    return between.cumsum(-2).masked_fill(~_lower(size, 0, logs), -math.inf).exp()


def state_space(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    initial: Tensor | None,
    chunk: int,
) -> tuple[Tensor, Tensor]:
    """Axes: b batch, c and z chunks, l and s steps in one, h heads, p and n a state's sides."""
    length, heads = x.shape[1:3]
    inputs = wide(x)
    B, C = (wide(y).repeat_interleave(heads // y.shape[2], 2) for y in (B, C))
    parts = inputs * wide(dt[..., None]), A.to(inputs.dtype) * wide(dt), B, C
    written, logs, B, C = (_chunks(_padded(y, 1, chunk), 1, chunk) for y in parts)
    logs = logs.permute(0, 3, 1, 2)
    so_far = logs.cumsum(-1)

    def by_step(y: Tensor) -> Tensor:
        return y.exp().permute(0, 2, 3, 1)[..., None]

    scores = torch.einsum("bclhn,bcshn->bclsh", C, B) * _decays(logs).permute(0, 2, 3, 4, 1)
    within = torch.einsum("bclsh,bcshp->bclhp", scores, written)

    added = torch.einsum("bclhn,bclhp->bchpn", B * by_step(so_far[..., -1:] - so_far), written)
    start = added.new_zeros(x.shape[0], 1, *added.shape[2:])
    added = torch.cat([start if initial is None else initial[:, None].to(added.dtype), added], 1)
    across = _decays(F.pad(so_far[..., -1], (1, 0))).transpose(1, 3)
    states = torch.einsum("bzch,bzhpn->bchpn", across, added)

    carried = torch.einsum("bclhn,bchpn->bclhp", C, states[:, :-1]) * by_step(so_far)
    y = (within + carried).contiguous().flatten(1, 2)
    if D is not None:
        y = y + D[..., None] * _padded(inputs, 1, chunk)
    # A model that has guarded on whole chunks has no slice.
    is_whole = is_known((chunk - length % chunk) % chunk <= 0)
    return (y if is_whole else y[:, :length]).to(x.dtype), states[:, -1]


def state_space_step(
    x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, state: Tensor, D: Tensor | None
) -> tuple[Tensor, Tensor]:
    batch, heads, width, size = state.shape

    def by_head(y: Tensor) -> Tensor:
        repeated = y[:, :, None].expand(-1, -1, heads // y.shape[1], -1)
        return repeated.reshape(batch, heads, 1, size)

    dt = dt[..., None]
    decay = (wide(dt) * wide(A)[:, None, None].expand(heads, width, size)).exp()
    new = state * decay + dt * by_head(B) * x[..., None]
    y = new.to(C.dtype).flatten(0, 1).bmm(by_head(C).reshape(batch * heads, size, 1))
    y = y.view(batch, heads, width)
    y = y if D is None else (y + x * D[:, None].expand(heads, width)).to(y.dtype)
    return y.to(x.dtype), new.to(state.dtype)


def gated_delta(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    initial: Tensor | None,
    chunk: int,
) -> tuple[Tensor, Tensor]:
    """Within a chunk, each step's correction follows from the earlier ones: a triangular system."""
    length, dtype = value.shape[2], value.dtype
    given = query, key, value, log_decay, beta
    query, key, value, logs, beta = (_padded(wide(y), 2, chunk) for y in given)
    parts = query, key, key * beta[..., None], value * beta[..., None], logs
    query, key, erased, written, logs = (_chunks(y, 2, chunk) for y in parts)
    so_far = logs.cumsum(3)
    is_later = torch.ones(chunk, chunk, dtype=torch.bool, device=logs.device).triu(1)
    decays = (so_far[..., None] - so_far[..., None, :]).masked_fill(is_later, -math.inf).exp()
    system, scores = erased @ key.mT * decays, query @ key.mT * decays
    written, erased = (
        torch.linalg.solve_triangular(system, y, upper=False, unitriangular=True)
        for y in (written, erased * so_far.exp()[..., None])
    )
    query = query * so_far.exp()[..., None]
    key = key * (so_far[..., -1:] - so_far).exp()[..., None]
    kept = so_far[..., -1].exp()[..., None, None]

    state = written.new_zeros(*key.shape[:2], key.shape[-1], value.shape[-1])
    state, out = state if initial is None else initial.to(state.dtype), torch.zeros_like(written)
    for i in range(written.shape[2]):
        correction = written[:, :, i] - erased[:, :, i] @ state
        out = out.select_scatter(query[:, :, i] @ state + scores[:, :, i] @ correction, 2, i)
        state = state * kept[:, :, i] + key[:, :, i].mT @ correction
    return out.flatten(2, 3)[:, :, :length].to(dtype), state.clone()


def gated_delta_step(
    query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    given = query, key, value, log_decay, beta, state
    q, k, v, logs, beta, new = map(wide, given)
    new = new * logs.exp()[..., None, None]
    correction = (v - (new * k[..., None]).sum(-2)) * beta[..., None]
    new = new + k[..., None] * correction[..., None, :]
    return (new * q[..., None]).sum(-2).to(value.dtype), new.to(state.dtype)
