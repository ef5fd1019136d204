"""What the GPU suite's cases share: their sizes, their dtype and their quantisers."""

from importlib.util import find_spec

import torch
from torch import Tensor, nn

_LIBRARIES = dict.fromkeys(("int8", "int4", "float8", "dynamic-int8"), "torchao")
_LIBRARIES["nf4"] = "bitsandbytes"


class Sizes:
    """`tiny` shrinks every size, for Triton's interpreter."""

    def __init__(self, tiny: bool) -> None:
        self.tiny = tiny
        self.dtype = torch.float32 if tiny else torch.bfloat16
        installed = [format for format, library in _LIBRARIES.items() if find_spec(library)]
        self.formats = installed[:1] if tiny else installed

    def size(self, full: int) -> int:
        return full if not self.tiny else 16 if full >= 64 else min(full, 2)

    def randn(self, *shape: int) -> Tensor:
        return torch.randn([self.size(n) for n in shape], dtype=self.dtype)

    def quantise(self, model: nn.Module, format: str) -> None:
        if format == "nf4":
            _as_nf4(model)
        elif format != "bfloat16":
            from torchao import quantization as ao

            # By default, torchao would change Inductor's settings for all later cases.
            alone = {"set_inductor_config": False}
            tiled = {"group_size": 128, "int4_packing_format": "tile_packed_to_4d"}
            configs = {
                "int8": lambda: ao.Int8WeightOnlyConfig(**alone),
                "int4": lambda: ao.Int4WeightOnlyConfig(**alone, **tiled),
                "dynamic-int8": lambda: ao.Int8DynamicActivationInt8WeightConfig(**alone),
                "float8": lambda: ao.Float8WeightOnlyConfig(**alone),
            }
            ao.quantize_(model, configs[format]())


def _as_nf4(model: nn.Module) -> None:
    from bitsandbytes.nn import LinearNF4

    for name, layer in list(model.named_modules()):
        if isinstance(layer, nn.Linear):
            sizes = layer.in_features, layer.out_features
            new = LinearNF4(*sizes, bias=False, compute_dtype=layer.weight.dtype, device="cpu")
            new.load_state_dict(layer.state_dict())
            model.set_submodule(name, new.to(layer.weight.device))
