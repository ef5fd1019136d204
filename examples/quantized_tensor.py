"""A small int8 tensor subclass. Compiled, its products land on `int8_linear`."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import mylib


class Int8Weight(Tensor):
    """Poses as a float matrix, and holds int8 values with a scale for each row."""

    values_: Tensor
    scale: Tensor

    def __new__(cls, values: Tensor, scale: Tensor) -> Int8Weight:
        self = Tensor._make_wrapper_subclass(
            cls, values.shape, dtype=scale.dtype, device=scale.device
        )
        self.values_, self.scale = values, scale
        return self

    @classmethod
    def of(cls, weight: Tensor) -> Int8Weight:
        scale = weight.detach().abs().amax(1) / 127
        return cls((weight.detach() / scale[:, None]).round().to(torch.int8), scale)

    def __repr__(self) -> str:
        return f"Int8Weight({list(self.shape)})"

    # These two make it traceable: the graph that mylib sees holds the inner tensors.
    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["values_", "scale"], None

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], *_: Any) -> Int8Weight:
        return Int8Weight(inner["values_"], inner["scale"])

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.linear:  # plain PyTorch, which mylib recognises
            x, weight, bias = args
            return x @ weight.values_.T.to(x.dtype) * weight.scale + bias
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten.detach.default:  # nn.Parameter asks for this
            return cls(args[0].values_, args[0].scale)
        return NotImplemented


# The subclass's own version of a registered op, for direct calls.
@torch.library.register_torch_dispatch("mylib::linear", Int8Weight)
def _(cls: type, func: Any, types: Any, args: Any, kwargs: Any) -> Tensor:
    x, weight, *rest = args
    return mylib.ops.int8_linear(x, weight.values_, weight.scale, None, *rest)


def quantize(model: nn.Module) -> nn.Module:
    for layer in model.modules():
        if isinstance(layer, nn.Linear):
            layer.weight = nn.Parameter(Int8Weight.of(layer.weight), requires_grad=False)
    return model


if __name__ == "__main__":
    model = quantize(nn.Sequential(nn.Linear(512, 2048), nn.GELU(), nn.Linear(2048, 512)))
    x, options = torch.randn(4, 512), {"mylib.select": "rules"}
    with torch.no_grad():
        print(mylib.explain(model, x, options=options))
        torch.testing.assert_close(
            torch.compile(model, backend="mylib", options=options)(x), model(x)
        )
        torch.testing.assert_close(mylib.ops.linear(x, model[0].weight, model[0].bias), model[0](x))
