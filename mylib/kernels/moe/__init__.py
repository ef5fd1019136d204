"""A mixture of experts: gather, both products, the gate and the weighted sum in one op."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, randn

from mylib.kernels.kit.autocast import lowered
from mylib.kernels.kit.cuda import only_if_timed, triton_kernel
from mylib.kernels.kit.rules import FLOATS, of_inputs
from mylib.kernels.matmul import formats
from mylib.kernels.moe import formulas, libraries, matchers, rules
from mylib.kernels.moe.formulas import Layer
from mylib.registry.declare.op import fused_op
from mylib.registry.definition import library_calls
from mylib.registry.definition.op import Call
from mylib.registry.schema.signature import Arguments

__all__ = ["experts"]


def _routed(shape: Sequence[int], count: int) -> Tensor:
    """As a trained router's: a token's experts differ, and some get thrice the tokens of others."""
    scores = randn(*shape[:-1], count) + randn(count) / 4
    return scores.argsort(-1)[..., torch.arange(shape[-1]) % count]


def _examples(tokens: int = 19, width: int = 40, inner: int = 24) -> list[Any]:
    routed = randn(tokens, width), _routed((tokens, 2), 5), torch.rand(tokens, 2)
    weights = [randn(5, 2 * inner, width) / 6], [randn(5, width, inner) / 5]
    return [(*routed, *weights, [], randn(5, 2 * inner), randn(5, width))]


def _cuda_examples() -> list[Any]:
    return _examples(8, 256, 128) + _examples(512, 256, 128)


@fused_op("mylib::experts", examples=_examples)
def experts(
    x: Tensor,
    chosen: Tensor,
    shares: Tensor,
    up: Sequence[Tensor],
    down: Sequence[Tensor],
    gate: Sequence[Tensor] = (),
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    steps: str = "silu(x) * y",
    format: str = "float",
    interleaved: bool = False,
    drops: bool = False,
) -> Tensor:
    """The sum over a token's `chosen` experts of `share * down(steps(up(x)))`.

    Each weight is a list of its format's tensors, with a first axis of experts. `gate`, if given,
    has rows that come before those of `up`. Steps that read `y` get the first half of that result
    as `x` and the second as `y`, or with `interleaved` its even and odd columns. With `drops`, an
    index past the last expert adds nothing. After a comma, `format` may name another for `down`.
    """
    weights = up, down, gate, up_bias, down_bias
    layer = Layer(x, chosen, shares, *weights, steps, format, interleaved, drops)
    rules.require_routing(layer)
    return formulas.output(layer)


@experts.fake
def _(*arguments: Any) -> Tensor:
    layer = Layer(*arguments)
    like = formulas.output(layer) if rules.why_unfit(layer) else layer.x
    return like.new_empty(like.shape)


@experts.autocast
def _(*arguments: Any) -> dict[str, Any]:
    """Converting the weights would read every expert's, so the input takes their dtype."""
    layer = Layer(*arguments)
    if layer.format == "float" and layer.up and layer.x.dtype in FLOATS:
        return {"x": layer.x.to(layer.up[0].dtype)}
    return lowered(x=layer.x, up_bias=layer.up_bias, down_bias=layer.down_bias)


@experts.samples
def _(*arguments: Any) -> dict[str, Any]:
    layer = Layer(*arguments)
    return {
        "chosen": _routed(layer.chosen.shape, layer.up[0].shape[0]),
        **formats.gguf.samples(layer.up_format, {"up": layer.up, "gate": layer.gate}),
        **formats.gguf.samples(layer.down_format, {"down": layer.down}),
    }


@experts.saves
def experts_saving(*arguments: Any) -> Tensor:
    layer = Layer(*arguments)
    return formulas.projected(layer, formulas.experts_of(layer))


@experts_saving.fake
def _(*arguments: Any) -> tuple[Tensor, Tensor]:
    layer = Layer(*arguments)
    kept = *layer.chosen.shape, sum(layer.widths)
    return layer.x.new_empty(layer.x.shape), layer.x.new_empty(kept)


@experts.backward(ignores=(0,))
def experts_backward(grads: Any, inputs: Any, outputs: Any, saved: Any, needs_grad: Any) -> Any:
    if inputs.format != "float" and (needs_grad.up or needs_grad.down or needs_grad.gate):
        raise ValueError(f"experts in the format {inputs.format} cannot be trained")
    return formulas.gradients(Layer(*inputs), grads[0], saved[0])


@experts_backward.fake
def _(grads: Any, inputs: Any, outputs: Any, saved: Any, needs_grad: Any) -> Any:
    """The reference would trace every expert."""

    def empty_like(x: Any) -> Any:
        if isinstance(x, list | tuple):
            return list(map(empty_like, x))
        return x.new_empty(x.shape) if isinstance(x, Tensor) else None

    return tuple(map(empty_like, inputs))


def _backward_rule(rule: Any) -> Any:
    def supports(*arguments: Any) -> bool | str:
        layer = Layer(*arguments)
        return rules.why_no_gradients(layer) or rule(*arguments)

    return of_inputs(supports)


def _in_integers(arguments: Arguments, fakes: Arguments, is_direct: bool) -> Call | None:
    """For a model from a GGUF file. At a site, a tipped rounding would fail the kernel's test."""
    names = arguments["format"].split(",")
    if not is_direct or fakes["x"].is_cuda or not formats.gguf.TYPES.keys() >= set(names):
        return None
    return experts, arguments | {"format": ",".join(f"{name}/groups" for name in names)}


experts.approximations["int8 activations"] = _in_integers
experts.extensions = formats.added
for _anchor in ("sum", "matmul"):
    experts.matcher(anchor=_anchor)(matchers.from_the_sum)
for _anchor in ("scatter_add", "index_add", "index_put"):
    experts.matcher(anchor=_anchor)(matchers.from_the_scatter)
for _anchor in libraries.GROUPED_MATMULS:
    experts.matcher(anchor=_anchor)(lambda _: matchers.NO_WHOLE_LAYER)
for _op in (experts, experts_saving):
    # Timing would need copies of all experts' weights, where a loop or a gather is the baseline.
    _op.cpp_kernel(
        "experts.cpp",
        dtypes=FLOATS,
        supports=rules.in_cpp,
        profitable=rules.profitable,
        timed=False,
    )
    triton_kernel(
        _op,
        "moe.triton_experts",
        supports=rules.in_triton,
        profitable=only_if_timed,
        examples=_cuda_examples,
    )
experts_backward.cpp_kernel(
    "experts.cpp",
    dtypes=FLOATS,
    supports=_backward_rule(rules.in_cpp),
    profitable=of_inputs(rules.profitable),
)
triton_kernel(
    experts_backward,
    "moe.triton_experts",
    supports=_backward_rule(rules.in_triton),
    examples=_cuda_examples,
)
library_calls.declare(*libraries.CALLS)
