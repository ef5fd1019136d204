"""A weight format of your own: BitNet's -1, 0 and 1, four to a byte, with a scale for each row."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import mylib
from mylib.kit import Format, add_format


def decode(weight: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    packed, scale = weight
    codes = torch.stack([packed >> shift & 3 for shift in (0, 2, 4, 6)], -1).flatten(1)
    return (codes.to(dtype) - 1) * scale.to(dtype)[:, None]


def random_weight(features: int = 32, depth: int = 64) -> list[Tensor]:
    codes = torch.randint(3, (features, depth // 4, 4)) << torch.tensor([0, 2, 4, 6])
    return [codes.sum(-1).to(torch.uint8), (torch.rand(features) + 1) / depth**0.5]


add_format(Format("ternary", decode, example=random_weight, cpp="ternary.cpp"))


class TernaryLinear(nn.Module):
    """Plain PyTorch, as a model would have it."""

    def __init__(self, depth: int, features: int) -> None:
        super().__init__()
        self.packed, self.scale = map(nn.Buffer, random_weight(features, depth))

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, decode([self.packed, self.scale], x.dtype))


if __name__ == "__main__":
    model = nn.Sequential(TernaryLinear(1024, 4096), nn.GELU(), TernaryLinear(4096, 1024))
    x = torch.randn(32, 1024)
    print(mylib.explain(model, x))
    torch.testing.assert_close(torch.compile(model, backend="mylib")(x), model(x))
