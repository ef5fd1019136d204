"""The OpInfo and ModuleInfo samples of what we replace, each as a function of named tensors."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_modules import module_db
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

Tensors = dict[str, Tensor]
Function = Callable[[Tensors], list[Tensor]]


@dataclass(frozen=True)
class Sample:
    function: Function
    tensors: Tensors
    description: str


def _sample(function: Callable[..., Any], args: Any, kwargs: Any, label: str = "") -> Sample:
    leaves, structure = tree_flatten((tuple(args), kwargs))
    tensors = {str(i): x for i, x in enumerate(leaves) if isinstance(x, Tensor)}
    constants = [None if isinstance(x, Tensor) else x for x in leaves]

    def call(given: Tensors) -> list[Tensor]:
        filled = [given.get(str(i), x) for i, x in enumerate(constants)]
        positional, keywords = tree_unflatten(filled, structure)
        return [y for y in tree_leaves(function(*positional, **keywords)) if isinstance(y, Tensor)]

    return Sample(call, tensors, f"{label}{_describe(tuple(args), kwargs)}")


def _describe(args: Any, kwargs: Any) -> str:
    def layout(x: Tensor) -> str:
        strides = "" if x.is_contiguous() else f" strides {list(x.stride())}"
        return f"{str(x.dtype).removeprefix('torch.')}{list(x.shape)}{strides}"

    args, kwargs = tree_map_only(Tensor, layout, (args, kwargs))
    return f"({', '.join([*map(str, args), *(f'{k}={v}' for k, v in kwargs.items())])})"


def _of_op(info: Any, function: Callable[..., Any], dtype: torch.dtype) -> Iterator[Sample]:
    if not info.supports_dtype(dtype, "cpu"):
        return
    inputs = list(info.sample_inputs("cpu", dtype, requires_grad=info.supports_autograd))
    if info.error_inputs_func is not None:
        inputs += [error.sample_input for error in info.error_inputs("cpu")]
    for given in inputs:
        # No two runs would drop the same values.
        kwargs = {key: 0.0 if key == "dropout_p" else x for key, x in given.kwargs.items()}
        yield _sample(function, (given.input, *given.args), kwargs)


def _of_module(info: Any, dtype: torch.dtype) -> Iterator[Sample]:
    settings = {"device": "cpu", "dtype": dtype, "requires_grad": True, "training": True}
    inputs = list(info.module_inputs_func(info, **settings))
    if info.module_error_inputs_func is not None:
        errors = info.module_error_inputs_func(info, **settings)
        inputs += [e.module_error_input for e in errors if e.error_on.name == "FORWARD_ERROR"]
    for given in inputs:
        made, called = given.constructor_input, given.forward_input
        module = _without_dropout(info.module_cls(*made.args, **made.kwargs).to(dtype))
        state = dict(module.named_parameters()) | dict(module.named_buffers())
        label = f"{info.name}{_describe(made.args, made.kwargs)} on "
        call = partial(torch.func.functional_call, module)
        yield _sample(call, (state, tuple(called.args), called.kwargs), {}, label)


def _without_dropout(module: nn.Module) -> nn.Module:
    for part in module.modules():
        if isinstance(part, nn.Dropout):
            part.p = 0.0
        elif isinstance(part, nn.MultiheadAttention):
            part.dropout = 0.0
    return module


def _linear_then(activation: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Tensor:
    return activation(F.linear(*args, **kwargs))


def _reversed_cumsum(x: Tensor, dim: int, **kwargs: Any) -> Tensor:
    return x.flip(dim).cumsum(dim, **kwargs).flip(dim)


def _cumsum_between_flips(x: Tensor, dims: Any) -> Tensor:
    return x.flip(dims).cumsum(dims[0] if dims else 0).flip(dims)


_OPS = {info.full_name.removeprefix("nn.functional."): info for info in op_db}
_MODULES = {info.name.removeprefix("nn."): info for info in module_db}
_PLAIN = """
    linear matmul __rmatmul__ mm addmm addmm.decomposed bmm baddbmm mv addmv
    conv1d conv2d layer_norm native_layer_norm rms_norm cross_entropy nll_loss
    linear_cross_entropy linear_cross_entropy.chunked linear_cross_entropy.chunked_none
"""
_LAYERS = """
    Linear LayerNorm RMSNorm CrossEntropyLoss NLLLoss LinearCrossEntropyLoss MultiheadAttention
    Conv1d Conv2d TransformerEncoderLayer TransformerDecoderLayer TransformerEncoder Transformer
"""
_ACTIVATIONS = {
    "relu": F.relu,
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
}
_ATTENTION = "scaled_dot_product_attention"

# An older torch lacks some of the names.
ENTRIES: dict[str, Callable[[torch.dtype], Iterator[Sample]]] = {
    **{name: partial(_of_op, _OPS[name], _OPS[name].op) for name in _PLAIN.split() if name in _OPS},
    # The OpInfo's own function sets a seed, which breaks the graph.
    _ATTENTION: partial(_of_op, _OPS[_ATTENTION], F.scaled_dot_product_attention),
    **{
        f"linear+{name}": partial(_of_op, _OPS["linear"], partial(_linear_then, activation))
        for name, activation in _ACTIVATIONS.items()
    },
    "cumsum": partial(_of_op, _OPS["cumsum"], _reversed_cumsum),
    "flip": partial(_of_op, _OPS["flip"], _cumsum_between_flips),
    **{name: partial(_of_module, _MODULES[name]) for name in _LAYERS.split() if name in _MODULES},
}
