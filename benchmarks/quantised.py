"""torchao's configs by short names, and single layers that are quantised with them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn, randn

from benchmarks.case import Case


def quantised(model: nn.Module, name: str) -> nn.Module:
    from torchao import quantization as ao
    from torchao.prototype.quantization.int4 import PrototypeInt4WeightOnlyConfig

    configs: dict[str, Callable[[], Any]] = {
        "int8": ao.Int8WeightOnlyConfig,
        "int4": partial(PrototypeInt4WeightOnlyConfig, group_size=32),
        "int4-bytes": partial(ao.IntxWeightOnlyConfig, torch.int4, ao.PerGroup(32)),
        "float8": ao.Float8WeightOnlyConfig,
        "dynamic-int8": ao.Int8DynamicActivationInt8WeightConfig,
        "dynamic-int4": partial(
            ao.Int8DynamicActivationIntxWeightConfig, torch.int4, ao.PerGroup(32)
        ),
    }
    ao.quantize_(model, configs[name]())
    return model


def layer(name: str, rows: int) -> Case:
    """768 -> 3072 with bias and GELU, beside the same in float32."""
    plain, model = (nn.Sequential(nn.Linear(768, 3072), nn.GELU()).eval() for _ in range(2))
    model.load_state_dict(plain.state_dict())
    quantised(model, name)
    x, compile = randn(rows, 768), partial(torch.compile, backend="mylib", dynamic=False)
    extras = {"mylib float32": partial(compile(plain), x)}
    if name in ("int8", "int4"):
        allowed = compile(model, options={"mylib.activations": "int8"})
        extras["mylib with int8 activations"] = partial(allowed, x)
    return Case(model, (x,), flops=2 * rows * 768 * 3072, extras=extras)


CASES: dict[str, Callable[[], Case]] = {
    f"linear-128-{name}": partial(layer, name, 128)
    for name in ("int8", "int4", "float8", "dynamic-int8", "dynamic-int4")
}
