"""Small encoders in many spellings, and masks of every kind."""

import math

import torch
import torch.nn.functional as F
from torch import nn

WIDTH, HEADS = 16, 2


def _sdpa(q, k, v, keep):
    return F.scaled_dot_product_attention(q, k, v, keep[:, None, None])


def _sdpa_with_floats(q, k, v, keep):
    mask = (1 - keep[:, None, None].to(q.dtype)) * torch.finfo(torch.float32).min
    return F.scaled_dot_product_attention(q, k, v, attn_mask=mask)


def _causal(q, k, v, keep):
    earlier = torch.ones(q.shape[2], q.shape[2], dtype=torch.bool).tril()
    return F.scaled_dot_product_attention(q, k, v, keep[:, None, None] & earlier)


def _added(q, k, v, keep):
    place = torch.arange(q.shape[2])
    scores = q @ k.transpose(-1, -2) / 3
    scores += (place - place[:, None]).abs().to(q.dtype) * -0.1
    scores = scores + torch.where(keep, 0.0, -1e30)[:, None, None]
    return scores.softmax(-1) @ v


def _filled(q, k, v, keep):
    scores = (q @ k.mT * 0.3).masked_fill(~keep[:, None, None], -1e9)
    return torch.matmul(F.dropout(F.softmax(scores, dim=-1), 0.1, training=False), v)


def _rotated(q, k, v, keep):
    angles = torch.arange(q.shape[2], dtype=q.dtype)[:, None].expand(-1, q.shape[3])

    def turned(x):
        first, second = x.chunk(2, -1)
        return x * angles.cos() + torch.cat([-second, first], -1) * angles.sin()

    return _sdpa(turned(q), turned(k), v, keep)


ATTENTIONS = {
    "sdpa": _sdpa,
    "floats": _sdpa_with_floats,
    "causal": _causal,
    "added": _added,
    "filled": _filled,
    "rotated": _rotated,
}
"""Each ignores the padding."""

LEAKY_ATTENTIONS = {
    "no mask": lambda q, k, v, keep: F.scaled_dot_product_attention(q, k, v),
    "is_causal": lambda q, k, v, keep: F.scaled_dot_product_attention(q, k, v, is_causal=True),
    "small mask": lambda q, k, v, keep: (q @ k.mT - 3 * ~keep[:, None, None]).softmax(-1) @ v,
    "small fill": lambda q, k, v, keep: (
        (q @ k.mT).masked_fill(~keep[:, None, None], -2).softmax(-1) @ v
    ),
    "scaled mask": lambda q, k, v, keep: (
        ((q @ k.mT).masked_fill(~keep[:, None, None], -1e9) * 1e-9).softmax(-1) @ v
    ),
    "two softmaxes": lambda q, k, v, keep: (
        (q @ k.mT).masked_fill(~keep[:, None, None], -1e9).softmax(-1).softmax(-1) @ v
    ),
    "over queries": lambda q, k, v, keep: (
        (q @ k.mT).masked_fill(~keep[:, None, :, None], -1e9).softmax(-2) @ v
    ),
    "masked queries": lambda q, k, v, keep: (
        (q @ k.mT).masked_fill(~keep[:, None, :, None], -1e9).softmax(-1) @ v
    ),
    "another's mask": lambda q, k, v, keep: _sdpa(q, k, v, keep.flip(0)),
    "another's keys": lambda q, k, v, keep: _sdpa(q, k.flip(0), v, keep),
    "shifted values": lambda q, k, v, keep: _sdpa(q, k, v.roll(1, 2), keep),
    "centred keys": lambda q, k, v, keep: _sdpa(q, k, v - v.mean(2, keepdim=True), keep),
    "summed values": lambda q, k, v, keep: _sdpa(q, k, v.cumsum(2), keep),
    "transposed": lambda q, k, v, keep: _sdpa(q, k, v.mT.reshape(v.shape), keep),
    "divided by scores": lambda q, k, v, keep: (
        (1 / (q.exp() @ k.abs().mT) + torch.where(keep, 0.0, -1e30)[:, None, None]).softmax(-1) @ v
    ),
}
"""In these, a padded token may reach a real one."""


def _last(h, keep):
    return h[torch.arange(len(h)), (keep * torch.arange(h.shape[1])).argmax(-1)]


POOLINGS = {
    "first": lambda h, keep: h[:, 0],
    "mean": lambda h, keep: (h * keep[..., None].expand_as(h).type_as(h)).sum(1),
    "filled": lambda h, keep: h.masked_fill(~keep[..., None], -math.pi).amax(1),
    "where": lambda h, keep: torch.where(keep.unsqueeze(-1), h, 0),
    "last": _last,
    "gathered": lambda h, keep: h.gather(
        1, keep.int().argmax(1).view(-1, 1, 1).expand(-1, 1, WIDTH)
    ),
    "two": lambda h, keep: (h[:, -1:], (h * keep[..., None]).sum(1)),
}


class Layer(nn.Module):
    def __init__(self, attention):
        super().__init__()
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 24), nn.Linear(24, WIDTH)
        self.norm, self.attention = nn.LayerNorm(WIDTH), attention

    def forward(self, x, keep):
        heads = self.qkv(x).view(*x.shape[:2], 3, HEADS, -1).permute(2, 0, 3, 1, 4)
        mixed = self.attention(*heads.unbind(0), keep).transpose(1, 2).flatten(2)
        x = self.norm(x + self.out(mixed))
        return x + self.down(F.gelu(self.up(x)))


class Encoder(nn.Module):
    def __init__(self, attention, pooling, depth=2):
        super().__init__()
        self.layers = nn.ModuleList(Layer(attention) for _ in range(depth))
        self.pooling = pooling

    def forward(self, x, keep):
        for layer in self.layers:
            x = layer(x, keep)
        return self.pooling(x, keep)


def masks(batch, length):
    """Padded on the right, on the left, with holes, with an empty sequence, all and none."""
    right = torch.arange(length) < torch.randint(1, length // 2 + 1, (batch, 1))
    empty = right.clone()
    empty[-1] = False
    nothing = torch.zeros_like(right)
    return [right, right.flip(1), torch.rand(batch, length) < 0.4, empty, nothing, ~nothing]
